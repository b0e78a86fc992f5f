"""What all equilibrium points share: wiring modules into a Field, and solving it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .context import GraphBranch, ZeroTerm, bind
from .dropout import SILVAVariationalDropout, hold_masks
from .field import Field, Map, Role, Term
from .samples import Grouped, Leading, Samples
from .solvers import SolverConfig, SolverResult, solve
from .topology import check_batch, check_separate

_GRAPH_CONTEXT = frozenset({"edge_index", "edge_attr", "batch"})


def _chain(calls: Sequence[Map]) -> Map:
    def chained(z: Tensor) -> Tensor:
        for call in calls:
            z = call(z)
        return z

    return calls[0] if len(calls) == 1 else chained


class Wiring:
    """Builds a Field a part at a time, and learns from the parts which rows interact.

    `stimulus` is the value of `encoder`, which lives at `path`, and `context` is on offer to the
    branches by keyword.
    """

    def __init__(self, path: str, encoder: Map, stimulus: Tensor, /, **context: Tensor | None):
        self.stimulus = stimulus
        self._encoder = Term("S", path, (encoder,), encoder)
        self._context = {name: value for name, value in context.items() if value is not None}
        self._activation: Term | None = None
        self._branches: list[Term] = []
        self._outer: list[Term] = []
        self._joins_rows = self._joins_graphs = False
        self._used: set[str] = set()

    @classmethod
    def opaque(cls, path: str, owner: nn.Module, transition: Map, state: Tensor) -> "Wiring":
        """A transition of `owner` whose inside is unknown: one branch, and no stimulus."""
        wiring = cls(path, torch.zeros_like, torch.zeros_like(state))
        dropouts = [part for part in owner.modules() if isinstance(part, SILVAVariationalDropout)]
        wiring._branches.append(Term("B", path, (transition,), hold_masks(transition, dropouts)))
        return wiring

    def activate(self, path: str, activation: Map) -> None:
        """Set chi."""
        if type(activation) is not nn.Identity:
            self._activation = self._term("chi", path, [activation], {})

    def add(self, role: Role, path: str, *chain: Map) -> None:
        """Add the branch that applies `chain` in order. An empty chain is zero."""
        if chain and type(chain[-1]) is not ZeroTerm:
            self._branches.append(self._term(role, path, chain, self._context))

    def add_pooled(self, path: str, sources: tuple[Any, ...], call: Map) -> None:
        """Add a global branch that is already bound to the graphs of `batch`."""
        self._branches.append(Term("G", path, sources, call))
        self._joins_rows = True

    def then(self, path: str, stage: Map, *, with_context: bool = False) -> None:
        """Append a stage to Phi."""
        if type(stage) is not nn.Identity:
            context = self._context if with_context else {}
            self._outer.append(self._term("Phi", path, [stage], context))

    def _term(
        self, role: Role, path: str, chain: Sequence[Map], context: dict[str, Tensor]
    ) -> Term:
        calls = {}
        dropouts: list[SILVAVariationalDropout] = []
        for source in chain:
            if isinstance(source, nn.Module) and id(source) not in calls:
                calls[id(source)], used = bind(source, self.stimulus, context)
                parts = list(source.modules())
                dropouts += [part for part in parts if isinstance(part, SILVAVariationalDropout)]
                pools = any(isinstance(part, GraphBranch) and part.pools for part in parts)
                self._used |= used
                self._joins_rows |= pools or not used.isdisjoint(_GRAPH_CONTEXT)
                # Inside a Sequential, say, a mean field never learns of `batch`.
                self._joins_graphs |= pools and "batch" not in used
        call = _chain([calls.get(id(source), source) for source in chain])
        return Term(role, path, tuple(chain), hold_masks(call, dropouts) if dropouts else call)

    @property
    def field(self) -> Field:
        return Field(self._encoder, self.stimulus, self._activation, self._branches, self._outer)

    def samples(self, batch_dims: int) -> Samples:
        """The independent parts of the state: its rows, its graphs, or else the whole of it."""
        shape, batch = self.stimulus.shape, self._context.get("batch")
        if not self._joins_rows:
            return Leading(shape, batch_dims or int(len(shape) > 1))
        if batch is not None:
            # Its length is not checked: a branch of the user's may keep nodes on another axis.
            check_batch(batch, len(batch))
            if "edge_index" in self._used:
                check_separate(self._context["edge_index"], batch)
            if not batch_dims and not self._joins_graphs and batch.shape == shape[:1]:
                graphs = Grouped(shape, batch)
                if graphs.count > 1:
                    return graphs
        return Leading(shape, batch_dims)


def starting_state(z0: Tensor | None, default: Tensor) -> Tensor:
    """`z0` if it is given and fits, else `default`."""
    if z0 is not None and z0.shape != default.shape:
        raise ValueError(
            f"z0 has shape {tuple(z0.shape)}, but the state has shape {tuple(default.shape)}"
        )
    return default if z0 is None else z0


class Point(nn.Module):
    """A layer whose output is the fixed point z = f(z, *arguments)."""

    config: SolverConfig
    f: Callable[..., Tensor]

    def _settle(
        self,
        wiring: Wiring,
        z0: Tensor | None,
        return_result: bool,
        *arguments: Tensor | None,
        reengage: bool | None = None,
    ) -> Any:
        """Solve `wiring`, or `f(z, *arguments)` if a subclass has replaced `f`."""
        z0 = starting_state(z0, torch.zeros_like(wiring.stimulus))
        field = wiring.field
        if not getattr(self.f, "__module__", "").startswith(f"{__package__}."):
            field = Wiring.opaque("f", self, lambda z: self.f(z, *arguments), z0).field
        samples = wiring.samples(self.config.anderson_batch_dims)
        result: SolverResult = solve(field, z0, self.config, samples, owner=self, reengage=reengage)
        return result if return_result else result.z

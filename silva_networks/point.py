"""What all equilibrium points share: wiring modules into a Field, and solving it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .context import GraphBranch, ZeroTerm, bind_context
from .defaults import DefaultSolver, Solver
from .dropout import SILVAVariationalDropout, dropouts_in, hold_masks
from .field import Field, Map, Role, RowwiseField, Term, chained
from .independence import is_rowwise
from .migration import Versioned
from .samples import Grouped, Leading, Samples
from .solvers import SolverConfig, SolverResult, solve
from .solvers.tolerances import LEAST_RETIRING_STATE
from .topology import check_batch, check_separate

_GRAPH_CONTEXT = frozenset({"edge_index", "edge_attr", "batch"})


class Wiring:
    """Builds a `Field` a term at a time, and learns from the terms which rows interact.

    Args:
        path: The attribute path of `encoder` within its layer.
        encoder: The module that made the stimulus.
        stimulus: Its value for this input, of the state's shape.
        context: Tensors that a branch gets by keyword if it names them. `None` is left out.
    """

    def __init__(self, path: str, encoder: Map, stimulus: Tensor, /, **context: Tensor | None):
        self.stimulus = stimulus
        self._encoder = Term("S", path, (encoder,), encoder)
        self._context = {name: value for name, value in context.items() if value is not None}
        self._activation: Term | None = None
        self._branches: list[Term] = []
        self._outer: list[Term] = []
        self._joins_rows = False
        self._joins_graphs = False
        self._used_context: set[str] = set()

    @classmethod
    def opaque(cls, path: str, owner: nn.Module, transition: Map, state: Tensor) -> "Wiring":
        """Return the wiring of a `transition` whose terms are unknown: one branch, no stimulus.

        `owner` holds the modules that it calls, and `state` has the shape and dtype of its state.
        """
        wiring = cls(path, torch.zeros_like, torch.zeros_like(state))
        call = hold_masks(transition, dropouts_in(owner))
        wiring._branches.append(Term("B", path, (transition,), call))
        return wiring

    def set_activation(self, path: str, activation: Map) -> None:
        """Set chi, the map that the state goes through before it reaches the branches."""
        if type(activation) is not nn.Identity:
            self._activation = self._term("chi", path, [activation], {})

    def add_branch(self, role: Role, path: str, *chain: Map) -> None:
        """Add the branch that applies `chain` in order. An empty chain is zero."""
        if chain and type(chain[-1]) is not ZeroTerm:
            self._branches.append(self._term(role, path, chain, self._context))

    def add_pooled_branch(self, path: str, sources: tuple[Any, ...], call: Map) -> None:
        """Add a global branch, `call`, that is already bound to the graphs of `batch`."""
        self._branches.append(Term("G", path, sources, call))
        self._joins_rows = True

    def add_outer(self, path: str, stage: Map, *, with_context: bool = False) -> None:
        """Append a stage to Phi. It is offered the context only if `with_context` is set."""
        if type(stage) is not nn.Identity:
            context = self._context if with_context else {}
            self._outer.append(self._term("Phi", path, [stage], context))

    def _term(
        self, role: Role, path: str, chain: Sequence[Map], context: dict[str, Tensor]
    ) -> Term:
        """Return the term that applies `chain` in order, its modules bound to `context`."""
        # A module that occurs twice in the chain is bound once, so it prepares its graph once.
        bound: dict[int, Map] = {}
        dropouts: list[SILVAVariationalDropout] = []
        for source in chain:
            if isinstance(source, nn.Module) and id(source) not in bound:
                bound[id(source)], used = bind_context(source, self.stimulus, context)
                parts = list(source.modules())
                dropouts += [part for part in parts if isinstance(part, SILVAVariationalDropout)]
                self._note_interactions(parts, used)
        call = chained([bound.get(id(source), source) for source in chain])
        if dropouts:
            call = hold_masks(call, dropouts)
        return Term(role, path, tuple(chain), call)

    def _note_interactions(self, parts: list[nn.Module], used: set[str]) -> None:
        """Record whether a module of these `parts`, given `used` context, joins rows or graphs."""
        self._used_context |= used
        pools = any(isinstance(part, GraphBranch) and part.pools for part in parts)
        if pools or used & _GRAPH_CONTEXT:
            self._joins_rows = True
        # Inside a Sequential, say, a mean field never learns of `batch`.
        if pools and "batch" not in used:
            self._joins_graphs = True

    @property
    def field(self) -> Field:
        """Return the transition that has been wired so far."""
        return Field(self._encoder, self.stimulus, self._activation, self._branches, self._outer)

    def field_to_solve(self) -> Field:
        """Return `field`, as a `RowwiseField` if it is known to be one and the state is large."""
        field, axes = self.field, self.stimulus.ndim
        is_large = axes > 1 and self.stimulus.numel() >= LEAST_RETIRING_STATE
        if not is_large or self._joins_rows or self._used_context:
            return field
        terms = (term for term in field.terms if term is not self._encoder)
        if all(is_rowwise(source, axes) for term in terms for source in term.sources):
            return RowwiseField(**vars(field))
        return field

    def samples(self, batch_dims: int) -> Samples:
        """Return the independent parts of the state: its rows, its graphs, or else all of it.

        A positive `batch_dims` is the user's own answer: that many leading axes index samples.
        """
        shape, batch = self.stimulus.shape, self._context.get("batch")
        if not self._joins_rows:
            if batch_dims == 0 and len(shape) > 1:
                batch_dims = 1
            return Leading(shape, batch_dims)
        if batch is not None:
            # Its length is not checked: a branch of the user's may keep nodes on another axis.
            check_batch(batch, len(batch))
            if "edge_index" in self._used_context:
                check_separate(self._context["edge_index"], batch)
            if batch_dims == 0 and not self._joins_graphs and batch.shape == shape[:1]:
                graphs = Grouped(shape, batch)
                if graphs.count > 1:
                    return graphs
        return Leading(shape, batch_dims)


def starting_state(z0: Tensor | None, default: Tensor) -> Tensor:
    """Return `z0`, or `default` if that is `None`. Raise ValueError if their shapes differ."""
    if z0 is None:
        return default
    if z0.shape != default.shape:
        raise ValueError(
            f"z0 has shape {tuple(z0.shape)}, but the state has shape {tuple(default.shape)}"
        )
    return z0


class Point(Versioned):
    """A layer whose output is the fixed point z = f(z, *arguments)."""

    config: SolverConfig
    f: Callable[..., Tensor]

    def _set_solver(self, solver: Solver | None, former: SolverConfig) -> None:
        """Set `config` to `solver`, or if that is `None` to the default that replaces `former`."""
        if solver is None:
            solver = DefaultSolver.replacing(former)
        self.note_defaults(relied_on=isinstance(solver, DefaultSolver))
        if isinstance(solver, DefaultSolver):
            self.config = solver.current
            self._default_configs = {"current": solver.current, "former": solver.former}
        else:
            self.config = solver

    def _switch_defaults(self, former: bool) -> bool:
        # A config that the user has assigned is explicit, even if it equals a default.
        if not any(self.config is default for default in self._default_configs.values()):
            return False
        self.config = self._default_configs["former" if former else "current"]
        return True

    def _solve_wiring(
        self,
        wiring: Wiring,
        z0: Tensor | None,
        return_result: bool,
        *arguments: Tensor | None,
        reengage: bool | None = None,
    ) -> Any:
        """Return the solved state of `wiring`, or with `return_result` the `SolverResult`.

        If a subclass has replaced `f`, then `f(z, *arguments)` is solved instead. The solve starts
        at `z0`, or else at zero. `reengage` overrides the config's.
        """
        z0 = starting_state(z0, torch.zeros_like(wiring.stimulus))
        field = wiring.field_to_solve()
        f_is_ours = getattr(self.f, "__module__", "").startswith(f"{__package__}.")
        if not f_is_ours:
            field = Wiring.opaque("f", self, lambda z: self.f(z, *arguments), z0).field
        samples = wiring.samples(self.config.anderson_batch_dims)
        result: SolverResult = solve(field, z0, self.config, samples, owner=self, reengage=reengage)
        return result if return_result else result.z

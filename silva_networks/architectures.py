"""Cortex points, and hierarchies of them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from .dropout import reset_masks
from .field import Map, Role
from .point import Point, Wiring, starting_state
from .solvers import SolverConfig, SolverResult

Modules = nn.Module | Sequence[nn.Module] | None
Link = str | nn.Module

_TERM_SLOTS: dict[str, Role] = {
    "self_terms": "H",
    "local_terms": "L",
    "global_terms": "G",
    "interaction_terms": "I",
}
_LINKS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU, "identity": nn.Identity}


@dataclass
class SILVANetworkOutput:
    """A preset's output, its last point's state and, if asked for, each point's solve."""

    output: Tensor
    state: Tensor
    solver_results: list[SolverResult] | None = None


@dataclass
class SILVACortexOutput:
    """A hierarchy's output, its last state, and each point's state and solve."""

    output: Tensor
    state: Tensor
    states: list[Tensor]
    solver_results: list[SolverResult]


def _as_list(modules: Modules) -> nn.ModuleList:
    if isinstance(modules, nn.Module) and not isinstance(modules, nn.ModuleList):
        return nn.ModuleList([modules])
    return nn.ModuleList(modules)


class SILVACortexLayer(Point):
    """One equilibrium point built from ordinary modules.

        u = input_encoder(x),  y = activation(z)
        f = normalizer(output_activation(output_network(u + state_network(y) + sum of term(y))))

    The state has the shape of u. Each item of `state_network`, each term and `output_network` get,
    by keyword, those of `stimulus`, `x`, `edge_index`, `edge_attr` and `batch` that they name.
    """

    def __init__(
        self,
        input_dim: int | None = None,
        state_dim: int | None = None,
        *,
        input_encoder: nn.Module | None = None,
        state_network: Modules = None,
        self_terms: Modules = None,
        local_terms: Modules = None,
        global_terms: Modules = None,
        interaction_terms: Modules = None,
        output_network: nn.Module | None = None,
        normalizer: nn.Module | None = None,
        config: SolverConfig | None = None,
        activation: Map = torch.tanh,
        output_activation: Map = torch.tanh,
        normalize: bool = True,
        initializer: str = "zeros",
    ) -> None:
        super().__init__()
        if initializer not in ("zeros", "stimulus"):
            raise ValueError(f"initializer must be 'zeros' or 'stimulus', not {initializer!r}")
        if input_encoder is None:
            if input_dim is None or state_dim is None:
                raise ValueError("give input_encoder, or both input_dim and state_dim")
            input_encoder = nn.Linear(input_dim, state_dim)
        if normalizer is None and normalize:
            if state_dim is None:
                raise ValueError("give state_dim or a normalizer, or set normalize=False")
            normalizer = nn.LayerNorm(state_dim)
        self.input_encoder = input_encoder
        self.state_network = _as_list(state_network)
        self.self_terms = _as_list(self_terms)
        self.local_terms = _as_list(local_terms)
        self.global_terms = _as_list(global_terms)
        self.interaction_terms = _as_list(interaction_terms)
        self.output_network = nn.Identity() if output_network is None else output_network
        self.normalizer = nn.Identity() if normalizer is None else normalizer
        self.config = config or SolverConfig(alpha=0.5, max_iter=20)
        self.activation, self.output_activation = activation, output_activation
        self.initializer, self.input_dim, self.state_dim = initializer, input_dim, state_dim

    def encode(self, x: Tensor) -> Tensor:
        """The stimulus u."""
        stimulus: Tensor = self.input_encoder(x)
        return stimulus

    def initial_state(self, stimulus: Tensor, z0: Tensor | None = None) -> Tensor:
        """`z0` if given, else zeros or the stimulus, as `initializer` says."""
        from_stimulus = self.initializer == "stimulus"
        return starting_state(z0, stimulus if from_stimulus else torch.zeros_like(stimulus))

    def _wire(self, stimulus: Tensor, **context: Tensor | None) -> Wiring:
        wiring = Wiring("input_encoder", self.input_encoder, stimulus, stimulus=stimulus, **context)
        wiring.activate("activation", self.activation)
        wiring.add("B", "state_network", *self.state_network)
        for slot, role in _TERM_SLOTS.items():
            for index, term in enumerate(getattr(self, slot)):
                wiring.add(role, f"{slot}.{index}", term)
        wiring.then("output_network", self.output_network, with_context=True)
        wiring.then("output_activation", self.output_activation)
        wiring.then("normalizer", self.normalizer)
        return wiring

    def f(
        self,
        z: Tensor,
        stimulus: Tensor,
        x: Tensor | None = None,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """The undamped transition."""
        wiring = self._wire(stimulus, x=x, edge_index=edge_index, edge_attr=edge_attr, batch=batch)
        return wiring.field(z)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        """The fixed point, or its `SolverResult`."""
        reset_masks(self)
        stimulus = self.encode(x)
        wiring = self._wire(stimulus, x=x, edge_index=edge_index, edge_attr=edge_attr, batch=batch)
        z0 = self.initial_state(stimulus, z0)
        return self._settle(wiring, z0, return_result, stimulus, x, edge_index, edge_attr, batch)


def _as_link(link: Link) -> nn.Module:
    if isinstance(link, nn.Module):
        return link
    if link not in _LINKS:
        raise ValueError(f"a link is a module or one of {', '.join(_LINKS)}, not {link!r}")
    return _LINKS[link]()


class SILVACortexNetwork(nn.Module):
    """Points in a row: each solved state passes through a link to be the next point's input.

    `links` is one link for every gap, or one for each. No link precedes `head`.
    """

    def __init__(
        self,
        layers: Sequence[nn.Module],
        *,
        links: Link | Sequence[Link] = "tanh",
        head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        gaps = len(self.layers) - 1
        if gaps < 0:
            raise ValueError("a cortex network needs at least one point")
        if isinstance(links, list | tuple | nn.ModuleList):
            self.links = nn.ModuleList(map(_as_link, links))
        else:
            self.links = nn.ModuleList([_as_link(cast(Link, links))] * gaps)
        if len(self.links) != gaps:
            raise ValueError(f"{gaps + 1} points need {gaps} links, not {len(self.links)}")
        self.head = nn.Identity() if head is None else head

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        return_state: bool = False,
        return_results: bool = False,
    ) -> Any:
        """head(z_K), or with either flag a `SILVACortexOutput`."""
        given = {"edge_index": edge_index, "edge_attr": edge_attr, "batch": batch}
        graph = {name: value for name, value in given.items() if value is not None}
        results: list[SolverResult] = []
        for index, layer in enumerate(self.layers):
            if index:
                x = self.links[index - 1](results[-1].z)
            results.append(layer(x, **graph, return_result=True))
        output = self.head(results[-1].z)
        if return_state or return_results:
            return SILVACortexOutput(output, results[-1].z, [r.z for r in results], results)
        return output

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        # silva-networks 1.2.2 kept the links in a plain list, which eval() never reached.
        if "links" in self.__dict__:
            links = self.__dict__.pop("links")
            self.links = nn.ModuleList(map(_as_link, links)).train(self.training)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        keys = list(self.links.state_dict(prefix=f"{prefix}links."))
        if keys and not any(key in state_dict for key in keys):
            warnings.warn(
                f"The state dict has no link weights ({', '.join(keys)}), so the links keep their "
                "present values. silva-networks 1.2.2 leaves them out of state_dict(); a whole "
                "model saved with torch.save(model) has them.",
                stacklevel=2,
            )

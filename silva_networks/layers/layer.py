"""The SILVA layer: a stimulus, and one self, one local and one global branch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..arguments import check_choice
from ..context import IdentityTerm, ZeroTerm
from ..dropout import reset_masks
from ..field import Map
from ..point import Point, Wiring
from ..solvers import SolverConfig
from .channel import (
    ChannelSelfAttentionGlobal,
    DynamicChannelLocal,
    MultiHeadChannelAttentionGlobal,
)
from .dense import SelfInteraction, StaticChannelGlobal, StimulusEncoder
from .graph import GraphAttentionLocal, GraphLocal
from .pooling import (
    GatedMeanFieldGlobal,
    MeanFieldGlobal,
    StaticMeanFieldGlobal,
    TopKGlobalAttention,
    TopKLocal,
)

Builders = Mapping[str, Callable[..., nn.Module]]

_ANY_SLOT: Builders = {
    "identity": lambda dim: IdentityTerm(),
    "zero": lambda dim: ZeroTerm(),
    "none": lambda dim: ZeroTerm(),
}
# The first name of each slot is its default.
_SLOTS: Mapping[str, Builders] = {
    "local": {
        "graph": GraphLocal,
        "gat": GraphAttentionLocal,
        "graph_attention": GraphAttentionLocal,
        "topk": TopKLocal,
        "channel_knn": DynamicChannelLocal,
        "vision_knn": DynamicChannelLocal,
        **_ANY_SLOT,
    },
    "global_term": {
        "mean": MeanFieldGlobal,
        "static": StaticMeanFieldGlobal,
        "gated_mean": GatedMeanFieldGlobal,
        "simple": GatedMeanFieldGlobal,
        "topk": TopKGlobalAttention,
        "topk_attention": TopKGlobalAttention,
        "channel_attention": ChannelSelfAttentionGlobal,
        "multi_head_channel_attention": MultiHeadChannelAttentionGlobal,
        "static_channel": StaticChannelGlobal,
        **_ANY_SLOT,
    },
    "self_term": {"zero": _ANY_SLOT["zero"], "linear": SelfInteraction, **_ANY_SLOT},
}


def _branch(
    slot: str, branch: nn.Module | str | None, dim: int, options: Mapping[str, Any] | None
) -> nn.Module:
    builders = _SLOTS[slot]
    if branch is None:
        branch = next(iter(builders))
    if options and (isinstance(branch, nn.Module) or branch in _ANY_SLOT):
        raise ValueError(f"{slot}={branch!r} takes no options, but got {', '.join(options)}")
    if isinstance(branch, nn.Module):
        return branch
    check_choice(slot, branch, builders)
    return builders[branch](dim, **(options or {}))


class SILVALayer(Point):
    """An equilibrium over the rows of x, (N, in_dim), with a state of shape (N, hidden_dim).

        y = activation(z)
        f = norm(output_activation(stimulus(x) + self_term(y) + local(y) + global_term(y)))

    A branch is a module or a name, which is built with the matching `*_kwargs`. The defaults are a
    graph mean and a mean field, so the rows of a plain batch interact.
    """

    def __init__(
        self,
        in_dim: int,
        hidden_dim: int,
        local: nn.Module | str | None = None,
        global_term: nn.Module | str | None = None,
        self_term: nn.Module | str | None = None,
        config: SolverConfig | None = None,
        activation: Map = torch.tanh,
        output_activation: Map = torch.tanh,
        normalize: bool = True,
        local_kwargs: Mapping[str, Any] | None = None,
        global_kwargs: Mapping[str, Any] | None = None,
        self_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.stimulus = StimulusEncoder(in_dim, hidden_dim)
        self.local = _branch("local", local, hidden_dim, local_kwargs)
        self.global_term = _branch("global_term", global_term, hidden_dim, global_kwargs)
        self.self_term = _branch("self_term", self_term, hidden_dim, self_kwargs)
        self.norm = nn.LayerNorm(hidden_dim) if normalize else nn.Identity()
        self.config = config or SolverConfig(alpha=0.5, max_iter=20)
        self.activation, self.output_activation = activation, output_activation

    def _wire(self, x: Tensor, **graph: Tensor | None) -> Wiring:
        wiring = Wiring("stimulus", self.stimulus, self.stimulus(x), x=x, **graph)
        wiring.activate("activation", self.activation)
        wiring.add("H", "self_term", self.self_term)
        wiring.add("L", "local", self.local)
        wiring.add("G", "global_term", self.global_term)
        wiring.then("output_activation", self.output_activation)
        wiring.then("norm", self.norm)
        return wiring

    def f(
        self,
        z: Tensor,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """The undamped transition."""
        return self._wire(x, edge_index=edge_index, edge_attr=edge_attr, batch=batch).field(z)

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
        wiring = self._wire(x, edge_index=edge_index, edge_attr=edge_attr, batch=batch)
        return self._settle(wiring, z0, return_result, x, edge_index, edge_attr, batch)

"""The graph preset, for node and whole-graph prediction."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..arguments import check_at_least, check_choice
from ..dropout import reset_masks
from ..field import Map
from ..layers import (
    GatedMeanFieldGlobal,
    GraphAttentionLocal,
    GraphLocal,
    MeanFieldGlobal,
    StaticMeanFieldGlobal,
    TopKGlobalAttention,
    ZeroTerm,
)
from ..point import Point, Wiring
from ..solvers import SolverConfig, SolverResult
from ..topology import Graphs
from .stack import (
    FAST_SLOW,
    SolverOptions,
    Widths,
    build_head,
    network_output,
    point_configs,
    point_widths,
)


class SILVAGraphPresetLayer(Point):
    """f = norm(ReLU(input_injection(x) + L(y) + global_term(y))), with y = tanh(z) of (N, d).

    L applies `local` `local_depth` times, with tanh in between.
    """

    activation, output_activation = staticmethod(torch.tanh), staticmethod(torch.relu)

    def __init__(
        self,
        in_dim: int,
        hidden_dim: int = 64,
        *,
        attention_mode: str = "simple",
        graph_mode: str = "GAT",
        num_heads: int = 4,
        k_neighbors: int = 16,
        local_depth: int = 1,
        config: SolverConfig | None = None,
        normalize: bool = True,
    ) -> None:
        super().__init__()
        attending = ("GAT", "gat", "graph_attention")
        locals_: Mapping[str, Callable[[int], nn.Module]] = {
            "none": lambda dim: ZeroTerm(),
            **dict.fromkeys(("mean", "graph"), GraphLocal),
            **dict.fromkeys(attending, lambda dim: GraphAttentionLocal(dim, num_heads)),
        }
        globals_: Mapping[str, Callable[[int], nn.Module]] = {
            "none": lambda dim: ZeroTerm(),
            "simple": GatedMeanFieldGlobal,
            "static": StaticMeanFieldGlobal,
            "mean": MeanFieldGlobal,
            "topk": lambda dim: TopKGlobalAttention(dim, k_neighbors),
        }
        check_choice("graph_mode", graph_mode, locals_)
        check_choice("attention_mode", attention_mode, globals_)
        check_at_least(1, local_depth=local_depth)
        self.input_injection = nn.Linear(in_dim, hidden_dim)
        self.local = locals_[graph_mode](hidden_dim)
        self.global_term = globals_[attention_mode](hidden_dim)
        self.norm = nn.LayerNorm(hidden_dim) if normalize else nn.Identity()
        self.config = config or SolverConfig(alpha=0.5, max_iter=15)
        self.attention_mode, self.graph_mode = attention_mode, graph_mode
        self.k_neighbors, self.local_depth, self.hidden_dim = k_neighbors, local_depth, hidden_dim

    def _wire(self, x: Tensor, edge_index: Tensor | None, batch: Tensor | None) -> Wiring:
        encoder = self.input_injection
        wiring = Wiring("input_injection", encoder, encoder(x), edge_index=edge_index, batch=batch)
        wiring.activate("activation", self.activation)
        again: list[Map] = [self.activation, self.local]
        wiring.add("L", "local", self.local, *again * (self.local_depth - 1))
        wiring.add("G", "global_term", self.global_term)
        wiring.then("output_activation", self.output_activation)
        wiring.then("norm", self.norm)
        return wiring

    def f(
        self, z: Tensor, x: Tensor, edge_index: Tensor | None = None, batch: Tensor | None = None
    ) -> Tensor:
        """The undamped transition."""
        return self._wire(x, edge_index, batch).field(z)

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        """The fixed point, or its `SolverResult`."""
        reset_masks(self)
        wiring = self._wire(x, edge_index, batch)
        return self._settle(wiring, z0, return_result, x, edge_index, batch)


class SILVAGraphPresetNetwork(nn.Module):
    """A graph point for each alpha, linked by tanh, then head(tanh(z)) for each node or graph.

    The alphas are `stack_alphas`, or else `layer1_alpha` (0.5) and `layer2_alpha` (0.2). `max_iter`
    defaults to 15. `dropout` follows each hidden layer of the head, or precedes a head with none.
    """

    feature_dropout = 0.0

    def __init__(
        self,
        in_dim: int,
        hidden_dim: Widths,
        out_dim: int,
        *,
        task: str = "node",
        pooling: str = "mean",
        attention_mode: str = "simple",
        graph_mode: str = "GAT",
        num_heads: int = 4,
        k_neighbors: int = 16,
        local_depth: int = 1,
        layer1_alpha: float = 0.5,
        layer2_alpha: float = 0.2,
        stack_alphas: Sequence[float] | None = None,
        max_iter: int | None = None,
        head_hidden_dims: Sequence[int] = (),
        dropout: float = 0.0,
        **solver_options: Unpack[SolverOptions],
    ) -> None:
        super().__init__()
        check_choice("task", task, ("node", "graph"))
        check_choice("pooling", pooling, ("mean", "sum", "max"))
        if stack_alphas is None and (layer1_alpha, layer2_alpha) != FAST_SLOW:
            stack_alphas = (layer1_alpha, layer2_alpha)
        configs = point_configs(stack_alphas, max_iter, 15, solver_options)
        widths = point_widths(hidden_dim, len(configs))
        self.layers = nn.ModuleList(
            SILVAGraphPresetLayer(
                incoming,
                dim,
                attention_mode=attention_mode,
                graph_mode=graph_mode,
                num_heads=num_heads,
                k_neighbors=k_neighbors,
                local_depth=local_depth,
                config=config,
            )
            for incoming, dim, config in zip((in_dim, *widths), widths, configs, strict=False)
        )
        self.head = build_head((widths[-1], *head_hidden_dims), out_dim, dropout)
        # Not a module of the head, whose positions name the weights in a state dict.
        self.feature_dropout = 0.0 if head_hidden_dims else dropout
        self.task, self.pooling = task, pooling
        self.hidden_dims, self.hidden_dim = widths, widths[-1]

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        batch: Tensor | None = None,
        return_state: bool = False,
        return_results: bool = False,
    ) -> Any:
        """A row for each node, or each graph in order of id; or a `SILVANetworkOutput`."""
        results: list[SolverResult] = []
        for layer in self.layers:
            incoming = torch.tanh(results[-1].z) if results else x
            results.append(layer(incoming, edge_index=edge_index, batch=batch, return_result=True))
        features = results[-1].z
        if self.task == "graph":
            features = getattr(Graphs(features, batch), self.pooling)(features)
        features = nn.functional.dropout(features.tanh(), self.feature_dropout, self.training)
        return network_output(self.head(features), results, return_state, return_results)

"""Branches that see every row of a graph, and never a row of another graph of `batch`."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from ..arguments import check_at_least
from ..context import GraphBranch
from ..field import Map
from ..topology import Graphs, count_rows

# Scores held at once while ranking rows, so that memory does not grow with N squared.
_SCORES = 2**22


class _WithinGraphs(GraphBranch, ABC):
    pools = True

    @abstractmethod
    def _within(self, graphs: Graphs) -> Map: ...

    def prepare(self, z: Tensor, batch: Tensor | None = None) -> Map:
        count_rows(self, z)
        return self._within(Graphs(z, batch))

    def forward(
        self, z: Tensor, batch: Tensor | None = None, *, prepared: Map | None = None
    ) -> Tensor:
        return (prepared or self.prepare(z, batch))(z)


class MeanFieldGlobal(_WithinGraphs):
    """G_i = proj(m), where m is the mean of the rows in the graph of row i; y is (N, d)."""

    def __init__(self, dim: int, bias: bool = True) -> None:
        super().__init__()
        self.proj = nn.Linear(dim, dim, bias=bias)

    def _within(self, graphs: Graphs) -> Map:
        return lambda y: graphs.spread(self.proj(graphs.mean(y)))


class StaticMeanFieldGlobal(MeanFieldGlobal):
    """The mean field, under the name that `attention_mode="static"` builds."""


class GatedMeanFieldGlobal(_WithinGraphs):
    """G_i = sigmoid(<W_gate_q(m), W_gate_k(m)> / sqrt(d)) W_global(m), for the graph's mean m."""

    def __init__(self, dim: int, bias: bool = True) -> None:
        super().__init__()
        self.W_gate_q, self.W_gate_k, self.W_global = (nn.Linear(dim, dim, bias) for _ in range(3))
        self.dim = dim

    def _gated(self, means: Tensor) -> Tensor:
        scores = (self.W_gate_q(means) * self.W_gate_k(means)).sum(-1, keepdim=True)
        gated: Tensor = torch.sigmoid(scores / math.sqrt(self.dim)) * self.W_global(means)
        return gated

    def _within(self, graphs: Graphs) -> Map:
        return lambda y: graphs.spread(self._gated(graphs.mean(y)))


class TopKLocal(_WithinGraphs):
    """L_i = proj(the mean of the k other rows of the graph nearest to row i).

    A row alone in its graph is its own neighbour. The choice of neighbours is discontinuous.
    """

    def __init__(self, dim: int, k: int = 4, bias: bool = False) -> None:
        super().__init__()
        check_at_least(1, k=k)
        self.proj = nn.Linear(dim, dim, bias=bias)
        self.k = k

    def _neighbour_mean(self, rows: Tensor) -> Tensor:
        if rows.shape[1] == 1:
            return rows
        # The nearest row has the largest <a, b> - |b|^2 / 2; float64 survives the cancellation.
        points = rows.detach().double()
        queries = nn.functional.pad(points, (0, 1), value=-0.5)
        keys = torch.cat([points, points.square().sum(-1, keepdim=True)], dim=-1)
        chosen = _best(queries, keys, min(self.k, rows.shape[1] - 1), skip_self=True)
        return _pick(rows, chosen).mean(2)

    def _within(self, graphs: Graphs) -> Map:
        neighbour_mean = graphs.blockwise(self._neighbour_mean)
        return lambda y: self.proj(neighbour_mean(y))


class TopKGlobalAttention(_WithinGraphs):
    """Dot-product attention of each row over the k rows of its graph that score highest.

    The row itself is a candidate. The choice of rows is discontinuous.
    """

    def __init__(self, dim: int, k: int = 16, bias: bool = True) -> None:
        super().__init__()
        check_at_least(1, k=k)
        self.W_q, self.W_k, self.W_v = (nn.Linear(dim, dim, bias) for _ in range(3))
        self.dim, self.k = dim, k

    def _attend(self, projections: Tensor) -> Tensor:
        queries, keys, values = projections.chunk(3, dim=-1)
        queries = queries / math.sqrt(self.dim)
        if keys.shape[1] <= self.k:
            return (queries @ keys.mT).softmax(-1) @ values
        chosen = _best(queries.detach(), keys.detach(), self.k, skip_self=False)
        weights = (_pick(keys, chosen) * queries[:, :, None]).sum(-1).softmax(-1)
        return (_pick(values, chosen) * weights[..., None]).sum(2)

    def _within(self, graphs: Graphs) -> Map:
        attend = graphs.blockwise(self._attend)
        return lambda y: attend(torch.cat([self.W_q(y), self.W_k(y), self.W_v(y)], dim=-1))


def _best(queries: Tensor, keys: Tensor, k: int, *, skip_self: bool) -> Tensor:
    """For (graphs, n, d) inputs, the (graphs, n, k) keys with the largest inner products."""
    graphs, n, _ = queries.shape
    step = max(1, _SCORES // (graphs * n))
    chosen = []
    for start in range(0, n, step):
        scores = queries[:, start : start + step] @ keys.mT
        if skip_self:
            scores.diagonal(start, 1, 2).fill_(-torch.inf)
        chosen.append(scores.topk(k).indices)
    return torch.cat(chosen, dim=1)


def _pick(rows: Tensor, chosen: Tensor) -> Tensor:
    """(graphs, n, d) and (graphs, n, k) -> (graphs, n, k, d)."""
    starts = torch.arange(len(rows), device=rows.device)[:, None, None] * rows.shape[1]
    picked = rows.flatten(0, 1).index_select(0, (chosen + starts).flatten())
    return picked.view(*chosen.shape, rows.shape[-1])

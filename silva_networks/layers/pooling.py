"""Branches that see every row of a graph, and never a row of another graph of `batch`."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from ..arguments import check_at_least
from ..context import GraphBranch
from ..field import Map
from ..precision import widened
from ..topology import Graphs, count_rows
from .tolerances import RANKING_BLOCK_SCORES


class _WithinGraphs(GraphBranch, ABC):
    """A branch that joins the rows of each graph of `batch`, and needs no edges."""

    pools = True

    @abstractmethod
    def _branch_for(self, graphs: Graphs) -> Map:
        """Return the branch as a map of the state alone, for these graphs."""

    def prepare(self, z: Tensor, batch: Tensor | None = None) -> Map:
        """Return the branch as a map of states shaped like `z`, with the graphs indexed once."""
        count_rows(self, z)
        return self._branch_for(Graphs(z, batch))

    def forward(
        self, z: Tensor, batch: Tensor | None = None, *, prepared: Map | None = None
    ) -> Tensor:
        """Return the branch's value, (N, dim), for `z` of that shape and ids `batch`, (N,)."""
        if prepared is None:
            prepared = self.prepare(z, batch)
        return prepared(z)


class MeanFieldGlobal(_WithinGraphs):
    """Gives each row a projection of its graph's mean, as in Deep Sets (Zaheer et al., 2017).

    G_i = proj(m), where m is the mean of the rows in the graph of row i.
    """

    def __init__(self, dim: int, bias: bool = True) -> None:
        super().__init__()
        self.proj = nn.Linear(dim, dim, bias=bias)

    def _branch_for(self, graphs: Graphs) -> Map:
        return lambda y: graphs.spread(self.proj(graphs.mean(y)))


class StaticMeanFieldGlobal(MeanFieldGlobal):
    """The mean field, under the name that `attention_mode="static"` builds."""


class GatedMeanFieldGlobal(_WithinGraphs):
    """A mean field that each graph scales by a gate between 0 and 1.

        G_i = sigmoid(<W_gate_q(m), W_gate_k(m)> / sqrt(dim)) W_global(m)

    m is the mean of the rows in the graph of row i.
    """

    def __init__(self, dim: int, bias: bool = True) -> None:
        super().__init__()
        self.W_gate_q, self.W_gate_k, self.W_global = (nn.Linear(dim, dim, bias) for _ in range(3))
        self.dim = dim

    def _gated(self, means: Tensor) -> Tensor:
        """Return each graph's G, (graphs, dim), from its mean row."""
        scores = (self.W_gate_q(means) * self.W_gate_k(means)).sum(-1, keepdim=True)
        gated: Tensor = torch.sigmoid(scores / math.sqrt(self.dim)) * self.W_global(means)
        return gated

    def _branch_for(self, graphs: Graphs) -> Map:
        return lambda y: graphs.spread(self._gated(graphs.mean(y)))


class TopKLocal(_WithinGraphs):
    """Averages over nearest neighbours that are found anew at each step (Wang et al., 2019).

        L_i = proj(the mean of the k other rows of the graph nearest to row i)

    Distances are Euclidean, and a row alone in its graph is its own neighbour. The choice of
    neighbours is discontinuous, so a solve with this branch need not settle.
    """

    def __init__(self, dim: int, k: int = 4, bias: bool = False) -> None:
        super().__init__()
        check_at_least(1, k=k)
        self.proj = nn.Linear(dim, dim, bias=bias)
        self.k = k

    def _neighbour_mean(self, rows: Tensor) -> Tensor:
        """Return the mean of each row's neighbours, (graphs, n, d), for `rows` of that shape."""
        if rows.shape[1] == 1:
            return rows
        # The nearest row has the largest <a, b> - |b|^2 / 2; float64 survives the cancellation.
        points = widened(rows.detach())
        queries = nn.functional.pad(points, (0, 1), value=-0.5)
        keys = torch.cat([points, points.square().sum(-1, keepdim=True)], dim=-1)
        chosen = _top_keys(queries, keys, min(self.k, rows.shape[1] - 1), skip_self=True)
        return _gather_rows(rows, chosen).mean(2)

    def _branch_for(self, graphs: Graphs) -> Map:
        neighbour_mean = graphs.blockwise(self._neighbour_mean)
        return lambda y: self.proj(neighbour_mean(y))


class TopKGlobalAttention(_WithinGraphs):
    """Dot-product attention (Vaswani et al., 2017) over the `k` best rows of each row's graph.

        s_ij = <W_q(y_i), W_k(y_j)> / sqrt(dim)
        G_i  = sum over the k rows j of highest s_ij of softmax_j(s_ij) W_v(y_j)

    The row itself is a candidate. The choice of rows is discontinuous.
    """

    def __init__(self, dim: int, k: int = 16, bias: bool = True) -> None:
        super().__init__()
        check_at_least(1, k=k)
        self.W_q, self.W_k, self.W_v = (nn.Linear(dim, dim, bias) for _ in range(3))
        self.dim, self.k = dim, k

    def _attend(self, projections: Tensor) -> Tensor:
        """Return G, (graphs, n, d), from queries, keys and values side by side, (graphs, n, 3d)."""
        queries, keys, values = projections.chunk(3, dim=-1)
        queries = queries / math.sqrt(self.dim)
        if keys.shape[1] <= self.k:
            return (queries @ keys.mT).softmax(-1) @ values
        chosen = _top_keys(queries.detach(), keys.detach(), self.k, skip_self=False)
        weights = (_gather_rows(keys, chosen) * queries[:, :, None]).sum(-1).softmax(-1)
        return (_gather_rows(values, chosen) * weights[..., None]).sum(2)

    def _branch_for(self, graphs: Graphs) -> Map:
        attend = graphs.blockwise(self._attend)
        return lambda y: attend(torch.cat([self.W_q(y), self.W_k(y), self.W_v(y)], dim=-1))


def _top_keys(queries: Tensor, keys: Tensor, k: int, *, skip_self: bool) -> Tensor:
    """Return the indices, (graphs, n, k), of each query's k keys of largest inner product.

    `queries` and `keys` are (graphs, n, d). With `skip_self`, query i never gets key i.
    """
    graphs, n, _ = queries.shape
    step = max(1, RANKING_BLOCK_SCORES // (graphs * n))
    chosen = []
    for start in range(0, n, step):
        scores = queries[:, start : start + step] @ keys.mT
        if skip_self:
            scores.diagonal(start, 1, 2).fill_(-torch.inf)
        chosen.append(scores.topk(k).indices)
    return torch.cat(chosen, dim=1)


def _gather_rows(rows: Tensor, chosen: Tensor) -> Tensor:
    """Return the rows, (graphs, n, k, d), that `chosen`, (graphs, n, k), names in each graph."""
    starts = torch.arange(len(rows), device=rows.device)[:, None, None] * rows.shape[1]
    picked = rows.flatten(0, 1).index_select(0, (chosen + starts).flatten())
    return picked.view(*chosen.shape, rows.shape[-1])

"""Local branches that pass messages along the edges j -> i of `edge_index`."""

import warnings

import torch
from torch import Tensor, nn

from ..arguments import check_choice, head_width
from ..context import GraphBranch
from ..field import Chain, Map
from ..independence import keeps_rows_apart, runs_as_written
from ..sparse import Adjacency, EdgeMean
from ..topology import check_edges, count_rows


@keeps_rows_apart
class GraphLocal(GraphBranch):
    """Message passing by the mean over a node's neighbours (Gilmer et al., 2017).

        L_i = the mean of proj(y_j) over the edges j -> i, and zero if there are none

    With no `edge_index` at all, L = proj(y) if `self_loop_when_empty`, and zero otherwise.
    """

    only_calls_prepared = True

    def __init__(self, dim: int, bias: bool = False, self_loop_when_empty: bool = True) -> None:
        super().__init__()
        self.proj = nn.Linear(dim, dim, bias=bias)
        self.self_loop_when_empty = self_loop_when_empty

    def prepare(self, z: Tensor, edge_index: Tensor | None = None) -> Map:
        """Return the branch as a map of states shaped like `z`, with the edges indexed once."""
        nodes = count_rows(self, z)
        if edge_index is None:
            return self.proj if self.self_loop_when_empty else torch.zeros_like
        check_edges(edge_index, nodes)
        edges = Adjacency(edge_index[0], edge_index[1], nodes, nodes, width=z.shape[1])
        return Chain([self.proj, EdgeMean(edges, z.dtype)])

    def forward(
        self, z: Tensor, edge_index: Tensor | None = None, *, prepared: Map | None = None
    ) -> Tensor:
        """Return L, (N, dim), for `z` of that shape and `edge_index` of shape (2, E)."""
        if prepared is None:
            prepared = self.prepare(z, edge_index)
        return prepared(z)


class GraphAttentionLocal(GraphBranch):
    """Graph attention (Velickovic et al., 2018), with optional edge features. For each head:

        h = node_proj(y),  g = edge_proj(edge_attr)
        s_ij = LeakyReLU(<attn_src, h_j> + <attn_dst, h_i> + <attn_edge, g_ij>)
        o_i  = sum over the edges j -> i of softmax_j(s_ij) h_j

    Args:
        dim: The width of y and of the result.
        heads: The number of heads.
        edge_dim: The columns of `edge_attr`. With `None`, the edge's score is left out.
        concat: Put the heads, each dim / heads wide, side by side. Otherwise each is `dim` wide,
            and their mean goes through `out_proj`.
        leaky_relu_slope: The LeakyReLU's slope below zero.
        add_self_loops: Add an edge i -> i with zero features for every node.
        bias: Whether `out_proj` has a bias.
        edge_term: Whether the edge's score is added "inside" the LeakyReLU or "after" it.
    """

    only_calls_prepared = True

    # The default for models saved by silva-networks 1.2.2, which have no such attribute.
    edge_term = "inside"

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        edge_dim: int | None = None,
        concat: bool = True,
        leaky_relu_slope: float = 0.2,
        add_self_loops: bool = False,
        bias: bool = False,
        *,
        edge_term: str = "inside",
    ) -> None:
        super().__init__()
        check_choice("edge_term", edge_term, ("inside", "after"))
        self.dim, self.heads, self.concat = dim, heads, concat
        width = dim if concat else dim * heads
        self.head_dim = head_width(width, heads)
        self.add_self_loops, self.edge_term = add_self_loops, edge_term
        self.node_proj = _xavier_linear(dim, width)
        self.edge_proj = None if edge_dim is None else _xavier_linear(edge_dim, width)
        self.leaky_relu = nn.LeakyReLU(leaky_relu_slope)
        self.out_proj = nn.Identity() if concat else nn.Linear(dim, dim, bias=bias)
        self.attn_src = self._attention_vectors()
        self.attn_dst = self._attention_vectors()
        self.attn_edge = None if edge_dim is None else self._attention_vectors()

    def _attention_vectors(self) -> nn.Parameter:
        return nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.heads, self.head_dim)))

    def _edge_scores(self, edge_attr: Tensor | None, edges: int) -> Tensor | None:
        """Return <attn_edge, g_ij>, (edges, heads), or `None` if the edges add no score."""
        if self.edge_proj is None or self.attn_edge is None:
            if edge_attr is not None:
                warnings.warn(
                    "edge_attr is unused: GraphAttentionLocal has no edge_dim", stacklevel=1
                )
            return None
        if edge_attr is None:
            if edges and not self.add_self_loops:
                raise ValueError(
                    "GraphAttentionLocal was built with edge_dim, so it needs edge_attr"
                )
            return None
        columns = edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr
        if columns.shape != (edges, self.edge_proj.in_features):
            raise ValueError(
                f"edge_attr must have shape {(edges, self.edge_proj.in_features)}, a row for each "
                f"edge, not {tuple(edge_attr.shape)}"
            )
        projected = self.edge_proj(columns.to(self.attn_edge.dtype))
        scores: Tensor = projected @ _block_diagonal(self.attn_edge).T
        return scores

    def prepare(
        self, z: Tensor, edge_index: Tensor | None = None, edge_attr: Tensor | None = None
    ) -> Map:
        """Return the branch as a map of states shaped like `z`, with the edges scored once."""
        nodes, heads = count_rows(self, z), self.heads
        if edge_index is None:
            edge_index, edge_attr = torch.empty(2, 0, dtype=torch.int64, device=z.device), None
        check_edges(edge_index, nodes)
        edge_scores = self._edge_scores(edge_attr, edge_index.shape[1])
        if self.add_self_loops:
            loops = torch.arange(nodes, device=z.device).expand(2, -1)
            edge_index = torch.cat([edge_index, loops], dim=1)
            if edge_scores is not None:
                edge_scores = nn.functional.pad(edge_scores, (0, 0, 0, nodes))
        if not edge_index.numel():
            return torch.zeros_like

        # Each head of each node becomes a node of its own, so one product serves all heads. With
        # the edges in order of destination, each step walks through memory in order.
        order = edge_index[1].argsort(stable=True)
        ends = edge_index[:, order, None] * heads + torch.arange(heads, device=z.device)
        source, target = ends.flatten(1)
        edges = Adjacency(source, target, nodes * heads, nodes * heads, width=self.head_dim)
        attention = torch.cat([_block_diagonal(self.attn_src), _block_diagonal(self.attn_dst)]).T
        if edge_scores is not None:
            edge_scores = edge_scores[order].flatten()

        def attend(h: Tensor) -> Tensor:
            sending, receiving = (half.flatten() for half in (h @ attention).chunk(2, dim=1))
            values = h.reshape(-1, self.head_dim)
            if edge_scores is None and _is_plain_leaky_relu(self.leaky_relu):
                mixed = edges.attend(values, sending, receiving, self.leaky_relu.negative_slope)
            else:
                scores = sending.index_select(0, source) + receiving.index_select(0, target)
                mixed = edges.sum(values, edges.softmax(self._activated(scores, edge_scores)))
            mixed = mixed.view(nodes, heads, self.head_dim)
            return mixed.flatten(1) if self.concat else mixed.mean(1)

        return Chain([self.node_proj, attend, self.out_proj])

    def _activated(self, node_scores: Tensor, edge_scores: Tensor | None) -> Tensor:
        """Return each edge's score, from the part that its two ends give and its own."""
        if edge_scores is not None and self.edge_term == "inside":
            node_scores, edge_scores = node_scores + edge_scores, None
        scores: Tensor = self.leaky_relu(node_scores)
        return scores if edge_scores is None else scores + edge_scores

    def forward(
        self,
        z: Tensor,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        *,
        prepared: Map | None = None,
    ) -> Tensor:
        """Return the attended messages, (N, dim). A node that no edge enters gets none.

        `z` is (N, dim), `edge_index` is (2, E) and `edge_attr` is (E, edge_dim).
        """
        if prepared is None:
            prepared = self.prepare(z, edge_index, edge_attr)
        return prepared(z)


def _is_plain_leaky_relu(module: nn.Module) -> bool:
    """Return whether `Adjacency.attend` can stand in for this module."""
    return (
        type(module) is nn.LeakyReLU and runs_as_written(module) and 0 <= module.negative_slope <= 1
    )


def _xavier_linear(in_dim: int, out_dim: int) -> nn.Linear:
    """Return a Linear with no bias and Xavier-uniform weights."""
    linear = nn.Linear(in_dim, out_dim, bias=False)
    nn.init.xavier_uniform_(linear.weight)
    return linear


def _block_diagonal(vectors: Tensor) -> Tensor:
    """Return the block-diagonal matrix, (H, H c), whose blocks are the rows of `vectors`, (H, c).

    One product with it takes every head's inner product.
    """
    eye = torch.eye(len(vectors), dtype=vectors.dtype, device=vectors.device)
    return (eye[:, :, None] * vectors).flatten(1)

"""Which rows of a state belong to which graph, and whether `edge_index` and `batch` agree."""

from collections.abc import Callable

import torch
from torch import Tensor

from .sparse import Adjacency, EdgeMean


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def count_rows(module: object, z: Tensor) -> int:
    """Return N for a state of shape (N, d), the only layout in which rows are nodes.

    Any other shape raises a ValueError that names the class of `module`.
    """
    if z.ndim != 2:
        raise ValueError(
            f"{type(module).__name__} needs a state of shape (nodes, features), "
            f"not {tuple(z.shape)}"
        )
    return len(z)


def check_edges(edge_index: Tensor, nodes: int) -> None:
    """Raise ValueError unless `edge_index` is int64, (2, E), with entries in [0, nodes)."""
    if not isinstance(edge_index, Tensor) or edge_index.dtype != torch.int64:
        raise ValueError(f"edge_index must be an int64 tensor, not {_describe(edge_index)}")
    if edge_index.ndim != 2 or len(edge_index) != 2:
        hint = "; transpose it" if edge_index.shape[1:] == (2,) else ""
        raise ValueError(
            f"edge_index must have shape (2, edges), not {tuple(edge_index.shape)}{hint}"
        )
    if edge_index.numel():
        for node in map(int, edge_index.aminmax()):
            if not 0 <= node < nodes:
                raise ValueError(
                    f"edge_index names node {node}, but there are {nodes} nodes, numbered from 0"
                )


def check_batch(batch: Tensor, nodes: int) -> None:
    """Raise ValueError unless `batch` holds one int64 graph id for each node."""
    if not isinstance(batch, Tensor) or batch.dtype != torch.int64 or batch.shape != (nodes,):
        raise ValueError(
            f"batch must be an int64 tensor of shape ({nodes},), a graph id for each node, "
            f"not {_describe(batch)}"
        )


def check_separate(edge_index: Tensor, batch: Tensor) -> None:
    """Raise ValueError if an edge joins two graphs of `batch`."""
    check_edges(edge_index, len(batch))
    source, target = batch[edge_index]
    if not torch.equal(source, target):
        edge = int((source != target).nonzero()[0])
        start, end = edge_index[:, edge].tolist()
        raise ValueError(
            f"edge {edge} ({start} -> {end}) joins two graphs of batch, {int(source[edge])} and "
            f"{int(target[edge])}; offset each graph's edge_index by the nodes before it"
        )


class Graphs:
    """The graphs among the rows of a state, for pooling over each and for spreading back.

    Args:
        z: A state, (N, d). Only its shape, dtype and device are used.
        batch: A graph id for each row, (N,), in any order. `None` means one graph. Pooled results
            have a row for each graph, in ascending order of id.
    """

    def __init__(self, z: Tensor, batch: Tensor | None) -> None:
        rows = torch.arange(len(z), device=z.device)
        if batch is None:
            batch = torch.zeros_like(rows)
        check_batch(batch, len(z))
        # `ids` numbers the graphs from 0 without gaps, and `sizes` counts each one's rows.
        _, self.ids, self.sizes = batch.unique(return_inverse=True, return_counts=True)
        self._members = Adjacency(rows, self.ids, len(z), len(self.sizes), width=z.shape[-1])
        self._mean = EdgeMean(self._members, z.dtype)

    def mean(self, values: Tensor) -> Tensor:
        """Return each graph's mean row, (graphs, d), for `values` of shape (N, d)."""
        return self._mean(values)

    def sum(self, values: Tensor) -> Tensor:
        """Return each graph's sum of rows, (graphs, d), for `values` of shape (N, d)."""
        return self._members.sum(values, values.new_ones(len(values)))

    def max(self, values: Tensor) -> Tensor:
        """Return each graph's column-wise maximum, (graphs, d), for `values` of shape (N, d)."""
        lowest = values.new_full((len(self.sizes), values.shape[1]), -torch.inf)
        return lowest.scatter_reduce(0, self.ids[:, None].expand_as(values), values, "amax")

    def spread(self, values: Tensor) -> Tensor:
        """Return for each node its graph's row of `values`: (graphs, d) becomes (N, d)."""
        if len(self.sizes) == 1:
            return values.expand(len(self.ids), -1).contiguous()
        return values.index_select(0, self.ids)

    def blockwise(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Return a map of (N, a) to (N, b) that applies `function` to each graph.

        `function` maps (graphs, n, a) to (graphs, n, b). It is called once for each size n of
        graph, so nothing is padded.
        """
        # Sorted by the size of their graph and then by its id, the rows form one block a size.
        order = (self.sizes[self.ids] * len(self.sizes) + self.ids).argsort(stable=True)
        original_order = order.argsort()
        sizes, counts = self.sizes.unique(return_counts=True)
        # Inside a torch.func transform, torch 2.6 refuses `tolist`.
        lengths = [int(length) for length in sizes * counts]
        shapes = [(-1, int(size)) for size in sizes]
        if not shapes:
            # There are no rows. `function` still runs, as it decides the width of the result.
            return lambda values: function(values[:, None]).flatten(0, 1)

        def lifted(values: Tensor) -> Tensor:
            blocks = zip(values.index_select(0, order).split(lengths), shapes, strict=True)
            results = [function(rows.unflatten(0, shape)).flatten(0, 1) for rows, shape in blocks]
            return torch.cat(results).index_select(0, original_order)

        return lifted

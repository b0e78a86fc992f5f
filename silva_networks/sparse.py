"""Weighted sums over a graph's edges, under every kind of automatic differentiation.

torch's own sparse products have no `torch.func` rules. This one runs on the `embedding_bag`
kernel, which is a CSR product that never forms a tensor with a row for each edge.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

# Messages of up to this many elements stay in cache, where gather and scatter cost less than
# sorting the edges and entering a custom Function.
_CACHED = 2**17


class _Rows(NamedTuple):
    """The edges in CSR order: `order` sorts them by `ends`, and `columns` are their other ends."""

    ends: Tensor
    order: Tensor
    columns: Tensor
    offsets: Tensor


def _compress(ends: Tensor, others: Tensor, count: int) -> _Rows:
    order = ends.argsort(stable=True)
    degrees = ends.bincount(minlength=count)
    return _Rows(ends, order, others.index_select(0, order), degrees.cumsum(0) - degrees)


class Adjacency:
    """Edges source[e] -> target[e], prepared for many products with values of `width` columns."""

    def __init__(
        self, source: Tensor, target: Tensor, sources: int, targets: int, *, width: int
    ) -> None:
        self.source, self.target, self.targets = source, target, targets
        self._compressed = None
        if len(source) * width > _CACHED:
            self._compressed = (
                _compress(target, source, targets),
                _compress(source, target, sources),
            )

    def shares(self, dtype: torch.dtype) -> Tensor:
        """1 / (in-degree of the target) for each edge: the weights that make `sum` a mean."""
        return self.target.bincount()[self.target].to(_accumulator(dtype)).reciprocal()

    def sum(self, values: Tensor, weights: Tensor) -> Tensor:
        """out[i] = sum of weights[e] * values[source[e]] over the edges e into i; (targets, d)."""
        dtype = _accumulator(values.dtype)
        wide, weights = values.to(dtype), weights.to(dtype)
        if self._compressed:
            total = _product(wide, weights, *self._compressed)
        else:
            messages = wide.index_select(0, self.source) * weights[:, None]
            total = wide.new_zeros(self.targets, wide.shape[1]).index_add(0, self.target, messages)
        return total.to(values.dtype)

    def softmax(self, scores: Tensor) -> Tensor:
        """The softmax of one score an edge, over the edges that share a target."""
        scores = scores.to(_accumulator(scores.dtype))
        lowest = scores.new_full((self.targets,), -torch.inf)
        peaks = lowest.scatter_reduce(0, self.target, scores.detach(), "amax")
        weights = (scores - peaks.index_select(0, self.target)).exp()
        totals = scores.new_zeros(self.targets).index_add(0, self.target, weights)
        return weights / totals.index_select(0, self.target)


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    # A half-precision sum stops growing after a few hundred terms.
    return torch.promote_types(dtype, torch.float32)


def _edge_dots(left: Tensor, rows: Tensor, right: Tensor, columns: Tensor) -> Tensor:
    """<left[rows[e]], right[columns[e]]> for each edge, a cache-sized piece at a time."""
    step = max(1, _CACHED // left.shape[1])
    ones = left.new_ones(left.shape[1])
    pieces = zip(rows.split(step), columns.split(step), strict=True)
    return torch.cat(
        [(left.index_select(0, i) * right.index_select(0, j)) @ ones for i, j in pieces]
    )


class _Product(torch.autograd.Function):
    """A @ values for the sparse A that `weights` fills. Its derivatives are again such products."""

    @staticmethod
    def forward(values: Tensor, weights: Tensor, into: _Rows, out_of: _Rows) -> Tensor:
        # Detached, because the kernel otherwise also prepares a backward pass of its own.
        return embedding_bag(
            into.columns,
            values.detach().contiguous(),
            into.offsets,
            mode="sum",
            per_sample_weights=weights.detach().index_select(0, into.order),
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, weights, ctx.into, ctx.out_of = inputs
        ctx.save_for_backward(values if weights.requires_grad else None, weights)
        ctx.save_for_forward(values, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, weights = ctx.saved_tensors
        to_values = to_weights = None
        if ctx.needs_input_grad[0]:
            to_values = _product(grad, weights, ctx.out_of, ctx.into)
        if ctx.needs_input_grad[1]:
            to_weights = _edge_dots(grad.contiguous(), ctx.into.ends, values, ctx.out_of.ends)
        return to_values, to_weights, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        values, weights = ctx.saved_tensors
        edges = ctx.into, ctx.out_of
        return _product(tangents[0], weights, *edges) + _product(values, tangents[1], *edges)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        values, weights = (
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(args[:2], in_dims[:2], strict=True)
        )
        pairs = zip(values, weights, strict=True)
        return torch.stack([_product(*pair, *args[2:]) for pair in pairs]), 0


_product: Callable[..., Tensor] = _Product.apply

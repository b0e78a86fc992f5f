"""Weighted sums over a graph's edges, under every kind of automatic differentiation.

torch's own sparse products have no `torch.func` rules. This one runs on the `embedding_bag`
kernel, which is a CSR product that never forms a tensor with a row for each edge.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, leaky_relu

from . import tolerances
from .stages import Stage


class _CompressedRows(NamedTuple):
    """Edges in compressed sparse row (CSR) form, grouped by one of their two ends.

    `ends` (E,) is that end of each edge, in the given order, and `order` (E,) sorts the edges by
    it. `columns` (E,) is the other end of each sorted edge. `offsets` (nodes,) is where each node's
    edges begin. `weights` (E,) are those of the sorted edges, if every product has the same.
    """

    ends: Tensor
    order: Tensor
    columns: Tensor
    offsets: Tensor
    weights: Tensor | None = None


def _compress(ends: Tensor, others: Tensor, count: int) -> _CompressedRows:
    """Return the edges grouped by `ends`, which index `count` nodes. `others` is the far end."""
    # Sorting takes as many passes as the keys have bytes.
    keys = ends.int() if count <= torch.iinfo(torch.int32).max else ends
    order = keys.argsort(stable=True)
    degrees = ends.bincount(minlength=count)
    return _CompressedRows(ends, order, others.index_select(0, order), degrees.cumsum(0) - degrees)


class Adjacency:
    """The edges source[e] -> target[e], prepared once for many weighted sums.

    Args:
        source, target: The two ends of each edge, int64 of shape (E,).
        sources, targets: How many nodes each of the two indexes.
        width: The columns of the values to be summed. It only chooses the quicker kernel.
    """

    def __init__(
        self, source: Tensor, target: Tensor, sources: int, targets: int, *, width: int
    ) -> None:
        self.source, self.target, self.sources, self.targets = source, target, sources, targets
        self.compressed = None
        if len(source) * width > tolerances.CACHED_MESSAGE_ELEMENTS:
            self.compressed = (
                _compress(target, source, targets),
                _compress(source, target, sources),
            )

    def sum(self, values: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of the values that reach each target, (targets, d).

        out[i] = sum of weights[e] * values[source[e]] over the edges e into i, for `values` of
        shape (sources, d) and `weights` of shape (E,).
        """
        dtype = _accumulator_dtype(values.dtype)
        promoted, weights = values.to(dtype), weights.to(dtype)
        if self.compressed:
            total = _sparse_product(promoted, weights, *self.compressed)
        else:
            total = _scattered(promoted, weights, self.source, self.target, self.targets)
        return total.to(values.dtype)

    def attend(self, values: Tensor, sending: Tensor, receiving: Tensor, slope: float) -> Tensor:
        """Return the `sum` of `values` under the `softmax` of a score for each edge j -> i.

        The score is LeakyReLU(sending[j] + receiving[i]), with a `slope` from 0 to 1 below zero.
        """
        scores = sending.index_select(0, self.source) + receiving.index_select(0, self.target)
        weights = self.softmax(leaky_relu(scores, slope))
        if not (self.compressed and values.dtype == weights.dtype and torch.is_grad_enabled()):
            return self.sum(values, weights)
        slopes = scores.detach().sign().clamp(min=slope)
        return _attention_product(values, weights, sending, receiving, slopes, *self.compressed)

    def softmax(self, scores: Tensor) -> Tensor:
        """Return the softmax of `scores`, (E,), among the edges that share a target."""
        scores = scores.to(_accumulator_dtype(scores.dtype))
        # Each target's largest score is subtracted, so that exp cannot overflow.
        lowest = scores.new_full((self.targets,), -torch.inf)
        peaks = lowest.scatter_reduce(0, self.target, scores.detach(), "amax")
        weights = (scores - peaks.index_select(0, self.target)).exp()
        totals = scores.new_zeros(self.targets).scatter_add(0, self.target, weights)
        return weights / totals.index_select(0, self.target)


class EdgeMean(Stage):
    """The map from values of `dtype` to the mean of those that reach each target of `edges`."""

    def __init__(self, edges: Adjacency, dtype: torch.dtype) -> None:
        self._edges = edges
        weights = edges.target.bincount().to(_accumulator_dtype(dtype)).reciprocal()
        self._weights = weights.index_select(0, edges.target)
        self._compressed = [
            each._replace(weights=self._weights.index_select(0, each.order))
            for each in edges.compressed or ()
        ]

    def __call__(self, x: Tensor) -> Tensor:
        weights = self._weights
        if not self._compressed or _accumulator_dtype(x.dtype) != weights.dtype:
            return self._edges.sum(x, weights)
        return _sparse_product(x.to(weights.dtype), weights, *self._compressed).to(x.dtype)

    def record(self, x: Tensor, tape: list[Tensor]) -> Tensor:
        if not self._compressed:
            # These are views of the user's tensor. On the tape, a change to it is noticed.
            tape += (self._edges.source, self._edges.target)
        return self(x)

    def pull(self, grad: Tensor, tape: list[Tensor], kept: list[Tensor]) -> Tensor:
        if self._compressed:
            return _sparse_product(grad, self._weights, *reversed(self._compressed))
        target, source = tape.pop(), tape.pop()
        return _scattered(grad, self._weights, target, source, self._edges.sources)


def _scattered(
    values: Tensor, weights: Tensor, source: Tensor, target: Tensor, targets: int
) -> Tensor:
    """Return `Adjacency.sum` by way of a message for each edge."""
    messages = values.index_select(0, source) * weights[:, None]
    return values.new_zeros(targets, values.shape[1]).index_add(0, target, messages)


def _accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to sum values of `dtype`: float32 at least."""
    # A half-precision sum stops growing after a few hundred terms.
    return torch.promote_types(dtype, torch.float32)


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    """Return each row's inner product. A product with ones is quicker than a sum of short rows."""
    return (left * right) @ left.new_ones(left.shape[1])


def _edge_dots(left: Tensor, rows: Tensor, right: Tensor, columns: Tensor) -> Tensor:
    """Return <left[rows[e]], right[columns[e]]> for each edge, (E,), in cache-sized pieces."""
    step = max(1, tolerances.CACHED_MESSAGE_ELEMENTS // left.shape[1])
    pieces = zip(rows.split(step), columns.split(step), strict=True)
    return torch.cat(
        [_row_dots(left.index_select(0, i), right.index_select(0, j)) for i, j in pieces]
    )


def _batch_first(tensor: Tensor, batch_axis: int | None, batch_size: int) -> Tensor:
    """Return `tensor` with vmap's batch axis in front, repeating it if it has no such axis."""
    if batch_axis is None:
        return tensor.expand(batch_size, *tensor.shape)
    return tensor.movedim(batch_axis, 0)


def _product_tangent(ctx: Any, d_values: Tensor, d_weights: Tensor) -> Tensor:
    """Return the change of A @ values, for a context whose first saved tensors are those two."""
    values, weights, *_ = ctx.saved_tensors
    by_values = _sparse_product(d_values, weights, ctx.into, ctx.out_of)
    if ctx.into.weights is not None:
        return by_values
    return by_values + _sparse_product(values, d_weights, ctx.into, ctx.out_of)


class _SparseProduct(torch.autograd.Function):
    """A @ values, for the sparse matrix A that has `weights` at the edges.

    `into` groups the edges by target and `out_of` by source, so swapping them transposes A. The
    derivatives are again such products, and can be differentiated in turn.
    """

    @staticmethod
    def forward(
        values: Tensor, weights: Tensor, into: _CompressedRows, out_of: _CompressedRows
    ) -> Tensor:
        in_order = into.weights
        if in_order is None:
            in_order = weights.detach().index_select(0, into.order)
        # Detached, because the kernel otherwise also prepares a backward pass of its own.
        return embedding_bag(
            into.columns,
            values.detach().contiguous(),
            into.offsets,
            mode="sum",
            per_sample_weights=in_order,
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, weights, ctx.into, ctx.out_of = inputs
        # Only the weights' gradient needs the values.
        ctx.save_for_backward(values if weights.requires_grad else None, weights)
        ctx.save_for_forward(values, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, weights = ctx.saved_tensors
        to_values = to_weights = None
        if ctx.needs_input_grad[0]:
            to_values = _sparse_product(grad, weights, ctx.out_of, ctx.into)
        if ctx.needs_input_grad[1]:
            to_weights = _edge_dots(grad.contiguous(), ctx.into.ends, values, ctx.out_of.ends)
        return to_values, to_weights, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _product_tangent(ctx, *tangents[:2])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        values, weights, into, out_of = args
        values = _batch_first(values, in_dims[0], info.batch_size)
        weights = _batch_first(weights, in_dims[1], info.batch_size)
        pairs = zip(values, weights, strict=True)
        return torch.stack([_sparse_product(*pair, into, out_of) for pair in pairs]), 0


_sparse_product: Callable[..., Tensor] = _SparseProduct.apply


class _AttentionProduct(torch.autograd.Function):
    """A @ values, whose gradient goes to the nodes' scores without passing through the weights.

    A gradient for each weight takes an inner product for each edge, and several sparse products
    cost less than that. With g the gradient of the result o, and b = weights * slopes:

        to sending_j:    sum_i b_ij (<g_i, values_j> - <g_i, o_i>)
        to receiving_i:  sum_j b_ij (<g_i, values_j> - <g_i, o_i>)

    `weights` must be the softmax that the scores give. Through them come all other derivatives.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        values: Tensor,
        weights: Tensor,
        sending: Tensor,
        receiving: Tensor,
        slopes: Tensor,
        into: _CompressedRows,
        out_of: _CompressedRows,
    ) -> Tensor:
        return _sparse_product(values, weights, into, out_of)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, weights, _, _, slopes, ctx.into, ctx.out_of = inputs
        ctx.save_for_backward(values, weights, slopes, output)
        ctx.save_for_forward(values, weights, slopes, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, weights, slopes, output = ctx.saved_tensors
        into, out_of, sloped = ctx.into, ctx.out_of, weights * slopes
        to_values = _sparse_product(grad, weights, out_of, into)
        centring = sloped * -_row_dots(grad, output).index_select(0, into.ends)
        to_sending = _row_dots(values, _sparse_product(grad, sloped, out_of, into))
        to_receiving = _row_dots(grad, _sparse_product(values, sloped, into, out_of))
        to_sending = to_sending.scatter_add(0, out_of.ends, centring)
        to_receiving = to_receiving.scatter_add(0, into.ends, centring)
        return to_values, None, to_sending, to_receiving, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _product_tangent(ctx, *tangents[:2])


_attention_product: Callable[..., Tensor] = _AttentionProduct.apply

"""How a state splits into independent samples."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from . import tolerances
from .precision import widened, widest_dtype


def row_norms(rows: Tensor) -> Tensor:
    """Return the 2-norms along the last axis, in the widest dtype, at any scale."""
    norms: Tensor
    if widest_dtype(rows) != torch.float64:
        return _rescaled_norms(rows)
    if not _is_large_float32(rows):
        norms = vector_norm(rows, dim=-1, dtype=torch.float64)
        return norms
    whole = rows.shape[-1] - rows.shape[-1] % tolerances.NORM_BLOCK
    blocks = rows[..., :whole].unflatten(
        -1, (whole // tolerances.NORM_BLOCK, tolerances.NORM_BLOCK)
    )
    parts = vector_norm(blocks, dim=-1), vector_norm(rows[..., whole:], dim=-1, keepdim=True)
    norms = vector_norm(torch.cat(parts, -1), dim=-1, dtype=torch.float64)
    extreme = ~_is_ordinary(norms.square())
    if extreme.any():
        norms[extreme] = vector_norm(rows[extreme], dim=-1, dtype=torch.float64)
    return norms


def _rescaled_norms(rows: Tensor) -> Tensor:
    """Return `row_norms` in float32, in which unscaled squares could overflow or vanish."""
    largest = nn.functional.pad(rows.detach().abs(), (0, 1)).amax(-1, keepdim=True).float()
    scale = torch.where(largest.isfinite() & (largest > 0), largest, 1)
    norms: Tensor = vector_norm(rows / scale, dim=-1)
    return norms * scale.squeeze(-1)


def row_dots(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner products along the last axis, in the widest dtype."""
    if not (_is_large_float32(a) and _is_large_float32(b)):
        return (widened(a) * b).sum(-1)
    dots = widened((a * b).sum(-1))
    extreme = ~_is_ordinary(dots.abs())
    if extreme.any():
        dots[extreme] = (widened(a[extreme]) * b[extreme]).sum(-1)
    return dots


def _is_large_float32(rows: Tensor) -> bool:
    """Return whether to sum in float32 first, as a CPU would take longer to make a wide copy."""
    is_large = rows.numel() >= tolerances.COSTLY_WIDENING
    return is_large and rows.is_cpu and rows.dtype == torch.float32 and not rows.requires_grad


def _is_ordinary(sums: Tensor) -> Tensor:
    """Return which sums of float32 products cannot have overflowed, or lost to underflow."""
    return (sums > tolerances.SMALLEST_FLOAT32_SUM) & (sums < math.inf)


class Samples(ABC):
    """A two-way map between a state and a (count, width) matrix with a row for each sample.

    Attributes:
        shape: The state's shape.
        count: The number of samples.
        width: The number of elements in the largest sample.
    """

    shape: torch.Size
    count: int
    width: int

    @abstractmethod
    def split(self, state: Tensor) -> Tensor:
        """Return the state as (count, width); samples smaller than `width` end in zeros."""

    @abstractmethod
    def join(self, rows: Tensor) -> Tensor:
        """Return the state that `split` turns into these rows."""

    @abstractmethod
    def spread(self, values: Tensor) -> Tensor:
        """Return `values`, one a sample, shaped to broadcast against the state."""

    @property
    @abstractmethod
    def sizes(self) -> Tensor:
        """The number of elements in each sample, (count,) on the CPU."""

    def norms(self, state: Tensor) -> Tensor:
        """Return each sample's 2-norm, (count,) in the device's widest dtype."""
        return row_norms(self.split(state))

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        """Return each sample's inner product, (count,) in the device's widest dtype."""
        return row_dots(self.split(a), self.split(b))

    @property
    def lopsided(self) -> bool:
        """Whether `split` would be mostly padding, as for one huge graph among small ones."""
        affordable = tolerances.PADDING_FACTOR * self.shape.numel() + tolerances.FREE_PADDING
        return self.count * self.width > affordable

    def take(self, index: Tensor) -> "Samples":
        """Return the layout of the samples in `index`. Its `join` fills the others with zeros."""
        return Chosen(self, index)


class Leading(Samples):
    """The first `batch_dims` axes index the samples; with none, the state is one sample."""

    def __init__(self, shape: torch.Size, batch_dims: int) -> None:
        if not 0 <= batch_dims <= len(shape):
            raise ValueError(f"batch_dims={batch_dims} does not fit a state of {tuple(shape)}")
        self.shape, self.batch_dims = shape, batch_dims
        self.count, self.width = math.prod(shape[:batch_dims]), math.prod(shape[batch_dims:])
        self._is_matrix = batch_dims == 1 and len(shape) == 2

    def split(self, state: Tensor) -> Tensor:
        return state if self._is_matrix else state.reshape(self.count, self.width)

    def join(self, rows: Tensor) -> Tensor:
        return rows if self._is_matrix else rows.reshape(self.shape)

    def spread(self, values: Tensor) -> Tensor:
        trailing = (1,) * (len(self.shape) - self.batch_dims)
        return values.reshape((*self.shape[: self.batch_dims], *trailing))

    @property
    def sizes(self) -> Tensor:
        return torch.full((self.count,), self.width, device="cpu")


class Grouped(Samples):
    """Slices along `axis` that share an id form a sample, as the nodes of one graph do.

    Samples are in ascending order of id. Ids need not be sorted or consecutive.

    Attributes:
        ids: Each slice's sample, renumbered from 0, (shape[axis],).
    """

    def __init__(self, shape: torch.Size, ids: Tensor, axis: int = 0) -> None:
        self.ids: Tensor
        self._lengths: Tensor
        _, self.ids, self._lengths = ids.unique(return_inverse=True, return_counts=True)
        self.shape, self.axis, self.count = shape, axis, len(self._lengths)
        self._slice_shape = shape[:axis] + shape[axis + 1 :]
        self._longest = int(self._lengths.max()) if self.count else 0
        self.width = self._longest * math.prod(self._slice_shape)

    @cached_property
    def _positions(self) -> Tensor:
        """Each slice's place among the slices of its own sample."""
        order = self.ids.argsort(stable=True)
        starts = self._lengths.cumsum(0) - self._lengths
        ranks = torch.arange(len(order), device=order.device) - starts[self.ids[order]]
        return torch.empty_like(order).index_copy_(0, order, ranks)

    @cached_property
    def _slots(self) -> Tensor:
        """Each slice's place once every sample is padded to the longest."""
        return self.ids * self._longest + self._positions

    def split(self, state: Tensor) -> Tensor:
        padded = state.new_zeros(self.count * self._longest, *self._slice_shape)
        padded.index_copy_(0, self._slots, state.movedim(self.axis, 0))
        return padded.view(self.count, self.width)

    def join(self, rows: Tensor) -> Tensor:
        slices = rows.reshape(self.count * self._longest, *self._slice_shape)
        return slices.index_select(0, self._slots).movedim(0, self.axis).contiguous()

    def spread(self, values: Tensor) -> Tensor:
        return values[self.ids].view([-1 if a == self.axis else 1 for a in range(len(self.shape))])

    @property
    def sizes(self) -> Tensor:
        return self._lengths.cpu() * math.prod(self._slice_shape)

    def norms(self, state: Tensor) -> Tensor:
        return self._sum_by_sample(row_norms(self._slices(state)).square()).sqrt()

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        return self._sum_by_sample(row_dots(self._slices(a), self._slices(b)))

    def _slices(self, state: Tensor) -> Tensor:
        """Return the state as a matrix with a row for each slice."""
        return state.movedim(self.axis, 0).reshape(len(self.ids), math.prod(self._slice_shape))

    def _sum_by_sample(self, values: Tensor) -> Tensor:
        """Return each sample's sum of `values`, which has one entry a slice."""
        return values.new_zeros(self.count).index_add_(0, self.ids, values)


class Chosen(Samples):
    """Some samples of another layout, padded only to the largest of them."""

    def __init__(self, whole: Samples, index: Tensor) -> None:
        self._whole, self._index = whole, index
        self.shape, self.count = whole.shape, len(index)
        self.width = int(self.sizes.max())
        rank = torch.full((whole.count,), -1, device=index.device)
        rank[index] = torch.arange(self.count, device=index.device)
        owners = whole.spread(rank).expand(self.shape).flatten()
        elements = (owners >= 0).nonzero().flatten()
        self._elements = elements[owners[elements].argsort(stable=True)]
        sizes = self.sizes.to(index.device)
        self._filled = torch.arange(self.width, device=index.device) < sizes[:, None]

    def split(self, state: Tensor) -> Tensor:
        rows = state.new_zeros(self.count, self.width)
        return rows.masked_scatter_(self._filled, state.flatten()[self._elements])

    def join(self, rows: Tensor) -> Tensor:
        state = rows.new_zeros(self.shape.numel())
        return state.index_copy_(0, self._elements, rows[self._filled]).view(self.shape)

    def spread(self, values: Tensor) -> Tensor:
        every = values.new_zeros(self._whole.count).index_copy_(0, self._index, values)
        return self._whole.spread(every)

    @property
    def sizes(self) -> Tensor:
        return self._whole.sizes[self._index.cpu()]

"""Where a tensor's elements lie in its storage."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    """A tensor without its values. A sparse one has no `stride`."""

    shape: tuple[int, ...]
    stride: tuple[int, ...] | None
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        """The number of distinct elements, which broadcasting does not add to."""
        if self.stride is None:
            return math.prod(self.shape)
        return math.prod(
            n for n, step in zip(self.shape, self.stride, strict=True) if step or not n
        )

    @property
    def extent(self) -> int:
        """The number of places in the storage from its first element to its last."""
        if self.stride is None or not self.elements:
            return self.elements
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))

    @property
    def overlaps(self) -> bool:
        """Whether some element appears twice, as in an expanded tensor or a sliding window."""
        return math.prod(self.shape) > min(self.elements, self.extent)

    @property
    def is_inexact(self) -> bool:
        """Whether it is dense, and real or complex, as a part of a state must be."""
        return self.stride is not None and (self.dtype.is_floating_point or self.dtype.is_complex)

    def covers(self, other: "Geometry") -> bool:
        """Return whether it has the elements of `other`, given that both start at one place."""
        return (self.elements, self.extent) == (other.elements, other.extent)


class Placed(NamedTuple):
    """A tensor, and the offset of its first element within the value that it stands for."""

    tensor: Tensor
    offset: int = 0

    def view(self, geometry: Geometry, offset: int) -> Tensor:
        """Return the elements of the value that lie at `offset` with this geometry."""
        tensor = self.tensor
        if geometry.stride is None:
            return tensor
        if (offset, tensor.shape, tensor.stride()) == (self.offset, *geometry[:2]):
            return tensor
        if offset == self.offset and _is_reshaped(tensor, geometry):
            return tensor.view(geometry.shape)  # The gradient of `as_strided` would take a copy.
        start = int(tensor.storage_offset()) + offset - self.offset
        return tensor.as_strided(geometry.shape, geometry.stride, start)


def _is_reshaped(tensor: Tensor, geometry: Geometry) -> bool:
    """Return whether a geometry has all of a contiguous tensor's elements, in the same order."""
    shape = geometry.shape
    if not tensor.is_contiguous() or math.prod(shape) != tensor.numel():
        return False
    return geometry.stride == tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def has_storage(tensor: Tensor) -> bool:
    """Return whether a tensor's values are those of its storage: it is not sparse or a wrapper."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.layout is torch.strided and not tensor.is_nested


def geometry_of(tensor: Tensor) -> Geometry:
    """Return a tensor's geometry."""
    if has_storage(tensor):
        return Geometry(tuple(tensor.shape), tensor.stride(), tensor.dtype)
    return Geometry(() if tensor.is_nested else tuple(tensor.shape), None, tensor.dtype)


def laid_out(tensor: Tensor, geometry: Geometry) -> Tensor:
    """Return a differentiable copy of a tensor, in a storage of its own with this geometry."""
    if geometry.stride is None:
        return tensor.clone()
    return tensor.new_empty_strided(geometry.shape, geometry.stride).copy_(tensor)

"""Any state (a tensor, a complex one, a tuple or list) as one real tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from silva_networks.samples import Grouped, Leading, Samples


class Packing:
    """A lone real tensor packs as itself; anything else as the concatenation of its parts."""

    def __init__(self, state: Any) -> None:
        parts, self._structure = tree_flatten(state)
        if not parts or not all(isinstance(p, Tensor) and is_inexact(p) for p in parts):
            raise TypeError("a state must be floating-point tensors, alone or in a tuple or list")
        self.shapes = [part.shape for part in parts]
        self._dtypes = [part.dtype for part in parts]
        self._real_shapes = [_real(part).shape for part in parts]
        self._device = parts[0].device
        self.native = len(parts) == 1 and not parts[0].is_complex()
        total = sum(shape.numel() for shape in self._real_shapes)
        self.shape = self.shapes[0] if self.native else torch.Size([total])

    def pack(self, state: Any) -> Tensor:
        parts: list[Tensor] = [state] if isinstance(state, Tensor) else tree_leaves(state)
        if [part.shape for part in parts] != self.shapes:
            shapes = [
                [tuple(shape) for shape in s] for s in ([p.shape for p in parts], self.shapes)
            ]
            raise ValueError(f"f returned the shapes {shapes[0]} for a state of {shapes[1]}")
        return parts[0] if self.native else torch.cat([_real(p).flatten() for p in parts])

    def unpack(self, z: Tensor) -> Any:
        if self.native:
            return tree_unflatten([z], self._structure)
        pieces = z.split([shape.numel() for shape in self._real_shapes])
        parts = [
            torch.complex(*piece.view(shape).unbind(-1)).to(dtype)
            if dtype.is_complex
            else piece.view(shape).to(dtype, copy=True)
            for piece, shape, dtype in zip(pieces, self._real_shapes, self._dtypes, strict=True)
        ]
        return tree_unflatten(parts, self._structure)

    def axes(self, length: int) -> list[int]:
        """The axes that have this length in every part."""
        common = min(len(shape) for shape in self.shapes)
        return [a for a in range(common) if all(shape[a] == length for shape in self.shapes)]

    def leading(self, batch_dims: int) -> Samples:
        """Samples along the leading axes. Parts can share only their first."""
        if self.native or batch_dims == 0:
            return Leading(self.shape, batch_dims)
        if batch_dims != 1 or 0 not in self.axes(self.shapes[0][0]):
            raise ValueError(f"batch_dims={batch_dims} does not fit a state in several parts")
        return self.along(0)

    def along(self, axis: int, ids: Tensor | None = None) -> Samples:
        """Samples along one axis of every part: each slice, or the slices that share an id."""
        if self.native and axis == 0 and ids is None:
            return Leading(self.shape, 1)
        ids = torch.arange(self.shapes[0][axis], device=self._device) if ids is None else ids
        if self.native:
            return Grouped(self.shape, ids, axis)
        owners = [
            ids.view([-1 if a == axis else 1 for a in range(len(shape))]).expand(shape).flatten()
            for shape in self._real_shapes
        ]
        return Grouped(self.shape, torch.cat(owners))


def is_inexact(tensor: Tensor) -> bool:
    """Whether a tensor could be a state: dense, and real or complex."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return inexact and tensor.layout == torch.strided and not tensor.is_nested


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

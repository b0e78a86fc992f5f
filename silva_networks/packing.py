"""Any state (a tensor, a complex one, a tuple or a list) as one real tensor, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .results import kept
from .samples import Grouped, Leading, Samples


class Packing:
    """A two-way map between states that are laid out like `state`, and one real tensor.

    The parts are flattened and concatenated. A complex entry becomes two real ones.

    Args:
        state: A floating-point or complex tensor, or any nest of tuples, lists and dicts of them.
        batch_dims: How many leading axes, shared by all the parts, the packed tensor keeps: its
            shape is then (*batch, total width). With None, a lone real tensor packs as itself,
            and anything else as a vector.

    Attributes:
        shapes: The shape of each part.
        shape: The shape of the packed tensor.
        native: Whether the state is a lone real tensor that packs as itself.
    """

    def __init__(self, state: Any, batch_dims: int | None = None) -> None:
        parts, self._structure = tree_flatten(state)
        if not parts or not all(isinstance(p, Tensor) and is_inexact(p) for p in parts):
            raise TypeError("a state must be floating-point tensors, alone or in a tuple or list")
        self.shapes: list[torch.Size] = [part.shape for part in parts]
        self.native = batch_dims is None and len(parts) == 1 and not parts[0].is_complex()
        kept = parts[0].ndim if self.native else batch_dims or 0
        self._batch = self.shapes[0][:kept]
        if any(len(shape) < kept or shape[:kept] != self._batch for shape in self.shapes):
            raise ValueError(
                f"shapes {_as_tuples(self.shapes)} do not share {kept} leading batch axes"
            )
        self._dtypes = [part.dtype for part in parts]
        self._device = parts[0].device
        self._real_shapes = [as_real(part).shape for part in parts]
        self._widths = [shape[kept:].numel() for shape in self._real_shapes]
        self._flat_shapes = [(*self._batch, width) for width in self._widths]
        self.shape = self._batch if self.native else torch.Size([*self._batch, sum(self._widths)])

    def pack(self, state: Any) -> Tensor:
        """Return a state as one tensor of `shape`. Its parts must have `shapes`."""
        return self.pack_parts([state] if isinstance(state, Tensor) else tree_leaves(state))

    def pack_result(self, state: Any) -> Tensor:
        """Return what `pack` does, for a result of f, which f's next call may overwrite."""
        z = self.pack(state)
        return kept(z) if self.native else z

    def unpack(self, z: Tensor) -> Any:
        """Return the state that packs to z. Unless it is native, it shares no memory with z."""
        return tree_unflatten(self.unpack_parts(z, copy=True), self._structure)

    def pack_parts(self, parts: Sequence[Tensor]) -> Tensor:
        """Return what `pack` does, for a flat sequence of the state's tensors."""
        shapes = [part.shape for part in parts]
        if shapes != self.shapes:
            raise self.mismatch(str(_as_tuples(shapes)))
        if self.native:
            return parts[0]
        sized = zip(parts, self._flat_shapes, strict=True)
        return torch.cat([as_real(part).reshape(*shape) for part, shape in sized], dim=-1)

    def unpack_parts(self, z: Tensor, *, copy: bool = False) -> list[Tensor]:
        """Return the state's tensors as a flat list. Without `copy`, they may be views of z."""
        if self.native:
            return [z]
        parts = []
        pieces = z.split_with_sizes(self._widths, dim=-1)
        for piece, shape, dtype in zip(pieces, self._real_shapes, self._dtypes, strict=True):
            if dtype.is_complex:
                parts.append(torch.complex(*piece.reshape(shape).unbind(-1)).to(dtype))
            else:
                parts.append(piece.reshape(shape).to(dtype, copy=copy))
        return parts

    def mismatch(self, returned: str) -> ValueError:
        """Return the error for a transition that gave `returned` in place of such a state."""
        return ValueError(
            f"the transition returned {returned} for a state of shapes {_as_tuples(self.shapes)}; "
            "a transition must keep the state's shape"
        )

    def axes(self, length: int) -> list[int]:
        """Return the axes that have this length in every part."""
        common = min(len(shape) for shape in self.shapes)
        return [a for a in range(common) if all(shape[a] == length for shape in self.shapes)]

    def leading(self, batch_dims: int) -> Samples:
        """Return the samples that the parts' first `batch_dims` axes index.

        Parts that were flattened to a vector can be told apart only along their first axis.
        """
        if self.native or 0 <= batch_dims <= len(self._batch):
            return Leading(self.shape, batch_dims)
        if batch_dims != 1 or 0 not in self.axes(self.shapes[0][0]):
            raise ValueError(f"batch_dims={batch_dims} does not fit a state in several parts")
        return self.along(0)

    def along(self, axis: int, ids: Tensor | None = None) -> Samples:
        """Return the samples along one axis of every part.

        Each slice is a sample. With `ids`, one integer a slice, the slices that share an id are.
        """
        kept = axis < len(self._batch)
        if kept and axis == 0 and ids is None:
            return Leading(self.shape, 1)
        if ids is None:
            ids = torch.arange(self.shapes[0][axis], device=self._device)
        if kept:
            return Grouped(self.shape, ids, axis)
        if self._batch:
            raise ValueError(f"axis {axis} is not one of the {len(self._batch)} batch axes")
        owners = [
            ids.view([-1 if a == axis else 1 for a in range(len(shape))]).expand(shape).flatten()
            for shape in self._real_shapes
        ]
        return Grouped(self.shape, torch.cat(owners))


def is_inexact(tensor: Tensor) -> bool:
    """Return whether a tensor could be a state: dense, and floating-point or complex."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return inexact and tensor.layout == torch.strided and not tensor.is_nested


def as_real(tensor: Tensor) -> Tensor:
    """Return a real tensor as it is, or a complex one with a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _as_tuples(shapes: Sequence[torch.Size]) -> list[tuple[int, ...]]:
    return [tuple(shape) for shape in shapes]

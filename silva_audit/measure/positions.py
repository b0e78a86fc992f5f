"""The pieces of a sample: its parts, and their tokens, nodes or pixels.

The parts are the tensors of a tuple, also where f concatenates them into one flat state. A position
is measured against its own size, but against no less than a tenth of a typical position's or a
hundredth of the largest. A part that goes to zero, such as a velocity, is left to the sample's
norm. A state that is mostly one constant is measured without that offset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from silva_networks.field import Map
from silva_networks.packing import Packing, as_real
from silva_networks.precision import widened, widest_dtype

from ..capture.layouts import Layout

Kind = Literal["token", "node", "pixel", "row", "position"]
_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate, torch.ops.aten.cat.default)


@dataclass(frozen=True, eq=False)
class Positions:
    """One part of a state, cut into positions that each hold a vector of features."""

    part: int
    feature_axis: int
    kind: Kind
    owners: Tensor
    """Each position's sample. It has the part's shape, without the axis of the features."""
    sample_axes: tuple[int, ...]
    """The axes of `owners` that only tell the samples apart."""

    def norms(self, parts: Sequence[Tensor]) -> Tensor:
        """Return each position's 2-norm in float64, shaped as `owners`. See `Pieces.parts_of`."""
        part = parts[self.part]
        # `vector_norm` is several times slower along any axis but the last.
        return part.to(widest_dtype(part), copy=True).square_().sum(self.feature_axis).sqrt_()

    def name(self, flat_index: int) -> str:
        """Return a position's place in its sample, as in "token 3" or "pixel (4, 7)"."""
        index = torch.unravel_index(torch.tensor(flat_index, device="cpu"), self.owners.shape)
        place = [int(i) for axis, i in enumerate(index) if axis not in self.sample_axes]
        return f"{self.kind} {place[0] if len(place) == 1 else tuple(place)}"


class Pieces:
    """Cuts packed states into their parts, and those into positions.

    Attributes:
        owners: For each part, the sample of each of its entries.
        positions: The ways to cut the parts. A part's likeliest way comes first, and a part that is
            one vector for each sample has none.
    """

    def __init__(self, packing: Packing, layout: Layout, like: Tensor, f: Map) -> None:
        self._layout = layout
        self._rows, self._shapes = _parts(packing, like, f)
        samples = torch.arange(layout.samples.count, device=like.device)
        self.owners = self.parts_of(layout.samples.spread(samples).expand(like.shape))
        self.positions = [
            self._positions(part, axis)
            for part, owners in enumerate(self.owners)
            for axis in self._feature_axes(owners)
        ]

    def parts_of(self, state: Tensor) -> list[Tensor]:
        """Return a packed tensor of any dtype in the shapes of the state's parts."""
        if self._shapes == [state.shape]:
            return [state]
        widths = [shape.numel() // self._rows for shape in self._shapes]
        pieces = state.reshape(self._rows, -1).split(widths, dim=1)
        return [piece.reshape(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def sums(self, values: Tensor, owners: Tensor) -> Tensor:
        """Return each sample's sum of `values`, whose samples are `owners`, in float64."""
        values = widened(values)
        # Along an axis that was only expanded, the sample stays the same.
        if within := [axis for axis in range(owners.ndim) if owners.stride(axis) == 0]:
            values = values.sum(within)
            owners = owners[tuple(0 if a in within else slice(None) for a in range(owners.ndim))]
        sums = values.new_zeros(self._layout.samples.count)
        return sums.index_add_(0, owners.flatten(), values.flatten())

    def maxima(self, values: Tensor, owners: Tensor) -> Tensor:
        """Return each sample's largest of `values`, which are not negative."""
        maxima = values.new_zeros(self._layout.samples.count)
        return maxima.scatter_reduce_(0, owners.flatten(), values.flatten(), "amax")

    def _feature_axes(self, owners: Tensor) -> list[int]:
        """Return the axes of a part that may hold the features, likeliest first."""
        shape, by_sample = owners.shape, _varying_axes(owners)
        within = [axis for axis, size in enumerate(shape) if axis not in by_sample and size > 1]
        is_by_row = self._layout.unit == "row"
        if not within or len(within if is_by_row else shape) < 2:
            # An image of one channel, or a graph with one number a node, still has positions.
            ones = [axis for axis, size in enumerate(shape) if size == 1 and axis > 0]
            return ones[-1:] if within else []
        if len(shape) >= 4:
            channels_last = shape[1] == shape[2] != shape[-1]
            return [len(shape) - 1 if channels_last or 1 in by_sample else 1]
        return list(dict.fromkeys((within[-1], within[0])))

    def _positions(self, part: int, axis: int) -> Positions:
        owners, unit = self.owners[part], self._layout.unit
        is_last = axis == owners.ndim - 1
        kind: Kind = "position"
        if owners.ndim >= 4:
            kind = "pixel"
        elif is_last and unit == "graph":
            kind = "node"
        elif is_last:
            kind = "token" if owners.ndim == 3 else "row"
        owners = owners.select(axis, 0)
        sample_axes: tuple[int, ...] = ()
        if unit == "row":
            sample_axes = _varying_axes(owners) or ((0,) if len(owners) == 1 < owners.ndim else ())
        return Positions(part, axis, kind, owners, sample_axes)


def _parts(packing: Packing, z: Tensor, f: Map) -> tuple[int, list[torch.Size]]:
    """Return the number of rows along which a state's parts lie side by side, and their shapes."""
    if packing.native and sum(size > 1 for size in z.shape) <= 2:
        # Many solvers take a tuple as one flat tensor. f then shows the parts as it joins them.
        joins = _Joins(z)
        with joins:
            f(z)
        if joins.last:
            return joins.last
    shapes = []
    for part in packing.unpack_parts(z):
        # The two halves of a complex entry count as two features.
        halves = as_real(part).flatten(-2) if part.is_complex() and part.ndim else as_real(part)
        shapes.append(halves.shape)
    return z.shape[:-1].numel(), shapes


class _Joins(TorchFunctionMode):
    """Notes the last concatenation that makes a tensor like z, as `_parts` returns it."""

    def __init__(self, z: Tensor) -> None:
        super().__init__()
        self._shape = z.shape
        self.last: tuple[int, list[torch.Size]] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _CONCATENATIONS and args and result.shape == self._shape:
            width = next((size for size in reversed(self._shape) if size > 1), 1)
            rows, parts = result.numel() // width, [part for part in args[0] if part.numel()]
            if all(rows == 1 or part.shape[:1] == result.shape[:1] for part in parts):
                self.last = rows, [_shape_before_flattening(part, rows) for part in parts]
        return result


def _shape_before_flattening(part: Tensor, rows: int) -> torch.Size:
    base = part._base
    if base is None or base.numel() != part.numel() or not base.is_contiguous():
        return part.shape
    return base.shape if part.is_contiguous() and rows in (1, *base.shape[:1]) else part.shape


def _varying_axes(owners: Tensor) -> tuple[int, ...]:
    """Return the axes along which a part's entries belong to different samples."""
    varying = []
    for axis in range(owners.ndim):
        line = owners[tuple(slice(None) if a == axis else 0 for a in range(owners.ndim))]
        if (line != line[0]).any():
            varying.append(axis)
    return tuple(varying)

"""Which value each storage holds at the moment, so that writes through any view are followed."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import tolerances as tol
from .geometry import Geometry, geometry_of, has_storage
from .log import Read


class Region(NamedTuple):
    """A value, and where in its storage it lies."""

    value: int
    geometry: Geometry
    offset: int

    def holds(self, geometry: Geometry, offset: int) -> bool:
        """Return whether a view certainly lies inside this region."""
        own = self.geometry
        if own.elements == own.extent:
            return self.offset <= offset and offset + geometry.extent <= self.offset + own.extent
        return offset == self.offset and geometry.covers(own)


@dataclass(slots=True)
class Content:
    """What one storage holds: a value for all of it, and those of the parts written last."""

    whole: Region
    pieces: tuple[Region, ...] = ()
    last_reads: dict[tuple[int, int], Read] = field(default_factory=dict)
    """What each site last read of it, by the site and the argument's position."""

    def region_of(self, geometry: Geometry, offset: int) -> Region:
        """Return the piece that a view lies in, such as a slot of a history, or else the whole."""
        for piece in reversed(self.pieces):
            if piece.holds(geometry, offset):
                return piece
        return self.whole

    def add_piece(self, piece: Region) -> None:
        """Remember a part that was overwritten. Parts of one geometry are taken to be disjoint."""
        kept = [p for p in self.pieces if p.geometry == piece.geometry and p.offset != piece.offset]
        self.pieces = (*kept, piece)[-tol.REMEMBERED_PIECES :]


class Storages:
    """The content of every live storage that the pass has touched. It keeps none of them alive."""

    def __init__(self) -> None:
        self._dense: WeakKeyDictionary[Any, dict[Any, Content]] = WeakKeyDictionary()
        self._others = WeakIdKeyDictionary()

    def content(self, tensor: Tensor) -> Content | None:
        """Return what a tensor's storage holds, if that is known."""
        if not has_storage(tensor):
            content: Content | None = self._others.get(tensor)
            return content
        by_reading = self._dense.get(tensor.untyped_storage())
        return by_reading.get(_reading(tensor)) if by_reading else None

    def live_values(self) -> list[int]:
        """Return the values of the dense storages that something still holds."""
        return [each.whole.value for held in self._dense.values() for each in held.values()]

    def assign(self, tensor: Tensor, whole: Region) -> Content:
        """Return the new content of a tensor's storage, which now holds one value."""
        content = Content(whole)
        if has_storage(tensor):
            self._dense.setdefault(tensor.untyped_storage(), {})[_reading(tensor)] = content
        else:
            self._others[tensor] = content
        return content


def offset_of(tensor: Tensor) -> int:
    """Return the place of a tensor's first element in its storage."""
    return int(tensor.storage_offset()) if has_storage(tensor) else 0


def storage_geometry(tensor: Tensor) -> Geometry:
    """Return a geometry for all of a tensor's storage: its base's, if that fills the storage."""
    if not has_storage(tensor):
        return geometry_of(tensor)
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    for candidate in (tensor._base, tensor):
        if candidate is not None and candidate.dtype == tensor.dtype:
            geometry = geometry_of(candidate)
            if geometry.elements == size and not geometry.overlaps:
                return geometry
    return Geometry((size,), (1,), tensor.dtype)


def _reading(tensor: Tensor) -> tuple[Any, ...]:
    """Return how a tensor reads its bytes. A view that reads them otherwise is another value."""
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()

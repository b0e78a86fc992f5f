"""Making a loop end on another state, to see what the model's outputs then are.

A steered pass records nothing. It only keeps the clock of `Log.ticks`, by which it finds the
tensors to overwrite.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .blanks import Blanks
from .geometry import Geometry
from .log import OUTSIDE, Log
from .operators import INSERTION, new_among, operator_of, results_of, split_arguments
from .recording import DispatchMode, View


class Spot(NamedTuple):
    """Where a tensor lies as an operation makes it."""

    tick: int
    func: object
    result: int
    """Its position among the arguments that the operation changes, followed by its new tensors."""
    geometry: Geometry
    offset: int
    """The place of its first element in its storage."""


class Overwrite(NamedTuple):
    """A tensor to be replaced by one part of a state."""

    spot: Spot
    part: int
    moment: int
    """The tick after which to overwrite it."""
    is_read: bool = False
    """Whether the loop's last round reads it. If not, it is what that round or the solver gives."""


class Spared(NamedTuple):
    """What a steered pass need not compute, by the tick."""

    operations: Mapping[int, tuple[object, int]] = {}
    """The operator and the site of each operation whose values nothing needs."""
    answers: Mapping[int, complex] = {}
    """The numbers that Python got from the real values."""


def spot_of(log: Log, view: View) -> Spot | None:
    """Return where a view of a value is made, if an operation makes it and it can be written."""
    value, geometry, offset = view
    op, offset = log.writers[value], offset + log.value_offset[value]
    if op == OUTSIDE or op >= len(log) or geometry.overlaps:
        return None
    if log.form(op).func == INSERTION:  # The real operation is the one that wrote the piece.
        value = log.reads(op)[1].value
        op = log.writers[value]
    return Spot(log.ticks[op], log.form(op).func, value - log.first_value[op], geometry, offset)


def overwrites_of(
    log: Log, views: Iterable[tuple[int, View]], not_before: int = 0, is_read: bool = False
) -> list[Overwrite]:
    """Return how to overwrite some numbered parts, once the operation `not_before` has run."""
    return [
        Overwrite(spot, part, max(spot.tick, log.ticks[not_before]), is_read)
        for part, view in views
        if (spot := spot_of(log, view))
    ]


class Steerer(DispatchMode):
    """Overwrites tensors of a pass with the `parts` of a state.

    A part is a tensor, or the spot at which this same pass makes it earlier.
    """

    def __init__(
        self,
        overwrites: Sequence[Overwrite],
        parts: Sequence[Tensor | Spot],
        on_write: Callable[[Tensor, int], None] | None = None,
        spared: Spared | None = None,
    ) -> None:
        """`on_write` is given each tensor and the number of its part, in place of the copy."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = 0
        """The tick."""
        self._parts = {k: part for k, part in enumerate(parts) if isinstance(part, Tensor)}
        self._to_read: dict[int, list[tuple[int, Spot]]] = defaultdict(list)
        for k, part in enumerate(parts):
            if isinstance(part, Spot):
                self._to_read[part.tick].append((k, part))
        self._to_find: dict[int, list[Overwrite]] = defaultdict(list)
        for overwrite in overwrites:
            self._to_find[overwrite.spot.tick].append(overwrite)
        self._due: dict[int, list[tuple[Tensor, int]]] = {each.moment: [] for each in overwrites}
        self._ticks = {*self._to_read, *self._to_find, *self._due}
        self._write = on_write or self._copy
        self._spared, self._blanks = spared or Spared(), Blanks()
        self._thread, self._is_hiding = threading.get_ident(), False
        self.missing = len(overwrites)
        """How many parts are still to be copied. Any after the pass show that it strayed."""

    @contextmanager
    def as_one_operation(self) -> Iterator[None]:
        """Stop the clock in the block, as a recording does in an adapter's solve."""
        before = self._is_hiding
        if threading.get_ident() == self._thread:
            self._is_hiding = True
        try:
            yield
        finally:
            if threading.get_ident() == self._thread:
                self._is_hiding = before

    def note_mark(self, state: Iterable[Tensor]) -> None:
        """Do nothing, since a steered pass looks for no loop."""

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Do nothing, since a steered pass follows no tensor."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_hiding or not operator_of(func).is_counted:
            return func(*args, **kwargs)
        self.now += 1
        if self.now in self._spared.answers:
            return self._spared.answers[self.now]
        spared, site = self._spared.operations.get(self.now, (None, 0))
        result = (
            self._blanks.result(func, args, kwargs, site)
            if func is spared
            else func(*args, **kwargs)
        )
        if self.now in self._ticks:
            with torch._C.DisableTorchFunction(), torch.no_grad():
                self._steer(func, _made(func, args, kwargs, result))
        return result

    def _steer(self, func: Any, made: list[Tensor]) -> None:
        for part, spot in self._to_read.get(self.now, ()):
            if (tensor := _tensor_at(spot, func, made)) is not None:
                self._parts[part] = tensor.clone()
        for spot, part, moment, _ in self._to_find.get(self.now, ()):
            if (tensor := _tensor_at(spot, func, made)) is not None:
                self._due[moment].append((tensor, part))
        for tensor, part in self._due.pop(self.now, ()):
            self._write(tensor, part)

    def _copy(self, tensor: Tensor, part: int) -> None:
        if part in self._parts:
            tensor.copy_(self._parts[part])
            self.missing -= 1


def _made(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor]:
    """Return the tensors that an operation changed, and then its new ones."""
    tensors, places, _ = split_arguments(args, kwargs)
    written, results = operator_of(func).written, results_of(result)
    changed = [tensor for tensor, place in zip(tensors, places, strict=True) if place in written]
    return changed + [results[k] for k in new_among(results, tensors)]


def _tensor_at(spot: Spot, func: Any, made: list[Tensor]) -> Tensor | None:
    """Return the tensor at a spot, unless the pass has taken another course than it once did."""
    if func != spot.func or spot.result >= len(made):
        return None
    tensor, (shape, stride, dtype) = made[spot.result], spot.geometry
    if stride is None:
        return tensor
    room = tensor.untyped_storage().nbytes() // tensor.element_size()
    if tensor.dtype != dtype or spot.offset + spot.geometry.extent > room:
        return None
    return tensor.as_strided(shape, stride, spot.offset)

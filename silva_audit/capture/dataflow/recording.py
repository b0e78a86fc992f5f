"""Recording the tensor operations of a pass, below autograd, with a dispatch mode."""

import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from ...runtime.subject import Subject
from ..observed import unobserved
from . import tolerances as tol
from .calls import CallTree, is_users
from .geometry import Geometry, Placed, geometry_of, has_storage
from .ledger import Ledger, checksum_of
from .log import NO_VALUE, Export, Form, Log, Read, Stranger
from .opaque import Opaque
from .operators import (
    INSERTION,
    LIFT,
    Operator,
    new_among,
    operator_of,
    results_of,
    split_arguments,
)
from .storages import Content, Region, offset_of

View = tuple[int, Geometry, int]
"""A value, and the geometry and offset of a tensor in it."""


class Event(NamedTuple):
    """An operation that has just run, with its tensors."""

    op: int
    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    """Its tensor arguments, as they were before it changed any."""
    written: list[int]
    """The positions among `tensors` of those that it changed."""
    created: list[int]
    """The positions among its results of the new tensors."""
    values: list[Placed]
    """Its values: those of the changed tensors, and then the new ones."""


class Listener(Protocol):
    """Is shown the operations that it wants, by their numbers in an earlier recording."""

    @property
    def wanted(self) -> Container[int]: ...

    def hear(self, event: Event) -> None: ...


class DispatchMode(TorchDispatchMode):
    """A mode that sees every operation of this thread, below autograd."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, since torch would otherwise import its compiler, which takes a second."""
        return False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Leave the mode for the block, if it is this thread's innermost."""
        if _get_current_dispatch_mode() is not self:
            yield
            return
        mode: Any = self
        mode.__exit__(None, None, None)
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            mode.__enter__()


class Recording(DispatchMode):
    """While it is entered, the operations of this thread go into `log`."""

    def __init__(
        self, subject: Subject, inputs: Sequence[Tensor], base: FrameType, trusting: bool = False
    ) -> None:
        """`base` is the frame that calls the model. If `trusting`, unknown tensors are inputs."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.log = Log(CallTree(base, subject.paths), trusting)
        self.listener: Listener | None = None
        self.substitute: Callable[[int, Tensor], Tensor] | None = None
        """Returns what leaves torch in place of a tensor, given its position in `log.exports`."""
        self.is_paused = False
        self.lifts_tracer = False
        """Whether to log without the trace function, under which Python runs at half its speed."""
        self._ledger = Ledger(self.log, subject.root, inputs)
        self._thread = threading.get_ident()
        self._hidden: Opaque | None = None
        self._detached: tuple[int, Tensor] | None = None
        self._has_made_an_array = False
        self._numbers: dict[tuple[int, int], Stranger] = {}
        """The latest use of each of Python's floats at each site."""

    @property
    def is_hiding(self) -> bool:
        """Whether an adapter's solve is running."""
        return self._hidden is not None

    @property
    def now(self) -> int:
        """The number of operations so far."""
        return len(self.log)

    def view_of(self, tensor: Tensor) -> View | None:
        """Return the value that a tensor is a view of, and how, if an operation has touched it."""
        if self._ledger.content(tensor) is None:
            return None
        value, geometry, offset = self._ledger.read(tensor)
        return value, self.log.geometries[geometry], offset

    def note_mark(self, state: Iterable[Tensor]) -> None:
        """Note the tensors that a `mark` gives as its state, as its opaque operation begins."""
        if threading.get_ident() == self._thread:
            with self.paused():
                self.log.marks[self.now] = [self._ledger.read(tensor).value for tensor in state]

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Take those of some tensors that are unknown for results of the opaque operation."""
        if self._hidden and threading.get_ident() == self._thread:
            self._hidden.adopt(tensors)

    def note_reading(self, tensor: Tensor) -> None:
        """Note that Python reads a tensor's values, which may steer the outputs unseen."""
        if not self.is_paused and (content := self._ledger.content(tensor)):
            self.log.last_seen[content.whole.value] = self.now

    def converted(self, tensor: Tensor, to_array: bool) -> Tensor:
        """Return what to hand out for a tensor that becomes a list, an array or an address."""
        if self.is_paused:
            return tensor
        self.note_reading(tensor)
        if content := self._ledger.content(tensor):
            self.log.converted.add(content.whole.value)
        self._has_made_an_array |= to_array and self._is_data(tensor)
        return self._exported(tensor)

    def _is_data(self, tensor: Tensor) -> bool:
        """Return whether a tensor holds floats that follow from the inputs."""
        content = self._ledger.content(tensor)
        if self._hidden or content is None or not content.whole.geometry.is_inexact:
            return False
        return bool(self.log.from_inputs[content.whole.value])

    def _exported(self, tensor: Tensor) -> Tensor:
        """Return what to hand out for a tensor that leaves torch, and log it if it is data."""
        if not self._is_data(tensor) or not has_storage(tensor):
            return tensor
        with self.paused():
            value, exports = self._ledger.entry(tensor, None).whole.value, self.log.exports
            is_single = tensor.numel() == 1
            exports.append(Export(value, self.now, _users_place(), is_single, _is_a_count(tensor)))
            return self.substitute(len(exports) - 1, tensor) if self.substitute else tensor

    def finish(self, outputs: Iterable[Tensor]) -> list[int]:
        """Return the values of the model's outputs, once the recording has been left."""
        self.log.calls.close(self.now)
        self._detached = None
        self.log.strangers += self._numbers.values()
        self.log.survivors = self._ledger.live_values()
        return [self._ledger.read(tensor).value for tensor in outputs]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's operations out of the log, and out of autograd's graph."""
        before, self.is_paused = self.is_paused, True
        try:
            with unobserved(), torch.no_grad():
                yield
        finally:
            self.is_paused = before

    @contextmanager
    def as_one_operation(self) -> Iterator[None]:
        """Log the block as one opaque operation, which reads all that the block reads."""
        if self._hidden or threading.get_ident() != self._thread:
            yield
            return
        hidden = self._hidden = Opaque(self.log, self._ledger, sys._getframe())
        try:
            yield
        finally:
            self._hidden = None
            hidden.close()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not self.lifts_tracer:
            return self._record(func, args, kwargs or {}, sys._getframe(1))
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return self._record(func, args, kwargs or {}, sys._getframe(1))
        finally:
            sys.settrace(tracer)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
        """Return the result of an operation that `frame` runs, after logging it."""
        operator = operator_of(func)
        if self.is_paused or operator.is_view:
            return func(*args, **kwargs)
        if self._hidden:
            result = func(*args, **kwargs)
            self._hidden.fold(operator, args, kwargs, result)
            return result
        if operator.is_counted:
            self.log.tick += 1
        tensors, places, scalars = split_arguments(args, kwargs)
        written = [k for k, place in enumerate(places) if place in operator.written]
        before = tensors
        if written and self._is_wanted(len(self.log)):
            before = [t.clone() if k in written else t for k, t in enumerate(tensors)]
        result = func(*args, **kwargs)
        results = results_of(result)
        if operator.name == LIFT:
            # It returns its argument, which Python or NumPy has just filled.
            tensors, before, created = self._last_detached(result), [result], [0]
            scalars = (("content", checksum_of(result)),)
        else:
            created = new_among(results, tensors)
        if not written and not created:
            self._note_view(operator, tensors, result)
            if tensors and isinstance(result, float | complex):
                exported = self._exported(tensors[0])
                return result if exported is tensors[0] else func(exported, *args[1:], **kwargs)
        else:
            in_backward = torch._C._current_graph_task_id() != -1
            shapes = tuple(tuple(tensor.shape) for tensor in before if not tensor.is_nested)
            form = Form(operator.name, func, scalars, shapes, in_backward)
            event = Event(len(self.log), func, args, kwargs, before, written, created, [])
            self._log(event, operator, form, tensors, results, frame)
        return result

    def _log(
        self,
        event: Event,
        operator: Operator,
        form: Form,
        tensors: list[Tensor],
        results: list[Any],
        frame: FrameType,
    ) -> None:
        """Append an operation with its new values, and show it to the listener."""
        log = self.log
        site, call = log.calls.enter(frame, event.op)
        reads = []
        for k, tensor in enumerate(tensors):
            if operator.takes_shape_only or (operator.overwrites and k in event.written):
                reads.append(Read(NO_VALUE, log.geometries.number(geometry_of(tensor)), 0))
            elif event.written:
                reads.append(self._ledger.read(tensor, site, whole=k in event.written))
            else:
                reads.append(self._ledger.read(tensor, site, argument=k))
        contents = [self._ledger.entry(tensors[k], None) for k in event.written]
        from_inputs = any(log.from_inputs[read.value] for read in reads if read.value != NO_VALUE)
        first, pieces = len(log.writers), []
        for k, content in zip(event.written, contents, strict=True):
            tensor, whole = tensors[k], content.whole
            log.overwritten[whole.value] = True
            for piece in content.pieces:
                log.overwritten[piece.value] = True
            if not operator.overwrites:
                region = self._new_value(event, tensor, whole.geometry, whole.offset, from_inputs)
                self._ledger.assign(tensor, region)
                continue
            geometry = geometry_of(tensor)
            region = self._new_value(event, tensor, geometry, offset_of(tensor), from_inputs)
            if geometry.elements >= whole.geometry.elements:
                self._ledger.assign(tensor, region)
            else:
                pieces.append((tensor, content, region))
        for k in event.created:
            tensor = results[k]
            geometry = geometry_of(tensor)
            region = self._new_value(event, tensor, geometry, offset_of(tensor), from_inputs)
            self._ledger.assign(tensor, region)
        self._note_strangers(event, form, site, first)
        log.add_op(site, call, form, reads, first)
        self._tell(event)
        for tensor, content, piece in pieces:
            self._log_insertion(tensor, content, piece, site, call)

    def _note_strangers(self, event: Event, form: Form, site: int, value: int) -> None:
        """Note the floats that an operation takes from Python or from NumPy."""
        if form.name == LIFT and self.log.geometry(value).is_inexact:
            checksum, axes = form.scalars[0][1], event.tensors[0].ndim
            if axes > 1 or (axes == 1 and self._has_made_an_array):
                self.log.strangers.append(Stranger(value, event.op, site, checksum))
                return
        elif floats := [each for _, each in form.scalars if isinstance(each, float | complex)]:
            checksum = hash((form.name, *floats))
        else:
            return
        self._numbers[site, checksum] = Stranger(value, event.op, site, checksum, is_number=True)

    def _log_insertion(
        self, tensor: Tensor, content: Content, piece: Region, site: int, call: int
    ) -> None:
        """Append the copy of an overwritten part into its storage.

        With two operations for one, a later read of just that part does not depend on the rest.
        """
        log, whole, func = self.log, content.whole, torch.ops.aten.copy_.default
        geometry = log.geometries.number(piece.geometry)
        reads = [Read(whole.value, geometry, piece.offset - whole.offset)]
        reads.append(Read(piece.value, geometry, 0))
        event = Event(len(log), func, (tensor, tensor), {}, [tensor, tensor], [0], [], [])
        from_inputs = bool(log.from_inputs[whole.value] or log.from_inputs[piece.value])
        content.whole = self._new_value(event, tensor, whole.geometry, whole.offset, from_inputs)
        content.add_piece(piece)
        form = Form("copy", INSERTION, (), (piece.geometry.shape,))
        log.add_op(site, call, form, reads, content.whole.value)
        self._tell(event)

    def _new_value(
        self, event: Event, tensor: Tensor, geometry: Geometry, offset: int, from_inputs: bool
    ) -> Region:
        event.values.append(Placed(tensor, offset_of(tensor) - offset))
        return Region(self.log.add_value(event.op, geometry, from_inputs, offset), geometry, offset)

    def _is_wanted(self, op: int) -> bool:
        return self.listener is not None and op in self.listener.wanted

    def _tell(self, event: Event) -> None:
        if self.listener is not None and event.op in self.listener.wanted:
            with self.paused():
                self.listener.hear(event)

    def _note_view(self, operator: Operator, tensors: list[Tensor], result: Any) -> None:
        """Note what matters of an operation that made no value."""
        log = self.log
        if not tensors:
            return
        if isinstance(result, int | float | complex):
            contents = filter(None, map(self._ledger.content, tensors))
            log.answers[log.tick] = result, [content.whole.value for content in contents]
        if isinstance(result, float | complex):
            content = self._ledger.content(tensors[0])
            log.add_float_read(content.whole.value if content else NO_VALUE)
        elif isinstance(result, int):
            for tensor in tensors:
                self.note_reading(tensor)
        elif operator.name == "detach":
            self._detached = len(log), tensors[0]
        elif isinstance(result, Tensor):
            self._ledger.note_view(result)

    def _last_detached(self, lifted: Tensor) -> list[Tensor]:
        """Return the tensor that a matrix from NumPy was probably computed from, if any."""
        detached, self._detached = self._detached, None
        if detached and detached[0] == len(self.log) and lifted.ndim > 1:
            return [detached[1]]
        return []


def _is_a_count(tensor: Tensor) -> bool:
    """Return whether a tensor is a whole number of a modest size, or a vector of them."""
    if tensor.ndim > 1 or tensor.is_complex():
        return False
    return not tensor.frac().any() and bool((tensor.abs() <= tol.LARGEST_COUNT).all())


def _users_place() -> str:
    """Return "file:line" of the innermost running code that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and not is_users(frame.f_code):
        frame = frame.f_back
    return sys.intern(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")

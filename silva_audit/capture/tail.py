"""What a pass does after a loop, recorded once and replayed for each state that it might end on.

The replay works in place, as a CUDA graph does: it writes a state into the very tensors that the
pass used, runs each later operation again, and copies the result over that operation's old one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from silva_networks.packing import Packing, is_inexact

from ..errors import AuditError
from ..runtime.call import copied, tensors_in
from .dataflow.operators import map_tensors, operator_of, results_of, split_arguments
from .dataflow.passes import Exports
from .dataflow.recording import DispatchMode
from .dataflow.steering import Spared
from .tolerances import LARGEST_TAIL, REPLAYED_OUTPUT_EPS

Run = Callable[[Tensor, "Tail | None", Spared | None], Any]
"""Returns the output of a real pass that is steered to a state, and that a tail may record."""


class _AnotherCourse(Exception):
    """With this state, the model's Python code would see other values or shapes than it did."""


@dataclass(frozen=True)
class _Operation:
    """An operation with the tensors that it read and made, and any number that it returned."""

    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Any]

    def __call__(self) -> None:
        again = results_of(self.func(*self.args, **self.kwargs))
        for old, new in zip(self.results, again, strict=True):
            if not isinstance(old, Tensor):
                if old != new:
                    raise _AnotherCourse
            elif old.shape != new.shape:
                raise _AnotherCourse
            elif not old.is_set_to(new):
                old.copy_(new)


class Tail(DispatchMode):
    """While it is `listening`, keeps every operation that follows the first `write`."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        """`parts` are those of the state that the recorded pass is to end on."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._parts = parts
        self._steps: list[Callable[[], object]] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._room, self._is_recording, self._is_whole = LARGEST_TAIL, False, True
        self.output: Any = None
        """What the recorded pass returned, which each replay overwrites."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Hear the block's operations, and the values that leave torch without one."""
        with Exports(self._converted), self:
            yield

    def write(self, tensor: Tensor, part: int) -> None:
        """Overwrite a tensor of the pass with one part of the state."""
        self._is_recording = False
        step = partial(self._fill, tensor.detach(), part)
        step()
        self._steps.append(step)
        self._is_recording = self._is_whole

    def replayed(self, parts: Sequence[Tensor]) -> Any:
        """Return the output for another state, or `None` if only a real pass can tell."""
        if not (self._is_whole and self._steps):
            return None
        self._parts = parts
        try:
            with torch.no_grad():
                for tensor, before in reversed(self._overwritten):
                    tensor.copy_(before)
                for step in self._steps:
                    step()
        except (_AnotherCourse, RuntimeError):  # Some kinds of tensor cannot be copied in place.
            return None
        return copied(self.output)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, operator = kwargs or {}, operator_of(func)
        if not self._is_recording or operator.is_view or getattr(func, "is_view", False):
            return func(*args, **kwargs)
        # Aliases keep the shapes and the storages that the tensors have now.
        held = map_tensors(Tensor.detach, args, kwargs)
        tensors, places, _ = split_arguments(tuple(held[0]), held[1])
        changed = [t for t, place in zip(tensors, places, strict=True) if place in operator.written]
        self._overwritten += [(tensor, tensor.clone()) for tensor in changed]
        result = func(*args, **kwargs)
        results = [r.detach() if isinstance(r, Tensor) else r for r in results_of(result)]
        self._steps.append(_Operation(func, *held, results))
        self._room -= sum(r.numel() * r.element_size() for r in results if isinstance(r, Tensor))
        # Every real pass draws the same numbers, and a replay would draw others.
        if self._room < 0 or operator.draws:
            self._is_recording = self._is_whole = False
            self._steps, self._overwritten = [], []
        return result

    def _converted(self, tensor: Tensor, to_array: bool) -> Tensor:
        """Return a tensor that Python is about to read, and which a replay must leave as it is."""
        if self._is_recording:
            self._is_recording = False
            held = tensor.detach()
            self._steps.append(_Operation(torch.equal, (held, held.clone()), {}, [True]))
            self._is_recording = True
        return tensor

    def _fill(self, tensor: Tensor, part: int) -> None:
        tensor.copy_(self._parts[part])


class Shortcut:
    """Gives the outputs for the states of one loop: by real passes, until their tail is trusted.

    A tail is trusted once a replay from the loop's own state has turned another output back into
    the model's own. That shows that it holds all that lies between the state and the output, and
    that the output draws on nothing which its pass was `spared`.
    """

    def __init__(
        self, packing: Packing, own_state: Tensor, own_output: Any, spared: Spared | None
    ) -> None:
        self._unpack, self._own_state = packing.unpack_parts, own_state
        self._own_output, self._spared = own_output, spared
        self._tail: Tail | None = None
        self._has_failed = False

    def output(self, state: Tensor, run: Run) -> Any:
        """Return the output for a state."""
        if self._tail or self._has_failed:
            replayed = self._tail.replayed(self._unpack(state)) if self._tail else None
            return run(state, None, None) if replayed is None else replayed
        if self._spared:
            with suppress(AuditError):  # Some operation may refuse what stands in for the rounds.
                output, is_borne_out = self._record(state, run, self._spared)
                if is_borne_out:
                    return output
            self._spared = None
        output, is_borne_out = self._record(state, run, None)
        self._has_failed = not is_borne_out
        return output

    def _record(self, state: Tensor, run: Run, spared: Spared | None) -> tuple[Any, bool]:
        """Return a real pass's output, and whether it is the model's own or leads back to that."""
        tail = Tail(self._unpack(state))
        tail.output = run(state, tail, spared)
        output = copied(tail.output)
        if _is_alike(output, self._own_output):
            return output, True
        again = tail.replayed(self._unpack(self._own_state))
        if again is not None and _is_alike(again, self._own_output):
            self._tail = tail
        return output, self._tail is not None


def _is_alike(output: Any, other: Any) -> bool:
    """Return whether two outputs' tensors are the same but for rounding."""
    ours, theirs = tensors_in(output), tensors_in(other)
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.layout != torch.strided:
        return False
    if not is_inexact(b) or not b.numel():
        return torch.equal(a, b)
    rounding = torch.finfo(b.dtype).eps * b.abs().nan_to_num(0, 0, 0).max().item()
    return torch.allclose(a, b, rtol=0, atol=REPLAYED_OUTPUT_EPS * rounding, equal_nan=True)

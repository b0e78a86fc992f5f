"""Calling a model once, recorded or not."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.jit._fuser import optimized_execution
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode

from ...runtime.call import tensors_in
from ..recorder import Recorder
from .calls import is_users
from .log import Log
from .recording import Recording
from .steering import Steerer


class Stage(NamedTuple):
    """A model that is ready to be called, with every adapter listening."""

    recorder: Recorder
    run: Callable[[], Any]
    inputs: Sequence[Tensor]
    closes_over_inputs: bool = False
    """Whether `run` is a transition, whose closure holds further inputs."""


Staging = Callable[[], AbstractContextManager[Stage]]
"""Returns a context that puts the model into the same state each time."""
Tapping = Callable[[Recorder, Recording], AbstractContextManager[object]]
"""Returns a context that listens to a recording."""


class Pass(NamedTuple):
    """What one call left behind."""

    recorder: Recorder
    output: Any
    error: BaseException | None
    recording: Recording | None = None
    output_values: Sequence[int] = ()
    threads: Sequence[str] = ()
    """The places at which new threads began to run the user's code."""

    @property
    def log(self) -> Log:
        """The log of a pass that was recorded."""
        assert self.recording is not None
        return self.recording.log


def plain_pass(staging: Staging) -> Pass:
    """Return a call that is not recorded."""
    with staging() as stage:
        return Pass(stage.recorder, *_call(stage))


def recorded_pass(staging: Staging, tapping: Tapping | None = None) -> Pass:
    """Return a call whose tensor operations are recorded."""
    with staging() as stage:
        recorder = stage.recorder
        recording = Recording(
            recorder.subject, stage.inputs, sys._getframe(), stage.closes_over_inputs
        )
        recorder.operations = recording
        with ExitStack() as stack:
            # TorchScript would otherwise fuse its operations once it has run a few times.
            stack.enter_context(optimized_execution(False))
            threads = stack.enter_context(_noting_threads())
            if tapping:
                stack.enter_context(tapping(recorder, recording))
            stack.enter_context(Exports(recording.converted))
            stack.enter_context(recording)
            output, error = _call(stage)
        values = recording.finish(tensors_in(output))
        return Pass(recorder, output, error, recording, values, threads)


def steered_pass(staging: Staging, steerer: Steerer) -> Pass:
    """Return a call that runs the operations of a recorded one, as far as `steerer` lets it."""
    with staging() as stage:
        stage.recorder.operations = steerer
        # Under any function mode, torch's attention layers leave their fused path.
        with optimized_execution(False), BaseTorchFunctionMode(), steerer:
            return Pass(stage.recorder, *_call(stage))


_TO_ARRAY = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_CONVERSIONS = (*_TO_ARRAY, Tensor.tolist, Tensor.data_ptr)


class Exports(TorchFunctionMode):
    """Tells of the values that leave torch without an operation."""

    def __init__(self, converted: Callable[[Tensor, bool], Tensor]) -> None:
        """`converted` gets each tensor and whether it becomes an array, and returns what to use."""
        self._converted = converted

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _CONVERSIONS:
            args = (self._converted(args[0], func in _TO_ARRAY), *args[1:])
        return func(*args, **(kwargs or {}))


def _call(stage: Stage) -> tuple[Any, BaseException | None]:
    try:
        return stage.run(), None
    except (Exception, SystemExit) as error:
        return None, error


@contextmanager
def _noting_threads() -> Iterator[list[str]]:
    """Yield a list that gets "file:line" of the user's first function in each new thread."""
    places: list[str] = []
    previous = threading.getprofile()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and is_users(frame.f_code):
            places.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
            sys.setprofile(previous)

    threading.setprofile(note)
    try:
        yield places
    finally:
        threading.setprofile(previous)

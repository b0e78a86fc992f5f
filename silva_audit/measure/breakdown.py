"""Where a solve's NaN or Inf comes from.

The record names the step, says whether f or the solver gave the value, and gives the operation and
its line. It describes the first batch that has any.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from silva_networks.packing import is_inexact

from ..capture.dataflow.calls import is_our_library, is_users
from ..capture.trace import Trace
from ..report.evidence import Breakdown
from ..runtime.call import tensors_in
from ..runtime.snapshot import held_tensors
from . import tolerances as tol
from .measurement import Measurement, Records
from .probe import Probe


class _Origin(NamedTuple):
    """What first gave a value that is not finite: an operation at a place, or a given tensor."""

    operation: str | None = None
    place: str | None = None
    given: str | None = None


def find_breakdown(probe: Probe, records: Records) -> Breakdown:
    """Return the step at which a sample first had NaN or Inf, and the operation that made it."""
    finite = records["finite"].finite
    broken = [
        sample for sample, is_finite in zip(probe.indices, finite, strict=True) if not is_finite
    ]
    if not broken:
        return Breakdown(samples=[])
    trace = probe.equilibrium.trace
    if not len(trace):
        trace = Trace([probe.layout])
        steps = probe.equilibrium.solver.iterations or tol.REPLAY_STEPS
        probe.solve(replace(probe.own_config, max_iter=steps), probe.z0, trace.recording(probe.f))
    is_state_finite = bool(probe.returned.isfinite().all())
    calls, was_given = trace.first_broken or (len(trace), not is_state_finite)
    tracer = _Tracer(probe)
    if is_state_finite or probe.reruns is None:
        with tracer:
            probe.f(probe.z)
    else:
        probe.reruns.runner.run_plainly(probe.reruns.original.call, tracer)
    within: Literal["f", "solver", "start"] = "f"
    if was_given:
        within = "solver" if calls else "start"
    step = calls if was_given else calls + 1
    return Breakdown(samples=broken, step=step, within=within, **tracer.origin._asdict())


BREAKDOWN = Measurement("breakdown", find_breakdown, ("finite",), always=True, runs_model=True)


class _Tracer(TorchDispatchMode):
    """Hands the origin of NaN and Inf on from each operation's tensors to its results.

    A forward pass may hold harmless ones, such as the -inf of an attention mask. `origin` is that
    of the first tensor shaped like the state whose values then stay broken to the end.
    """

    def __init__(self, probe: Probe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shapes = {shape.numel() for shape in probe.equilibrium.packing.shapes}
        self._shapes.add(probe.z.numel())
        held = held_tensors(probe.subject.root)
        self._names = {
            _storage(t): f"{path}.{name}".lstrip(".") for path, name, t in held if is_inexact(t)
        }
        self._origins: dict[int, _Origin] = {}
        self._of_state: _Origin | None = None
        self._latest = _Origin()

    @property
    def origin(self) -> _Origin:
        """Where the last broken tensor of the state's size, or else of any, got that from."""
        return self._of_state or self._latest

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        broken = [t for t in tensors_in((args, kwargs)) if _is_broken(t)]
        with_nan = [tensor for tensor in broken if tensor.isnan().any()]
        inherited = self._origin_of((with_nan or broken)[0]) if broken else None
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0].strip("_")
        for tensor in tensors_in(result):
            if not _is_broken(tensor) or "empty" in name:
                continue
            origin = inherited
            # An Inf that was put there on purpose is not to blame for the NaN made from it.
            is_deliberate = origin is not None and origin.operation in _FILLING
            if origin is None or (is_deliberate and not with_nan and tensor.isnan().any()):
                origin = _Origin(name, _place(sys._getframe(1)))
            self._origins[_storage(tensor)] = self._latest = origin
            if tensor.numel() in self._shapes:
                self._of_state = origin
        return result

    def _origin_of(self, tensor: Tensor) -> _Origin:
        if name := self._names.get(_storage(tensor)):
            return self._origins.get(_storage(tensor), _Origin(given=name))
        return self._origins.get(_storage(tensor), _Origin(given="the inputs"))


_FILLING = ("masked_fill", "full", "full_like", "fill", "scalar_tensor", "new_full", "where")


def _is_broken(tensor: Tensor) -> bool:
    return is_inexact(tensor) and not tensor.isfinite().all()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _place(frame: FrameType | None) -> str | None:
    """Return "file:line" of the innermost frame that is the user's, or else our library's."""
    while frame is not None:
        code = frame.f_code
        if is_users(code) or is_our_library(code):
            return f"{Path(code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return None

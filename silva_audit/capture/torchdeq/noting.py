"""Telling of a core's solve once it has ended: for a watch, and for a core of a user's own."""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import update_wrapper
from typing import Any

from silva_networks.packing import Packing

from ..ended import EndedSolve
from ..recorder import Recorder, packed
from ..taps import Original
from .settings import (
    OUR_NAMES,
    declared_solver,
    label_of,
    solver_kwargs_of,
    solver_record,
    solving_with,
)


class _Counting:
    """A solver that counts its calls of f."""

    def __init__(self, solver: Callable[..., Any]) -> None:
        update_wrapper(self, solver, updated=())
        self._solver, self.calls = solver, 0

    def __call__(self, func: Any, *start: Any, **options: Any) -> Any:
        def counted(*state: Any, **damping: Any) -> Any:
            self.calls += 1
            return func(*state, **damping)

        return self._solver(counted, *start, **options)


class RecordingSolver:
    """A solver of TorchDEQ's that records each solve, for a core of its user's own making."""

    def __init__(self, recorder: Recorder, core: Any) -> None:
        update_wrapper(self, core.f_solver, updated=())
        self._recorder, self._core, self.solver = recorder, core, core.f_solver

    def __call__(self, *given: Any, **named: Any) -> Any:
        recorder, core, label = self._recorder, self._core, label_of(self.solver)
        if recorder.is_solving:
            return self.solver(*given, **named)
        call = inspect.signature(self.solver).bind(*given, **named)
        call.apply_defaults()
        func, x0, *_ = call.args
        counting, start = _Counting(self.solver), x0.detach().clone()
        with recorder.hidden():
            result = counting(*call.args, **call.kwargs)
        if counting.calls:
            options = {"tol": None, "stop_mode": None, **call.arguments, **call.kwargs}
            ran = solver_record(core, label, counting.calls, False, options)
            recorder.record(
                func,
                start,
                result[0],
                source="torchdeq",
                origin=f"{type(core).__name__} with TorchDEQ's {label}",
                module=core,
                alpha=ran.alpha,
                solver=ran.name,
                tol=ran.tol,
                max_iter=ran.max_iter,
                iterations=ran.iterations,
            )
        return result


def run_custom(
    recorder: Recorder, forward: Original, core: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return what a user's own core does, and record each of its calls of TorchDEQ's solvers.

    Such a core may do anything. Whatever else it does is left to the search for hand-written loops.
    """
    if forward.is_compiled or label_of(getattr(core, "f_solver", None)) not in OUR_NAMES:
        return forward(core, *args, **kwargs)
    with solving_with(core, RecordingSolver(recorder, core)):
        return forward(core, *args, **kwargs)


def run_and_note(
    recorder: Recorder, forward: Original, core: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return what a core's `forward` does, and tell the recorder of the state that it returns.

    In training that state lies some steps past the solver's. The solver's figures are of an earlier
    state, and of the damped step, so they are not used.
    """
    solver, name = _Counting(core.f_solver), recorder.name_of(core, "model")

    def ended() -> EndedSolve:
        given = [*args, *(kwargs[n] for n in ("func", "z_init", "z_star") if n in kwargs)]
        func, z0 = sys.modules["torchdeq"].core.deq_decorator(*given[:2], no_stat=False)
        packing, solver_kwargs = Packing(z0), solver_kwargs_of(args, kwargs)
        return EndedSolve(
            name=name,
            f=packed(func, packing),
            z0=packing.pack(z0),
            z=packing.pack(func.list2vec(result[0][-1])),
            packing=packing,
            solver=declared_solver(
                core, solver_kwargs, None if forward.is_compiled else solver.calls
            ),
        )

    # A count would make the compiler compile the solver anew at every step.
    with recorder.hidden(), nullcontext() if forward.is_compiled else solving_with(core, solver):
        result = forward(core, *args, **kwargs)
    recorder.note(core, name, result[0][-1], ended)
    return result

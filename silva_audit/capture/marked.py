"""Solves that their author points out with `mark`."""

from collections.abc import Callable
from typing import Any

from silva_networks.solvers import Update

from .recorder import Recorder, State, listening_recorders
from .taps import outside_compiler


def mark(
    f: Callable[[State], State],
    z0: State,
    z: State,
    *,
    alpha: float | None = None,
    solver: str | type[Update] = "picard",
    tol: float | None = None,
    max_iter: int | None = None,
    iterations: int | None = None,
    batch_dims: int | None = None,
    name: str | None = None,
) -> State:
    """Return `z`, after telling an audit that a loop went from `z0` to it in search of z = f(z).

    Outside an audit or a `watch` it does nothing else. `f` is undamped and maps a state (a tensor,
    tuple or list) to another. `alpha` is the loop's damping: 1 unless it is given or can be seen.
    `solver`, `tol`, `max_iter` and `iterations` describe the loop. The leading `batch_dims` axes
    index samples; by default the audit finds the sample axis.
    """
    for recorder in listening_recorders():
        outside_compiler(
            _record,
            mark,
            recorder,
            f,
            z0,
            z,
            name=name,
            alpha=alpha,
            solver=solver,
            tol=tol,
            max_iter=max_iter,
            iterations=iterations,
            batch_dims=batch_dims,
        )
    return z


def _record(_: object, recorder: Recorder, *solve: Any, **description: Any) -> None:
    recorder.record(*solve, source="marked", origin="a call of mark", **description)

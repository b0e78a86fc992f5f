"""Solves that their author points out with `mark`."""

from collections.abc import Callable
from typing import Any

import torch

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

    It stands for the loop that gave `z`, and for no other. Outside an audit or a `watch` it does
    nothing else.

    Args:
        f: The undamped transition, from a state to a state. A state is a tensor, tuple or list.
        z0: The state that the loop began with.
        z: The state that the loop ended with.
        alpha: The loop's damping, in `z = (1 - alpha) z + alpha f(z)`. It is 1 unless it is given
            or can be seen.
        solver: "picard", "anderson", "broyden" or an `Update` class. It decides how strictly
            stability is judged.
        tol, max_iter, iterations: The loop's settings and the steps that it took, for the report.
        batch_dims: How many leading axes index samples. By default the audit finds the sample axis.
        name: The point's name. Give each marked loop of a model its own.
    """
    for recorder in listening_recorders():
        if torch.compiler.is_dynamo_compiling() and not recorder.wants_equilibrium:
            continue  # A watch must not break a graph. Its search finds this mark.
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

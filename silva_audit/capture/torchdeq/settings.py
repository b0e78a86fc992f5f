"""What a core's solver is, and the settings that it runs with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...report.point import Solver

OUR_NAMES = {
    "fixed_point_iter": "picard",
    "simple_fixed_point_iter": "picard",
    "anderson_solver": "anderson",
    "broyden_solver": "broyden",
}
MIXING_SOLVERS = ("anderson_solver", "broyden_solver")
_SOLVER_KWARGS_POSITION = 2


def declared_solver(core: Any, solver_kwargs: dict[str, Any], calls: int | None) -> Solver:
    """Return the solver that a core's settings name, which called f this often."""
    own_budget = core.f_max_iter if core.training else core.eval_f_max_iter
    budget = solver_kwargs.get("f_max_iter", own_budget)
    if budget == 0 and core.training and not _is_implicit(core):
        dampings = _gradient_steps(core)  # They are then all the solve that there is.
        steps = len(dampings)
        return Solver(name="picard", alpha=dampings[-1], max_iter=steps, iterations=steps)
    options = {"tol": core.f_tol, "stop_mode": core.f_stop_mode} | solver_kwargs
    label = label_of(core.f_solver)
    # A user's solver may mix its iterates, and must then not be judged as plain iteration.
    accelerated = label in MIXING_SOLVERS or label not in OUR_NAMES
    return solver_record(core, label, calls, accelerated, options | {"max_iter": budget})


def _gradient_steps(core: Any) -> list[float]:
    """Return the damping of each step that a core takes for its gradient, as tried on a dummy."""
    dampings: list[float] = []

    def step(z: Tensor, tau: float = 1.0) -> Tensor:
        dampings.append(tau)
        return z

    core.produce_grad[-1](core, step, torch.zeros(1))
    return dampings


def solver_record(
    core: Any, label: str, calls: int | None, accelerated: bool, options: dict[str, Any]
) -> Solver:
    """Return the settings that a core's solver ran with."""
    implicit = _is_implicit(core)
    settings = {
        "name": OUR_NAMES.get(label, "accelerated" if accelerated else "picard"),
        "accelerated": accelerated,
        "alpha": options.get("tau", 1.0),
        "max_iter": int(options["max_iter"]),
        "iterations": calls,
        "backward": "implicit" if implicit else "phantom",
        "backward_solver": OUR_NAMES.get(label_of(core.b_solver)) if implicit else None,
    }
    if label == "broyden_solver":  # It ignores tau, and calls f once before its first step.
        settings |= {"alpha": 1.0, "iterations": calls - 1 if calls else calls}
    if label != "simple_fixed_point_iter":  # That one has no stopping test.
        stop_mode = "relative" if options["stop_mode"] == "rel" else "absolute"
        settings |= {"tol": options["tol"], "stop_mode": stop_mode}
    return Solver(**settings)


@contextmanager
def solving_with(core: Any, solver: Callable[..., Any]) -> Iterator[None]:
    """Have a core call another function in place of its solver, in the block."""
    attributes = vars(core)
    own, attributes["f_solver"] = core.f_solver, solver
    try:
        yield
    finally:
        attributes["f_solver"] = own


def solver_kwargs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the `solver_kwargs` among the arguments of a core's call."""
    given = args[_SOLVER_KWARGS_POSITION:] or (kwargs.get("solver_kwargs"),)
    return dict(given[0] or {})


def _is_implicit(core: Any) -> bool:
    return any("ift" in label_of(each) for each in getattr(core, "produce_grad", ())[-1:])


def label_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)

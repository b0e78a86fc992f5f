"""The third stage: for points that fail or crawl, the smallest change that is shown to work.

The model's own solver is tried first, with a larger budget and, if it stops too soon, a tighter
tolerance. Then comes the damping that the eigenvalues suggest, and half and a quarter of it. Last
comes another solver of the model's library, or `fixed_point` for hand-written code.

Budgets go up to 1,000 steps, and a raised one gets half as much again, for other data. A change
that needs more than 100 calls of f, and more than the model's own budget, gives way to a cheaper
one of the same solver. An accelerated solver that is written inline is tried with 3, 10 and 30
times its steps, if its budget is an attribute. A point that passes but needs more than 100 steps
gets advice if a change halves them.

The search is on the worst batch, and `Point.trials` lists it. A change that works there is then
judged on every batch. At most 8 points get advice, in solve order. Each is tried under the advice
for those before it, unless that was for a literal or a keyword argument. A change is refused if it
makes the metric clearly worse, or sends every input to one state.
"""

from collections.abc import Sequence
from functools import partial

from ...capture.loop_solvers.plain import PlainLoop
from ...capture.own_solver.base import OwnSolver
from ...capture.runner import Runner
from ...measure.depth.solvers import solver_of
from ...measure.probe import Probe
from ...report.point import Point
from ...report.record import by_sample
from ...runtime.batches import Batches
from ...runtime.progress import Progress
from ..batch import Batch, BatchPoint
from ..plan import Plan
from ..scheduler import Gap, attempt
from ..tolerances import MOST_POINTS
from . import tolerances as tol
from .methods import our_solver
from .one_point import Recommendation, recommend
from .search import Candidate
from .verification import Verifier, objections, opened


def advise(
    points: Sequence[Point],
    worst: Batch,
    batches: Batches,
    runner: Runner,
    plan: Plan,
    progress: Progress,
) -> dict[str, Recommendation]:
    """Return a recommendation for each point that needs one, by its name.

    The points are taken in solve order, each under the advice for those before it.
    """
    needy = [p for p in points if not _is_sound(p, plan) or _steps_needed(p) > tol.SLOW_STEPS]
    needy, advised = needy[:MOST_POINTS], runner
    recommendations = {}
    for done, point in enumerate(needy):
        progress("Trying other solver settings", done, len(needy))
        if any(hazard.is_a_fault and "eval" in hazard.modes for hazard in point.hazards):
            why = "No solver setting helps until f is a function of the state alone."
            recommendations[point.name] = Recommendation(refusal=why)
            continue
        if "damped_radius" not in point.measured or point.kinks or _starts_broken(point, plan):
            continue
        if (hardest := _hardest_solve(point.name, worst, advised, advised is runner, plan)) is None:
            continue
        measured = hardest if advised is runner else None
        verifier = Verifier(
            point.name, batches, advised, runner, worst.forward_pass, plan, _solver_for, measured
        )
        outcome = attempt(hardest.probe, partial(recommend, point, hardest, verifier))
        if isinstance(outcome, Gap):
            outcome = Recommendation(failure=outcome.reason)
        recommendations[point.name], advised = outcome, outcome.runner or advised
    return recommendations


def _is_sound(point: Point, plan: Plan) -> bool:
    """Return whether all but the allowed share of the samples reached a stable fixed point."""
    return not objections(point, plan, plan.settings.at(point.name).allowed_share)


def _starts_broken(point: Point, plan: Plan) -> bool:
    """Return whether too many samples are NaN or Inf at f's first call, before any solver acts."""
    broken = sum(curve.residual[0] is None for curve in point.curves)
    return broken > plan.settings.at(point.name).allowed_share * len(point.finite)


def _steps_needed(point: Point) -> float:
    return max(by_sample(point.iterations_needed).values(), default=0)


def _hardest_solve(
    name: str, worst: Batch, runner: Runner, is_unchanged: bool, plan: Plan
) -> BatchPoint | None:
    """Return a point of the worst batch, solved again if the points before it have changed."""
    point = next((point for point in worst.points if point.name == name), None)
    if point is None or is_unchanged:
        return point
    forward_pass = runner.capture(worst.forward_pass.call)
    twin = forward_pass.counterpart(point.probe.equilibrium, worst.forward_pass)
    if twin is None:
        return None
    return point._replace(probe=opened(forward_pass, twin, runner, plan).probe)


def _solver_for(probe: Probe, candidate: Candidate) -> OwnSolver:
    """Return the solver of a candidate, for the solve of another batch."""
    if candidate.method.replaces_solver:
        return our_solver(probe)
    solver = solver_of(probe)
    if isinstance(solver, PlainLoop) and isinstance(candidate.method.solver, PlainLoop):
        return solver.named_as(candidate.method.solver.variables)
    return solver

"""Where a point's own solver ends under each budget of a depth curve, and under each tolerance."""

import math
from typing import NamedTuple

from ...capture.loop_solvers.plain import PlainLoop
from ...capture.own_solver.base import Change, Ending, OwnSolver
from ..measurement import Records
from ..probe import Probe, converged, filled
from ..steps import for_many_solves, kept_steps
from ..tolerances import SOLVE_TOLERANCE
from . import tolerances as tol
from .scores import depths_up_to
from .solvers import solver_of


class Endings(NamedTuple):
    """Where a solve ends under other budgets and tolerances, or `None` where its solver raises."""

    own_calls: int
    by_budget: dict[int, Ending | None]
    by_tolerance: dict[float, tuple[Change, Ending | None]]


def depths_of(probe: Probe, solver: OwnSolver) -> list[int]:
    """Return the depths of a point's curve, in order."""
    own = solver.depth
    if _is_brief(probe):
        return sorted({1, own, 2 * own, 4 * own})
    return sorted({*depths_up_to(own), *(math.ceil(factor * own) for factor in tol.DEEPER)})


def every_ending(probe: Probe) -> Endings:
    """Return the `endings_of` a point whose stability is not known."""
    return endings_of(probe, solver_of(probe), Records({}))


def endings_of(probe: Probe, solver: OwnSolver, records: Records) -> Endings:
    """Return the endings under each budget that may change the solve, and under each tolerance."""
    depths = depths_of(probe, solver)
    last_run = solver.depth if solver.has_stopped else depths[-1]
    budgets = [depth for depth in depths if depth <= last_run and depth != solver.depth]
    stops = {
        tolerance: change
        for tolerance in (() if _is_brief(probe) else tol.STOPPING_TOLERANCES)
        if (change := solver.stopping_at(tolerance))
    }
    takes_one_run = isinstance(solver, PlainLoop)
    f = kept_steps(probe) if takes_one_run else for_many_solves(probe).for_solver(solver)
    by_budget: dict[int, Ending | None] = {}
    if last_run > solver.depth and (rest := _at_rest(probe, solver, records)):
        by_budget = {depth: rest for depth in budgets if depth >= rest.calls}
    elif last_run > solver.depth and probe.equilibrium.own_solver:
        # A solve that its stopping test ends does the same under any budget that lets it.
        (deepest,) = solver.endings([{solver.budget: last_run}], f)
        least = min(last_run, deepest.calls + 1) if deepest else last_run
        by_budget = {depth: deepest for depth in budgets if depth >= max(least, solver.depth)}
    budgets = [depth for depth in budgets if depth not in by_budget]
    changes = [{}, *({solver.budget: depth} for depth in budgets), *stops.values()]
    own, *endings = solver.endings(changes, f)
    stopped = zip(stops.values(), endings[len(budgets) :], strict=True)
    return Endings(
        own_calls=own.calls if own else 0,
        by_budget=dict(zip(budgets, endings, strict=False)) | by_budget,
        by_tolerance=dict(zip(stops, stopped, strict=True)),
    )


def _at_rest(probe: Probe, solver: OwnSolver, records: Records) -> Ending | None:
    """Return the fixed point and the steps to it, if the solver is plain and comes to rest there.

    The finishing solve has already gone that way. At an unstable point, rounding would grow again.
    """
    ran, radii = probe.equilibrium.solver, records.get("damped_radius")
    is_known = isinstance(solver, PlainLoop) or solver is probe.equilibrium.own_solver
    is_plain = is_known and not ran.accelerated and ran.name == "picard" and ran.alpha <= 1
    stops_sooner = (solver.own_tolerance or 0.0) > SOLVE_TOLERANCE
    if not is_plain or stops_sooner or radii is None or probe.wide is not probe:
        return None
    radius, error = (
        filled(probe.values(radii, name), math.inf)
        for name in ("damped_radius", "damped_radius_error")
    )
    has_family = any(probe.values(radii, "symmetries"))
    if has_family or (radius + error).max() >= tol.RESTING_RADIUS:
        return None
    if not converged(probe, records).all() or probe.finish.plain_steps is None:
        return None
    state = probe.for_the_model(probe.finish.z)
    return Ending(state, solver.depth + probe.finish.plain_steps, state)


def _is_brief(probe: Probe) -> bool:
    """Return whether so many outermost solves come after the probe's that it gets few depths."""
    equilibria = probe.require_reruns().original.equilibria
    later = sum(not each.nested and each.time > probe.equilibrium.time for each in equilibria)
    return later >= tol.FULL_CURVES

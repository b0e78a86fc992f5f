"""The ways of solving that are tried for a point, from the smallest change to the largest."""

import math
from collections.abc import Iterator
from typing import Any

from silva_networks.samples import Leading
from silva_networks.solvers import Problem, SolverConfig

from ...capture.own_solver.base import OwnSolver, power_of_ten_below
from ...capture.own_solver.configured import ConfiguredSolver
from ...measure.depth.solvers import StandIn
from ...measure.probe import Probe
from . import tolerances as tol
from .search import Candidate, Method, round_budget


def larger_budgets(solver: StandIn, limit: float) -> Iterator[Candidate]:
    """Yield guesses for a solver that only runs inside its model, which has to try them."""
    if solver.budget not in solver.attributes:
        return
    change: dict[str, Any] = {}
    if (
        solver.has_stopped
        and solver.tolerance
        and solver.tolerance in solver.attributes
        and solver.own_tolerance
    ):
        change[solver.tolerance] = power_of_ten_below(
            tol.GOALS[1] * min(solver.own_tolerance, limit)
        )
    for factor in tol.GUESSED_FACTORS:
        budget = max(solver.allowance, round_budget(factor * solver.depth))
        changed = change | {solver.budget: budget} if budget > solver.allowance else change
        yield Candidate(Method(solver, {}), changed, budget, budget, 0, math.nan)


def dampings(solver: OwnSolver, best_alpha: float) -> list[Method]:
    """Return the model's own solver with the damping that the spectrum suggests, and with less."""
    if solver.damping is None:
        return []
    own = solver.settings[solver.damping]
    alphas = [float(f"{share * best_alpha:.2g}") for share in tol.DAMPING_SHARES]
    return [
        Method(solver, {solver.damping: alpha})
        for alpha in alphas
        if max(alpha, own) > tol.OTHER_DAMPING * min(alpha, own)
    ]


def other_solvers(solver: OwnSolver, probe: Probe, best_alpha: float) -> list[Method]:
    """Return the other solvers of the model's library, or for hand-written code ours."""
    if solver.alternatives(best_alpha):
        return [Method(solver, change) for change in solver.alternatives(best_alpha)]
    ours = our_solver(probe)
    changes = list(ours.alternatives(best_alpha))
    if probe.equilibrium.solver.accelerated or solver.damping is None:
        changes.append({"alpha": best_alpha})
    return [Method(ours, change, replaces_solver=True) for change in changes]


def our_solver(probe: Probe) -> ConfiguredSolver:
    """Return `fixed_point` on a probe's solve, as its user would call it."""
    equilibrium = probe.equilibrium
    config = SolverConfig(anderson_batch_dims=batch_dims_of(probe))
    samples = Leading(equilibrium.z.shape, config.anderson_batch_dims)
    return ConfiguredSolver(Problem(equilibrium.f, equilibrium.z0, config, samples), 0, None)


def batch_dims_of(probe: Probe) -> int:
    """Return the `batch_dims` under which `fixed_point` would keep a probe's samples apart."""
    samples, is_native = probe.samples, probe.equilibrium.packing.native
    return samples.batch_dims if isinstance(samples, Leading) and is_native else 0

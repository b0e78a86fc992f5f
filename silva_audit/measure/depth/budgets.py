"""Running the whole model with another value in the attribute that holds a loop's budget.

In `z + g(z) / self.n`, the budget also sets the step. So one depth is checked against a real run of
the model with that attribute set. If the two differ, every depth is really run, and any other loop
that reads the attribute follows it too. A literal, or an argument that no attribute holds, cannot
be set. The step is then held fixed, and the report says so.
"""

from contextlib import nullcontext
from operator import attrgetter

from silva_networks.solvers.updates.picard import damped_step

from ...answers import Answers
from ...capture.loop_solvers.tolerances import SAME_STATE
from ...capture.loop_solvers.variables import budget_attributes
from ...capture.own_solver.base import OwnSolver
from ...capture.runner import Runner
from ...errors import AuditError
from ..blame import relative_gap
from ..probe import Probe
from . import tolerances as tol
from .scores import Outcome, outcome_of
from .solvers import solver_of


def budget_paths(probe: Probe, solver: OwnSolver) -> list[str]:
    """Return the attributes that may hold a hand-written loop's budget, by their dotted paths."""
    if solver.budget in solver.attributes:
        return [solver.attributes[solver.budget]]
    paths = budget_attributes(probe.subject.root, solver.allowance)
    return paths[: tol.MOST_BUDGET_SOURCES]


def real_outcome(
    probe: Probe, answers: Answers, solver: OwnSolver, path: str, depth: int
) -> Outcome | None:
    """Return the outcome of the model with an attribute set for `depth`, unless it then raises."""
    runner = _runner_at(probe, solver, path, depth)
    done = runner.run_plainly(probe.require_reruns().original.call, nullcontext())
    probe.equilibrium.bindings.restore()
    if done.error is not None:
        return None
    try:
        return outcome_of(answers, done.output)
    except (AuditError, RuntimeError, IndexError):  # Its outputs have another shape.
        return None


def sets_the_depth(probe: Probe, solver: OwnSolver, path: str) -> bool:
    """Return whether the loop follows an attribute. Its value may equal the depth by chance."""
    depth = solver.depth - 1 if solver.has_stopped else solver.depth + 1
    twin = _with_budget(probe, solver, path, depth)
    is_followed = twin is not None and solver_of(twin).depth != solver.depth
    probe.equilibrium.bindings.restore()
    return is_followed


def step_follows_budget(probe: Probe) -> bool:
    """Return whether the attribute that is a loop's budget enters its step, as in z + g(z) / n."""
    probe.equilibrium.bindings.restore()
    solver = solver_of(probe)
    if solver.budget not in solver.attributes:
        return False
    twin = _with_budget(probe, solver, solver.attributes[solver.budget], 2 * solver.allowance)
    steps = []
    for each in (twin or probe, probe):
        each.equilibrium.bindings.restore()
        z = probe.z0
        for _ in range(tol.CHECKED_DEPTH):
            z = damped_step(z, each.f(z), each.alpha)
        steps.append(z - probe.z0)
    return relative_gap(*steps) > SAME_STATE


def _runner_at(probe: Probe, solver: OwnSolver, path: str, depth: int) -> Runner:
    """Return a runner with an attribute set for a depth. The two may differ, as in range(1, n)."""
    probe.equilibrium.bindings.restore()
    offset = attrgetter(path)(probe.subject.root) - solver.allowance
    return probe.require_reruns().runner.with_attributes({path: depth + offset})


def _with_budget(probe: Probe, solver: OwnSolver, path: str, depth: int) -> Probe | None:
    """Return the same solve, ready for use, in a pass with an attribute set for `depth`."""
    reruns = probe.require_reruns()
    changed = _runner_at(probe, solver, path, depth).capture(reruns.original.call)
    twin = changed.counterpart(probe.equilibrium, reruns.original)
    if changed.error or twin is None or twin.z.shape != probe.z.shape:
        return None
    twin.bindings.restore()
    return probe.of(twin)

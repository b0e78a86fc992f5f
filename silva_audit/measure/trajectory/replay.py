"""The iterates of a solve, run again from its start."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ..probe import Probe
from ..steps import stepping
from ..tolerances import REPLAY_STEPS
from . import tolerances as tol


def own_depth(probe: Probe) -> int:
    """Return the steps that the model's solve took, or else the most that it may have taken."""
    solver = probe.equilibrium.solver
    return solver.iterations or min(solver.max_iter or REPLAY_STEPS, REPLAY_STEPS)


def steps_to_replay(probe: Probe, residuals: Tensor) -> int:
    """Return the model's own depth, or several times that if a residual is above the target."""
    depth = own_depth(probe)
    if residuals.max() <= probe.targets.residual:
        return depth
    return max(depth, min(max(tol.REPLAY_DEPTHS * depth, tol.SHORTEST_REPLAY), tol.PATH_STEPS))


def replay(probe: Probe, steps: int, visit: Callable[[Tensor, Tensor], None]) -> None:
    """Run our equivalent of the model's solver, and call `visit(z, f(z))` at each iterate.

    It visits the start and at most `steps` more, and ends early once every sample is at rest.
    """
    visits, f = 0, stepping(probe)

    def visiting(z: Tensor) -> Tensor:
        nonlocal visits
        fz = f(z)
        # A later call at zero is the solver asking whether the state vanishes, not a step.
        if visits == 0 or z.any():
            visit(z, fz)
            visits += 1
        return fz

    probe.solve(replace(probe.own_config, max_iter=steps), probe.z0, visiting)

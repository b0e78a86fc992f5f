"""The hazards of a hand-written loop that calls of its f do not show.

The loop may draw a new mask between two calls of f, and a replay holds still what the loop does to
the weights. Either way the iteration that really runs is no fixed map.
"""

from typing import Any

import torch
from torch import Tensor, nn

from silva_networks.solvers.updates.picard import damped_step

from ..capture.equilibrium import Equilibrium
from ..capture.forward_pass import ForwardPass
from ..runtime.isolation import own_randomness
from ..runtime.variables import Place
from . import tolerances as tol
from .blame import relative_gap
from .probe import Probe, ratio, repeat_noise


def noise_around(twin: Probe, of_pass: ForwardPass) -> float:
    """Return the residual that a loop's own random numbers leave, if it is too large."""
    redraws = of_pass.redraws.get(twin.equilibrium.key)
    if redraws is None:
        return 0.0
    residuals = twin.residuals(twin.returned).nan_to_num(0, 0, 0)
    is_off = residuals > twin.targets.residual
    if is_off.any():
        is_off &= ~_is_on_the_path_of_f(twin)
    return residuals[is_off].max().item() if is_off.any() and redraws() else 0.0


def _is_on_the_path_of_f(twin: Probe) -> Tensor:
    """Return whether each sample ended where some number of f's own steps lead from its start.

    Then its loop has only stopped early, whatever numbers it drew.
    """
    z, sizes = twin.z0, twin.samples.norms(twin.returned)
    is_met = torch.zeros_like(sizes, dtype=torch.bool)
    for _ in range(1 + (twin.equilibrium.solver.iterations or tol.UNROLLED_ITERATIONS)):
        is_met |= ratio(twin.samples.norms(z - twin.returned), sizes) <= tol.ON_THE_PATH
        if is_met.all():
            break
        z = damped_step(z, twin.f(z), twin.alpha)
    return is_met


def memory_around(
    probe: Probe, solve: Equilibrium, of_pass: ForwardPass, explained: set[str]
) -> list[Place]:
    """Return what a solve's loop keeps changing in the model, if the next pass then differs.

    So a count of the steps or a copy of the last state is no memory. Nor is anything in the
    modules at the paths `explained`.
    """
    reruns = probe.require_reruns()
    moving = of_pass.rewrites.of(solve.key) if of_pass.rewrites else {}
    values = {place: moving[place] for place in sorted(moving) if place[0] not in explained}

    def matters(some: dict[Place, Any]) -> bool:
        if _moves(probe, probe.equilibrium, reruns.original, some):
            return True
        return of_pass is not reruns.original and _moves(probe, solve, of_pass, some)

    if not values or not matters(values):
        return []
    if not 1 < len(values) <= tol.MOST_BLAMED_ALONE:
        return list(values)
    return [place for place in values if matters({place: values[place]})] or list(values)


def _moves(
    probe: Probe, solve: Equilibrium, of_pass: ForwardPass, values: dict[Place, Any]
) -> bool:
    """Return whether a solve has another f in a pass that finds these values in the model."""
    reruns = probe.require_reruns()
    other = reruns.runner.with_planted(values).capture(
        of_pass.call, train=of_pass is not reruns.original
    )
    twin = other.counterpart(solve, of_pass)
    if twin is None or twin.z.shape != solve.z.shape:
        return False
    noise = tol.CARRIED_OVER if solve.z.is_cpu else repeat_noise(solve.z)
    # A replay takes a weight that is rebound in each round for a part of the state.
    is_a_weight = any(isinstance(value, nn.Parameter) for value in values.values())
    if is_a_weight and relative_gap(solve.z, twin.z) > noise:
        return True
    images = []
    for each in (solve, twin):
        each.bindings.restore()
        with own_randomness(probe.targets.seed):
            images.append(each.f(solve.z))
    return relative_gap(*images) > noise

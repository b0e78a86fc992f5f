"""Solves from other starting states.

Five other starts are tried. They can find other fixed points, but cannot rule them out.

Above 10,000 elements a sample, a solve that has nearly converged is spared its last steps: an entry
within 2% of its value at the model's stable fixed point gets that value. A thorough audit does not.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from silva_networks.solvers import SolverConfig

from ..report.evidence import Restarts
from . import tolerances as tol
from .family import Family, find_family, has_family
from .measurement import Measurement, Records, Unmeasurable
from .output_change import output_change
from .probe import Probe, filled, ratio


def measure_restarts(probe: Probe, records: Records) -> Restarts:
    """Return how many fixed points the model's kind of solver reaches, and their mean alignment.

    The asymptotic alignment score (Anil et al., 2022) is the cosine between a restart's fixed point
    and the model's.
    """
    norms, own = probe.samples.norms, probe.without_padding(probe.require_fixed_point())
    family_change = None
    # A slice through a curved family may cross it twice, so there no other fixed point counts.
    is_isolated = torch.ones(probe.samples.count, dtype=torch.bool, device=own.device)
    if has_family(probe, records):
        family = probe.shared(find_family)
        is_isolated = family.directions() == 0
        family_change = _change_along(probe, family, own)
        probe.equilibrium.bindings.restore()
        probe = probe.at(probe.z, family.quotient(probe.f, own))
    tolerance = max(tol.RESTART_TOLERANCE, probe.own_config.tol)
    config = replace(probe.own_config, tol=tolerance, max_iter=tol.RESTART_BUDGET)
    unit_noise, scaled_noise = probe.noise(), probe.entry * probe.noise()
    # Unit noise reaches basins that a small state's own scale does not.
    starts = [-own, scaled_noise, -3 * scaled_noise, unit_noise, -unit_noise]
    known_radii = probe.values(records.get("damped_radius"), "damped_radius")
    radii = filled(known_radii, 0.0).to(own.device)
    is_stable = bool((filled(known_radii, math.inf) < 1).all())
    margin = (1 - radii).abs().clamp(min=tol.SMALLEST_MARGIN) / probe.alpha
    reached, cosines = [own], []
    count = torch.ones(probe.samples.count, dtype=torch.int64, device=own.device)
    # A state with this residual is about NEARLY_CONVERGED from its fixed point.
    rough = replace(config, tol=max(tolerance, tol.NEARLY_CONVERGED * margin.min().item()))
    for start in starts:
        if probe.is_coarse and is_stable:
            z, fz = _restarted(probe, rough, config, start, own)
        else:
            z = probe.trial_solve(config, start).z
            fz = probe.f(z)
        scale, residual = torch.maximum(probe.scale, norms(z)), norms(fz - z)
        vanished = (norms(own) == 0) & (norms(z) < tol.VANISHED_SHARE * norms(start))
        arrived = (residual <= tol.RESTART_SLACK * tolerance * scale) | vanished
        error = (residual + torch.finfo(z.dtype).eps * scale) / margin
        apart = tol.DISTINCT_DISTANCE * scale + tol.DISTINCT_ABOVE_ERROR * error
        seen_before = torch.stack([norms(z - other) <= apart for other in reached]).any(0)
        count += arrived & ~seen_before & ~vanished & is_isolated
        reached.append(torch.where(probe.samples.spread(arrived), z, own))
        cosine = ratio(probe.samples.dots(z, own), norms(z) * norms(own))
        cosines.append(cosine.masked_fill(vanished, 1).masked_fill(~arrived, math.nan))
    alignment = torch.stack(cosines).nanmean(0)
    if alignment.isnan().all():
        raise Unmeasurable("no solve from another start converged")
    return Restarts(
        samples=probe.indices,
        starts=len(starts),
        fixed_points=count.tolist(),
        alignment=alignment.tolist(),
        family_change=family_change,
    )


def _restarted(
    probe: Probe, rough: SolverConfig, config: SolverConfig, start: Tensor, own: Tensor
) -> tuple[Tensor, Tensor]:
    """Return where a solve from `start` ends, and f there. It is hastened if that is `own`.

    After a `rough` solve, each entry that is all but back is put back, and the others go on. An
    entry in another basin, however small, stays there and so keeps its chance to move the rest.
    """
    solved, norms = probe.trial_solve(rough, start), probe.samples.norms
    if not solved.converged:
        return solved.z, probe.f(solved.z)
    z, reach = solved.z, tol.RETURNED_ENTRY * own.abs()
    for _ in range(tol.RETURNING_STEPS):
        if (norms(z - own) > tol.RETURNED_ENTRY * probe.scale).any():
            break
        z = torch.where((z - own).abs_() <= reach, own, z)
        fz = probe.f(z)
        if (norms(fz - z) <= config.tol * probe.scale).all():
            return z, fz
        z = z.lerp(fz, probe.alpha)
    z = probe.trial_solve(config, solved.z).z
    return z, probe.f(z)


def _change_along(probe: Probe, family: Family, own: Tensor) -> float:
    """Return how far the outputs move for a unit relative step along a family of fixed points."""
    if probe.equilibrium.nested:  # Its outputs are another point's f, which is judged itself.
        return 0.0
    start = own + tol.SHORT_FAMILY_STEP * family.step(probe)
    other = probe.at(start, family.quotient(probe.f, start)).finish.z
    return output_change(probe, own, other).max().item() / tol.SHORT_FAMILY_STEP


RESTARTS = Measurement(
    "restarts",
    measure_restarts,
    ("repeatability",),
    ("damped_radius",),
    cost="worst-points",
    runs_model=True,
)

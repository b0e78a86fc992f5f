"""What the spectrum says about a solver's damping, and what would help where none does."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.jacobian import Jacobian
from silva_networks.krylov import Gauge
from silva_networks.solvers import SolverConfig

from . import tolerances as tol
from .measurement import Records
from .probe import Probe


def guiding_eigenvalues(probe: Probe, records: Records) -> Tensor:
    """Return the outer eigenvalues of J in the worst samples, as near as they get to the end."""
    z = probe.finish.z.to(probe.z.dtype)
    return _radius_and_eigenvalues(probe, records, probe.f, z, 1.0)[1]


def undampable_real_part(probe: Probe, records: Records) -> float | None:
    """Return the largest real part of an eigenvalue of J at the fixed points, if it is too large.

    That is so if its whole error bar lies beyond 1, or beyond the target radius if that is lower.
    """
    edge, z = min(1.0, probe.targets.radius), probe.finish.z.to(probe.z.dtype)
    jacobian = Jacobian(probe.f, z, probe.jacobian(records).route, probe.samples)
    gauge = Gauge(None, rtol=tol.ROUGH_RADIUS_RTOL, limit=edge)
    found = probe.spectrum(jacobian, [gauge], coarse=probe.targets.coarse)
    beyond = found.value[found.value - found.error >= edge]
    return beyond.max().item() if len(beyond) else None


def best_alpha(eigenvalues: Tensor) -> float | None:
    """Return the damping that minimises max |1 - alpha + alpha lambda|, if that is then below 1."""
    if not len(eigenvalues):
        return None
    thousandths = torch.arange(1, 10, device="cpu") / 1000
    hundredths = torch.arange(1, 101, device="cpu") / 100
    alphas = torch.cat((thousandths, hundredths)).double()
    radii = (1 - alphas[:, None] + alphas[:, None] * eigenvalues).abs().amax(1)
    return round(alphas[radii.argmin()].item(), 3) if radii.min() < 1 else None


def working_scale(probe: Probe, records: Records) -> float | None:
    """Return the largest factor tried on the state's feedback that makes the solve end stably."""
    alpha = min(1.0, probe.alpha)
    tolerance = max(probe.own_config.tol, probe.targets.residual / 10)
    config = SolverConfig("picard", tol.SCALED_BUDGET, tolerance, alpha, stop_mode="relative")
    for scale in tol.FEEDBACK_SCALES:
        f = _with_scaled_feedback(probe, scale)
        result = probe.trial_solve(config, probe.z0, f)
        if not result.converged:
            continue
        radius, _ = _radius_and_eigenvalues(probe, records, f, result.z, alpha)
        if radius < min(1.0, probe.targets.radius):
            return scale
    return None


def _with_scaled_feedback(probe: Probe, scale: float) -> Map:
    """Return f with a SILVA transition's branches scaled, or else with its argument scaled."""
    field = probe.equilibrium.silva_field
    if field is None:
        return lambda z: probe.f(scale * z)

    def scaled(branch: Map) -> Map:
        return lambda y: scale * branch(y)

    return replace(field, branches=[replace(b, call=scaled(b.call)) for b in field.branches])


def _radius_and_eigenvalues(
    probe: Probe, records: Records, f: Map, z: Tensor, alpha: float
) -> tuple[float, Tensor]:
    """Return an upper bound on the samples' damped radii at z, and their eigenvalues pooled."""
    jacobian = Jacobian(f, z, probe.jacobian(records).route, probe.samples)
    detail = min(probe.samples.count, tol.GUIDING_SAMPLES)
    radii = probe.spectrum(jacobian, [Gauge(alpha, rtol=tol.ROUGH_RADIUS_RTOL)], detail=detail)
    radius = (radii.value + radii.error).nan_to_num(math.inf).max().item()
    pooled = [
        values[residuals < tol.GUIDING_RITZ_RESIDUAL]
        for values, residuals in radii.eigenvalues.values()
    ]
    if not pooled:
        return radius, torch.zeros(0, dtype=torch.complex128, device="cpu")
    return radius, torch.cat(pooled)

"""How the solve got to its state: the residual curves, their rate, and the steps needed.

The observed rate is the mean factor of the last six steps above rounding. The steps needed to reach
`max-residual` are observed, or else extrapolated from the damped radius. They are not extrapolated
for a residual that is above 0.5 or is not falling.
"""

import math
from dataclasses import replace
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor

from ..capture.trace import Trace
from ..report.distribution import tabled
from ..report.evidence import Curve
from ..report.record import EITHER, Number, by_sample
from . import tolerances as tol
from .measurement import Measurement, PointFields, Records
from .probe import Probe, filled, ratio
from .residual import Residuals


def _final_residual(curve: Curve) -> float:
    return math.inf if curve.residual[-1] is None else curve.residual[-1]


class Convergence(PointFields):
    """The course of a solve. `replayed` says that it left no trace, and was run again."""

    samples: list[int]
    observed_rate: list[Number]
    iterations_needed: list[Number]
    curves: list[Curve]
    replayed: Annotated[bool, EITHER, Field(exclude=True)]
    residual: Annotated[list[Number], Field(exclude=True)]
    damped_radius: Annotated[list[Number], Field(exclude=True)]

    def merged(self, later: Self) -> Self:
        """Return one record for both batches, with the worst curves and those of the table."""
        both = super().merged(later)
        shown = tabled(by_sample(both.residual, both.samples))
        shown += tabled(by_sample(both.damped_radius, both.samples))
        ranked = enumerate(sorted(both.curves, key=_final_residual, reverse=True))
        kept = [curve for k, curve in ranked if k < tol.MOST_CURVES or curve.sample in shown]
        return both.model_copy(update={"curves": kept})


def measure_curves(probe: Probe, records: Records) -> Convergence:
    """Return the worst samples' curves, and every sample's rate and steps to the target."""
    residuals: Residuals = records["residual"]
    final = filled(residuals.residual, math.nan, torch.float64)
    # The solver's own trace has the padding in it.
    replayed = probe.padding is not None or not probe.equilibrium.trace.covers(probe.layout)
    trace = _replay(probe, final) if replayed else probe.equilibrium.trace
    norms, sizes = trace.norms(probe.layout).cpu().double().unbind(1)
    curves = ratio(norms, torch.where(probe.vanishing.cpu(), probe.scale.cpu(), sizes))
    rate, steps = _late_rate(norms, curves > tol.RATE_ABOVE_FLOOR * residuals.residual_floor)
    if not torch.allclose(curves[-1], final, rtol=tol.SAME_RESIDUAL, equal_nan=True):
        curves = torch.cat((curves, final[None]))
    kept = max(tol.FEWEST_CURVES, min(tol.MOST_CURVES, tol.MOST_CURVE_VALUES // len(curves)))
    ranked = final.nan_to_num(math.inf).argsort(descending=True, stable=True).tolist()
    known_radii = probe.values(records.get("damped_radius"), "damped_radius")
    radii = filled(known_radii, math.nan, torch.float64)
    shown = tabled(by_sample(residuals.residual)) + tabled(by_sample(known_radii))
    worst = [i for k, i in enumerate(ranked) if k < kept or i in shown]
    return Convergence(
        samples=probe.indices,
        observed_rate=rate.masked_fill(steps == 0, math.nan).tolist(),
        iterations_needed=_steps_needed(curves, radii, rate, probe.targets.residual).tolist(),
        curves=[
            Curve(sample=probe.indices[i], residual=[float(f"{value:.3g}") for value in curve])
            for i, curve in zip(worst, curves.T[worst].tolist(), strict=True)
        ],
        replayed=replayed,
        residual=residuals.residual,
        damped_radius=known_radii,
    )


CURVES = Measurement("curves", measure_curves, ("residual",), ("damped_radius",), always=True)


def _late_rate(norms: Tensor, above_noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's mean factor over its last steps above noise, and how many those are.

    Both arguments are shaped (calls, samples).
    """
    end = (above_noise * torch.arange(len(norms), device="cpu")[:, None]).amax(0, keepdim=True)
    start = (end - tol.RATE_WINDOW).clamp(min=0)
    rate = (norms.gather(0, end) / norms.gather(0, start)) ** (1 / (end - start))
    return rate[0], (end - start)[0]


def _steps_needed(curves: Tensor, radii: Tensor, rate: Tensor, target: float) -> Tensor:
    """Return each sample's steps to `target`: observed, or log(target / residual) / log(radius)."""
    reached = curves <= target
    # In a cycle, or this far from the fixed point, the radius at the state predicts nothing.
    too_slow = 1 - rate < (1 - radii) * tol.EXTRAPOLATION_PACE
    useless = too_slow | (curves[-1] > tol.EXTRAPOLATION_REACH) | (radii == 0) | (radii >= 1)
    further = (target / curves[-1]).log() / radii.masked_fill(useless, math.nan).log()
    return torch.where(reached[-1], reached.int().argmax(0), len(curves) - 1 + further.ceil())


def _replay(probe: Probe, final: Tensor) -> Trace:
    """Return the trace of our equivalent of a marked loop, run as far as the loop got."""
    solver, config = probe.equilibrium.solver, probe.own_config
    if solver.iterations:
        config = replace(config, max_iter=solver.iterations)
    else:
        steps = min(solver.max_iter or tol.REPLAY_STEPS, tol.REPLAY_STEPS)
        reached = final.nan_to_num(0).max().item()
        config = replace(config, max_iter=steps, tol=max(config.tol, reached))
    trace = Trace([probe.layout])
    probe.solve(config, probe.z0, trace.recording(probe.f))
    return trace

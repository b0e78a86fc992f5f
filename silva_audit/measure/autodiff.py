"""Autodiff against central differences.

They are compared in three directions, at up to four step sizes. An error below about 0.2% is within
the allowance and goes unnoticed, as does a larger one in half precision.
"""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from silva_networks.jacobian import Jacobian, difference_step, typical_entry
from silva_networks.precision import widened

from ..report.record import FIRST, Evidence, Merge, Number
from . import tolerances as tol
from .blame import module_calls
from .measurement import Measurement, Records
from .probe import Probe, ratio


class AutodiffCheck(Evidence):
    """Each sample's relative `mismatch`, zero within the noise, and the module to blame."""

    samples: list[int]
    mismatch: list[Number]
    where: Annotated[str | None, FIRST]
    agrees: Annotated[bool, Merge(min)]


class _Trial(NamedTuple):
    """What one central difference shows of each sample. The figures are per unit step."""

    gap: Tensor
    size: Tensor
    """The size of J v."""
    is_real: Tensor
    """Whether the gap is beyond its allowance."""
    acquits: Tensor
    """Whether the gap is so small that a real one at another step size would fade to it."""


def check_jacobian(probe: Probe, records: Records) -> AutodiffCheck:
    """Return how far u . (f(z + v) - f(z - v)) / 2 is from (J^T u) . v, for a few u and v.

    A kink or jump within reach spoils a central difference by just as much as it shows in the
    second difference, so that is the allowance. A true fault is the same at every step size.
    """
    samples, step = probe.samples, difference_step(probe.z.dtype)
    centre = probe.z + tol.KINK_CLEARANCE * step * probe.entry * probe.noise()
    cotangents = [probe.noise().sign_() for _ in range(tol.COTANGENTS)]
    # The graph is let go at once, so that the calls of f below can use its memory.
    pulled = list(map(Jacobian(probe.f, centre, "autograd").vjp, cotangents))
    value = probe.f(centre)
    rounding = torch.finfo(centre.dtype).eps / 2 * samples.norms(value)

    def compare(v: Tensor) -> _Trial:
        ahead, behind = centre + v, centre - v
        up, down = probe.f(ahead) - value, probe.f(behind) - value
        moved, slope = (ahead - behind).div_(2), (up - down).div_(2)
        claimed = torch.stack([samples.dots(row, moved) for row in pulled])
        seen = torch.stack([samples.dots(u, slope) for u in cotangents])
        gap, length = _rms(seen - claimed), samples.norms(moved)
        size = torch.maximum(samples.norms(slope), _rms(claimed))
        at_any_step = tol.ALLOWED_SLOPE_SHARE * size + tol.ALLOWED_STEP_SHARE * length
        allowance = at_any_step + tol.ALLOWED_BENDS * (samples.norms(up + down) / 2 + rounding)
        acquits = gap < at_any_step / tol.FADING_GAP
        return _Trial(gap / length, size / length, gap > allowance, acquits)

    # The residual lies along the slowest modes, which a random direction hardly touches.
    residual = (probe.fz - probe.z).nan_to_num(0, 0, 0)
    slowest = residual / samples.spread(typical_entry(residual, samples)).to(residual.dtype)
    mismatch, faulty_step = torch.zeros_like(rounding), None
    for direction in (probe.noise(), probe.noise(), slowest):
        v = step * probe.entry * direction
        trials = [compare(v)]
        if trials[0].acquits.all():
            continue
        trials.append(compare(v / tol.STEP_RATIO))
        if not any(trial.is_real.any() for trial in trials):
            continue
        others = [compare(tol.STEP_RATIO * v), compare(step * direction)]
        least = torch.stack([trial.gap for trial in trials + others]).nan_to_num(torch.inf).amin(0)
        for gap, size, real, _ in trials:
            fades = least < gap / tol.FADING_GAP
            confirmed = ratio(gap, size).clamp(max=1).masked_fill(~real | fades, 0)
            mismatch = torch.maximum(mismatch, confirmed)
            if confirmed.any():
                faulty_step = v
    return AutodiffCheck(
        samples=probe.indices,
        mismatch=mismatch.tolist(),
        where=None if faulty_step is None else _blame(probe, centre, faulty_step),
        agrees=faulty_step is None,
    )


JACOBIAN_CHECK = Measurement("jacobian_check", check_jacobian, ("repeatability",), always=True)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean(0).sqrt()


def _blame(probe: Probe, centre: Tensor, v: Tensor) -> str | None:
    """Return the first module whose results have a wrong derivative, and its arguments not."""
    leaf = centre.clone().requires_grad_()
    with torch.enable_grad():
        recorded = module_calls(probe.subject, lambda: probe.f(leaf))
    ahead = module_calls(probe.subject, lambda: probe.f(centre + v))
    behind = module_calls(probe.subject, lambda: probe.f(centre - v))

    def error(tensor: Tensor, up: Tensor, down: Tensor) -> float:
        """Return the relative error of a tensor's derivative along v."""
        slope = ((up - down) / 2).nan_to_num(0, 0, 0)
        seen = widened(slope.abs()).square().sum().item()
        if seen == 0:
            return 0.0
        if not tensor.requires_grad:
            return 1.0
        (row,) = torch.autograd.grad(tensor, leaf, slope, retain_graph=True, materialize_grads=True)
        return abs((widened(row) * v).nansum().item() / seen - 1)

    for key, call in recorded.items():
        if key not in ahead or key not in behind:
            continue
        given = max(map(error, call.given, ahead[key].given, behind[key].given), default=0)
        results = map(error, call.returned, ahead[key].returned, behind[key].returned)
        if max(results, default=0) > tol.DERIVATIVE_BLAME_FLOOR + tol.DERIVATIVE_BLAME_GAIN * given:
            path, _ = key
            return path or None
    return None

"""How much a perturbation can grow before it decays.

This is the peak of the norm of the damped iteration's kth power, for k = 1, 2, 4, ..., 256. The
peak that is found is a lower bound.
"""

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.krylov import Gauge, extents

from ..report.evidence import Growth
from . import tolerances as tol
from .family import without_family
from .measurement import Measurement, Records, Unmeasurable
from .probe import Probe, filled, trusts_autodiff


def measure_growth(probe: Probe, records: Records) -> Growth:
    """Return sigma_max(J), and the peak of |((1 - alpha) I + alpha J)^k| over k = 1, 2, 4, ...

    Each norm is a lower bound from power iteration. The search ends at one below 1, after which
    none can be a peak, or once they have fallen a few times running.
    """
    if not trusts_autodiff(records):
        raise Unmeasurable("it needs J^T, and autodiff cannot be trusted here")
    samples, jacobian = probe.samples, without_family(probe, records).jacobian(records)
    gauge = Gauge(rtol=tol.SINGULAR_VALUE_RTOL, limit=torch.inf)
    if probe.is_coarse:
        # J^T J has no negative eigenvalue, and a search that looks only to the right ends sooner.
        gauge = Gauge(None, rtol=tol.COARSE_SINGULAR_VALUE_RTOL, limit=torch.inf)
    squared = extents(
        lambda v: jacobian.vjp(jacobian.jvp(v)),
        probe.z,
        samples,
        [gauge],
        precision=jacobian.precision,
        memory=probe.targets.memory,
        coarse=probe.is_coarse,
        parts=None,  # A symmetric map carries nothing one way.
    )
    singular = squared.value[0].sqrt()
    stable = filled(probe.values(records["damped_radius"], "damped_radius"), 1.0) < 1
    peak = torch.ones_like(singular)
    peak_step = torch.zeros(samples.count, dtype=torch.int64, device="cpu")
    growing = (squared.value[0] + squared.error[0] > 1) & stable

    def unit(v: Tensor) -> Tensor:
        return (v / samples.spread(samples.norms(v)).to(v.dtype)).nan_to_num(0, 0, 0)

    def power(product: Map, v: Tensor, k: int) -> Tensor:
        """Return T^k v / |v|, or the same for the transpose of T."""
        v = unit(v)
        for _ in range(k):
            v = torch.lerp(v, product(v), probe.alpha)
        return v

    k, v, norms = 1, power(jacobian.jvp, power(jacobian.vjp, probe.noise(), 1), 1), []
    while growing.any() and k <= tol.LONGEST_POWER:
        # The last direction is a good start for the next k, and fresh noise covers a new hump.
        v = unit(v) + unit(probe.noise())
        v = power(jacobian.jvp, power(jacobian.vjp, v, k), k)
        norms.append(samples.norms(power(jacobian.vjp, v, k)).cpu())
        higher = growing & (norms[-1] > peak)
        peak, peak_step = torch.where(higher, norms[-1], peak), torch.where(higher, k, peak_step)
        growing &= norms[-1] > (1 if k > 1 else tol.FIRST_NORM_SLACK)
        if len(norms) > tol.GROWTH_FALLS:
            growing &= (torch.stack(norms[-tol.GROWTH_FALLS - 1 :]).diff(dim=0) > 0).any(0)
        k *= 2
    return Growth(
        samples=probe.indices,
        singular_value=singular.tolist(),
        peak=peak.masked_fill(~stable, torch.nan).tolist(),
        peak_step=peak_step.tolist(),
    )


GROWTH = Measurement(
    "growth", measure_growth, ("damped_radius",), ("jacobian_check",), cost="worst-points"
)

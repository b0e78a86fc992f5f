"""Stability at a state that rests on a kink of f, where J shows one side only.

Three small disturbances are followed through f for 40 steps. That can find growth, but it cannot
rule growth out.
"""

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.jacobian import difference_step, typical_entry

from ..report.evidence import Kinks
from . import tolerances as tol
from .apart import measured_alone
from .family import has_family, without_family
from .measurement import Measurement, Records
from .probe import Probe, converged, ratio


def measure_kinks(probe: Probe, records: Records) -> Kinks:
    """Return the converged samples in which small disturbances grow when followed through f.

    At z = 0, autodiff gives relu(2 z) the slope 0, and yet any positive disturbance doubles. A rate
    is recorded if it reaches the target at two sizes of disturbance, and J does not explain it.
    """
    probe, target = without_family(probe, records), probe.targets.radius
    size, noise = difference_step(probe.z.dtype) * probe.entry, probe.noise()
    kinked = converged(probe, records) & _is_on_kink(probe, size * noise)
    if not kinked.any() or (not has_family(probe, records) and _decays_alone(probe, kinked, noise)):
        return Kinks(samples=[], growth=[])
    margin, growth = 1 + tol.KINK_MARGIN * probe.alpha, torch.zeros_like(probe.scale)
    for start in _starts(noise):
        rate = _rate(probe, _through_f(probe, size), start, kinked)
        if (growing := rate >= target).any():
            finer = _rate(probe, _through_f(probe, size / tol.STEP_RATIO), start, growing)
            rate = torch.minimum(rate, finer)
            explained = rate <= margin * _rate(probe, probe.jacobian(records).jvp, start, growing)
            growth = torch.maximum(growth, rate.masked_fill(explained | (rate < target), 0))
    positions = growth.nonzero().flatten().tolist()
    return Kinks(samples=[probe.indices[i] for i in positions], growth=growth[positions].tolist())


KINKS = Measurement(
    "kinks",
    measure_kinks,
    ("repeatability", "residual"),
    ("jacobian_check", "damped_radius"),
    always=True,
)


def _is_on_kink(probe: Probe, v: Tensor) -> Tensor:
    """Return whether each sample's second difference shrinks as v does, within a factor of two.

    Curvature fades sooner than that, and a jump does not fade.
    """
    wide, narrow = (
        probe.samples.norms((probe.f(probe.z + u) - probe.fz) + (probe.f(probe.z - u) - probe.fz))
        for u in (v, v / tol.STEP_RATIO)
    )
    expected = wide / tol.STEP_RATIO
    rounding = tol.KINK_ABOVE_ROUNDING * torch.finfo(v.dtype).eps * probe.samples.norms(probe.fz)
    return (narrow > expected / 2) & (narrow < 2 * expected) & (narrow > rounding)


def _decays_alone(probe: Probe, kinked: Tensor, noise: Tensor) -> bool:
    """Return whether no disturbance grows in the `kinked` samples, if they are few enough to part.

    Among very many ReLUs, some sample has one at its kink by chance.
    """
    rows = kinked.nonzero().flatten()
    solves = probe.reruns.original.equilibria if probe.reruns else ()
    steps = sum(each.solver.iterations or tol.KINK_CALLS for each in solves)
    if len(rows) * (steps + tol.KINK_CALLS) > tol.KINK_APART_SHARE * tol.KINK_CALLS * len(kinked):
        return False

    def decays(twin: Probe) -> bool:
        slope = _through_f(twin, difference_step(twin.z.dtype) * twin.entry)
        starts = _starts(twin.samples.join(probe.samples.split(noise)[rows]))
        rates = (_rate(twin, slope, start, kinked[rows]) for start in starts)
        return all((rate < probe.targets.radius).all() for rate in rates)

    return bool(measured_alone(probe, rows, decays))


def _starts(noise: Tensor) -> tuple[Tensor, ...]:
    return noise, -noise, noise.abs()


def _through_f(probe: Probe, size: Tensor) -> Map:
    """Return the map from a disturbance of the state to that of f, both in units of `size`."""
    return lambda v: (probe.f(probe.z + size * v) - probe.fz).div_(size)


def _rate(probe: Probe, slope: Map, v: Tensor, wanted: Tensor) -> Tensor:
    """Return the mean gain of the later steps of v -> (1 - alpha) v + alpha slope(v).

    It is 0 for a sample that is not `wanted`, or in which v dies out.
    """
    samples, gains = probe.samples, []
    for _ in range(tol.KINK_STEPS):
        v = v / samples.spread(typical_entry(v, samples)).to(v.dtype)
        before, v = samples.norms(v), torch.lerp(v, slope(v), probe.alpha)
        gains.append(ratio(samples.norms(v), before))
        wanted = wanted & (torch.stack(gains).prod(0) > tol.KINK_DIED_OUT)
        if not wanted.any():
            break
    rate = torch.stack(gains[len(gains) // 2 :]).log().mean(0).exp().round(decimals=5)
    return torch.where(wanted, rate, 0.0)

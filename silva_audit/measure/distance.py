"""How far the returned state is from its fixed point.

The distance is `|(I - J)^-1 r| / |f(z)|`, for `r = f(z) - z`. That holds to first order only, so it
is taken for residuals up to 0.05. For a state in half precision, f is evaluated in float32.

Above 10,000 elements a sample, a distance that can decide no verdict may be taken to a few percent,
unless the audit is thorough.
"""

import math
import operator
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.krylov import resolvent
from silva_networks.krylov.groups import sample_groups

from ..report.record import UNION, Merge, Number
from . import tolerances as tol
from .family import find_family, has_family, without_family
from .measurement import Measurement, PointFields, Records
from .probe import Probe, converged, filled, ratio, trusts_autodiff
from .secants import Secants, are_quicker


class Distances(PointFields):
    """Each sample's relative distance. `unmeasured` says why a sample within reach has none."""

    samples: list[int]
    distance: list[Number]
    methods: Annotated[list[str], UNION]
    unmeasured: Annotated[dict[str, str], Merge(operator.or_)]


class Gaps(NamedTuple):
    """What lies between the returned state and its fixed point, entry by entry."""

    target: Tensor
    """The fixed point."""
    error: Tensor
    """The way from the returned state to it."""
    allowance: Tensor
    """How much of that rounding explains."""
    doubt: Tensor
    """The size below which an entry of the fixed point may really be zero."""


def measure_distance(probe: Probe, records: Records) -> Distances:
    """Return |(I - J)^-1 r| / |f(z)| for r = f(z) - z: Newton's step, solved by GMRES.

    It means little far from equilibrium, so samples with a large residual are left out. In half
    precision r and J are taken in float32, since a step that rounds away would read as none.
    """
    reach = max(tol.DISTANCE_REACH, probe.targets.residual)
    near = filled(records["residual"].residual, math.inf) <= reach
    is_slow = bool((_margins(probe, records) < tol.SLOW_MARGIN).any())
    roughly = (
        probe.is_coarse and trusts_autodiff(records) and not is_slow and are_quicker(probe.wide)
    )
    distance = _distances(probe, records, near, roughly)
    if roughly:
        is_far = distance > tol.ROUGH_DISTANCE_IN_TARGETS * probe.targets.residual
        is_open = (near & distance.isnan()) | (is_far & converged(probe, records).cpu())
        if is_open.any():
            distance = torch.where(is_open, _distances(probe, records, is_open), distance)
    unmeasured = {}
    if distance[near].isnan().any():
        unmeasured["distance"] = "I - J is singular, or too nearly so for GMRES"
    return Distances(
        samples=probe.indices,
        distance=distance.tolist(),
        methods=["gmres"] if near.any() else [],
        unmeasured=unmeasured,
    )


DISTANCE = Measurement(
    "distance", measure_distance, ("damped_radius", "residual"), ("jacobian_check",), always=True
)


def gaps_to_the_fixed_point(probe: Probe, records: Records) -> Gaps:
    """Return the gaps to where the solve ends if it is finished, as states of `probe.wide`."""
    return probe.shared(_find_gaps, records)


def _find_gaps(probe: Probe, records: Records) -> Gaps:
    wide, finish = probe.wide, probe.finish
    there = wide.at(finish.z, without_family(probe, records).wide.f)
    # A mode this slow can outlast the finishing solve, and Newton's step takes it to its end.
    is_slow = (_margins(probe, records) < tol.SLOW_MARGIN) & converged(probe, records).cpu()
    error = finish.z - wide.z
    if is_slow.any():
        error = error + _newton_step(there, records, is_slow)[0]
    if has_family(probe, records):
        error = probe.shared(find_family).across(error)
    rounding = torch.finfo(probe.z.dtype).eps * finish.z.abs()
    return Gaps(
        target=wide.z + error,
        error=error,
        allowance=tol.REST_ABOVE_NOISE * finish.noise + rounding,
        doubt=tol.KNOWN_ABOVE_NOISE * finish.noise
        + tol.KNOWN_ABOVE_RESIDUAL * (there.fz - there.z).abs(),
    )


def _margins(probe: Probe, records: Records) -> Tensor:
    """Return how far each sample's damped radius is from 1."""
    return (1 - filled(probe.values(records["damped_radius"], "damped_radius"), 0.0)).abs()


def _allowed_secant_gaps(probe: Probe, records: Records) -> Tensor:
    """Return how far each sample's secants may be off: less where a slow mode could fail it."""
    margins, target = _margins(probe, records), probe.targets.residual
    residuals = filled(probe.values(records["residual"], "residual"), math.inf)
    is_at_stake = converged(probe, records).cpu() & (residuals > margins * target)
    strict = (tol.SECANT_MARGIN_SHARE * margins).clamp(max=tol.SECANT_GAP)
    return torch.where(is_at_stake, strict, tol.SECANT_GAP)


def _distances(probe: Probe, records: Records, wanted: Tensor, roughly: bool = False) -> Tensor:
    """Return the relative length of each Newton step, or NaN for a sample that has none."""
    step, is_solved = _newton_step(without_family(probe, records).wide, records, wanted, roughly)
    return ratio(probe.samples.norms(step), probe.scale).cpu().masked_fill(~is_solved, math.nan)


def _newton_step(
    probe: Probe, records: Records, wanted: Tensor, roughly: bool = False
) -> tuple[Tensor, Tensor]:
    """Return (I - J)^-1 r, and which of the `wanted` samples GMRES solved. The others get zeros."""
    samples, device, memory = probe.samples, probe.z.device, probe.targets.memory
    step, is_solved = torch.zeros_like(probe.z), torch.zeros_like(wanted)
    if not wanted.any():
        return step, is_solved
    jacobian, residual = probe.jacobian(records), (probe.fz - probe.z).nan_to_num(0, 0, 0)
    rtol = min(tol.DISTANCE_RTOL, tol.DISTANCE_MARGIN_SHARE * _margins(probe, records).min().item())
    rtol = max(rtol, tol.DISTANCE_ABOVE_PRECISION * jacobian.precision)
    product: Map = jacobian.jvp
    budget, precision = tol.DISTANCE_PRODUCTS, 0.0
    if roughly:
        product = Secants(probe, _allowed_secant_gaps(probe, records).to(device))
        budget, precision = tol.DISTANCE_SECANTS, tol.SECANT_PRECISION
    groups = sample_groups(
        samples.sizes,
        wanted.nonzero().flatten(),
        lambda n: tol.DISTANCE_BYTES_PER_ELEMENT * n,
        memory,
    )
    for group in groups:
        part = samples if len(group) == samples.count else samples.take(group.to(device))
        solved = resolvent(product, residual, part, rtol, budget, memory, precision)
        assert solved.relative is not None
        if roughly and solved.iterations >= budget:  # What is left may lie along a slow mode.
            break
        reached = solved.relative <= max(tol.DISTANCE_ACCEPTED, rtol)
        step += torch.where(part.spread(reached), solved.x, 0)
        is_solved[group] = reached.cpu()
    return step, is_solved

"""Families of fixed points, along which J has the eigenvalue 1 because of an exact symmetry.

Examples are Sinkhorn's shift, a conserved sum, and entries that f only copies. Those directions are
left out of the radii, the distances and the gradient check, and `Point.symmetries` counts them.
Copied entries of an inline loop are boundary values, and are not counted.

A direction belongs to a family if its eigenvalue is 1 to within 16 roundings (2e-6 in float32), and
if f has a fixed point again, with no drift, after a finite step along it. So an eigenvalue of
0.99999, a slow drift, `z + z^3`, a Jordan block, entries that froze during the solve and the
identity are not excused.

Beside copied entries, any number of directions is found in a sample of up to 1,024 entries. A wider
sample may have up to 128, or else so many that fewer than 512 others remain, if `memory-mib`
allows. In half precision, or on the edge of a family, none is found, and stability stays undecided.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from silva_networks.field import Map
from silva_networks.samples import Samples
from silva_networks.solvers.stopping import is_half_precision

from . import tolerances as tol
from .neutral import Subspace, neutral_subspace, solved
from .probe import Probe


@dataclass(frozen=True, eq=False)
class Family:
    """The directions in which each sample's fixed point can move and stay one."""

    frozen: Tensor
    """Which entries f only copies."""
    neutral: Subspace
    """The other directions."""
    free_entries: Tensor
    """How many entries of each sample are neither frozen nor padding."""

    def directions(self) -> Tensor:
        """Return the number of directions in each sample, but for its frozen entries."""
        return self.neutral.dimensions(self.free_entries)

    def count(self) -> Tensor:
        """Return the number of directions in each sample, (samples,)."""
        return self.directions() + _count(self.neutral.samples, self.frozen)

    def across(self, v: Tensor) -> Tensor:
        """Return what is left of v without its parts along the family."""
        return self.neutral.across(v.masked_fill(self.frozen, 0))

    def quotient(self, f: Map, through: Tensor) -> Map:
        """Return f, held to the slice that crosses the family at the state `through`.

        Its Jacobian has the eigenvalues of f's, but 0 in place of each 1 of the family.
        """
        return lambda z: through + self.across(f(torch.where(self.frozen, through, z)) - through)

    def only(self, kept: Tensor) -> "Family":
        """Return the family of the `kept` samples."""
        frozen = self.frozen & self.neutral.samples.spread(kept)
        return replace(self, frozen=frozen, neutral=self.neutral.only(kept))

    def step(self, probe: Probe) -> Tensor:
        """Return a random step along the family whose largest entry is a typical one of z."""
        noise = probe.noise()
        step = noise - self.across(noise)
        largest = probe.samples.split(step).abs().amax(1)
        return (step * probe.entry / probe.samples.spread(largest)).nan_to_num(0, 0, 0)


def find_family(probe: Probe) -> Family:
    """Return each sample's family of fixed points. One that has none gets no direction.

    A direction counts if J v = v to rounding, and if f has a fixed point again after a finite step
    along it. So a slow mode, a drift and z + z^3 do not. Nor does the identity, which leaves
    nothing to converge.
    """
    if is_half_precision(probe.z.dtype):  # Its rounding cannot tell 1 from 0.99.
        return Family(
            torch.zeros_like(probe.z, dtype=torch.bool), Subspace.empty(probe), probe.sizes
        )
    at_rest, frozen = probe.at(probe.finish.z), _frozen_entries(probe)
    free = probe.without_padding(~frozen)
    family = Family(frozen, Subspace.empty(probe), _count(probe.samples, free))
    held = at_rest.at(at_rest.z, family.quotient(probe.f, at_rest.z))
    family = replace(family, neutral=neutral_subspace(held, free, probe.finish.arrived))
    is_real = probe.finish.arrived & (family.count() < probe.sizes)
    # An accelerated solver can follow a drift until the state is so large that it rounds away.
    reach = probe.samples.norms(probe.z0) + probe.samples.norms(probe.f(probe.z0))
    is_real &= probe.samples.norms(probe.z) <= tol.FAMILY_REACH * reach
    if family.directions().any():
        is_real &= _stays_at_rest(at_rest, family)
    # Entries that moved and then froze were taken for finished, and are no boundary values.
    moved = family.frozen & (probe.z != probe.z0)
    return family.only(is_real & (_count(probe.samples, moved) == 0))


def _frozen_entries(probe: Probe) -> Tensor:
    """Return which entries f copies bit for bit, from states near and far."""
    frozen = probe.without_padding(torch.ones_like(probe.z, dtype=torch.bool))
    near, far = (probe.z + size * probe.entry * probe.noise() for size in (1e-2, 1))
    frozen = frozen & (probe.f(near) == near)
    for z in (far, torch.zeros_like(probe.z)):
        fz = probe.f(z)
        frozen = frozen & ((fz == z) | fz.isnan())  # f need not be defined that far away.
    return frozen


def _count(samples: Samples, flags: Tensor) -> Tensor:
    """Return how many of each sample's entries are flagged."""
    return samples.norms(flags.float()).square().round().long()


def _stays_at_rest(probe: Probe, family: Family) -> Tensor:
    """Return whether each sample has no drift along the family, here and some steps away.

    A family may end, as weights that must stay positive do. So a long step may also be undone, if
    a short one is not.
    """
    is_real, _ = _drift(probe, family, torch.zeros_like(probe.z))
    step = family.step(probe)
    for signed in (step, -step):
        rests, repels = _drift(probe, family, tol.LONG_FAMILY_STEP * signed)
        if not rests.all():
            rests |= ~repels & _drift(probe, family, tol.SHORT_FAMILY_STEP * signed)[0]
        is_real &= rests
    return is_real


def _drift(probe: Probe, family: Family, step: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each sample rests after a step along the family, and whether it moves on."""
    samples, start = probe.samples, probe.z + step
    finish = probe.at(start, family.quotient(probe.f, start)).finish
    there = probe.at(finish.z)
    # What is left across the family would leak into the drift, so one Newton step takes it out.
    jvp, residual = there.unchecked_jacobian.jvp, there.fz - there.z
    newton_step = solved(there, lambda v: family.across(jvp(v)), family.across(residual))
    drift = residual + jvp(newton_step) - newton_step
    jitters = (tol.DRIFT_JITTER * probe.entry * probe.noise() for _ in range(tol.DRIFT_DRAWS))
    bends = [probe.f(there.z + v) + probe.f(there.z - v) - 2 * there.fz for v in jitters]
    # The state's own rounding may fall either way, or the same way in every entry.
    ulps = torch.finfo(start.dtype).eps * there.z
    roundings = [ulps, ulps.abs(), ulps * probe.noise().sign()]

    def along(v: Tensor) -> Tensor:
        v = v.masked_fill(family.frozen, 0)
        return samples.norms(v - family.across(v))

    rounding = sum(torch.stack([*map(along, each)]).amax(0) for each in (bends, roundings))
    rests = finish.arrived & (along(drift) <= tol.DRIFT_ABOVE_ROUNDING * rounding)
    return rests, (samples.dots(drift, step) > 0) & finish.arrived


def across_its_family(probe: Probe) -> Probe:
    """Return a probe of the map that is left once the family's directions are taken out."""
    return probe.at(probe.z, probe.shared(find_family).quotient(probe.f, probe.z))


def has_family(probe: Probe, records: Mapping[str, Any]) -> bool:
    """Return whether the radii of some of a probe's samples leave out a family."""
    return any(probe.values(records.get("damped_radius"), "symmetries"))


def without_family(probe: Probe, records: Mapping[str, Any]) -> Probe:
    """Return the probe whose Jacobian the radii are of."""
    return probe.shared(across_its_family) if has_family(probe, records) else probe

"""How much each branch of a SILVA transition adds to its radius.

The worst sample's damped radius is taken with each branch left out of J in turn. The effects of the
branches do not add up.
"""

from typing import Self

import torch

from silva_networks.jacobian import Jacobian
from silva_networks.krylov import Gauge

from ..report.record import Evidence, Number
from . import tolerances as tol
from .measurement import Measurement, Records
from .probe import Probe, filled, trusts_autodiff


class BranchRadii(Evidence):
    """The worst sample's damped `radius`, and the same `without` each term, by its position."""

    radius: float = 0.0
    without: dict[int, Number] = {}

    def merged(self, later: Self) -> Self:
        """Return the record of the less stable sample."""
        return max(self, later, key=lambda record: record.radius)


def measure_branches(probe: Probe, records: Records) -> BranchRadii:
    """Return the worst sample's damped radius with each branch left out of J in turn."""
    field = probe.equilibrium.silva_field
    radii = filled(probe.values(records.get("damped_radius"), "damped_radius"), 0.0)
    if field is None or not trusts_autodiff(records) or not radii.any():
        return BranchRadii()
    worst = radii.argmax().view(1)
    gauge = Gauge(probe.alpha, rtol=tol.ROUGH_RADIUS_RTOL, limit=torch.inf)
    without: dict[int, Number] = {}
    for position, term in enumerate(field.terms):
        if any(term is branch for branch in field.branches):
            jacobian = Jacobian(field.holding(term), probe.z, "autograd")
            measured = probe.spectrum(jacobian, [gauge], worst, coarse=probe.targets.coarse)
            without[position] = measured.value[0, worst].item()
    return BranchRadii(radius=radii.max().item(), without=without)


BRANCHES = Measurement(
    "branches", measure_branches, uses=("jacobian_check", "damped_radius"), cost="worst-samples"
)

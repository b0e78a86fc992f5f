"""Stability at the fixed point that a solve did not reach.

A sample that is unconverged or cycling is solved on, first with the model's kind of solver and then
with Anderson's, for up to 1,000 steps each. The radii are taken where it arrives. If neither solver
comes within `max-residual`, its stability stays undecided.
"""

import torch

from ..report.evidence import Repulsion
from ..report.point import is_unsettled
from .measurement import Measurement, Records
from .probe import Probe
from .radii import radii_of


def measure_repulsion(probe: Probe, records: Records) -> Repulsion:
    """Return the radii of each unsettled sample at the fixed point that finishing the solve finds.

    The state where it stopped says nothing: an iteration that circles an unstable fixed point can
    look stable wherever it is, and one on its way to a stable point can look unstable. A sample
    gets `None` if no solver brings its residual within the target.
    """
    target, floor = probe.targets.residual, records["residual"].residual_floor
    pairs = zip(records["residual"].residual, records["curves"].observed_rate, strict=True)
    unsettled = [i for i, pair in enumerate(pairs) if is_unsettled(*pair, target, floor)]
    if not unsettled:
        return Repulsion(samples=[], damped_radius=[])
    sought = torch.zeros(probe.samples.count, dtype=torch.bool, device="cpu")
    sought[unsettled] = True
    sought &= (probe.finish.residual <= target).cpu()
    radii = radii_of(probe.wide.at(probe.finish.z), records, sought, detail=0)
    lower_bounds = [
        None if radius is None else radius - (error or 0.0)
        for radius, error in zip(radii.damped_radius, radii.damped_radius_error, strict=True)
    ]
    return Repulsion(
        samples=[probe.indices[i] for i in unsettled],
        damped_radius=[lower_bounds[i] for i in unsettled],
        damped_radius_error=[radii.damped_radius_error[i] for i in unsettled],
        radius=[radii.radius[i] for i in unsettled],
        radius_error=[radii.radius_error[i] for i in unsettled],
        abscissa=[radii.abscissa[i] for i in unsettled],
        abscissa_error=[radii.abscissa_error[i] for i in unsettled],
    )


REPULSION = Measurement(
    "repulsion",
    measure_repulsion,
    ("damped_radius", "residual", "curves"),
    ("jacobian_check",),
    always=True,
    presumes_equilibrium=True,
)

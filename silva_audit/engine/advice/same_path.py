"""What need not be measured again when plain iteration has only gone further along its path.

The audit has finished that solve, and has taken the radii at the fixed point where the path ends.
"""

import torch

from ...measure.blame import relative_gap
from ...measure.probe import Probe, converged, ratio, repeat_noise
from ...measure.radii import Radii
from ...report.evidence import Repulsion
from ..batch import BatchPoint
from ..readings import Readings
from . import tolerances as tol


def with_what_is_known(longer: BatchPoint, own: BatchPoint) -> BatchPoint | None:
    """Return the point of a `longer` run with the radii and the finish of the model's `own` run.

    That takes the same f, a state near the same fixed point, and radii there that are clear of
    their limit. Without those it returns `None`.
    """
    probe, radii = longer.probe, _radii_at_the_end(own)
    if radii is None or not _ends_alike(probe, own.probe):
        return None
    vars(probe)["finish"] = own.probe.finish
    known = Readings({"damped_radius": radii.model_copy(update={"samples": probe.indices})})
    return longer._replace(readings=longer.readings.merged(known))


def _radii_at_the_end(own: BatchPoint) -> Radii | None:
    """Return each sample's radii at its fixed point, if all are known and well below the limit."""
    probe, records = own.probe, own.readings.records
    radii: Radii | None = records.get("damped_radius")
    repulsion: Repulsion | None = records.get("repulsion")
    if radii is None or repulsion is None or any(radii.symmetries) or not repulsion.samples:
        return None
    is_settled = converged(probe, records).tolist()
    there = {sample: k for k, sample in enumerate(repulsion.samples)}
    if not all(ok or sample in there for sample, ok in zip(probe.indices, is_settled, strict=True)):
        return None

    def column(field: str) -> list[float | None]:
        pairs = zip(probe.indices, probe.values(radii, field), strict=True)
        return [getattr(repulsion, field)[there[i]] if i in there else here for i, here in pairs]

    fields = {name: column(name) for name in Repulsion.model_fields if name != "samples"}
    values, errors = fields["damped_radius"], fields["damped_radius_error"]
    limit = min(1.0, probe.targets.radius) - tol.CLEAR_MARGIN
    for k, (value, error) in enumerate(zip(values, errors, strict=True)):
        if value is None or error is None:
            return None
        if probe.indices[k] in there:  # That record has the lower end of the bar.
            values[k] = value = value + error
        if value + error >= limit:
            return None
    return radii.model_copy(update=fields | {"eigenvalues": []})


def _ends_alike(probe: Probe, own: Probe) -> bool:
    """Return whether a solve has the f of the model's `own`, and ends near where that finishes."""
    solvers = probe.equilibrium.solver, own.equilibrium.solver
    if any(each.accelerated for each in solvers) or probe.alpha != own.alpha:
        return False
    if probe.z.shape != own.z.shape or probe.samples.count != own.samples.count:
        return False
    if own.wide is not own or own.finish.plain_steps is None or not torch.equal(probe.z0, own.z0):
        return False
    distances = ratio(probe.samples.norms(probe.returned - own.finish.z), own.scale)
    if not (distances <= tol.NEAR_THE_END).all():
        return False
    probe.equilibrium.bindings.restore()
    return relative_gap(probe.f(own.z), own.fz) <= repeat_noise(own.z)

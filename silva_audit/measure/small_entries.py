"""Whether the model's outputs rest on entries of the state that no norm shows to be unfinished.

Such entries count if finishing them moves the model's first output, or a later output that has a
vector for each sample.
"""

import torch

from ..report.evidence import SmallEntries
from .distance import gaps_to_the_fixed_point
from .measurement import Measurement, Records
from .output_change import least_change, output_change
from .probe import Probe, converged


def measure_small_entries(probe: Probe, records: Records) -> SmallEntries:
    """Return how far each converged sample's outputs move if its unfinished entries are finished.

    An entry is unfinished if it is far from the fixed point beside its own size, the way from its
    start, or how much it differs between the samples. Most such entries are merely near zero. The
    outputs tell them from a small part of a flat state, a token that a norm scales up, or a signal
    on an offset.
    """
    nothing, near = SmallEntries(samples=[], output_change=[]), converged(probe, records)
    if probe.reruns is None or probe.equilibrium.nested or not near.any():
        return nothing
    samples, gaps = probe.samples, gaps_to_the_fixed_point(probe, records)
    size, others = gaps.target.abs(), [(gaps.target - probe.z0).abs()]
    if probe.layout.unit == "row" and near.sum() > 1:
        rows = samples.split(gaps.target)
        others.append(samples.join(rows[near].std(0).expand_as(rows)))
    for other in others:
        size = torch.where(other > gaps.doubt, torch.minimum(size, other), size)
    is_far = gaps.error.abs() > least_change(probe) * size + gaps.allowance
    unfinished = is_far & (size > gaps.doubt) & samples.spread(near)
    if not unfinished.any():
        return nothing
    change = output_change(probe, None, torch.where(unfinished, gaps.target, probe.wide.z))
    has_some = samples.norms(unfinished.float()) > 0
    listed = (has_some & (change > least_change(probe))).nonzero().flatten().tolist()
    return SmallEntries(
        samples=[probe.indices[i] for i in listed], output_change=change[listed].tolist()
    )


SMALL_ENTRIES = Measurement(
    "small_entries",
    measure_small_entries,
    ("damped_radius", "residual"),
    ("jacobian_check",),
    runs_model=True,
)

"""Whether the model's outputs rest on entries of the state that no norm shows to be unfinished.

Such entries count if finishing them moves the model's first output, or a later output that has a
vector for each sample.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..report.evidence import SmallEntries
from .distance import gaps_to_the_fixed_point
from .measurement import Measurement, PointFields, Records
from .output_change import least_change, output_change
from .probe import Probe, converged


class _Unfinished(NamedTuple):
    """A state with its unfinished entries finished, and which samples had any."""

    state: Tensor
    samples: Tensor


def find_unfinished_entries(probe: Probe, records: Records) -> PointFields:
    """Return an empty record, after noting the state for which `small_entries` wants the outputs.

    That is a measurement of its own so that the points of a long chain can share their passes.
    """
    reruns, solve = probe.reruns, probe.equilibrium
    if reruns is not None:
        unfinished = None if solve.nested else _unfinished(probe, records)
        reruns.original.shared[_Unfinished, solve.key] = unfinished
        if unfinished and reruns.chain.includes(solve):
            reruns.chain.ask(solve, probe.for_the_model(unfinished.state), None)
    return PointFields()


def _unfinished(probe: Probe, records: Records) -> _Unfinished | None:
    """Return the converged samples' unfinished entries, if they have any.

    An entry is unfinished if it is far from the fixed point beside its own size, the way from its
    start, or how much it differs between the samples.
    """
    near = converged(probe, records)
    if not near.any():
        return None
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
        return None
    state = torch.where(unfinished, gaps.target, probe.wide.z)
    return _Unfinished(state, samples.norms(unfinished.float()) > 0)


def measure_small_entries(probe: Probe, records: Records) -> SmallEntries:
    """Return how far each converged sample's outputs move if its unfinished entries are finished.

    Most such entries are merely near zero. The outputs tell them from a small part of a flat state,
    a token that a norm scales up, or a signal on an offset.
    """
    reruns, key = probe.reruns, (_Unfinished, probe.equilibrium.key)
    unfinished = reruns.original.shared.pop(key) if reruns else None
    if unfinished is None:
        return SmallEntries(samples=[], output_change=[])
    change = output_change(probe, None, unfinished.state)
    listed = (unfinished.samples & (change > least_change(probe))).nonzero().flatten().tolist()
    return SmallEntries(
        samples=[probe.indices[i] for i in listed], output_change=change[listed].tolist()
    )


UNFINISHED_ENTRIES = Measurement(
    "unfinished_entries",
    find_unfinished_entries,
    ("damped_radius", "residual"),
    ("jacobian_check",),
    runs_model=True,
)
SMALL_ENTRIES = Measurement(
    "small_entries", measure_small_entries, ("unfinished_entries",), runs_model=True
)

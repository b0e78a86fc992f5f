"""Whether the states are finite in train mode too.

A batch whose rows are all the same, as one of a single row, is not judged. Its statistics have no
spread, and training does not meet such a batch.
"""

from .hazards import in_both_grad_modes, in_train_mode, is_safe_in_any_mode, only_in_training
from .measurement import Measurement, PointFields, Records, Unmeasurable
from .probe import Probe
from .residual import measure_finiteness


class TrainFiniteness(PointFields):
    """The samples whose state, or f's answer to it, has NaN or Inf in train mode."""

    broken_in_training: list[int] = []


def measure_train_finiteness(probe: Probe, records: Records) -> TrainFiniteness:
    """Return the samples that break in this solve in train mode, or in one `only_in_training`."""
    if is_safe_in_any_mode(probe) or _has_one_kind_of_row(probe):
        return TrainFiniteness()
    try:
        twin = in_train_mode(probe)
    except Unmeasurable:  # There is no state to judge, which the rules on hazards report.
        return TrainFiniteness()
    finite = _finite(twin)
    if len(finite) != len(probe.indices):
        finite = [all(finite)] * len(probe.indices)
    broken = [index for index, is_so in zip(probe.indices, finite, strict=True) if not is_so]
    if not broken and not all(all(_finite(each)) for each in only_in_training(probe)):
        broken = probe.indices
    return TrainFiniteness(broken_in_training=broken)


TRAIN_FINITE = Measurement("train_finite", measure_train_finiteness, always=True, runs_model=True)


def _finite(probe: Probe) -> list[bool]:
    """Return whether each sample is finite, both with gradients off and with them on."""
    results = in_both_grad_modes(probe, lambda each: measure_finiteness(each, Records({})).finite)
    return list(map(all, zip(*results, strict=True)))


def _has_one_kind_of_row(probe: Probe) -> bool:
    if probe.require_reruns().original.call.rows == 1:
        return True
    rows = probe.samples.split(probe.z)
    return probe.layout.unit == "row" and len(rows) > 1 and bool((rows == rows[:1]).all())

"""Whether samples mix in the forward pass before the solve.

The model runs again with other values in half of the rows or graphs, and with one more row. That
needs inputs whose first axis indexes samples, or a `batch` vector. It is not done for a loop with
many runs, as inside an RNN.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..capture.forward_pass import ForwardPass
from ..report.evidence import Coupling
from ..report.point import NO_BATCH_MATES
from . import tolerances as tol
from .measurement import Measurement, Records, Unmeasurable
from .probe import Probe, ratio


def measure_batch_mates(probe: Probe, records: Records) -> Coupling:
    """Return how far f(z) moves in the first half of the samples when the others are replaced.

    The others get other values, and where the model allows there is one more of them. So it also
    shows a sum over samples that are all alike. `before_solve` is false if the inputs cannot be
    told apart by sample, or the solve from its other runs.
    """
    reruns, count = probe.require_reruns(), probe.samples.count
    if probe.subject.is_one_solve:
        return Coupling(size=0.0, before_solve=True)
    if probe.equilibrium.is_one_of_many:
        return Coupling(size=0.0)
    if count == 1 and probe.layout.unit == "row":
        raise Unmeasurable(NO_BATCH_MATES)
    # A sequence as long as the batch is large looks as if its steps were the rows.
    axis, inputs = probe.layout.axis, reruns.original.call.tensors
    is_sequence_first = axis > 0 and bool(inputs) and inputs[0].shape[axis : axis + 1] == (count,)
    forward_pass = None if count == 1 or is_sequence_first else reruns.with_other_mates(count)
    if forward_pass is None:
        return Coupling(size=0.0)
    size = _movement(probe, forward_pass)
    noise = tol.COUPLING_ABOVE_ERROR * records["residual"].residual_floor + tol.COUPLING_FLOOR
    # An earlier solve may stop elsewhere in another batch, which moves this point's f as well.
    for earlier in reversed(records.upstream):
        if size <= noise:
            break
        noise += tol.COUPLING_ABOVE_ERROR * _solve_error(probe, earlier)
    # Random numbers that are drawn before the solve fall otherwise in a batch of another size.
    is_resized = forward_pass.call.rows != reruns.original.call.rows
    if size > noise and is_resized and _movement(probe, reruns.with_another_seed) > noise:
        size = _movement(probe, reruns.with_other_mates(count, keep_size=True) or forward_pass)
    return Coupling(size=size if size > noise else 0.0, before_solve=True)


BATCH_MATES = Measurement(
    "batch_mates",
    measure_batch_mates,
    ("repeatability", "residual"),
    cost="worst-samples",
    runs_model=True,
)


def _movement(probe: Probe, forward_pass: ForwardPass) -> float:
    """Return how far f(z) is in another pass from the probe's, at worst in the first half."""
    own, half = probe.samples, probe.samples.count // 2
    twin = forward_pass.checked().counterpart(probe.equilibrium, probe.require_reruns().original)
    if twin is None:
        raise Unmeasurable("with other batch mates, the forward pass does not run this solve")
    samples = own
    if twin.z.shape != probe.z.shape:
        alike = (each.samples for each in twin.layouts if each.axis == probe.layout.axis)
        fitting = [each for each in alike if (each.count - 1, each.width) == (own.count, own.width)]
        if not fitting:
            raise Unmeasurable("with other batch mates, the state has another shape")
        samples = fitting[0]
    picked = torch.arange(samples.count, device=probe.z.device) % own.count

    def rows(state: Tensor) -> Tensor:
        return samples.join(own.split(state)[picked])

    z, before = rows(probe.for_the_model(probe.z).nan_to_num(0, 0, 0)), rows(probe.fz)
    twin.bindings.restore()
    change = (twin.f(z) - before) * rows(probe.without_padding(torch.ones_like(probe.z)))
    return ratio(samples.norms(change)[:half], probe.scale[:half]).nan_to_num(0, 1).max().item()


def _solve_error(probe: Probe, records: Mapping[str, Any]) -> float:
    """Return the largest residual or distance of the probe's samples at another point."""
    residuals = probe.values(records.get("residual"), "residual")
    distances = probe.values(records.get("distance"), "distance")
    return max(value or 0.0 for value in residuals + distances)

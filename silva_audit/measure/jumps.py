"""Hard choices in f that flip near the state.

Two random lines within 1% of the state are bisected. A jump that lies off those lines is missed.
"""

import torch
from torch import Tensor

from ..report.evidence import Jumps
from . import tolerances as tol
from .blame import first_culprit
from .measurement import Measurement, Records
from .probe import Probe, ratio


def measure_jumps(probe: Probe, records: Records) -> Jumps:
    """Return each sample's largest relative jump of f on a few random lines through the state.

    Each line is bisected towards its largest second difference. Curvature and kinks fade as the
    interval shrinks, and a jump does not.
    """
    smallest = max(tol.SMALLEST_JUMP, tol.SMALLEST_JUMP_EPS * torch.finfo(probe.z.dtype).eps)
    reach = tol.JUMP_REACH * probe.entry
    searches = [_bisect(probe, reach * probe.noise(), smallest) for _ in range(tol.JUMP_LINES)]
    sizes = torch.stack([size for size, _, _ in searches]).nan_to_num(0, 0)
    sizes = sizes.masked_fill(sizes < smallest, 0)
    where = None
    if sizes.any():
        _, left, right = searches[int(sizes.amax(1).argmax())]
        where = first_culprit(probe.subject, (lambda: probe.f(left), lambda: probe.f(right)))
    return Jumps(
        samples=probe.indices, size=sizes.amax(0).tolist(), reach=tol.JUMP_REACH, where=where
    )


JUMPS = Measurement("jumps", measure_jumps, ("repeatability",), cost="worst-points")


def _bisect(probe: Probe, direction: Tensor, smallest: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sample's jump on z + t direction, -1 < t < 1, and the states on either side.

    The search ends once f is too straight on every sample's interval to hide the `smallest` jump.
    """
    samples, f = probe.samples, probe.f
    scale = torch.where(probe.scale > 0, probe.scale, samples.norms(direction) / tol.JUMP_REACH)
    straight = tol.STRAIGHT_SHARE * smallest * scale

    def state(t: Tensor) -> Tensor:
        return probe.z + samples.spread(t).to(direction.dtype) * direction

    start, width = torch.full_like(probe.scale, -1.0), 2.0
    left, middle, right = f(state(start)), probe.fz, f(state(start + width))
    bends = []
    for _ in range(tol.JUMP_HALVINGS):
        width /= 2
        first, second = f(state(start + width / 2)), f(state(start + 3 * width / 2))
        in_first = samples.norms((left - first) + (middle - first))
        in_second = samples.norms((middle - second) + (right - second))
        bends.append(torch.maximum(in_first, in_second))
        if (bends[-1] <= straight).all():
            # Equal jumps on both sides of a point cancel in its second difference.
            between = f(state(start + tol.OFF_GRID * width))
            if (samples.norms(between - left.lerp(middle, tol.OFF_GRID)) <= straight).all():
                return torch.zeros_like(scale), probe.z, probe.z
        later = in_second > in_first
        start, pick = start + width * later, samples.spread(later)
        left, middle, right = (
            torch.where(pick, middle, left),
            torch.where(pick, second, first),
            torch.where(pick, right, middle),
        )
    # Over the last three halvings, a kink's bend would have shrunk eightfold.
    persistent = bends[-1] > bends[-4] / 2
    return ratio(bends[-1], scale) * persistent, state(start), state(start + width)

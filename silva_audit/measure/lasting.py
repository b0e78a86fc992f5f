"""Whether the tensors that f changes settle, or go on changing for as long as f is called.

The size of a step does not tell: a slow power iteration moves more than a slow decay does. But a
normalisation forgets a change of its tensor's scale, which a decay, a growth or a count keeps.
"""

import math
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn

from silva_networks.packing import as_real

from ..runtime.isolation import own_randomness
from ..runtime.snapshot import held_tensors
from ..runtime.variables import Place
from . import tolerances as tol
from .probe import Probe
from .rewinding import Rewinder


def never_settling(probe: Probe, before: Rewinder, suspects: set[Place]) -> set[Place]:
    """Return those of some tensors that calls of f change for good, however slowly."""
    histories = _follow(probe, before, suspects)
    courses = {place: _Course(each) for place, each in histories.items() if _is_comparable(each)}
    lasting = histories.keys() - courses.keys()
    moving = {place: course for place, course in courses.items() if not course.is_rounding}
    if not moving:
        return lasting
    enlarged = _follow(probe, before, suspects, enlarge=moving)
    forgetful = {place for place, course in moving.items() if course.forgets(enlarged[place])}
    # What is computed from a power iteration's vector is as slow as that is.
    may_be_slow = any(moving[place].turns for place in forgetful)
    parameters = {
        (path, name): tensor
        for path, name, tensor in held_tensors(probe.subject.root)
        if isinstance(tensor, nn.Parameter)
    }
    for place, course in moving.items():
        if place in parameters and not course.is_normalised(parameters[place].requires_grad):
            # A weight may be scaled to a bound. Any other change loses what it has learnt.
            is_allowed = place in forgetful and course.is_rescaled
        else:
            is_allowed = place in forgetful or course.dies_down(tol.SETTLED_PACE_UNFORGOTTEN)
        is_slow = may_be_slow and (course.is_like_a_power_iteration or course.is_like_its_norm)
        if not (is_allowed and (is_slow or course.dies_down(tol.SETTLED_PACE))):
            lasting.add(place)
    return lasting


def _follow(
    probe: Probe, before: Rewinder, places: set[Place], enlarge: Collection[Place] = ()
) -> dict[Place, list[Tensor]]:
    """Return the first two and the last two values of some tensors, over many calls of f.

    Parameters start as the user gave them, since the solve may have left nothing of them.
    """
    before.restore()
    for parameter, given in probe.subject.moved_parameters():
        if parameter.shape == given.shape:
            with torch.inference_mode(parameter.is_inference()):
                parameter.data.copy_(given)
    history: dict[Place, list[Tensor]] = defaultdict(list)
    with own_randomness(probe.targets.seed):
        for call in range(tol.SETTLING_CALLS):
            probe.f(probe.z)
            if call not in (0, 1, tol.SETTLING_CALLS - 2, tol.SETTLING_CALLS - 1):
                continue
            for path, name, tensor in held_tensors(probe.subject.root):
                if (path, name) in places:
                    history[path, name].append(tensor.detach().to("cpu", copy=True))
                if call == 0 and (path, name) in enlarge and 0 not in tensor.stride():
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data.mul_(1 + tol.ENLARGEMENT)
    before.restore()
    return history


def _is_comparable(history: list[Tensor]) -> bool:
    """Return whether a tensor is always there, in one shape, and is not a count of something."""
    if len(history) < 4 or len({each.shape for each in history}) > 1:
        return False
    first = history[0]
    is_inexact = first.is_floating_point() or first.is_complex()
    return is_inexact or all(torch.equal(first, each) for each in history)


def _as_vector(tensor: Tensor) -> Tensor:
    """Return a tensor's entries in float64, in which the squares of tiny ones do not vanish."""
    return as_real(tensor).flatten().double()


class _Course:
    """How a tensor moved, given its first two values and its last two."""

    def __init__(self, history: list[Tensor]) -> None:
        dtype = history[0].dtype
        self._eps = torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
        values = torch.stack([_as_vector(each) for each in history])
        # An entry that is always infinite, as in a mask, has no part in the movement.
        self._kept = values.isfinite().any(0)
        first, second, penultimate, last = values[:, self._kept]
        self._first, self._last = first, last
        self._early, self._late = float((second - first).norm()), float((last - penultimate).norm())
        self._whole = float((last - first).norm())
        self._first_size, self._size = float(first.norm()), float(last.norm())

    @property
    def is_rounding(self) -> bool:
        """Whether it stays where it is, or only jitters, as under a projection that is repeated."""
        moves = (self._whole, self._early, self._late)
        if not any(moves):
            return True
        reach = max(tol.JITTER, tol.JITTER_EPS * self._eps) * self._size
        return all(move <= reach < math.inf for move in moves) and not self._creeps

    @property
    def _creeps(self) -> bool:
        """Whether its steps keep up, and add up in one direction to more than rounding."""
        farthest = (self._last - self._first).abs().max()
        if farthest <= tol.CREEP_EPS * self._eps * self._last.abs().max():
            return False
        straight = tol.SETTLING_CALLS * max(self._early, self._late)
        return self._whole > tol.CREEP_STRAIGHTNESS * straight

    def forgets(self, enlarged: list[Tensor]) -> bool:
        """Return whether it ends in the same place after an enlargement, given that history."""
        if not enlarged:
            return False
        end = _as_vector(enlarged[-1])
        if end.shape != self._kept.shape:
            return False
        left = float((end[self._kept] - self._last).norm())
        return left <= tol.ENLARGEMENT / 2 * min(self._first_size, self._size)

    def dies_down(self, share: float) -> bool:
        """Return whether its pace falls to a share of what it was, other than by its vanishing."""
        if not tol.VANISHED * self._first_size < self._size < math.inf:
            return False
        shrinkage = self._size / max(self._size, self._first_size)
        return self._late <= share * self._early * shrinkage

    @property
    def turns(self) -> bool:
        """Whether it changes its direction more than its length."""
        return abs(self._size - self._first_size) <= self._whole / 2

    def is_normalised(self, is_trained: bool) -> bool:
        """Return whether it may be a power iteration's vectors, which some keep as parameters.

        One that is trained must have length 1. Another may hold many vectors, and keep any length.
        """
        length = 1.0 if is_trained else self._first_size
        gap = max(abs(self._first_size - length), abs(self._size - length))
        return gap <= tol.CREEP_EPS * self._eps * length

    @property
    def is_rescaled(self) -> bool:
        """Whether it ends as a multiple of what it was, and not as zero."""
        gap = (self._last * self._first_size - self._first * self._size).norm()
        reach = max(tol.JITTER, tol.JITTER_EPS * self._eps)
        return bool(gap < reach * self._size * self._first_size)

    @property
    def is_like_its_norm(self) -> bool:
        """Whether it changes its length as an estimate of a norm may, while the vector turns."""
        change = abs(self._size - self._first_size)
        return not self.turns and change < tol.ESTIMATE_CHANGE * self._first_size

    @property
    def is_like_a_power_iteration(self) -> bool:
        """Whether it slows down, or speeds up again to turn elsewhere while it keeps its length."""
        early, late, size = self._early, self._late, self._size
        if late <= tol.SETTLED_CHANGE * size or late < tol.SETTLED_PACE * early:
            return True
        keeps_length = abs(size - self._first_size) < tol.TURNING_LENGTH * size
        changes_pace = abs(late - early) > tol.TURNING_PACE * early
        return keeps_length and changes_pace and late < tol.TURNING_CHANGE * size

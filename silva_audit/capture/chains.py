"""Telling a fixed-point iteration from other repeated calls.

A callable is a transition when its next argument follows from its earlier arguments and results
by a solver's law. None of its parts passes that test.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .frames import Frame
from .sketch import Array, Sketch, Visit

Law = Literal["damped", "accelerated", "increment", "offset"]
"""With argument a and result b, the next argument is:

damped       a + alpha (b - a)
accelerated  a plus, in each sample, any combination of the earlier b - a (Anderson, Broyden)
increment    a + alpha b, for a residual block
offset       b + c, for an input that is added between the calls
"""
LAWS: tuple[Law, ...] = ("damped", "increment", "offset", "accelerated")
SHORTEST = 3
_TESTED_STEPS = 8


@dataclass(eq=False)
class Chain:
    """Consecutive visits that obey one law, within the call `owner`.

    `pairs` maps each part of the state from its place among the arguments to that in the result.
    """

    visits: list[Visit]
    law: Law
    alpha: float
    pairs: dict[int, int]
    owner: Frame

    @property
    def start(self) -> int:
        return self.visits[0].frame.start

    @property
    def end(self) -> int:
        return self.visits[-1].frame.end

    def iterates(self, place: int) -> list[Array]:
        """Every value that one part of the state may be returned as, oldest first."""
        given = [visit.given[place].block for visit in self.visits]
        results = [visit.returned[self.pairs[place]].block for visit in self.visits]
        if self.law == "offset":
            return results
        if self.law == "accelerated":
            return [block for both in zip(given, results, strict=True) for block in both]
        return [*given, given[-1] + self.alpha * _direction(self.law, given[-1], results[-1])]


def chains(visits: list[Visit]) -> Iterator[Chain]:
    """The iterations among one callee's visits."""
    start = 0
    while start + SHORTEST <= len(visits):
        found = [chain for law in LAWS if (chain := _follow(visits, start, law))]
        if found:
            # `max` keeps the first of equals, which is the simplest law.
            yield (best := max(found, key=lambda chain: len(chain.visits)))
            start = visits.index(best.visits[-1], start)
        start += 1


def owner_of(visits: list[Visit]) -> Frame | None:
    """The innermost call that holds most of these: the solver function, or the one that loops."""
    held = Counter(frame for visit in visits for frame in visit.frame.ancestors())
    most = [frame for frame, count in held.items() if count > max(len(visits) / 2, SHORTEST - 1)]
    return max(most, key=lambda frame: frame.start, default=None)


def size(block: Array) -> float:
    """The 2-norm of the finite entries."""
    return float(np.hypot.reduce(block[np.isfinite(block)], initial=0.0))


def _equal(a: Sketch, b: Sketch) -> bool:
    return np.array_equal(a.block, b.block, equal_nan=True)


def _direction(law: Law, given: Array, result: Array) -> Array:
    return result if law == "increment" else result - given


def _follow(visits: list[Visit], start: int, law: Law) -> Chain | None:
    first = visits[start]
    pairs: dict[int, int] = {}
    alpha: float | None = None
    owner: Frame | None = None
    end = start + 1
    while end < len(visits):
        previous, current = visits[end - 1], visits[end]
        if _shapes(current) != _shapes(first) or (owner and current.frame.start > owner.end):
            break
        moved = [i for i in first.given if not _equal(current.given[i], previous.given[i])]
        restarted = moved and all(_equal(current.given[i], first.given[i]) for i in pairs or moved)
        if (not moved and not pairs) or (restarted and law == "accelerated"):
            break
        steps = (
            visits[start : end + 1]
            if end - start <= _TESTED_STEPS
            else [first, visits[start + 1], previous, current]
        )
        linked = dict(pairs)
        for place in moved:
            free = [j for j in first.returned if j not in linked.values()]
            for j in [linked[place]] if place in linked else free:
                if first.returned[j].shape == first.given[place].shape:
                    fitted = _obeys(law, steps, place, j, alpha, end - start)
                    if fitted is not None:
                        linked[place], alpha = j, fitted
                        break
            else:
                return _chain(visits[start:end], law, alpha, pairs)
        pairs, end = linked, end + 1
        if end - start == _TESTED_STEPS:
            owner = owner_of(visits[start:end])
    return _chain(visits[start:end], law, alpha, pairs)


def _shapes(visit: Visit) -> list[dict[int, tuple[int, ...]]]:
    return [{i: tuple(s.shape) for i, s in side.items()} for side in (visit.given, visit.returned)]


def _chain(
    visits: list[Visit], law: Law, alpha: float | None, pairs: dict[int, int]
) -> Chain | None:
    owner = owner_of(visits) if len(visits) >= SHORTEST else None
    if owner is None or alpha is None:
        return None
    inside = [visit for visit in visits if owner.start < visit.frame.start < owner.end]
    return Chain(inside, law, float(f"{alpha:.4g}"), pairs, owner)


def _obeys(
    law: Law, steps: list[Visit], place: int, j: int, alpha: float | None, number: int
) -> float | None:
    """The law's alpha if the last of `steps`, step `number` of the chain, obeys it."""
    given = [visit.given[place].block for visit in steps]
    results = [visit.returned[j].block for visit in steps]
    step = given[-1] - given[-2]
    rounding = 4 * steps[0].given[place].eps * (size(given[-1]) + size(results[-2]))
    # Steps as small as rounding obey every law, so they can continue a chain but not begin one.
    eps, begins = steps[0].given[place].eps, alpha is None or (law == "offset" and number == 2)
    if begins and size(step) <= rounding * (3 if eps > 1e-5 else 300):
        return None
    if law == "offset":
        offset = given[1] - results[0]
        defect = size(given[-1] - results[-2] - offset)
        return 1.0 if defect <= rounding + 8 * eps * size(given[1]) else None
    if law == "accelerated" and alpha is not None:
        if number > _TESTED_STEPS or size(step) <= 1e3 * rounding:
            return alpha
        directions = np.stack([b - a for a, b in zip(given[:-1], results, strict=False)])
        return alpha if _in_span(step, directions) else None
    direction = _direction(law, given[-2], results[-2])
    if alpha is None:
        scale, known = size(direction), np.isfinite(step * direction)
        alpha = float((step / scale * (direction / scale))[known].sum()) if scale else 0.0
        if not 1e-4 < (abs(alpha) if law == "increment" else alpha) <= 2:
            return None
        if abs(alpha - 1) < 8 * eps:
            alpha = 1.0
    if not np.isfinite(step).any():
        return alpha
    return alpha if size(step - alpha * direction) <= 1e-3 * size(step) + rounding else None


def _in_span(step: Array, directions: Array) -> bool:
    """Whether `step` is a combination of `directions`, sample by sample along some axis."""
    step, directions = (
        np.nan_to_num(step, posinf=0, neginf=0),
        np.nan_to_num(directions, posinf=0, neginf=0),
    )
    tested = False
    for axis in (None, *range(min(step.ndim, 2))):
        target = step[None] if axis is None else np.moveaxis(step, axis, 0)
        basis = directions[None] if axis is None else np.moveaxis(directions, axis + 1, 0)
        target, basis = target.reshape(len(target), -1, 1), basis.reshape(*basis.shape[:2], -1)
        if target.shape[1] <= len(directions):
            # So few elements lie in any span: only the first steps of a narrow state can be tested.
            tested = tested or (axis == 0 and step.ndim > 1)
            continue
        q = np.linalg.qr(basis.transpose(0, 2, 1))[0]
        if size(target - q @ (q.transpose(0, 2, 1) @ target)) <= 1e-2 * size(target):
            return True
    return tested or step.size <= len(directions)

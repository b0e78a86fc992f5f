"""A number's distribution over the samples. The worst sample alone hides what most of them do."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .point import Point
from .record import Number

TABLED_SAMPLES = 5
"""A report's table has this many samples of largest residual, and as many of largest radius."""


class Spread(NamedTuple):
    """The median, the 95th percentile and the largest of some numbers, or `None` for none."""

    median: Number
    p95: Number
    worst: Number


def spread(values: Iterable[Number]) -> Spread:
    """Return the spread of those values that are finite, interpolating as NumPy does."""
    known = sorted([value for value in values if value is not None and math.isfinite(value)])
    if not known:
        return Spread(None, None, None)
    return Spread(_quantile(known, 0.5), _quantile(known, 0.95), known[-1])


def _quantile(ascending: Sequence[float], share: float) -> float:
    position = share * (len(ascending) - 1)
    below, above = ascending[math.floor(position)], ascending[math.ceil(position)]
    return below + (above - below) * (position % 1)


def converged_share(residuals: Sequence[Number], limit: float) -> Number:
    """Return the share of the samples whose residual is known, and within the limit."""
    converged = sum(value is not None and value <= limit for value in residuals)
    return converged / len(residuals) if residuals else None


def tabled(values: Mapping[int, Number]) -> list[int]:
    """Return the samples that a figure puts into the table: the largest, and in a tie the first."""
    known = {k: v for k, v in values.items() if v is not None and math.isfinite(v)}
    return sorted(known, key=lambda sample: (-known[sample], sample))[:TABLED_SAMPLES]


def steps_needed(point: Point) -> list[Number]:
    """Return the steps that each sample needs: as followed if it was, and else as extrapolated."""
    if "regimes" in point.measured:
        return point.steps_needed
    return point.iterations_needed

"""Steering the fine-tuning towards the least change of f that makes it converge.

The answers' divergence is minimised under a bound on the penalty, whose weight is the Lagrange
multiplier: it rises while the penalty is above the bound, and falls while it is below. The bound
starts at the model's own penalty and comes down gradually, so that the answers are never lost and
relearnt. Steps start small, and grow only while the penalty lags behind the bound.
"""

import math
from dataclasses import dataclass, replace

from . import tolerances as tol


@dataclass(frozen=True)
class Steering:
    """What the fine-tuning has learnt of a model.

    Attributes:
        weight: that of the penalty in the loss.
        rate: the largest step of Adam, relative to the typical entry of each parameter.
        largest_rate: how far that may grow.
        bound: the penalty that a round may end on.
        share: the residual that is aimed at, relative to the limit.
        first_penalty: the penalty at the start of this round.
    """

    weight: float = tol.FIRST_WEIGHT
    rate: float = tol.FIRST_RATE
    largest_rate: float = tol.LARGEST_RATE
    bound: float = tol.ALLOWED_PENALTY
    share: float = tol.AIMED_SHARE
    first_penalty: float = 0.0

    def rate_at(self, step: int) -> float:
        """Return the rate at a step of a round: a short rise, and half a cosine down to zero."""
        rise = min(1.0, (step + 1) / tol.WARM_UP_STEPS)
        return self.rate * rise * (1 + math.cos(math.pi * step / tol.ROUND_STEPS)) / 2

    def after(self, step: int, penalty: float) -> "Steering":
        """Return the steering for the next step, given the penalty at this one."""
        if not math.isfinite(penalty):
            return self
        first = penalty if step == 0 else self.first_penalty
        way_left = max(0.0, 1 - step / (tol.APPROACH_SHARE * tol.ROUND_STEPS))
        slack = first * way_left**2
        excess = min(penalty / (self.bound + slack) - 1, tol.LARGEST_EXCESS)
        weight = self.weight * tol.WEIGHT_GROWTH ** (excess / tol.ROUND_STEPS)
        rate = self.rate
        if excess > 0 and slack > self.bound:
            rate = min(rate * tol.RATE_GROWTH ** (1 / tol.ROUND_STEPS), self.largest_rate)
        weight = min(max(weight, tol.SMALLEST_WEIGHT), tol.LARGEST_WEIGHT)
        return replace(self, weight=weight, rate=rate, first_penalty=first)

    def for_next_round(self, needs_margin: bool) -> "Steering":
        """Return the steering that the next round starts with.

        Its steps are smaller, which keeps more answers, unless this round never met its bound.
        """
        if self.weight >= tol.LARGEST_WEIGHT / 2:
            return replace(self, largest_rate=tol.LARGEST_RATE)
        rate = self.rate / tol.RATE_FALL
        gentler = replace(self, rate=rate, largest_rate=rate)
        if not needs_margin:
            return gentler
        share, bound = self.share / tol.AIM_TIGHTENING, self.bound / tol.BOUND_TIGHTENING
        return replace(gentler, share=share, bound=bound, weight=max(self.weight, tol.FIRST_WEIGHT))

"""What a stretch of an orbit shows: rest, a period, a trend in its steps, or chaos."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from . import tolerances as tol
from .orbit import Stretch


@dataclass(frozen=True, eq=False)
class Motion:
    """The tests on one stretch. Each gives a value for every sample."""

    stretch: Stretch
    target: float
    """The relative residual that counts as having arrived."""
    floor: float
    """The relative residual that rounding alone may cause."""

    @cached_property
    def exponent(self) -> Tensor:
        """The largest Lyapunov exponent: the mean logarithm of a disturbance's growth a step."""
        return _smooth_mean(self.stretch.gains)

    @cached_property
    def is_chaotic(self) -> Tensor:
        """Whether disturbances grow over the stretch, and over each half of it."""
        first, second = map(_smooth_mean, self.stretch.gains.chunk(2))
        return torch.stack((first, second, self.exponent)).amin(0) > tol.CHAOTIC_EXPONENT

    @cached_property
    def is_within_target(self) -> Tensor:
        """Whether the residual is within the target throughout the last quarter."""
        return self._last_residual <= self.target

    @cached_property
    def has_arrived(self) -> Tensor:
        """Whether the residual is within the target, and not merely beside a large state."""
        first, *_, last = self._log_steps
        slowing: Tensor = (last - first).exp() < tol.SLOWING
        is_held = ~self.travels | (self.exponent < -tol.NEUTRAL_EXPONENT)
        return self.is_within_target & (slowing | (is_held & (self._last_residual <= self.floor)))

    @cached_property
    def travels(self) -> Tensor:
        """Whether the state keeps getting further from where the stretch began."""
        first, second = (half.amax(0) for half in self.stretch.distances.chunk(2))
        return second > tol.TRAVEL_GAIN * first

    @cached_property
    def grows_exponentially(self) -> Tensor:
        """Whether the state grows, on steps that grow by a steady factor."""
        first, last = self._trend[0], self._trend[-1]
        steady = (self._trend > self._trend_noise).all(0) & (last >= tol.STEADY_PACE * first)
        early, *_, late = (quarter.amax(0) for quarter in self.stretch.sizes.chunk(4))
        return steady & self._trend_is_the_exponent & (late > tol.LEAST_GROWTH * early)

    def contracts(self, radius: Tensor) -> Tensor:
        """Return whether the steps shrink so that the path has an end.

        A step s that shrinks by a share d each time leaves a path of s / d. That must shrink too,
        unless d is what the damped `radius` at the returned state promised.
        """
        first, last = self._trend[0], self._trend[-1]
        shrinking = (self._trend < -self._trend_noise).all(0) & ~self.is_chaotic
        fall = self._log_steps[2:].mean(0) - self._log_steps[:2].mean(0)
        summable = fall - (last / first).log() <= tol.SUMMABLE_PACE * fall
        as_promised = (radius < 1) & (last <= tol.PROMISED_PACE * radius.log())
        # The steps of a bounded orbit beat slowly, so a spiral must show that it really winds in.
        is_real = self.travels | self._trend_is_the_exponent
        return shrinking & is_real & (summable | (as_promised & self.travels))

    @cached_property
    def path_left(self) -> Tensor:
        """The sum of all further |f(z) - z|, were they to go on shrinking at their last pace."""
        return self.stretch.residuals[-1] / -self._trend[-1].expm1()

    def period(self, gap: float = tol.CYCLE_GAP, longest: int | None = None) -> Tensor:
        """Return the least period, or 0 where there is none.

        After every multiple of it, of which the stretch must hold two, the state is back at the
        stretch's start, to within rounding and a share `gap` of the orbit's extent.
        """
        distances = self.stretch.distances
        extent, rounding = distances.amax(0), self.floor * self.stretch.sizes.amax(0)
        is_back = distances < torch.minimum(gap * extent + rounding, tol.WIDEST_CYCLE_GAP * extent)
        period = torch.zeros_like(extent, dtype=torch.int64)
        for length in range(longest or len(distances) // 2, 1, -1):
            period[is_back[length - 1 :: length].all(0)] = length
        return period

    @cached_property
    def _relative_residuals(self) -> Tensor:
        residuals = self.stretch.residuals
        return torch.where(residuals == 0, 0.0, residuals / self.stretch.sizes)

    @cached_property
    def _last_residual(self) -> Tensor:
        return self._relative_residuals.chunk(4)[-1].amax(0)

    @cached_property
    def _log_steps(self) -> Tensor:
        """The mean logarithm of the steps' lengths in each quarter, (4, samples)."""
        lengths = self.stretch.residuals.clamp(min=torch.finfo(self.stretch.residuals.dtype).tiny)
        return torch.stack([_smooth_mean(quarter) for quarter in lengths.log().chunk(4)])

    @cached_property
    def _trend(self) -> Tensor:
        """The change a step in that logarithm, from each quarter to the next, (3, samples)."""
        return self._log_steps.diff(dim=0) / (len(self.stretch.residuals) // 4)

    @cached_property
    def _trend_is_the_exponent(self) -> Tensor:
        """Whether the steps change evenly, and at the pace at which disturbances do."""
        first, middle, last = self._trend.unbind()
        is_even: Tensor = (middle - (first + last) / 2).abs() <= (
            1 - tol.STEADY_PACE
        ) * middle.abs()
        return is_even & ((middle / self.exponent).log().abs() <= math.log(tol.EXPONENT_FACTOR))

    @cached_property
    def _trend_noise(self) -> Tensor:
        """The trend that rounding could feign."""
        rounding = self.floor / self._last_residual / len(self.stretch.residuals)
        return rounding.clamp(min=tol.SLOWEST_TREND)


def _smooth_mean(values: Tensor) -> Tensor:
    """Return the mean over the first axis under a Hann window, which cancels oscillations.

    Values that are NaN, as after an overflow, are left out.
    """
    weights = torch.hann_window(len(values) + 2, False, dtype=values.dtype, device="cpu")[1:-1]
    return (weights @ values.nan_to_num(0.0)) / (weights @ (~values.isnan()).to(values.dtype))

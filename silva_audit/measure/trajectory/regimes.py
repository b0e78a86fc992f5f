"""Each sample's regime: what its iteration does if it is left to run.

A sample that converged to a stable point settles, and its Lyapunov exponent is the logarithm of its
damped radius. The others are followed under plain damped iteration, beside a neighbour that gives
the exponent. That ends once every sample is clear, and at the latest after 512 steps, or 256 for a
sample of more than 4,096 entries. Under Anderson's or Broyden's method, a sample settles if that
solver converges within 100 more steps. Any other regime describes plain iteration from the returned
state. There is no regime if f is random or changes from step to step, or in a quick audit.

The method has these limits:

- A transient that outlasts the horizon is taken for the regime, unless the search for advice runs
  the same iteration to rest. So a chaotic transient that ends in a cycle is called chaotic, and a
  slowly growing oscillation that would level off is said to diverge.
- A period above 128, or above 64 for a large sample, is not found.
- At the horizon, steps that shrink geometrically or faster than `k^(-4/3)` count as settling,
  unless f still pushes the state on at and beyond the place where they would end.
- An exponent below 0.01 is not called chaos.
- The state is followed in its own dtype. A chaotic orbit repeats in half precision, and is still
  called chaotic if its exponent is positive.
"""

import math
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from silva_networks.solvers.stopping import is_half_precision, rounding_floor

from ...report.record import Number
from ...report.trajectory import Regime
from ..measurement import Measurement, PointFields, Records
from ..probe import Probe, filled, ratio
from . import tolerances as tol
from .motion import Motion
from .orbit import Orbit, Stretch

_REGIMES: tuple[Regime, ...] = get_args(Regime)
_UNDECIDED = -1


class Regimes(PointFields):
    """Each sample's regime, with the period, Lyapunov exponent and steps that go with it."""

    samples: list[int]
    regime: list[Regime | None]
    period: list[int | None]
    lyapunov: list[Number]
    steps_needed: list[Number]


class _Outcomes:
    """What is known of each sample so far. The first regime that a sample is given stands."""

    def __init__(self, count: int) -> None:
        self.regime = torch.full((count,), _UNDECIDED, device="cpu")
        self.period = torch.zeros_like(self.regime)
        self.exponent = torch.full((count,), math.nan, dtype=torch.float64, device="cpu")
        self.further_steps = self.exponent.clone()
        """The steps beyond the returned state after which the residual is within the target."""
        self.open = torch.ones_like(self.regime, dtype=torch.bool)

    def decide(self, regime: Regime, where: Tensor) -> None:
        """Give a regime to those of the open samples that `where` picks."""
        self.regime[self.open & where] = _REGIMES.index(regime)
        self.open = self.open & ~where

    def decide_cycles(self, period: Tensor) -> None:
        """Say that the open samples with a period above 0 cycle."""
        self.period = torch.where(self.open, period, self.period)
        self.decide("cycles", period > 0)

    def are(self, regime: Regime) -> Tensor:
        """Return which samples have this regime."""
        return self.regime == _REGIMES.index(regime)


def measure_regimes(probe: Probe, records: Records) -> Regimes:
    """Return each sample's regime. Those that have converged stably cost no call of f."""

    def column(measurement: str, field: str) -> Tensor:
        return filled(probe.values(records.get(measurement), field), math.nan, torch.float64)

    residual, radius = column("residual", "residual"), column("damped_radius", "damped_radius")
    margin = 1 - radius - column("damped_radius", "damped_radius_error")
    converged = residual <= probe.targets.residual
    outcomes = _Outcomes(probe.samples.count)
    outcomes.exponent = radius.log().masked_fill(~converged, math.nan)
    outcomes.decide("settles", converged & (residual < tol.SETTLED_DISTANCE * margin))
    _decide_non_finite(probe, outcomes, ~torch.tensor(records["finite"].finite, device="cpu"))
    if probe.equilibrium.solver.accelerated:
        outcomes.decide("settles", converged & ~_may_have_run_away(probe, residual, radius))
    if outcomes.open.any():
        _follow(probe, outcomes, radius)
    if probe.equilibrium.solver.accelerated:
        _go_on_accelerated(probe, outcomes)
    steps = column("curves", "iterations_needed")
    if (own_steps := probe.equilibrium.solver.iterations) is not None:
        observed = own_steps + outcomes.further_steps
        steps = torch.where(converged | observed.isnan(), steps, observed)
    return Regimes(
        samples=probe.indices,
        regime=[None if k == _UNDECIDED else _REGIMES[k] for k in outcomes.regime.tolist()],
        period=[period or None for period in outcomes.period.tolist()],
        lyapunov=outcomes.exponent.round(decimals=5).tolist(),
        steps_needed=steps.masked_fill(~outcomes.are("settles"), math.nan).tolist(),
    )


REGIMES = Measurement(
    "regimes",
    measure_regimes,
    ("repeatability", "finite", "residual"),
    ("damped_radius", "curves"),
)


def _decide_non_finite(probe: Probe, outcomes: _Outcomes, broken: Tensor) -> None:
    """Say that a state which overflowed diverges. One that was never finite has no regime."""
    if broken.any():
        began_finite = probe.samples.norms(probe.f(probe.z0)).isfinite().cpu()
        outcomes.decide("diverges", broken & began_finite)
        outcomes.open = outcomes.open & ~broken


def _may_have_run_away(probe: Probe, residual: Tensor, radius: Tensor) -> Tensor:
    """Return whether a residual may be small only because the solver threw the state far away."""
    z0, norms = probe.z0, probe.samples.norms
    if not (is_neutral := (1 - radius).abs() <= residual / tol.SETTLED_DISTANCE).any():
        return is_neutral
    first_residual = ratio(norms(probe.f(z0) - z0), probe.scale).cpu()
    return is_neutral & (first_residual <= probe.targets.residual)


def _follow(probe: Probe, outcomes: _Outcomes, radius: Tensor) -> None:
    """Decide the open samples by following plain iteration, one stretch after another."""
    lengths = tol.STRETCHES[:-1] if probe.samples.width > tol.WIDE_SAMPLE else tol.STRETCHES
    target, floor = probe.targets.residual, rounding_floor(probe.z.dtype)
    orbit, followed = Orbit(probe), outcomes.open
    stretches: list[Stretch] = []
    for count, length in enumerate(lengths, 1):
        stretches.append(orbit.follow(length, outcomes.open))
        motion = Motion(stretches[-1], target, floor)
        outcomes.exponent = torch.where(outcomes.open, motion.exponent, outcomes.exponent)
        outcomes.decide("diverges", orbit.blown_up)
        outcomes.decide("drifts", _was_rounded_to_rest(stretches, floor))
        _decide_what_is_clear(outcomes, motion, is_half_precision(probe.z.dtype))
        if count == len(lengths):
            _decide_the_rest(outcomes, motion, _has_an_end(probe, orbit, motion, radius))
        if not outcomes.open.any():
            break
    if not probe.equilibrium.solver.accelerated:
        residuals, sizes, *_ = (torch.cat(tables) for tables in zip(*stretches, strict=True))
        within = ratio(residuals, sizes) <= target
        # The residual may dip below the target and rise again, so the last time above it counts.
        steps = within.flip(0).cumprod(0).sum(0)
        outcomes.further_steps = torch.where(followed & within[-1], len(within) - steps, math.nan)


def _was_rounded_to_rest(stretches: list[Stretch], floor: float) -> Tensor:
    """Return whether a state grew until its steps were lost in rounding, as z + 1 does."""
    longest_step = torch.cat([stretch.residuals for stretch in stretches]).amax(0)
    first_size, size = stretches[0].sizes[0], stretches[-1].sizes[-1]
    return (size > tol.RUNAWAY_GROWTH * first_size) & (longest_step <= floor * size)


def _decide_what_is_clear(outcomes: _Outcomes, motion: Motion, half_precision: bool) -> None:
    """Decide the samples for which a further stretch would show nothing new."""
    outcomes.decide("settles", motion.has_arrived & (motion.exponent < tol.NEUTRAL_EXPONENT))
    period = motion.period().masked_fill(motion.is_within_target, 0)
    if half_precision:  # It has so few numbers that even a chaotic orbit soon repeats.
        period = period.masked_fill(motion.is_chaotic, 0)
    # A state that still winds onto a cycle may close on a multiple of its period first.
    outcomes.decide_cycles(period.masked_fill(period != motion.period(tol.WIDE_CYCLE_GAP), 0))
    outcomes.decide("settles", motion.stretch.distances.amax(0) == 0)
    if len(motion.stretch.gains) >= tol.CLEAR_STRETCH:
        outcomes.decide(
            "diverges", motion.grows_exponentially & (motion.exponent > tol.CLEAR_EXPONENT)
        )
        outcomes.decide("chaotic", motion.is_chaotic & (motion.exponent > tol.CLEAR_EXPONENT))


def _has_an_end(probe: Probe, orbit: Orbit, motion: Motion, radius: Tensor) -> Tensor:
    """Return whether the steps shrink so that the path ends, and f agrees at that end.

    Steps may shrink for a long while towards a length that is not zero, as those of a pre-norm
    transformer do. Their trend cannot tell that from slow contraction, but a look ahead can.
    """
    contracts = motion.contracts(radius)
    on_course = contracts & motion.travels & ~motion.has_arrived
    if not on_course.any():
        return contracts
    lengths = torch.where(on_course, probe.alpha * motion.path_left, 0.0)
    return contracts & ~(on_course & orbit.goes_on_after(lengths))


def _decide_the_rest(outcomes: _Outcomes, motion: Motion, has_an_end: Tensor) -> None:
    """Decide every open sample, by where the last stretch is heading."""
    outcomes.decide("diverges", motion.grows_exponentially)
    outcomes.decide("settles", has_an_end | motion.has_arrived)
    outcomes.decide("settles", motion.is_within_target & ~motion.travels)
    outcomes.decide("chaotic", motion.is_chaotic)
    outcomes.decide_cycles(motion.period())
    outcomes.decide_cycles(motion.period(tol.WIDE_CYCLE_GAP, tol.SHORT_PERIOD))
    outcomes.decide("drifts", motion.travels)
    outcomes.decide("cycles", outcomes.open)


def _go_on_accelerated(probe: Probe, outcomes: _Outcomes) -> None:
    """Say that a sample settles if its own solver gets there, where plain iteration does not."""
    unsettled = ~outcomes.are("settles") & ~outcomes.exponent.isnan()
    if not unsettled.any():
        return
    target, norms = probe.targets.residual, probe.samples.norms
    config = replace(probe.own_config, max_iter=tol.ACCELERATED_STEPS, tol=target)
    z = probe.solve(config, probe.z).z
    fz = probe.f(z)
    # Rounding counts as residual, or a state that was thrown far away would seem to be at rest.
    residual = norms(fz - z) + torch.finfo(z.dtype).eps * norms(fz)
    fell = residual < tol.SLOWING * norms(probe.fz - probe.z)
    finished = unsettled & (fell & (probe.residuals(z) <= target)).cpu()
    outcomes.regime[finished] = _REGIMES.index("settles")
    outcomes.period[finished] = 0

"""From a solve's figures to its row, and to the warnings that are given once."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from silva_networks.solvers import ConvergenceWarning

from ...errors import AuditError, describe
from ...render.phrases import named
from ...report.distribution import spread
from ...report.point import Solver
from ...report.record import Number
from ...report.wording import number
from ...rules.near_critical import critical_radius
from ...settings import Settings
from .clock import Clock
from .monitor import Monitor, WatchedSolve


class Radii(NamedTuple):
    """Each sample's damped radius, or why there are none though they were due."""

    values: Sequence[Number]
    why_none: str = ""
    is_undecided: bool = False
    """Whether they are left out as the worst may lie on either side of the limit."""


class Figures(NamedTuple):
    """What is known of one solve."""

    point: str
    training: bool
    solver: Solver
    residuals: Sequence[float]
    residual_floor: float
    radii: Radii | None
    """`None` if none were due, or the watch failed at them."""

    @property
    def has_radii(self) -> bool:
        """Whether the radii were due, and could be measured."""
        return self.radii is not None and not self.radii.why_none


class Judge:
    """Judges figures by the rules' own limits, and holds back its warnings until `speak`.

    A filter may turn a warning into an exception, which must not be taken for a failure of ours.
    """

    def __init__(self, settings: Settings, clock: Clock, monitor: Monitor) -> None:
        self._settings, self._clock, self._monitor = settings, clock, monitor
        self._given: set[object] = set()
        self._waiting: list[tuple[str, type[Warning]]] = []

    def add(self, figures: Figures) -> None:
        """Record a solve's row, and prepare the warnings that it calls for.

        This runs at every step, mostly for a solve without a radius, so that way through is short.
        """
        point, solver, residuals = figures.point, figures.solver, figures.residuals
        settings, step = self._settings.at(point), self._clock.step
        converged_below = settings.residual_limit(figures.residual_floor)
        max_residual, max_radius = converged_below, settings.max_radius
        if settings.expect == "fixed-depth":  # It is only asked to stay finite.
            max_residual = max_radius = math.inf
        finite = sorted(filter(math.isfinite, residuals))
        median, p95, residual = _spread(finite)
        if len(finite) < len(residuals):
            residual = math.nan
        solve = WatchedSolve(
            step=step,
            point=point,
            training=figures.training,
            residual=residual,
            iterations=solver.iterations,
            damped_radius=math.nan,
            max_residual=max_residual,
            max_radius=max_radius,
            verdict="pass",
            converged=bisect_right(finite, converged_below) / len(residuals),
            residual_median=median,
            residual_p95=p95,
            damped_radius_median=math.nan,
            damped_radius_p95=math.nan,
            accelerated=solver.accelerated,
            message="",
        )
        if figures.radii is not None:
            solve = self._with_radii(solve, figures.radii, critical_radius(solver, settings))
        if not residual <= max_residual:
            figure = number(residual, max_residual) if math.isfinite(residual) else "not finite"
            self._notice(solve, "is not converging", f"its residual is {figure}")
            solve = solve._replace(verdict="fail")
        self._monitor.add(solve)

    def _with_radii(self, solve: WatchedSolve, radii: Radii, critical: float) -> WatchedSolve:
        """Return a row with its radii and their verdict, and prepare their warnings."""
        median, p95, radius = _spread(radii.values)
        solve = solve._replace(
            damped_radius=radius, damped_radius_median=median, damped_radius_p95=p95
        )
        if radii.why_none:
            self._notice(solve, "has no measurable radius", radii.why_none)
            solve = solve._replace(message=f"no measurable radius: {radii.why_none}")
        if solve.max_radius == math.inf:
            return solve
        if radii.is_undecided:
            return solve._replace(verdict="inconclusive")
        if math.isnan(radius):
            return solve
        figure = f"its damped spectral radius is {number(radius, solve.max_radius)}"
        if radius >= solve.max_radius and solve.accelerated:
            self._notice(solve, "would be unstable under plain iteration", figure)
            return solve._replace(verdict="inconclusive")
        if radius >= solve.max_radius:
            self._notice(solve, "is unstable", figure)
            return solve._replace(verdict="fail")
        if radius > critical:
            self._notice(solve, "is near instability", figure)
        return solve

    def _notice(self, solve: WatchedSolve, what: str, evidence: str) -> None:
        message = f"At step {solve.step}, {named('point', solve.point)} {what}: {evidence}."
        self._once((solve.point, what), message, ConvergenceWarning)

    def note_failure(self, error: Exception) -> None:
        """Prepare the one warning that the watch itself has failed at something."""
        reason = str(error) if isinstance(error, AuditError) else describe(error)
        self._monitor.failure = self._monitor.failure or f"watch failed: {reason}"
        message = (
            f"watch failed, and may miss some figures: {reason}. "
            "Training goes on as it would without it."
        )
        self._once("failure", message, UserWarning)

    def note_nothing_seen(self, why: str) -> None:
        """Prepare the one warning that no solve was seen, unless a failure explains that."""
        if "failure" not in self._given:
            message = f"watch saw no solve: {why}. Point one out with silva_audit.mark(f, z0, z)."
            self._once("nothing seen", message, UserWarning)

    def note_end(self) -> None:
        """Prepare a warning if most of the run went unmeasured, unless a failure explains that."""
        if "failure" not in self._given and (shortfall := self._monitor.shortfall):
            self._once("shortfall", f"watch: {shortfall}", UserWarning)

    def speak(self) -> None:
        """Give the warnings that are waiting."""
        while self._waiting:
            message, category = self._waiting.pop(0)
            warnings.warn_explicit(message, category, "silva_audit.watch", 0, __name__)

    def _once(self, kind: object, message: str, category: type[Warning]) -> None:
        if kind not in self._given:
            self._given.add(kind)
            self._waiting.append((message, category))


def _spread(values: Sequence[Number]) -> list[float]:
    return [math.nan if figure is None else figure for figure in spread(values)]

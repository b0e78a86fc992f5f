"""From a solve's figures to its row, and to the warnings that are given once."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from silva_networks.solvers import ConvergenceWarning

from ...errors import AuditError, describe
from ...render.phrases import named
from ...report.distribution import converged_share, spread
from ...report.point import Solver
from ...report.record import Number
from ...report.wording import number
from ...rules.near_critical import critical_radius
from ...settings import Settings
from .clock import Clock
from .monitor import Monitor, WatchedSolve


class Radii(NamedTuple):
    """Each sample's damped radius, or why there are none though they were due."""

    values: Sequence[Number] = ()
    why_none: str = ""
    is_undecided: bool = False
    """Whether they are left out as the worst may lie on either side of the limit."""


class Figures(NamedTuple):
    """What is known of one solve."""

    point: str
    training: bool
    solver: Solver
    residuals: Sequence[Number]
    residual_floor: float
    radii: Radii = Radii()


class Judge:
    """Judges figures by the rules' own limits, and holds back its warnings until `speak`.

    A filter may turn a warning into an exception, which must not be taken for a failure of ours.
    """

    def __init__(self, settings: Settings, clock: Clock, monitor: Monitor) -> None:
        self._settings, self._clock, self._monitor = settings, clock, monitor
        self._given: set[object] = set()
        self._waiting: list[tuple[str, type[Warning]]] = []

    def add(self, figures: Figures) -> None:
        """Record a solve's row, and prepare the warnings that it calls for."""
        point, solver, residuals = figures.point, figures.solver, figures.residuals
        radii = figures.radii
        settings, step = self._settings.at(point), self._clock.step
        converged_below = settings.residual_limit(figures.residual_floor)
        max_residual, max_radius = converged_below, settings.max_radius
        residual_median, residual_p95, residual = map(_or_nan, spread(residuals))
        radius_median, radius_p95, radius = map(_or_nan, spread(radii.values))
        if not all(value is not None and math.isfinite(value) for value in residuals):
            residual = math.nan
        verdict, notices = "pass", {}
        if settings.expect == "fixed-depth":  # It is only asked to stay finite.
            max_residual = max_radius = math.inf
        elif radii.is_undecided:
            verdict = "inconclusive"
        elif not math.isnan(radius):
            figure = f"its damped spectral radius is {number(radius, max_radius)}"
            if radius >= max_radius and solver.accelerated:
                verdict, notices["would be unstable under plain iteration"] = "inconclusive", figure
            elif radius >= max_radius:
                verdict, notices["is unstable"] = "fail", figure
            elif radius > critical_radius(solver, settings):
                notices["is near instability"] = figure
        if not residual <= max_residual:
            figure = number(residual, max_residual) if math.isfinite(residual) else "not finite"
            verdict, notices["is not converging"] = "fail", f"its residual is {figure}"
        if radii.why_none:
            notices["has no measurable radius"] = radii.why_none
        solve = WatchedSolve(
            step=step,
            point=point,
            training=figures.training,
            residual=residual,
            iterations=solver.iterations,
            damped_radius=radius,
            max_residual=max_residual,
            max_radius=max_radius,
            verdict=verdict,
            converged=_or_nan(converged_share(residuals, converged_below)),
            residual_median=residual_median,
            residual_p95=residual_p95,
            damped_radius_median=radius_median,
            damped_radius_p95=radius_p95,
            accelerated=solver.accelerated,
            message=radii.why_none and f"no measurable radius: {radii.why_none}",
        )
        self._monitor.add(solve)
        for what, evidence in notices.items():
            message = f"At step {step}, {named('point', point)} {what}: {evidence}."
            self._once((point, what), message, ConvergenceWarning)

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

    def speak(self) -> None:
        """Give the warnings that are waiting."""
        while self._waiting:
            message, category = self._waiting.pop(0)
            warnings.warn_explicit(message, category, "silva_audit.watch", 0, __name__)

    def _once(self, kind: object, message: str, category: type[Warning]) -> None:
        if kind not in self._given:
            self._given.add(kind)
            self._waiting.append((message, category))


def _or_nan(value: Number) -> float:
    return math.nan if value is None else value

"""One point's per-sample numbers, boiled down to what a reader is shown."""

import math
import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..report.advice import Advice
from ..report.distribution import (
    TABLED_SAMPLES,
    Spread,
    converged_share,
    spread,
    steps_needed,
    tabled,
)
from ..report.document import ReportData
from ..report.evidence import Term
from ..report.point import Point
from ..report.wording import count, estimate, listed, number, percent, shape
from .checks import LABELS, Outcome, worst_first
from .loop_view import LoopView

Values = NDArray[np.float64]

SOURCES = {
    "silva": "SILVA layer",
    "torchdeq": "TorchDEQ solve",
    "discovered": "loop found in the forward pass",
    "marked": "marked loop",
    "function": "function",
}
ROLES = {
    "S": "stimulus",
    "chi": "state activation",
    "B": "state network",
    "H": "self",
    "L": "local",
    "G": "global",
    "I": "interaction",
    "Phi": "output map",
}
_ONE_LINE = re.compile(r"(?:Set|Use) `([^`]+)`\.")
_CONFIG_IMPORT = "from silva_networks import SolverConfig"


class Digest(LoopView):
    """A point of a report, with its limits, its checks and its worst samples."""

    def __init__(self, report: ReportData, point: Point) -> None:
        settings, solver = report.settings_at(point), point.solver
        is_looped = point.source == "discovered" and solver.tol is None and not solver.accelerated
        is_fixed_depth = settings.expect == "fixed-depth"
        super().__init__(point.name, point.depth, report.quality, is_fixed_depth, is_looped)
        self.point = point
        self.samples = len(point.residual)
        self.checks = worst_first(f for f in report.findings if f.point == point.name)
        self.outcome: Outcome = self.checks[0].outcome if self.checks else "skipped"
        self.label = LABELS[self.outcome]
        self.max_residual = settings.residual_limit(point.residual_floor)
        self.max_radius = settings.max_radius
        self.source = SOURCES.get(point.source, f"{point.source} solve")
        self._columns: dict[str, Values] = {}

    def column(self, name: str) -> Values:
        """Return a per-sample field, (samples,), with NaN for what is missing."""
        if name not in self._columns:
            given = (
                steps_needed(self.point) if name == "steps_needed" else getattr(self.point, name)
            )
            values = np.array(given[: self.samples], dtype=float)
            missing = (0, self.samples - len(values))
            self._columns[name] = np.pad(values, missing, constant_values=np.nan)
        return self._columns[name]

    def ranked(self, name: str) -> NDArray[np.intp]:
        """Return the samples that have this number, largest first."""
        values = self.column(name)
        return np.argsort(-values, kind="stable")[: np.count_nonzero(~np.isnan(values))]

    def largest(self, name: str, limit: float | None = None) -> str:
        """Return the largest value with its error bar, and a remark if some samples have none."""
        ranked = self.ranked(name)
        if not len(ranked):
            return "not measured"
        partial = f" (of {len(ranked):,} measured)" if len(ranked) < self.samples else ""
        return self.cell(name, int(ranked[0]), limit) + partial

    def cell(self, name: str, sample: int, limit: float | None = None) -> str:
        """Return one sample's value, with its error bar where the field has one."""
        value = float(self.column(name)[sample])
        if hasattr(self.point, f"{name}_error"):
            return estimate(value, float(self.column(f"{name}_error")[sample]), limit)
        if name == "steps_needed" and value < 1e9:
            return f"{math.ceil(value):,}"
        return number(value, limit)

    def regime(self, sample: int) -> str:
        """Return a sample's regime as in "drifts" or "period 2", or "" if it has none."""
        point = self.point
        if not 0 <= sample < min(len(point.regime), len(point.period)):
            return ""
        period = point.period[sample]
        return f"period {period}" if period else point.regime[sample] or ""

    def spread(self, name: str) -> Spread:
        """Return the median, 95th percentile and largest value of a per-sample field."""
        return spread(self.column(name).tolist())

    def spread_texts(self, name: str) -> tuple[str, str, str]:
        """Return those three figures for a reader."""
        limit = {"residual": self.max_residual, "damped_radius": self.max_radius}.get(name)
        median, p95, worst = (
            f"{value:,.0f}" if name == "steps_needed" and value else number(value, limit, digits=3)
            for value in self.spread(name)
        )
        return median, p95, worst

    def median(self, name: str) -> str:
        """Return a per-sample field's median for a reader, or "" if it has under two values."""
        return self.spread_texts(name)[0] if len(self.ranked(name)) > 1 else ""

    @cached_property
    def converged(self) -> float | None:
        """The share of the samples whose residual is within the limit, if any was measured."""
        if not len(self.ranked("residual")) and not self.non_finite:
            return None
        return converged_share(self.point.residual, self.max_residual)

    @property
    def converged_count(self) -> int:
        """The number of those samples."""
        return round((self.converged or 0.0) * self.samples)

    @property
    def convergence(self) -> str:
        """A sentence on how many samples converged, or "" if that was not measured."""
        if self.converged is None:
            return ""
        share = f" ({percent(self.converged)})" if 0 < self.converged < 1 else ""
        return f"{self.converged_count:,} of {count(self.samples, 'sample')} converged{share}."

    @cached_property
    def non_finite(self) -> list[int]:
        return [k for k, finite in enumerate(self.point.finite[: self.samples]) if not finite]

    @cached_property
    def residual(self) -> str:
        """The worst sample's residual."""
        return "not finite" if self.non_finite else self.largest("residual", self.max_residual)

    @cached_property
    def radius(self) -> str:
        """The worst sample's damped radius."""
        return self.largest("damped_radius", self.max_radius)

    @cached_property
    def worst_samples(self) -> list[int]:
        """Non-finite samples, then by turns those of largest residual and largest damped radius."""
        columns = (self.point.residual, self.point.damped_radius[: self.samples])
        tops = [tabled(dict(enumerate(column))) for column in columns]
        turns = [top[k] for k in range(TABLED_SAMPLES) for top in tops if k < len(top)]
        return list(dict.fromkeys(self.non_finite[:TABLED_SAMPLES] + turns))

    @property
    def solver(self) -> str:
        return f"{self.point.solver.name}, alpha {number(self.point.solver.alpha)}"

    @property
    def iterations(self) -> str:
        """Iterations run, out of the budget."""
        solver = self.point.solver
        ran = "?" if solver.iterations is None else f"{solver.iterations:,}"
        return ran if solver.max_iter is None else f"{ran} of {solver.max_iter:,}"

    @property
    def milestones(self) -> str:
        """A few values of the worst residual curve, for formats that cannot draw it."""
        curve = self.point.curves[0].residual if self.point.curves else []
        steps = np.linspace(0, len(curve) - 1, min(len(curve), 6)).astype(int)
        return ", ".join(f"{number(curve[k])} at {k + 1:,}" for k in steps)

    @property
    def state(self) -> str:
        point = self.point
        return " + ".join(map(shape, point.state_parts or [point.state_shape]))

    @property
    def advice(self) -> Advice | None:
        """Advice is offered only if it worked."""
        advice = self.point.advice
        return advice if advice and advice.verified else None

    @property
    def advised_edit(self) -> tuple[str, list[str]]:
        """What the advice says to do: in words, or else as lines to paste. The other is empty."""
        instruction = self.advice.instruction if self.advice else ""
        if line := _ONE_LINE.fullmatch(instruction):
            imports = [_CONFIG_IMPORT] if "SolverConfig(" in line[1] else []
            return "", [*imports, line[1]]
        return instruction, []

    @property
    def trials(self) -> list[tuple[str, str, str, str]]:
        """Each solver that was tried, with its alpha, its iterations and its worst residual."""
        rows = []
        for trial in self.point.trials:
            outcome = "did not converge"
            if trial.iterations is not None:
                outcome = f"{trial.iterations:,}"
            elif trial.missed:
                outcome = f"{count(trial.missed, 'sample')} fell short"
            rows.append((trial.solver, number(trial.alpha), outcome, number(trial.residual)))
        return rows

    @property
    def setup(self) -> list[tuple[str, str]]:
        """What was solved, and how."""
        point, solver = self.point, self.point.solver
        unit = {"row": "one row", "graph": "one graph", "state": "the whole state"}
        mode = f" ({solver.stop_mode})" if solver.stop_mode else ""
        rows = {
            "Kind": point.found or self.source,
            "State": f"{self.state}, {point.dtype}",
            "Samples": f"{self.samples:,}; a sample is {unit[point.sample_unit]}",
            "Solver": solver.name,
            "alpha": number(solver.alpha, digits=6),
            "tol": None if solver.tol is None else number(solver.tol) + mode,
            "max_iter": None if solver.max_iter is None else f"{solver.max_iter:,}",
            "Backward pass": listed(filter(None, (solver.backward, solver.backward_solver))),
        }
        return [(label, value or "not observed") for label, value in rows.items()]

    @property
    def formula(self) -> str:
        """The transition, with the branches that this point has."""
        roles = {term.role for term in self.point.terms}
        state = "y" if "chi" in roles else "z"
        branches = [f"{role}({state})" for role in "BHLGI" if role in roles]
        inner = " + ".join(["S"] * ("S" in roles) + branches)
        outer = f"Phi({inner})" if "Phi" in roles else inner
        return f"f(z) = {outer}" + (", y = chi(z)" if "chi" in roles else "")

    @property
    def terms(self) -> list[tuple[str, Term]]:
        return [(f"{term.role}, {ROLES[term.role]}", term) for term in self.point.terms]

    @property
    def driver(self) -> str:
        """A sentence on the branch that drives the worst damped radius, if any were tried."""
        ranked = self.ranked("damped_radius")
        if not len(ranked) or all(term.radius_without is None for term in self.point.terms):
            return ""
        term, radius = self.point.driving_branch(), float(self.column("damped_radius")[ranked[0]])
        if term is None:
            return "No single branch drives the dominant eigenvalue."
        return (
            f"The {ROLES[term.role]} branch, `{term.path}`, drives the dominant eigenvalue: "
            f"without it the worst damped radius falls from {number(radius, 1)} "
            f"to {number(term.radius_without, 1)}."
        )

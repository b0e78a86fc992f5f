"""What a comparison keeps of one report. The rest is let go, so that thousands fit in memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...render.digest import Digest
from ...report.document import Provenance, ReportData, Verdict
from ...report.point import Solver
from ...report.quality import Quality
from ...report.record import Number
from ..shareable import shareable_path

SAMPLE_FIELDS = {"radius": "damped_radius", "steps": "steps_needed"}
"""The figures that are medians over a run's samples, each with its field of a point."""


@dataclass(frozen=True)
class PointFigures:
    """One point of one run.

    Attributes:
        figures: `converged`, `radius` and `steps`, with `None` for what was not measured.
        sample_count: How many samples were audited.
        left_out: How many of them the medians `radius` and `steps` leave out, for want of a value.
        samples: The finite values of `residual` and `damped_radius`, each (samples,).
        non_finite: Whether any sample's state has NaN or Inf.
        hides_instability: Whether the rule `unstable` fired though the median radius is within its
            limit. The rule judges every sample, and at its fixed point.
    """

    figures: dict[str, Number]
    sample_count: int
    left_out: dict[str, int]
    samples: dict[str, NDArray[np.float64]]
    non_finite: bool
    hides_instability: bool
    solver: Solver
    max_residual: float
    max_radius: float
    is_fixed_depth: bool


@dataclass(frozen=True)
class Run:
    """One audit. `name` is its file as a page may show it, or its model's name if it has none."""

    name: str
    verdict: Verdict
    provenance: Provenance
    settings: dict[str, Any]
    quality: Quality | None
    waived: tuple[str, ...]
    points: dict[str, PointFigures]

    @property
    def metric(self) -> str | None:
        """The metric's name and direction, as in "mse, lower is better"."""
        return f"{self.quality.metric}, {self.quality.better} is better" if self.quality else None

    @property
    def identity(self) -> str | None:
        """What copies of this report share, and no other audit; `None` if it has no time."""
        origin = self.provenance
        figures = [point.figures for point in self.points.values()]
        return repr((origin, self.quality, figures)) if origin.created else None

    def figure(self, name: str, point: str) -> Number:
        """Return a figure at a point, or `None` if it was not measured or is not finite."""
        if name == "metric":
            return self.quality.value if self.quality else None
        return self.points[point].figures[name] if point in self.points else None


def run_of(report: ReportData, path: Path | None) -> Run:
    """Return the run of a report, which was read from `path` if that is given."""
    return Run(
        name=shareable_path(path) if path else report.provenance.model.name,
        verdict=report.verdict,
        provenance=report.provenance,
        settings=report.settings,
        quality=report.quality,
        waived=tuple(finding.rule for finding in report.findings if finding.status == "waived"),
        points={point.name: _figures(Digest(report, point)) for point in report.points},
    )


def _figures(digest: Digest) -> PointFigures:
    def known(field: str) -> NDArray[np.float64]:
        values = digest.column(field)
        return values[np.isfinite(values)]

    medians = {name: digest.spread(field).median for name, field in SAMPLE_FIELDS.items()}
    fired = {check.finding.rule for check in digest.checks if check.outcome in ("fail", "waived")}
    return PointFigures(
        figures={"converged": digest.converged, **medians},
        sample_count=digest.samples,
        left_out={name: digest.samples - len(known(f)) for name, f in SAMPLE_FIELDS.items()},
        samples={field: known(field) for field in ("residual", "damped_radius")},
        non_finite=bool(digest.non_finite),
        hides_instability="unstable" in fired and (medians["radius"] or 0) < digest.max_radius,
        solver=digest.point.solver,
        max_residual=digest.max_residual,
        max_radius=digest.max_radius,
        is_fixed_depth=digest.is_fixed_depth,
    )

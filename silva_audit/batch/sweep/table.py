"""A sweep's summary: a row for each checkpoint and point, as a page and as CSV."""

from dataclasses import asdict, astuple, dataclass, fields
from typing import ClassVar

from ...render import timeline_html
from ...render.page import InSweep
from ...render.report import Report
from ...render.spreadsheet import csv_text
from ...report.distribution import converged_share, spread, steps_needed
from ...report.document import FIXED_POINT_RULES, Finding
from ...report.wording import listed
from ...rules.gate import verdict_of
from ..destination import SWEEP_PAGE
from .succession import stages

_CONVERGENCE_RULES = set(FIXED_POINT_RULES) - {"unstable"}
_NOT_ONE_RUN = (
    "These names do not count the epochs or steps of one run, as `epoch3.pt` does, so the "
    "checkpoints are shown in no order. To compare methods over seeds, give each method's reports "
    "to `silva-audit compare NAME=REPORTS ...`."
)


class CheckpointReport(Report, InSweep):
    """The report of one checkpoint, whose page links back to the sweep's."""

    sweep_page: ClassVar[str] = SWEEP_PAGE


@dataclass
class Row:
    """One point of one checkpoint. A figure without a suffix is the worst sample's.

    Attributes:
        verdict: The point's, or "error" if the checkpoint has no report.
        checkpoint_verdict: The whole model's.
        message: The rules that kept the point from passing, or the error.
        report: The name of the checkpoint's HTML report, if it has one.
        converged: The share of the samples whose residual is within the limit.
        steps: The steps that a sample needs to get there, of those that do.
        metric: The whole model's, as it ran, under the name `metric_name`.
        reached_fixed_point, stable: What the rules found, or `None` if they did not decide it.
    """

    checkpoint: str
    point: str
    verdict: str
    checkpoint_verdict: str
    residual: float | None = None
    damped_radius: float | None = None
    radius: float | None = None
    iterations: int | None = None
    samples: int | None = None
    max_residual: float | None = None
    max_radius: float | None = None
    synthetic_inputs: bool = False
    message: str = ""
    report: str | None = None
    converged: float | None = None
    residual_median: float | None = None
    residual_p95: float | None = None
    damped_radius_median: float | None = None
    damped_radius_p95: float | None = None
    steps: float | None = None
    steps_median: float | None = None
    steps_p95: float | None = None
    metric: float | None = None
    metric_error: float | None = None
    metric_name: str | None = None
    radius_median: float | None = None
    radius_p95: float | None = None
    reached_fixed_point: bool | None = None
    stable: bool | None = None


def error_rows(checkpoint: str, reason: str) -> list[Row]:
    """Return the one row of a checkpoint that has no report, for this `reason`."""
    return [Row(checkpoint, "", "error", "error", message=reason)]


def report_rows(checkpoint: str, report: Report, page: str | None) -> list[Row]:
    """Return a row for each point of the report, or one row if it has none. They link to `page`."""
    rows = []
    for point in report.points or (None,):
        name = point.name if point else ""
        findings = [finding for finding in report.findings if finding.point in (name, None)]
        faults = [
            f for f in findings if f.status == "fail" or (f.status == "unmeasured" and f.deciding)
        ]
        verdict = verdict_of(findings, has_points=True) if point else report.verdict
        row = Row(checkpoint, name, verdict, report.verdict, report=page)
        row.message = ", ".join(dict.fromkeys(fault.rule for fault in faults))
        row.synthetic_inputs = report.provenance.data.synthetic
        if quality := report.quality:
            row.metric, row.metric_error = quality.value, quality.error
            row.metric_name = quality.metric
        if point:
            limits = report.settings_at(point)
            row.residual_median, row.residual_p95, row.residual = spread(point.residual)
            radii = spread(point.damped_radius)
            row.damped_radius_median, row.damped_radius_p95, row.damped_radius = radii
            row.steps_median, row.steps_p95, row.steps = spread(steps_needed(point))
            row.radius_median, row.radius_p95, row.radius = spread(point.radius)
            row.iterations, row.samples = point.solver.iterations, len(point.residual)
            row.max_residual = limits.residual_limit(point.residual_floor)
            row.max_radius = limits.max_radius
            row.converged = converged_share(point.residual, row.max_residual)
            row.reached_fixed_point = _held(findings, _CONVERGENCE_RULES)
            row.stable = _held(findings, {"unstable"})
        rows.append(row)
    return rows


def _held(findings: list[Finding], rules: set[str]) -> bool | None:
    """Return `False` if one of the rules failed, `True` if all ran and none did, or else `None`."""
    own = [finding for finding in findings if finding.rule in rules]
    if any(finding.status == "fail" for finding in own):
        return False
    cleared = {finding.rule for finding in own if finding.status in ("pass", "warn")}
    return True if cleared == rules else None


def summary_page(rows: list[Row]) -> str:
    """Return the HTML page that tells and plots the rows: along the run, if they are of one."""
    labels = dict.fromkeys(row.checkpoint for row in rows)
    in_run, notes = stages(labels), []
    if any(row.synthetic_inputs for row in rows):
        notes.append("No data was given, so the inputs are synthetic.")
    others = [label for label in labels if label not in in_run]
    if not in_run and len(others) > 1:
        notes.append(_NOT_ONE_RUN)
    if in_run and others:
        notes.append(
            f"Left out of the story, with no epoch or step of its own: {listed(others, 4)}."
        )
    table = [asdict(row) | {"in_run": row.checkpoint in in_run} for row in rows]
    return timeline_html("Sweep", table, x="checkpoint", note=" ".join(notes))


def summary_csv(rows: list[Row]) -> str:
    """Return the rows as CSV, with a header."""
    return csv_text((column.name for column in fields(Row)), map(astuple, rows))

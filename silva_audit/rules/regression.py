"""The rule `regression`."""

from collections.abc import Iterator

from ..report.document import INPUTS_IN_MODEL_FILE, Data, Finding, ReportData
from ..report.point import Point
from ..report.record import by_sample
from ..report.tolerances import NEGLIGIBLE_SHARE, STANDARD_ERRORS
from ..report.wording import count, number
from . import tolerances as tol
from .findings import finding
from .rule import Case, Rule

_RENEW = "If the change is intended, save this report as the new baseline."
_FIND_THE_CAUSE = f"Find what changed since the baseline. {_RENEW}"


def _promised(point: Point) -> float:
    """Return the relative residual at which this point's solver stops, or 0 if unknown."""
    relative = point.solver.stop_mode == "relative"
    return (point.solver.tol or 0.0) if relative else 0.0


def _worsened(
    new: Point, old: Point, same_target: bool
) -> Iterator[tuple[str, float, float, float]]:
    """Yield each worst-sample figure: its name, its value, the baseline's, and its limit."""
    now, then = by_sample(new.residual), by_sample(old.residual)
    if now and then:
        value, before = max(now.values()), max(then.values())
        limit = tol.RESIDUAL_FACTOR * max(before, new.residual_floor)
        # How far below its tolerance a solve lands is luck, and varies with the batch.
        yield "residual", value, before, max(limit, _promised(old))
    field = "damped_radius" if new.solver.alpha == old.solver.alpha else "radius"
    now, then = by_sample(getattr(new, field)), by_sample(getattr(old, field))
    if now and then:
        before = max(then.values())
        errors = [by_sample(getattr(point, f"{field}_error")).values() for point in (new, old)]
        bars = sum(max(values, default=0.0) for values in errors)
        rise = min(tol.RADIUS_RISE, tol.RADIUS_GAP_SHARE * abs(1 - before))
        yield field.replace("_", " "), max(now.values()), before, before + bars + rise
    now, then = by_sample(new.iterations_needed), by_sample(old.iterations_needed)
    if now and then and same_target:
        before = max(then.values())
        limit = tol.ITERATION_FACTOR * before + tol.ITERATION_SLACK
        yield "iteration count", max(now.values()), before, limit


def judge(case: Case) -> list[Finding]:
    """Return a failure for each figure that is clearly worse than on the same data before."""
    baseline = case.baseline
    assert baseline is not None
    if case.data and (difference := data_difference(case.data, baseline.provenance.data)):
        text = f"Not measured: the baseline was taken on other data. {difference}"
        return [finding("unmeasured", text, f"Audit both on the same data. {_RENEW}")]
    findings = [*_about_the_metric(case, baseline), *_about_the_points(case, baseline)]
    # A loop whose step changes is no point, so a baseline may pass with nothing but its metric.
    if not baseline.points and not (findings and baseline.verdict == "pass"):
        findings.append(finding("unmeasured", "The baseline has no points.", _RENEW))
    return findings


def data_difference(new: Data, old: Data) -> str | None:
    """Return what shows that two audits ran on different data, or `None` if nothing does.

    Without two digests, what is left is the number of samples and the data's own file.
    """
    if new.inputs_digest and new.inputs_digest == old.inputs_digest:
        return None
    if new.synthetic != old.synthetic:
        return f"Only {'this audit' if new.synthetic else 'the baseline'} has synthetic inputs."
    if old.samples and new.samples != old.samples:
        return f"It has {count(old.samples, 'sample')}, and this audit {new.samples:,}."
    if new.inputs_digest and old.inputs_digest:
        return "It has as many samples, with other values."
    # Inputs that are saved with a model have the digest of that model's file.
    files = {data.sha256 for data in (new, old) if not data.name.startswith(INPUTS_IN_MODEL_FILE)}
    if len(files - {None}) == 2:
        return "Its data file has another SHA-256, and it holds no digest of the samples."
    return None


def _about_the_metric(case: Case, baseline: ReportData) -> list[Finding]:
    """Return the comparison of the two reports' metrics, if the baseline has one."""
    new, old = case.quality, baseline.quality
    if old is None:
        return []
    if new is None or (new.metric, new.better) != (old.metric, old.better):
        ours = "no metric" if new is None else f"{new.metric} ({new.better} is better)"
        text = f"Not measured: the baseline has {old.metric}, and this audit has {ours}."
        return [finding("unmeasured", text, f"Give the same labels and metric. {_RENEW}")]
    if case.data and case.data.labels_digest != baseline.provenance.data.labels_digest:
        text = f"Not measured: the baseline's {old.metric} was taken on other labels."
        return [finding("unmeasured", text, f"Give the same labels. {_RENEW}")]
    if new.tensor != old.tensor:
        theirs, ours = (each.tensor or "the model's only output" for each in (old, new))
        text = f"Not measured: the baseline scored {theirs}, and this audit {ours}."
        return [finding("unmeasured", text, f"Return the predictions in the same place. {_RENEW}")]
    if old.value is None:
        text = f"Not measured: the baseline's {old.metric} is not finite."
        return [finding("unmeasured", text, _RENEW)]
    limit = old.value - old.margin if old.better == "higher" else old.value + old.margin
    value = "not finite" if new.value is None else number(new.value, limit)
    text = (
        f"The {old.metric} is {value}, and was {number(old.value)} in the baseline; as far as "
        f"{number(limit)} counts as sampling error."
    )
    if new.loss_against(old) > old.margin:
        return [finding("fail", text, _FIND_THE_CAUSE, value=new.value, limit=limit)]
    return [finding("pass", text, value=new.value, limit=limit)]


def _about_the_points(case: Case, baseline: ReportData) -> list[Finding]:
    """Return a failure for each figure of a point that is clearly worse than the baseline's."""
    passed = "No worse than the baseline."
    if case.quality and not baseline.quality:
        passed += f" It has no metric to compare the {case.quality.metric} with."
    if case.data and not (case.data.inputs_digest and baseline.provenance.data.inputs_digest):
        passed += " The data is taken to be the same, as a report has no digest to show that."
    points = {point.name: point for point in case.points}
    findings: list[Finding] = []
    same_target = baseline.settings.get("max-residual") == case.settings.max_residual
    for old in baseline.points:
        figures = list(_worsened(points[old.name], old, same_target)) if old.name in points else []
        worse = [
            finding(
                "fail",
                f"The worst {name} rose from {number(before)} to {number(value, limit)}; up to "
                f"{number(limit)} would count as unchanged.",
                point=old.name,
                value=value,
                limit=limit,
                remedy=_FIND_THE_CAUSE,
            )
            for name, value, before, limit in figures
            if value > limit
        ]
        if not figures:
            text = "The baseline has this point, and this audit has nothing to compare with it."
            if old.name in points and (reason := points[old.name].unmeasured.get("residual")):
                text = f"Not measured: {reason}."
            worse = [finding("unmeasured", text, point=old.name, remedy=_RENEW)]
        findings += worse or [finding("pass", passed, point=old.name)]
    return findings


RULE = Rule(
    name="regression",
    severity="fail",
    summary="Clearly worse than the baseline",
    meaning="The metric or a point is clearly worse than in the `--baseline` report. Points are "
    "matched by name, and the worst samples of the two reports are compared. The verdict is "
    "inconclusive if the baseline has other data, other labels or another metric, or scored "
    "another tensor of the output.",
    formula=f"the metric is worse both by {STANDARD_ERRORS:g} standard errors of a difference and "
    f"by {NEGLIGIBLE_SHARE:.1%} of its value. A point fails in three ways. Its residual may be "
    f"{tol.RESIDUAL_FACTOR} times the baseline's, and also clear of rounding and above the "
    "baseline's relative `tol`. Its radius may have risen beyond both error bars, by "
    f"{tol.RADIUS_RISE} or by {tol.RADIUS_GAP_SHARE:.0%} of its gap to 1. Or it may need more "
    f"than {tol.ITERATION_FACTOR} times the baseline's steps, plus {tol.ITERATION_SLACK}.",
    causes=("The model was trained further, or its solver settings or its code changed.",),
    cures=("Undo the change, or accept it by replacing the baseline.",),
    needs=("residual", "damped_radius", "curves"),
    judge_model=judge,
    presumes_equilibrium=True,
    applies=lambda case: case.baseline is not None,
)

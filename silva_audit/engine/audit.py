"""An audit from end to end. Each stage returns a value, which the next ones take."""

import difflib
import platform
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import torch

from ..capture.runner import Runner
from ..errors import AuditError
from ..plugins import plugin_versions
from ..render.report import Report
from ..report.document import Data, Provenance, ReportData, Source
from ..report.point import Point
from ..rules.gate import judge
from ..rules.rule import Case
from ..runtime.batches import Batches
from ..runtime.installation import version
from ..runtime.isolation import isolated
from ..runtime.progress import Progress
from ..runtime.stages import Stages
from ..runtime.subject import Subject
from ..settings import Settings
from .advice import advise
from .assembly import assemble_point
from .citations import cite
from .inspection import inspect_worst
from .plan import Plan
from .streaming import streamed
from .survey import Survey, survey


@dataclass(frozen=True)
class Origin:
    """Where the model and the data came from, for the report."""

    model: Source
    data: Data
    command: str | None = None


def run_audit(
    subject: Subject,
    inputs: Any,
    plan: Plan,
    origin: Origin,
    *,
    labels: Any = None,
    baseline: ReportData | None = None,
    progress: Progress | None = None,
    advises: bool = True,
) -> Report:
    """Return the report on a subject, which is left as it was found.

    `labels` replace those in the inputs; see `Batches`. Unless it `advises`, no other solver
    settings are tried.
    """
    settings, stages = plan.settings, Stages(progress)
    scorer = plan.scorer.fresh(baseline.quality if baseline else None)
    plan = replace(plan, scorer=scorer, stages=stages)
    with isolated(settings.seed, settings.timeout) as notes, subject.borrowed(settings.device):
        max_radius = min(settings.at(name).max_radius for name in (None, *settings.points))
        runner = Runner(subject, plan.adapters, settings.seed, max_radius=max_radius)
        batches = Batches(inputs, subject.forward, settings.batch_size, labels)
        batches = streamed(batches, runner, plan)
        surveyed = survey(batches, runner, plan)
        _check_point_names(settings, surveyed.readings)
        points, subset = _inspected_points(surveyed, runner, plan)
        if advises and settings.effort != "quick":
            solves = [p for p in points if settings.at(p.name).expect == "fixed-point"]
            with stages.timed("advice", 1.0):
                advice = advise(solves, surveyed.worst, batches, runner, plan, stages.show)
            points = [advice[p.name].added_to(p) if p.name in advice else p for p in points]
    data = _audited_data(origin.data, surveyed, batches, plan)
    case = Case(
        points=points,
        settings=settings,
        synthetic=origin.data.synthetic,
        loops=surveyed.loops,
        baseline=baseline,
        quality=surveyed.quality,
        data=data,
        broken_predictions=surveyed.broken_predictions,
    )
    findings, verdict = judge(case, plan.rules)
    provenance = Provenance(
        model=origin.model.model_copy(update={"note": _note(origin.model, notes)}),
        data=data,
        seed=settings.seed,
        dtype=", ".join(sorted({point.dtype for point in points})) or "unknown",
        device=_device(surveyed, subject),
        versions=_versions(points, plan),
        command=origin.command,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=round(stages.elapsed(), 2),
        stages=stages.seconds(),
        subset=subset,
    )
    report = Report(
        verdict=verdict,
        provenance=provenance,
        settings=settings.model_dump(mode="json", by_alias=True),
        quality=surveyed.quality,
        points=points,
        loops=list(surveyed.loops),
        findings=findings,
    )
    return report.model_copy(update={"citations": cite(report)}).with_plugins(plan.given)


def _inspected_points(
    surveyed: Survey, runner: Runner, plan: Plan
) -> tuple[list[Point], int | None]:
    """Return the points with their costly readings, and on how many samples those were taken."""
    readings = surveyed.readings
    subset = surveyed.samples if readings else None
    if readings and plan.settings.effort != "thorough":
        plan.stages.show("Checking the worst samples", 0, 1)
        costly, subset = inspect_worst(surveyed.worst, readings, surveyed.samples, runner, plan)
        readings = {name: known.merged(costly[name]) for name, known in readings.items()}
    points = [assemble_point(name, each, surveyed.counts[name]) for name, each in readings.items()]
    return points, subset


def _check_point_names(settings: Settings, points: Collection[str]) -> None:
    """Raise `AuditError` if the settings have a table for a point that the model lacks."""
    for name in settings.points:
        if points and name not in points:
            close = difflib.get_close_matches(name, points, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(points)}"
            raise AuditError(f"the settings name a point {name!r} that the model lacks; {hint}")


def _audited_data(data: Data, surveyed: Survey, batches: Batches, plan: Plan) -> Data:
    """Return the data's provenance, with what the audit and the settings say about it."""
    notes = set(batches.notes)
    if fault := batches.fault or plan.scorer.fault:
        notes.add(fault)
    changes = {
        "samples": surveyed.samples,
        "note": _note(data, notes),
        "no_metric": fault,
        "inputs_digest": surveyed.digest.inputs,
        "labels_digest": surveyed.digest.labels,
    }
    return data.model_copy(update=changes | plan.settings.dataset.model_dump(exclude_none=True))


def _note(source: Source, notes: Collection[str]) -> str | None:
    return "; ".join(filter(None, (source.note, *sorted(notes)))) or None


def _device(surveyed: Survey, subject: Subject) -> str:
    """Return the device that the states were on, or else the model's."""
    if surveyed.worst.points:
        return str(surveyed.worst.points[0].probe.z.device)
    return str(subject.device or "cpu")


def _versions(points: Sequence[Point], plan: Plan) -> dict[str, str]:
    """Return the version of Python, and of each package that the report depends on."""
    sources = {point.source for point in points}
    packages = [a.distribution for a in plan.adapters if a.distribution and a.name in sources]
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version(name) or "unknown" for name in ("silva-audit", *packages)}
    return versions | plugin_versions()

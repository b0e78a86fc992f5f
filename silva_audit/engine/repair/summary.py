"""A repair as text: what was changed, the figures before and after, and what is still wrong."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...report.distribution import steps_needed
from ...report.document import ReportData
from ...report.record import Number, by_sample
from ...report.wording import clean, count, listed, metric_text, number, percent, sentence
from .split import HELD_OUT

if TYPE_CHECKING:
    from .comparison import AnswerChange
    from .result import Repair


def summary_of(repair: Repair) -> str:
    """Return the lines that the command prints."""
    before, after = dict(_figures(repair.before)), dict(_figures(repair.after))
    rows = [("", "Before", "After")]
    rows += [(label, before.get(label, "n/a"), after.get(label, "n/a")) for label in before | after]
    first, second = (max(len(row[k]) for row in rows) for k in (0, 1))
    table = [f"  {label:<{first}}   {old:<{second}}   {new}" for label, old, new in rows]
    prose = [*_answers(repair.answers), *_actions(repair), *repair.notes, *_shortfalls(repair)]
    return "\n".join(
        [
            f"{_headline(repair)}: {clean(repair.before.provenance.model.name)}",
            *map(clean, _judged_on(repair)),
            "",
            *table,
            "",
            *map(clean, prose),
        ]
    )


def _headline(repair: Repair) -> str:
    if not repair.succeeded:
        return "NOT REPAIRED"
    if not (repair.weights or repair.changes):
        return "NOTHING TO REPAIR"
    return "REPAIRED FOR THIS ONE SAMPLE" if repair.is_for_one_sample else "REPAIRED"


def _judged_on(repair: Repair) -> Iterator[str]:
    """Yield a line on the samples of the table, and one with what else is noted of the data."""
    data = repair.after.provenance.data
    notes = (data.note or "").split("; ")
    kind = "held-out sample" if HELD_OUT in notes else "sample"
    yield f"Judged on {count(data.samples, kind)}."
    if others := "; ".join(note for note in notes if note and note != HELD_OUT):
        yield sentence(others[0].upper() + others[1:])


def _figures(report: ReportData) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each figure that is compared."""
    yield "Verdict", report.verdict
    for point in report.points:
        at = f"{clean(point.name)}: " if len(report.points) > 1 else ""
        settings = report.settings_at(point)
        limit = settings.residual_limit(point.residual_floor)
        total = len(point.residual)
        converged = sum(value <= limit for value in by_sample(point.residual).values())
        yield (
            f"{at}Converged",
            f"{converged:,} of {total:,} ({percent(converged / max(total, 1))})",
        )
        yield f"{at}Residual, median and worst", _spread(point.residual, limit)
        yield (
            f"{at}Damped radius, median and worst",
            _spread(point.damped_radius, settings.max_radius),
        )
        yield f"{at}Steps needed, median and worst", _spread(steps_needed(point))
        solver = point.solver
        if solver.max_iter:
            yield f"{at}Steps allowed", str(solver.max_iter)
        else:  # A hand-written loop shows only how long it ran, and it may have stopped early.
            yield f"{at}Steps run", str(solver.iterations or "n/a")
    if quality := report.quality:
        yield f"Metric: {clean(quality.metric)}", metric_text(quality.metric, quality.value)


def _spread(values: list[Number], limit: float | None = None) -> str:
    """Return the median and the largest of the values, and how many samples have none."""
    known = list(by_sample(values).values())
    if not known:
        return "n/a"
    text = f"{number(statistics.median(known), limit)}, {number(max(known), limit)}"
    return (
        text if len(known) == len(values) else f"{text} (unknown for {len(values) - len(known):,})"
    )


def _answers(answers: AnswerChange) -> Iterator[str]:
    """Yield the sentences on whether the answers held."""
    change = "a gain" if round(100 * answers.loss, 2) < 0 else "a loss"
    stayed = ""
    if answers.are_classes:
        stayed = f" {percent(answers.agreement)} of the predictions stayed."
    yield (
        f"The answers {'held' if answers.held else 'did not hold'}: {change} of "
        f"{100 * abs(answers.loss):.2f} points of {answers.measure}, where "
        f"{100 * answers.allowed:g} may be lost.{stayed}"
    )
    if answers.movement is not None and answers.movement > answers.allowed:
        yield (
            f"Without labels, the outputs were taken for class scores. They moved by "
            f"{answers.movement:.1%} of their variance, so if they are values, give labels."
        )


def _actions(repair: Repair) -> Iterator[str]:
    """Yield a sentence for each thing that was changed."""
    for point, edit in repair.edits.items():
        yield f"Changed the solver of {point}. To do so in your code, {edit}."
    if repair.weights:
        yield f"Fine-tuned in {count(repair.steps, 'step')}: {listed(repair.weights, 4)}."


def _shortfalls(repair: Repair) -> Iterator[str]:
    """Yield a line for each finding that keeps the repaired model from passing."""
    for finding in repair.after.findings:
        if finding.status == "fail" or (finding.status == "unmeasured" and finding.deciding):
            at = f" at {finding.point}" if finding.point else ""
            yield f"Still {finding.status}, {finding.rule}{at}: {finding.message}"

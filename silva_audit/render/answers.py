"""What a loop does for the model's answers: the metric, and three questions about its depth."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..report.depth import HELD_STEP, Depth
from ..report.quality import Quality
from ..report.record import Number
from ..report.wording import count, metric_text, number, percent, sentence
from .digest import Digest
from .loop_view import LoopView
from .phrases import capitalised, joined
from .spreads import position_steps

_STAND_IN = "The model's own solver could not be run at other depths, so {} stood in for it."


class Answer(NamedTuple):
    """A question about a loop, its answer in a few words, and the evidence for that."""

    question: str
    short: str
    detail: str

    @property
    def text(self) -> str:
        """All three, as one line."""
        return f"{self.question} {sentence(self.short)} {self.detail}".rstrip()


class DepthRow(NamedTuple):
    """One depth of the curves, for a format that cannot draw them."""

    steps: str
    metric: str
    agreement: str
    remark: str


def metric_figure(quality: Quality, value: Number, error: Number = None) -> str:
    """Return a value of the report's metric, with its standard error if that is given."""
    text = metric_text(quality.metric, value)
    if value is None or not error:
        return text
    return f"{text} ± {percent(error) if text.endswith('%') else number(error, digits=2)}"


def metric_sentence(quality: Quality | None, digest: Digest | None) -> str:
    """Return the metric as run, and at a point's fixed point and under its advice where known.

    Without labels it gives the share of the predictions that stay the same, or is empty.
    """
    figures = []
    for where, metric, agreement in _alternatives(digest) if digest else []:
        if quality and metric is not None:
            figures.append(f"{metric_figure(quality, metric)} {where}")
        elif not quality and agreement is not None:
            figures.append(f"{percent(agreement)} {where}")
    if quality:
        as_run = f"{metric_figure(quality, quality.value, quality.error)} as run"
        of_tensor = f" of {quality.tensor}" if quality.tensor else ""
        return f"The {quality.metric}{of_tensor} is {joined([as_run, *figures])}."
    return f"The share of predictions that stay the same is {joined(figures)}." if figures else ""


def answers(loop: LoopView) -> list[Answer]:
    """Return whether a loop settles, how many steps are enough, and whether more do harm.

    A loop that has no depth curve gets them only if its depth is fixed.
    """
    depth, steps = loop.depth, f"{loop.step_noun}s"
    if depth is None and not loop.is_fixed_depth:
        return []
    enough = more = ("Not measured", "")
    if depth is not None:
        enough, more = _enough(loop, depth), _more(loop, depth)
    settles = ("It has no fixed point", "Its step changes from round to round.")
    if isinstance(loop, Digest):
        settles = _settles(loop)
    return [
        Answer("Does it settle?", *settles),
        Answer(f"How many {steps} are enough?", *enough),
        Answer(f"Do more {steps} hurt?", *more),
    ]


def depth_notes(loop: LoopView) -> list[str]:
    """Return sentences on the tolerance that saves steps, and on how the curve was made."""
    notes, depth = [], loop.depth
    if depth and (stopping := depth.stopping):
        calls, own_calls = number(stopping.calls), number(stopping.own_calls)
        notes.append(
            f"To stop sooner: {sentence(stopping.edit)} On this data that keeps the answers, with "
            f"{calls} calls of f in place of {own_calls} ({stopping.saving:.0%} fewer)."
        )
        if (
            isinstance(loop, Digest)
            and not loop.is_fixed_depth
            and stopping.tolerance > loop.max_residual
        ):
            notes[-1] += " But the state may then be no fixed point."
    if depth and depth.stand_in:
        notes.append(_STAND_IN.format(depth.stand_in))
    if depth and depth.holds_step:
        notes.append(HELD_STEP)
    return notes


def depth_rows(loop: LoopView) -> list[DepthRow]:
    """Return a row for each depth that was tried."""
    depth, quality, rows = loop.depth, loop.quality, []
    if depth is None:
        return []
    marked: dict[str, Sequence[int | None]] = {
        "enough": [depth.enough],
        "own depth": [depth.own],
        "best": [depth.best],
    }
    for k, steps in enumerate(depth.steps):
        remarks = [remark for remark, depths in marked.items() if steps in depths]
        if steps in depth.worse:
            remarks.append("clearly worse")
        metric = metric_figure(quality, depth.metric[k]) if quality and depth.metric else ""
        rows.append(DepthRow(f"{steps:,}", metric, percent(depth.agreement[k]), ", ".join(remarks)))
    return rows


def _alternatives(digest: Digest) -> Iterator[tuple[str, Number, Number]]:
    """Yield each other way in which a point was solved, with the metric and agreement there."""
    if drift := digest.point.drift:
        yield "at the fixed point", drift.metric, drift.agreement
    if advice := digest.advice:
        yield "under the advice", advice.metric, advice.agreement


def _settles(digest: Digest) -> tuple[str, str]:
    """Return whether the samples come to rest, at the model's own depth or later."""
    point, noun = digest.point, digest.step_noun
    if digest.converged is None:
        return "Unknown", sentence(capitalised(point.unmeasured.get("residual", "")))
    regimes, own = Counter(point.regime), point.solver.iterations
    now = f"after its {count(own, noun)}" if own else "as it runs"
    converged = f"{digest.converged_count:,} of {count(digest.samples, 'sample')} converged {now}."
    if regimes.keys() <= {None}:
        return ("Yes" if digest.converged == 1 else "Not as it runs"), converged
    if regimes["settles"] < digest.samples:
        others = [k for k, regime in enumerate(point.regime) if regime != "settles"]
        detail = point.long_run(others) or converged
        short = f"Only {percent(regimes['settles'] / digest.samples)} of the samples do"
        if regimes["settles"] > digest.converged_count:
            short += ", if it runs longer"
        if regimes["settles"] != digest.converged_count:
            detail = f"{converged} {point.long_run(others)}".rstrip()
        if digest.advice and digest.advice.missed < len(others):
            but = (
                f" but for {count(digest.advice.missed, 'sample')}" if digest.advice.missed else ""
            )
            return (
                f"Yes{but}, with the advised change",
                f"Without it: {detail[0].lower()}{detail[1:]}",
            )
        return (short if regimes["settles"] else "No"), detail
    steps = digest.spread("steps_needed")
    needs = ""
    if steps.median is not None and steps.worst is not None:
        needs = f"The slowest sample needs {count(round(steps.worst), noun)}"
        if len(digest.ranked("steps_needed")) < digest.samples:
            needs = f"Some samples need more than {count(round(steps.worst), noun)}"
        elif point.settling and (typical := position_steps(point.settling).median) is not None:
            needs += f", and the median {point.settling.kind} {typical:,.0f}"
        elif digest.samples > 1:
            needs += f", and the median one {steps.median:,.0f}"
    if digest.converged == 1:
        return "Yes", sentence(needs)
    return "Yes, if it runs longer", f"{converged} {sentence(needs)}".rstrip()


def _enough(loop: LoopView, depth: Depth) -> tuple[str, str]:
    """Return the least depth that keeps the answers, with the figures there."""
    short = f"{depth.enough:,} of its {depth.own:,}"
    if depth.enough == depth.own:
        short = f"All of its {depth.own:,}"
    quality = loop.quality
    if quality is None or depth.metric is None:
        if depth.enough == depth.own:
            return short, "With fewer, its answers change."
        share = percent(_at(depth, depth.agreement, depth.enough))
        return short, f"{share} of its answers are the same there as at {depth.own:,}."
    there, own = (
        metric_figure(quality, _at(depth, depth.metric, k)) for k in (depth.enough, depth.own)
    )
    detail = f"The {quality.metric} is {there} there"
    if depth.enough != depth.own:
        detail += f", as at {depth.own:,}" if there == own else f", and {own} at {depth.own:,}"
    if (
        depth.best
        and depth.best != depth.enough
        and _loss(quality, depth, depth.best) < -quality.negligible
    ):
        best = metric_figure(quality, _at(depth, depth.metric, depth.best))
        detail += f"; the best is {best}, at {depth.best:,}"
    return short, f"{detail}."


def _more(loop: LoopView, depth: Depth) -> tuple[str, str]:
    """Return whether the answers get worse beyond the model's own depth."""
    last, noun, quality = max(depth.steps), loop.step_noun, loop.quality
    if last <= depth.own:
        return "Unknown", f"It cannot be run past its own {count(depth.own, noun)}."
    if depth.has_stopped:
        return "No", "The solver stops by itself, so a larger budget changes nothing."
    beyond = [k for k in depth.steps if k > depth.own]
    if quality is None or depth.metric is None:
        agreement, at = min((_at(depth, depth.agreement, k) or 0.0, k) for k in beyond)
        if agreement == 1:
            return "No", f"Its answers stay the same up to {count(last, noun)}."
        changed = f"{percent(1 - agreement)} of its answers change by {count(at, noun)}"
        return "Unknown without labels", f"{changed}, for better or worse."
    if depth.own_metric is None:
        return "Unknown", f"The {quality.metric} is not finite at its own {count(depth.own, noun)}."
    at = max(depth.named_worse, default=last)
    own, there = (metric_figure(quality, _at(depth, depth.metric, k)) for k in (depth.own, at))
    detail = f"The {quality.metric} is {own} at {count(depth.own, noun)}, and {there} at {at:,}."
    if depth.worse:
        return f"Yes, first at {min(depth.worse):,}", detail
    if _loss(quality, depth, at) > quality.negligible:
        return f"Not beyond sampling error, up to {last:,}", detail
    return f"No, up to {last:,}", detail


def _loss(quality: Quality, depth: Depth, steps: int) -> float:
    """Return by how much the metric at this depth is worse than at the model's own."""
    values = (_at(depth, depth.metric or [], k) for k in (steps, depth.own))
    there, own = (quality.model_copy(update={"value": value}) for value in values)
    return there.loss_against(own)


def _at(depth: Depth, values: list[Number], steps: int) -> Number:
    return dict(zip(depth.steps, values, strict=False)).get(steps)

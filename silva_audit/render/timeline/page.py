"""The page: what happened, then the plots, then the table."""

from collections.abc import Sequence
from typing import NamedTuple

from ...report.wording import count, listed
from ..chart import Chart
from ..page import offline_page
from .plots import charts
from .run import TROUBLE, Row, Run
from .story import Story
from .tables import cells, has_values, remarks, spells

_TABLE_ROWS, _MOST_REMARKS = 500, 20
_VERBS = {"fail": "failed", "error": "could not be audited", "inconclusive": "inconclusive"}


class Part(NamedTuple):
    """A sweep, or the training or the validation of a watched run, with what is shown of it."""

    story: Story
    charts: list[Chart]


def timeline_html(
    title: str, rows: Sequence[Row], *, x: str, note: str = "", shortfall: str = ""
) -> str:
    """Return one offline page. `x` is the rows' key for the checkpoint's name or the step's number.

    A solve's row also has point, residual, damped_radius, iterations, verdict, max_residual and
    max_radius. A figure is the worst sample's, and its key with `_median` or `_p95` gives the rest
    of its distribution. Numbers may be `None`. These keys are optional:

    - converged (a share), steps, message, and report (a path relative to the page).
    - metric, metric_error and metric_name, which may also make a row of their own.
    - training, which tells training from validation, and accelerated, which is of the solver.
    - reached_fixed_point and stable: an audit's judgements. Without them the figures decide.
    - in_run: `False` for a checkpoint that comes neither before nor after the others.

    `shortfall` says why the rows cannot vouch for the whole run, which then does not pass.
    """
    whole = Run(rows, x)
    stories = [Story(run) for run in _modes(whole)]
    parts = [Part(story, charts(story)) for story in stories]
    shown, caption = rows, ""
    if whole.numbered:
        shown = []
    elif len(rows) > _TABLE_ROWS:
        trouble = [row for row in rows if row.get("verdict") in TROUBLE]
        shown = trouble[:_TABLE_ROWS]
        caption = f"Shown: {len(shown):,} of the {count(len(trouble), 'row')} that did not pass."
    verdicts = (verdict for verdict in (*TROUBLE, "pass") if len(whole.having(verdict)))
    outcome = next(verdicts, "skipped")
    headline = _headline(whole, stories, outcome)
    if shortfall and outcome == "pass":
        outcome, headline = "inconclusive", shortfall
    return offline_page(
        "timeline.html.j2",
        [chart for part in parts for chart in part.charts],
        title=title,
        note=note,
        x=x,
        outcome=outcome,
        headline=headline,
        tallies=[_tally(story) for story in stories],
        parts=parts,
        spells=lambda run: spells(run)[:_TABLE_ROWS] if run.numbered else [],
        remarks=lambda run: remarks(run)[:_MOST_REMARKS] if run.numbered else [],
        has_converged=has_values(whole, "converged"),
        metric_name=listed(whole.metrics, 3),
        rows=[cells(row, x) for row in shown],
        caption=caption,
    )


def _modes(whole: Run) -> list[Run]:
    """Return the training and the validation apart, if the rows hold both."""
    training = [row for row in whole.rows if row.get("training")]
    validation = [row for row in whole.rows if not row.get("training")]
    if training and validation:
        return [Run(training, whole.x, "Training"), Run(validation, whole.x, "Validation")]
    return [whole] if whole.rows else []


def _headline(whole: Run, stories: list[Story], outcome: str) -> str:
    """Return the sentence that goes with the page's worst outcome."""
    if outcome == "skipped":
        return "Nothing was judged."
    if outcome == "pass" and whole.numbered:
        passed = whole.having("pass")
        steps, last = count(len(passed), f"measured {whole.x}"), whole.label(passed[-1])
        return f"Nothing failed at the {steps}, up to {last}."
    if outcome == "pass":
        return "Nothing failed along the run." if whole.in_run.all() else "Nothing failed."
    # A run that ends badly matters more than a lapse that passed.
    for story in sorted(stories, key=lambda story: not story.ends_badly):
        if outcome == "fail" and (headline := story.headline):
            if story.run.title:
                return f"{story.run.title}: {headline[0].lower()}{headline[1:]}"
            return headline
    troubled = whole.having(outcome)
    if outcome == "fail":
        return f"{len(troubled):,} of {count(len(whole.order), whole.x)} failed."
    opening = "Could not be audited" if outcome == "error" else "Inconclusive"
    return f"{opening}: {listed(map(whole.label, troubled), 2)}."


def _tally(story: Story) -> str:
    """Return sentences that count the checkpoints or steps, and name the first that failed."""
    run = story.run
    counts = {verb: len(run.having(verdict)) for verdict, verb in _VERBS.items()}
    text = count(len(run.order), run.x)
    if troubles := ", ".join(f"{n:,} {verb}" for verb, n in counts.items() if n):
        text += f" ({troubles})"
    text += f", {count(len(run.points), 'equilibrium point')}."
    if (first := run.first_failure()) is not None:
        row = run.rows[first]
        where = f', at the point "{row.get("point")}"' if len(run.points) > 1 else ""
        rules = f" ({row['message']})" if row.get("message") and not run.numbered else ""
        text += f" First failure: {run.label(first)}{where}{rules}."
    return f"{run.title}: {text}" if run.title else text

"""The metrics, residuals, radii and steps of a run, as plots."""

import re
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ...report.wording import number
from ..chart import (
    BLUE,
    GREEN,
    GREY,
    LIMIT,
    ORANGE,
    PURPLE,
    Chart,
    Series,
    Style,
    lift_zeros,
    stride,
    thin,
)
from ..digest import Values
from ..phrases import capitalised, named
from .run import TROUBLE, Indices, Run
from .story import Story

# How much a plot shows at most, so that a run of any length stays small and legible.
_MARKS = 3_000  # Shared among the equilibrium points,
_LEAST_MARKS = 8  # of which each gets this many.
_DOTTED_MARKS = 100  # A longer curve is a line without dots.
_SPREAD_POINTS = 2  # With more points, the 95th percentiles are left out.
_LEGEND_NAMES = 8
_LIMIT_LINES = 4
_LOST_MARKS = 500
_TICKS = 12

_COLOURS = (BLUE, GREEN, PURPLE, GREY)
_LINES = {
    "worst": Style(BLUE, "solid", "circle"),
    "95th percentile": Style(BLUE, "dot", "dot", width=1),
    "median": Style(BLUE, "solid", "dot", width=4, opacity=0.45),
}
_MARKERS = {
    "worst": Style(BLUE, None, "x"),
    "95th percentile": Style(BLUE, None, "circle"),
    "median": Style(BLUE, None, "diamond", opacity=0.6),
}
_EVENTS = (Style(ORANGE, "dash", width=2), Style(ORANGE, "dot", width=2))


class _Panel(NamedTuple):
    """One plot: the rows' keys for its values and for their limit, and its texts."""

    field: str
    limit: str
    title: str
    reading: str


_PANELS = (
    _Panel(
        "residual",
        "max_residual",
        "Residual",
        "|f(z) - z| / |f(z)| when the solver stopped. A sample has converged below the limit.",
    ),
    _Panel(
        "damped_radius",
        "max_radius",
        "Damped radius",
        "The factor by which one solver step scales a small error. Above 1 the error grows.",
    ),
    _Panel(
        "converged",
        "",
        "Share converged",
        "The share of the samples whose residual is within the limit.",
    ),
    _Panel(
        "steps",
        "",
        "Steps needed",
        "The solver steps that a sample needs to converge. Samples that never do are left out.",
    ),
    _Panel(
        "iterations",
        "",
        "Iterations",
        "The solver steps that ran. A plateau at the solver's budget means that it was cut short.",
    ),
)


def charts(story: Story) -> list[Chart]:
    """Return a plot for each metric, and for each figure of the solves that some row has."""
    run, drawn = story.run, []
    for name, members in story.metrics.items():
        if not np.isnan(run.column("metric")[members]).all():
            drawn.append(_metric_chart(story, name, members))
    for panel in _PANELS:
        if not np.isnan(run.column(panel.field)).all():
            drawn.append(_solve_chart(story, panel))
    return drawn


def _metric_chart(story: Story, name: str, members: Indices) -> Chart:
    run, errors = story.run, story.run.column("metric_error")
    series = _marks(run, name, "worst", BLUE, members, run.column("metric"), _MARKS, errors)
    reading = "As it was logged." if run.numbered else "The whole model's, on the audited data."
    if not np.isnan(errors[members]).all():
        reading += " Bars are one standard error."
    return _chart(story, capitalised(name), reading, name, series)


def _solve_chart(story: Story, panel: _Panel) -> Chart:
    run, is_residual = story.run, panel.field == "residual"
    values, limits = run.column(panel.field), run.column(panel.limit)
    series = _curves(run, panel.field)
    ends = [run.positions.min(), run.positions.max()]
    for limit in np.unique(limits[~np.isnan(limits)])[:_LIMIT_LINES]:
        series.append(Series(f"limit {number(limit)}", LIMIT, ends, [limit, limit]))
    # A failed solve may have no number at all, and must not vanish from the plot.
    lost = np.flatnonzero(np.isnan(values) & np.isin(run.verdicts, TROUBLE))
    if len(lost) and is_residual:
        lost = lost[:: stride(len(lost), _LOST_MARKS)]
        top = np.full(len(values), np.nanmax(np.r_[values, limits]))
        series.append(_series(run, "no finite value", Style(ORANGE, None, "x"), lost, top))
    chart = _chart(story, panel.title, panel.reading, panel.title.lower(), series)
    chart.log_y = is_residual
    return lift_zeros(chart) if is_residual else chart


def _chart(story: Story, title: str, reading: str, y: str, series: list[Series]) -> Chart:
    """Return the series as a plot, with an upright line at each turning point of the story."""
    run, events = story.run, story.losses
    if not events and (first := run.first_failure()) is not None:
        events = {"first failure": first}
    heights = np.concatenate([[], *(np.asarray(each.y, dtype=float) for each in series)])
    if len(heights):
        low, high = heights.min(), heights.max()
        span = [low, high] if low < high else [low / 2, high * 1.5]
        for (name, row), style in zip(events.items(), _EVENTS, strict=False):
            series.append(Series(name, style, run.positions[[row, row]], span))
    chart = Chart(title, reading, run.x, y, series)
    if not run.numbered:
        ticks = list(enumerate(_short_names([str(name) for name in run.order])))
        chart.ticks = dict(ticks[:: stride(len(ticks), _TICKS)])
    return chart


def _short_names(names: list[str]) -> list[str]:
    """Return the names without the words with which all of them begin, or all end."""
    words = [re.split(r"(?<=[_/])|(?=[./])", name) for name in names]
    start = _shared_length(words)
    end = _shared_length([each[::-1] for each in words])
    short = ["".join(each[start : len(each) - end]) for each in words]
    return short if all(short) else names


def _shared_length(words: list[list[str]]) -> int:
    """Return how many words all the lists begin with."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))))


def _curves(run: Run, field: str) -> list[Series]:
    """Return thinned curves for each point: its worst sample's, and the rest that rows give."""
    columns = {"worst": run.column(field), "median": run.column(f"{field}_median")}
    if len(run.points) <= _SPREAD_POINTS:
        columns["95th percentile"] = run.column(f"{field}_p95")
    columns = {kind: values for kind, values in columns.items() if not np.isnan(values).all()}
    most = max(_MARKS // max(len(run.points) * len(columns), 1), _LEAST_MARKS)
    curves = []
    for k, (point, members) in enumerate(run.points.items()):
        for kind, values in columns.items():
            legend = named("point", point)
            if len(columns) > 1:
                legend = f"{legend}, {kind}"
            if k * len(columns) >= _LEGEND_NAMES:
                legend = ""
            colour = _COLOURS[k % len(_COLOURS)]
            curves += _marks(run, legend, kind, colour, members, values, most)
    return curves


def _marks(
    run: Run,
    name: str,
    kind: str,
    colour: str,
    members: Indices,
    values: Values,
    most: int,
    errors: Values | None = None,
) -> list[Series]:
    """Return a line through the rows that follow each other in time, and bare marks for others."""
    series: list[Series] = []
    members = members[~np.isnan(values[members])]
    is_joined = run.in_run[members]
    for style, group in ((_LINES[kind], members[is_joined]), (_MARKERS[kind], members[~is_joined])):
        if len(drawn := group[thin(values[group], most)]):
            is_dense = style.line and len(drawn) > _DOTTED_MARKS
            look = replace(style, colour=colour, marker=None if is_dense else style.marker)
            series.append(_series(run, "" if series else name, look, drawn, values))
            series[-1].error = None if errors is None else errors[drawn]
    return series


def _series(run: Run, name: str, style: Style, members: Indices, values: Values) -> Series:
    labels = [run.label(k) for k in members]
    return Series(name, style, run.positions[members], values[members], labels=labels)

"""The groups' distributions side by side: a lane for each row of the table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...render.chart import BLUE, GREEN, GREY, LIMIT, ORANGE, PURPLE, Chart, Series, Style
from ...report.wording import clean, count, number
from .table import NO_POINT, Row

_LANES = 8  # What one plot holds with legible labels.
_LABEL_CHARACTERS = 22  # What an axis shows of a label.
_MOST_SETS = 6  # Bounds the time that a page takes to draw.
_SCATTER, _MEAN_OFFSET = 0.12, 0.28  # In lanes.
_VERDICT_STYLES = {
    "pass": Style(BLUE, None, "circle"),
    "fail": Style(ORANGE, None, "x"),
    "inconclusive": Style(PURPLE, None, "diamond"),
}
_OVER_RUNS = {
    "converged": ("Share converged", "share of samples"),
    "radius": ("Damped radius", "median damped radius"),
    "steps": ("Steps needed", "median steps"),
}
_OVER_SAMPLES = {
    "residual": ("Residual of every sample", "relative residual"),
    "damped_radius": ("Damped radius of every sample", "damped radius"),
}

Lanes = Sequence[tuple[str, Row]]


class Plots(NamedTuple):
    """The page's charts, and a sentence on the rows that they leave out, if there are any."""

    over_runs: list[Chart]
    over_samples: list[Chart]
    omission: str


def plots(rows: Sequence[Row]) -> Plots:
    """Return the charts. Rows of one point lie next to each other."""
    solved = [row for row in rows if row.point != NO_POINT]
    order = {point: k for k, point in enumerate(dict.fromkeys(row.point for row in solved))}
    points_in = Counter(row.group for row in solved)
    lanes = [
        (_lane_name(row) if points_in[row.group] > 1 else row.group, row)
        for row in sorted(solved, key=lambda row: order[row.point])
    ]
    over_runs: list[Chart | None] = list(_metric_charts(rows))
    over_samples = []
    for part in _sets(lanes):
        over_runs += [_over_runs(part, name, *words) for name, words in _OVER_RUNS.items()]
        over_samples += [_over_samples(part, name, *words) for name, words in _OVER_SAMPLES.items()]
    omission = ""
    if (left_out := len(lanes) - _LANES * _MOST_SETS) > 0:
        omission = f"The plots leave out {count(left_out, 'row')} of the table."
    return Plots(list(filter(None, over_runs)), list(filter(None, over_samples)), omission)


def _lane_name(row: Row) -> str:
    """Return the group and the end of the point's name, which is what tells points apart."""
    point = row.point or "no point"
    group = clean(row.group, max(_LABEL_CHARACTERS - len(point), _LABEL_CHARACTERS // 2))
    room = _LABEL_CHARACTERS - len(group)
    return f"{group}, {point[-room:]}"


def _sets(lanes: Lanes) -> list[Lanes]:
    return [lanes[k : k + _LANES] for k in range(0, len(lanes), _LANES)][:_MOST_SETS]


def _metric_charts(rows: Sequence[Row]) -> Iterator[Chart | None]:
    """Yield charts for each metric. It is the whole model's, so points with the same runs share."""
    for metric in dict.fromkeys(row.metrics[0] for row in rows if len(row.metrics) == 1):
        lanes: dict[tuple[object, ...], tuple[str, Row]] = {}
        for row in (row for row in rows if row.metrics == [metric]):
            is_named = any(name == row.group for name, _ in lanes.values())
            name = _lane_name(row) if is_named else row.group
            lanes.setdefault((row.group, *map(id, row.runs)), (name, row))
        for part in _sets(list(lanes.values())):
            yield _over_runs(part, "metric", f"Metric: {part[0][1].metric_name}", metric)


def _over_runs(lanes: Lanes, figure: str, title: str, axis: str) -> Chart | None:
    """Return a mark for each run, over a bar of the mean and one standard deviation."""
    marks: dict[str, list[tuple[float, float, str]]] = {verdict: [] for verdict in _VERDICT_STYLES}
    means, bars = [], []
    for lane, (_, row) in enumerate(lanes):
        offsets = np.linspace(-_SCATTER, _SCATTER, len(row.runs) + 2)[1:-1]
        for run, offset in zip(row.runs, offsets, strict=True):
            if (value := run.figure(figure, row.point)) is not None:
                marks[run.verdict].append((value, offset - lane, f"{run.name}: {number(value)}"))
        summary, y = row.summaries[figure], -lane - _MEAN_OFFSET
        if summary.mean is not None and summary.sd is not None:
            means.append((summary.mean, y))
            bars.append((summary.mean - summary.sd, summary.mean + summary.sd, y))
    series = []
    for verdict, found in marks.items():
        if found:
            x, y_values, labels = zip(*found, strict=True)
            series.append(Series(verdict, _VERDICT_STYLES[verdict], x, y_values, labels=labels))
    if not series:
        return None
    reading = "Each mark is one run, shaped by its verdict."
    if means:
        series.append(_bars("mean ± sd", Style(GREEN, width=2), bars))
        series.append(Series("", Style(GREEN, None, "circle"), *np.array(means).T))
    if missing := sum(len(row.runs) - row.summaries[figure].runs for _, row in lanes):
        reading += f" Not drawn: {count(missing, 'run')} with no finite value."
    return _chart(lanes, title, reading, axis, series)


def _over_samples(lanes: Lanes, field: str, title: str, axis: str) -> Chart | None:
    """Return each lane's range, middle half and median, over the samples of all its runs."""
    points = [point for _, row in lanes for point in row.points]
    quartiles = []
    for lane, (_, row) in enumerate(lanes):
        if len(values := np.concatenate([point.samples[field] for point in row.points])):
            quartiles.append([*np.quantile(values, [0, 0.25, 0.5, 0.75, 1]), -lane])
    if not quartiles:
        return None
    table = np.array(quartiles)
    spans, y = table[:, :-1], table[:, -1]
    is_residual = field == "residual"
    limits = {point.max_residual if is_residual else point.max_radius for point in points}
    reading = "The samples of all runs together."
    if missing := sum(point.sample_count - len(point.samples[field]) for point in points):
        reading += f" Not drawn: {count(missing, 'sample')} with no finite value."
    if is_residual and (spans == 0).any():
        spans[spans == 0] = spans[spans > 0].min(initial=min(limits)) / 10
        reading += " Exact zeros are drawn at the left end."
    least, lower, median, upper, most = spans.T
    series = [
        _bars("range", Style(GREY), list(zip(least, most, y, strict=True))),
        _bars("middle half", Style(BLUE, width=9), list(zip(lower, upper, y, strict=True))),
        Series("median", Style(GREEN, None, "diamond"), median, y),
    ]
    if len(limits) == 1:
        (limit,) = limits
        series.append(Series(f"limit {number(limit)}", LIMIT, [limit] * 2, [0.5, 0.5 - len(lanes)]))
    chart = _chart(lanes, title, reading, axis, series)
    chart.log_x = is_residual
    return chart


def _bars(name: str, style: Style, bars: Sequence[tuple[float, float, float]]) -> Series:
    """Return level lines, each given as (left, right, height)."""
    x = [end for left, right, _ in bars for end in (left, right, np.nan)]
    y = [end for _, _, height in bars for end in (height, height, np.nan)]
    return Series(name, style, x, y)


def _chart(lanes: Lanes, title: str, reading: str, axis: str, series: list[Series]) -> Chart:
    ticks = {float(-lane): name for lane, (name, _) in enumerate(lanes)}
    return Chart(title, reading, axis, "", series, y_ticks=ticks)

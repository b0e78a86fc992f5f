"""Where and when a state settles, and the paths that it takes."""

import math

import numpy as np

from ..report.trajectory import ResidualMap, StatePath
from ..report.wording import count, number
from .chart import (
    BLUE,
    CURVE_STEPS,
    GREEN,
    GREY,
    ORANGE,
    OWN_DEPTH,
    PURPLE,
    Chart,
    Raster,
    Series,
    Style,
    thin,
)
from .digest import Digest, Values

_COLOURS = (ORANGE, BLUE, GREEN, PURPLE)
# The paths lie in tiles of this width and height, two in a row, and fill this share of them.
_TILE_WIDTH, _TILE_HEIGHT, _TILE_FILL = 1.3, 1.0, 0.84
_FRAME_GAP = 0.1  # Between two images, as a share of their width.


def trajectory_charts(digest: Digest) -> list[Chart]:
    """Return the map of the residual, the paths and the steps needed, as far as they are known."""
    drawn = (residual_map(digest), paths(digest), settling_curves(digest))
    return [chart for chart in drawn if chart]


def residual_map(digest: Digest) -> Chart | None:
    """Return the worst sample's residual by position and step, as images if it has pixels."""
    settling = digest.point.settling
    if settling is None or (worst := settling.worst) is None:
        return None
    size = math.prod(worst.shape)
    if (
        not size
        or not worst.steps
        or [len(row) for row in worst.log_residual] != [size] * len(worst.steps)
    ):
        return None
    kind, limit = settling.kind or "position", digest.max_residual
    table = np.array(worst.log_residual, dtype=float)
    reading = (
        f"Each {kind}'s own relative residual in sample {worst.sample}, the furthest from rest. "
        f"Blue is within the limit of {number(limit)}, and orange is above it."
    )
    chart = Chart(f"Residual by {kind} and step", reading, f"{digest.step_noun}s", kind, [])
    if len(worst.shape) == 2:
        _draw_images(chart, worst, table.reshape(-1, *worst.shape), limit)
        return chart
    chart.raster = Raster(table.T, worst.steps, math.log10(limit))
    chart.y_ticks = _row_labels(worst.positions)
    own = digest.point.solver.iterations
    if own and own < worst.steps[-1]:
        chart.series.append(
            Series(f"own depth, {own:,}", OWN_DEPTH, [own, own], [-0.5, size - 0.5])
        )
    return chart


def _draw_images(chart: Chart, worst: ResidualMap, images: Values, limit: float) -> None:
    """Put the images, (steps, height, width), side by side into the chart."""
    frames, height, width = images.shape
    gap = math.ceil(_FRAME_GAP * width)
    spaced = np.pad(images, ((0, 0), (0, 0), (0, gap)), constant_values=np.nan)
    strip = spaced.transpose(1, 0, 2).reshape(height, -1)[::-1, :-gap]
    chart.raster = Raster(strip, range(strip.shape[1]), math.log10(limit), is_image=True)
    middles = np.arange(frames) * (width + gap) + (width - 1) / 2
    chart.ticks = {float(x): f"{step:,}" for x, step in zip(middles, worst.steps, strict=True)}
    chart.y, chart.y_ticks = "", {}
    if worst.block > 1:
        chart.reading += f" A cell is the worst of {worst.block} by {worst.block} pixels."


def _row_labels(positions: list[int]) -> dict[float, str]:
    rows = np.unique(np.linspace(0, len(positions) - 1, min(len(positions), 9)).round().astype(int))
    return {float(row): str(positions[row]) for row in rows}


def paths(digest: Digest) -> Chart | None:
    """Return a few samples' iterates, each in a tile of its own first two principal components."""
    recorded = digest.point.paths.paths if digest.point.paths else []
    drawn = [path for path in recorded if len(path.x) == len(path.y) > 1][: len(_COLOURS)]
    if not drawn:
        return None
    columns, rows = min(len(drawn), 2), math.ceil(len(drawn) / 2)
    series, starts, ends = [], [], []
    for k, (path, colour) in enumerate(zip(drawn, _COLOURS, strict=False)):
        x, y = _in_tile(path, k % 2, k // 2)
        style = Style(colour, marker="dot", width=0.5)
        steps = [f"sample {path.sample}, step {step}" for step in range(len(x))]
        name = ": ".join(filter(None, (f"sample {path.sample}", digest.regime(path.sample))))
        series.append(Series(name, style, x, y, labels=steps))
        starts.append((x[0], y[0]))
        if path.returned is not None and 0 <= path.returned < len(x):
            ends.append((x[path.returned], y[path.returned]))
    series.append(Series("start", Style(GREY, None, "x"), *np.array(starts).T))
    if ends:
        diamonds = Style(GREY, None, "diamond", opacity=0.7)
        series.append(Series("returned", diamonds, *np.array(ends).T))
    explained = min(path.explained or 0.0 for path in drawn)
    reading = (
        f"The state after each step, for {count(len(drawn), 'sample')}. Each path is drawn in its "
        f"own two principal components, which hold at least {explained:.0%} of its variance. Dots "
        "that bunch up settle, a ring or a zigzag cycles, and evenly spaced dots drift."
    )
    window = ((0.0, columns * _TILE_WIDTH), (-rows * _TILE_HEIGHT, 0.0))
    chart = Chart("Paths of the state", reading, "first component", "second component", series)
    chart.window, chart.has_scale = window, False
    return chart


def _in_tile(path: StatePath, column: int, row: int) -> tuple[Values, Values]:
    """Return a path's coordinates, scaled alike to fill a tile."""
    x, y = np.array(path.x), np.array(path.y)
    extent = max(np.ptp(x) / _TILE_WIDTH, np.ptp(y) / _TILE_HEIGHT) / _TILE_FILL or 1.0
    x, y = ((values - (values.min() + values.max()) / 2) / extent for values in (x, y))
    return x + (column + 0.5) * _TILE_WIDTH, y - (row + 0.5) * _TILE_HEIGHT


def settling_curves(digest: Digest) -> Chart | None:
    """Return the share of the samples, and of their positions, that has settled by each step."""
    series, settling = [], digest.point.settling
    needed = np.sort(digest.column("steps_needed")[digest.ranked("steps_needed")])
    if len(needed) and digest.samples > 1:
        steps, counts = np.unique(needed, return_counts=True)
        series.append(_staircase("samples", BLUE, steps, counts.cumsum() / digest.samples))
    if settling and any(settling.counts):
        shares = np.cumsum(settling.counts) / (sum(settling.counts) + settling.unsettled)
        series.append(
            _staircase(f"{settling.kind}s", GREEN, np.arange(len(shares), dtype=float), shares)
        )
    if not series:
        return None
    kinds = " and ".join(each.name for each in series)
    reading = (
        f"The share of the {kinds} whose residual is within {number(digest.max_residual)} by each "
        f"{digest.step_noun}, if the iteration is left to run."
    )
    if own := digest.point.solver.iterations:
        series.append(Series(f"own depth, {own:,}", OWN_DEPTH, [own, own], [0, 1]))
        reading += " The model itself stops at the dashed line."
    if settling and settling.unsettled:
        reading += f" The {settling.kind}s were followed for {count(settling.steps, 'step')}."
    return Chart("When it settles", reading, f"{digest.step_noun}s", "share settled", series)


def _staircase(name: str, colour: str, steps: Values, shares: Values) -> Series:
    """Return a line that rises from 0 to each of `shares` at its step."""
    kept = thin(shares, CURVE_STEPS)
    x, y = np.repeat(steps[kept], 2), np.repeat(shares[kept], 2)
    return Series(name, Style(colour, width=2), np.r_[0, x, x[-1] + 1], np.r_[0, 0, y])

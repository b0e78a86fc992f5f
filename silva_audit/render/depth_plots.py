"""The model's answers against the depth of one loop."""

import numpy as np
from numpy.typing import NDArray

from ..report.depth import Depth
from ..report.record import Number
from ..report.wording import count
from .chart import BLUE, GREEN, GREY, ORANGE, OWN_DEPTH, Chart, Series, Style
from .loop_view import LoopView
from .phrases import capitalised

_TICK_GAP = 0.09  # The least share of the axis between two labels.
_LOGARITHMIC_RANGE = 30  # A metric whose values differ by this factor gets a logarithmic axis.
_CURVE = Style(BLUE, marker="circle", width=2)


def depth_charts(loop: LoopView) -> list[Chart]:
    """Return the metric and the agreement against depth: in one plot if both are shares."""
    depth, quality = loop.depth, loop.quality
    if depth is None:
        return []
    agreement = Series("agreement", _CURVE, depth.steps, _floats(depth.agreement))
    same = "equal" if depth.are_classes else "are within 1% of"
    meaning = f"Agreement is the share of predictions that {same} those at the model's own depth."
    if quality is None or depth.metric is None:
        return [_chart(loop, depth, [agreement], meaning)]
    metric = Series(quality.metric, _CURVE, depth.steps, _floats(depth.metric))
    reading = f"{quality.better.capitalize()} is better."
    if depth.metric_error is not None:
        metric.error = _floats(depth.metric_error)
        reading += " Bars are one standard error."
    if quality.metric == "accuracy":
        agreement.style = Style(GREY, "dot", "circle")
        return [_chart(loop, depth, [metric, agreement], f"{reading} {meaning}")]
    return [_chart(loop, depth, [metric], reading), _chart(loop, depth, [agreement], meaning)]


def _chart(loop: LoopView, depth: Depth, curves: list[Series], reading: str) -> Chart:
    """Return the curves, with the model's own depth, and on the first those that were judged."""
    name, values = curves[0].name, np.asarray(curves[0].y, dtype=float)
    heights = np.concatenate([np.asarray(curve.y, dtype=float) for curve in curves])
    heights = heights[np.isfinite(heights)]
    low, high = (heights.min(), heights.max()) if len(heights) else (0.0, 1.0)
    if low == high:
        low, high = low - (abs(low) or 1.0) / 20, high + (abs(high) or 1.0) / 20
    series = [*curves, Series(f"own depth, {depth.own:,}", OWN_DEPTH, [depth.own] * 2, [low, high])]
    marks = {
        f"enough, {depth.enough:,}": (Style(GREEN, None, "diamond"), [depth.enough]),
        "clearly worse": (Style(ORANGE, None, "x"), depth.worse),
    }
    for label, (style, steps) in marks.items():
        if len(chosen := np.flatnonzero(np.isin(depth.steps, steps))):
            series.append(Series(label, style, np.array(depth.steps)[chosen], values[chosen]))
    if lost := np.count_nonzero(np.isnan(values)):
        reading += f" Not drawn: {count(int(lost), 'depth')} at which it is not finite."
    noun = loop.step_noun
    reading = f"The whole model, run with fewer or more {noun}s in this solve. {reading}"
    title = f"{capitalised(name)} against depth"
    chart = Chart(title, reading, f"{noun}s", name, series, log_x=True, ticks=_ticks(depth))
    chart.log_y = name not in ("agreement", "accuracy") and 0 < _LOGARITHMIC_RANGE * low < high
    return chart


def _floats(values: list[Number]) -> NDArray[np.float64]:
    return np.array(values, dtype=float)


def _ticks(depth: Depth) -> dict[float, str]:
    """Return labels for the model's own depth, the ends, and the others that have room."""
    gap = _TICK_GAP * np.log(max(depth.steps))
    kept: list[int] = []
    for steps in (depth.own, max(depth.steps), *depth.steps):
        if all(abs(np.log(steps / other)) > gap for other in kept):
            kept.append(steps)
    return {float(steps): f"{steps:,}" for steps in sorted(kept)}

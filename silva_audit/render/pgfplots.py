"""Charts as pgfplots code."""

from collections.abc import Iterator

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from ..report.wording import clean
from .chart import Chart, Range, Series
from .tex_text import escape

_COORDINATES_PER_LINE = 6
_POINTS_PER_PIXEL = 0.45  # Line widths are given for a screen, and print looks heavier.
_DASHES = {"solid": "solid", "dash": "dashed", "dot": "densely dotted", None: "only marks"}
_MARKS = {
    "circle": "*,mark size=0.9pt",
    "dot": "*,mark size=0.5pt",
    "x": "x",
    "diamond": "diamond*,mark size=3pt",
    None: "none",
}


def axis(chart: Chart) -> Markup:
    """Return a chart of lines and marks as an `axis`, in the appendix's style `silvaaudit`."""
    options = ["silvaaudit", f"title={_label(chart.title)}"]
    options += [f"xlabel={_label(chart.x)}", f"ylabel={_label(chart.y)}"]
    if chart.log_x:
        options.append("xmode=log")
    if chart.log_y:
        options.append("ymode=log")
    if chart.window:
        (left, right), (bottom, top) = chart.window
        options.append(f"xmin={left:.6g},xmax={right:.6g},ymin={bottom:.6g},ymax={top:.6g}")
    if chart.ticks:
        options.append(_x_ticks(chart.ticks))
    plots = [line for series in chart.series for line in _plot(series, chart)]
    return Markup("\n".join([rf"\begin{{axis}}[{', '.join(options)}]", *plots, r"\end{axis}"]))


def _x_ticks(labels: dict[float, str]) -> str:
    places = ",".join(f"{place:g}" for place in labels)
    return f"xtick={{{places}}},xticklabels={{{','.join(map(_label, labels.values()))}}}"


def _plot(series: Series, chart: Chart) -> Iterator[str]:
    """Yield the lines of the series' `\\addplot`, or none if it has no finite point."""
    x, y = np.asarray(series.x, dtype=float), np.asarray(series.y, dtype=float)
    if not np.isfinite(y).any():
        return
    if chart.window:
        # TeX's lengths end at 5.7 m, so the far side of a wide disc is folded in, out of view.
        x, y = _near(x, chart.window[0]), _near(y, chart.window[1])
    style = series.style
    red, green, blue = bytes.fromhex(style.colour[1:])
    colour = f"{{rgb,255:red,{red};green,{green};blue,{blue}}}"
    options = [f"color={colour}", _DASHES[style.line], f"mark={_MARKS[style.marker]}"]
    options += [f"line width={style.width * _POINTS_PER_PIXEL:.2f}pt", f"opacity={style.opacity}"]
    if style.fill:
        options += [f"fill={colour}", "fill opacity=0.12", "area legend"]
    if not series.name:
        options.append("forget plot")
    points = [f"({a:.6g},{b:.6g})" for a, b in zip(x, y, strict=True)]
    if series.error is not None:
        options.append("error bars/.cd,y dir=both,y explicit,error mark=none")
        errors = np.nan_to_num(series.error)
        points = [f"{point}+-(0,{e:.2g})" for point, e in zip(points, errors, strict=True)]
    yield rf"\addplot[{', '.join(options)}] coordinates {{"
    for start in range(0, len(points), _COORDINATES_PER_LINE):
        yield " ".join(points[start : start + _COORDINATES_PER_LINE])
    yield "};" + (rf"\addlegendentry{_label(series.name)}" if series.name else "")


def _near(values: NDArray[np.float64], view: Range) -> NDArray[np.float64]:
    """Return the values, clipped to one view's width beyond each end of the view."""
    low, high = view
    return values.clip(2 * low - high, 2 * high - low)


def _label(text: str) -> str:
    """Return a short label as one LaTeX argument."""
    return "{" + escape(clean(text, 60)) + "}"

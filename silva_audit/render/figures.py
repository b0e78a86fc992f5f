"""Charts as plotly.js figures. They are plain dicts, since importing plotly's classes is slow."""

import html
import math
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import AuditError
from ..report.wording import clean, number
from .chart import SHADED_DECADES, SHADES, Chart, Raster, Series

Json = dict[str, Any]
_LEVEL_TICK = 5  # Longer labels on the x axis are slanted.


@cache
def plotly_js() -> str:
    """Return the library's source, from the plotly package's data."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise AuditError("an HTML report needs plotly: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def figure(chart: Chart) -> Json:
    """Return the `data` and the axes of a figure; `page.js` adds what all figures share."""
    x, y = _axis(chart.x, chart.log_x), _axis(chart.y, chart.log_y)
    # Over a few decades plotly.js would also label the multiples between them.
    if chart.log_y:
        heights = np.concatenate([np.asarray(series.y, dtype=float) for series in chart.series])
        decades = np.ptp(np.log10(heights[heights > 0])) if (heights > 0).any() else 0
        if 1.5 < decades < 6:
            y["dtick"] = 1
    if chart.window:
        x |= {"range": _numbers(chart.window[0]), "zeroline": True}
        y |= {"range": _numbers(chart.window[1]), "zeroline": True, "scaleanchor": "x"}
    if chart.ticks:
        # By default the last label is dropped if it reaches past the plot.
        x |= _ticks(chart.ticks) | {"ticklabeloverflow": "allow"}
        if max(map(len, chart.ticks.values())) > _LEVEL_TICK:
            x["tickangle"] = -40
    if chart.y_ticks is not None:
        y |= _ticks(chart.y_ticks)
    if not chart.has_scale:
        x, y = (axis | _ticks({}) | {"zeroline": False} for axis in (x, y))
    data = [_trace(series) for series in chart.series]
    if chart.raster:
        data.insert(0, _heatmap(chart.raster))
        x, y = (axis | {"showgrid": False, "constrain": "domain"} for axis in (x, y))
        if chart.raster.is_image:
            y["scaleanchor"] = "x"
        else:
            y["range"] = [-0.5, len(chart.raster.values) - 0.5]
    return {"data": data, "layout": {"xaxis": x, "yaxis": y}}


def _ticks(labels: dict[float, str]) -> Json:
    texts = [_text(label, 24) for label in labels.values()]
    return {"tickmode": "array", "tickvals": list(labels), "ticktext": texts}


def _heatmap(raster: Raster) -> Json:
    """Return the raster as a plotly.js heatmap trace."""
    low, high = raster.limit - SHADED_DECADES, raster.limit + SHADED_DECADES
    decades = {float(k): number(10.0**k) for k in range(math.ceil(low), math.floor(high) + 1)}
    return {
        "type": "heatmap",
        "x": list(raster.x),
        "z": [_numbers(row, 2) for row in raster.values],
        "zmin": low,
        "zmax": high,
        "colorscale": list(SHADES.items()),
        "colorbar": _ticks(decades) | {"thickness": 10, "outlinewidth": 0, "xpad": 2},
        "hovertemplate": "residual 10<sup>%{z}</sup><extra></extra>",
        "hoverongaps": False,
    }


def _axis(title: str, log: bool) -> Json:
    return {
        "title": {"text": _text(title), "standoff": 6},
        "automargin": True,
        "zeroline": False,
        "type": "log" if log else "linear",
        "exponentformat": "power",
        "minorloglabels": "complete",
    }


def _trace(series: Series) -> Json:
    """Return the series as a plotly.js scatter trace."""
    style = series.style
    modes = []
    if style.line:
        modes.append("lines")
    if style.marker:
        modes.append("markers")
    # A bare dashed or dotted line is a guide, such as a limit, with nothing to read off.
    is_data = style.marker or style.line == "solid" or series.labels
    trace: Json = {
        # A labelled x may be a training step, which needs all its digits.
        "x": _numbers(series.x, 12 if series.labels else 6),
        "y": _numbers(series.y),
        "name": _text(series.name, 48),
        "showlegend": bool(series.name),
        "mode": "+".join(modes),
        "opacity": style.opacity,
        "line": {"color": style.colour, "width": style.width, "dash": style.line or "solid"},
        "hoverinfo": "x+y+name" if is_data else "skip",
    }
    if style.marker:
        size = {"circle": 5, "dot": 4, "x": 7, "diamond": 11}[style.marker]
        trace["marker"] = {"color": style.colour, "symbol": style.marker, "size": size}
    if style.fill:
        trace |= {"fill": "toself", "fillcolor": style.colour + "1f", "hoverinfo": "skip"}
    if series.error is not None:
        trace["error_y"] = {
            "array": _numbers(series.error, 2),
            "width": 0,
            "thickness": 1,
            "color": style.colour,
        }
    if series.samples:
        hover = "sample %{customdata}<br>%{x:.6~g}, %{y:.4~g}<extra></extra>"
        trace |= {"customdata": list(series.samples), "hovertemplate": hover}
    if series.labels:
        labels = [_text(label) for label in series.labels]
        trace |= {"text": labels, "hovertemplate": "%{text}<br>%{y:.4~g}<extra></extra>"}
    return trace


def _numbers(values: ArrayLike, digits: int = 6) -> list[float | None]:
    """Return the values rounded to keep the page small, with `None` for what is not finite."""
    floats = np.asarray(values, dtype=float).tolist()
    return [float(f"{v:.{digits}g}") if math.isfinite(v) else None for v in floats]


def _text(text: str, most: int = 120) -> str:
    """Return a label as plain text: plotly.js would read tags in it, links included."""
    return html.escape(clean(text, most), quote=False)

"""A plot as plain data, which plotly and pgfplots both draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Range = tuple[float, float]

# After Okabe and Ito, in mid tones that hold on white and on black. Dashes and symbols repeat
# what the colours say.
BLUE, ORANGE, GREEN, GREY, PURPLE = "#2f86d6", "#e2600f", "#12a37f", "#858b94", "#c468a6"
# From far within a limit to far above it. The two hues meet in the middle, so that it shows.
SHADES = {0.0: "#174f8a", 0.5: "#b5d5f2", 0.501: "#fbe0c6", 0.75: "#f0934a", 1.0: "#963400"}
SHADED_DECADES = 3


@dataclass(frozen=True)
class Style:
    """How a series looks. `line` is `None` for markers alone."""

    colour: str
    line: Literal["solid", "dash", "dot"] | None = "solid"
    marker: Literal["circle", "dot", "diamond", "x"] | None = None
    width: float = 1.5
    opacity: float = 1.0
    fill: bool = False


@dataclass
class Series:
    """Points (x, y); NaN breaks a line. A series without a name stays out of the legend.

    `samples` gives each point's sample, which links the plots. `labels` are shown on hover.
    """

    name: str
    style: Style
    x: ArrayLike
    y: ArrayLike
    samples: Sequence[int] = ()
    error: ArrayLike | None = None
    labels: Sequence[str] = ()


@dataclass
class Raster:
    """Cells that are coloured by a residual, which is given as its logarithm to base 10.

    Attributes:
        values: (rows, columns), the lowest row first. A cell with NaN is left blank.
        x: Each column's position. Row k lies at y = k.
        limit: The value in the middle of `SHADES`, which reach `SHADED_DECADES` to either side.
        is_image: Whether the cells are pixels, and so square.
    """

    values: NDArray[np.float64]
    x: Sequence[float]
    limit: float
    is_image: bool = False


@dataclass
class Chart:
    """One plot.

    Attributes:
        reading: The line under the plot, which says how to read it.
        x, y: The titles of the axes.
        window: The x range and the y range to show, at equal scales; by default, everything.
        ticks: Labels for the x axis by their positions; by default, round numbers.
        y_ticks: The same for the y axis, where an empty table means no labels.
        has_scale: Whether the numbers on the axes mean anything. If not, none are shown.
        raster: Coloured cells, which are drawn under the series.
    """

    title: str
    reading: str
    x: str
    y: str
    series: list[Series]
    log_x: bool = False
    log_y: bool = False
    window: tuple[Range, Range] | None = None
    ticks: dict[float, str] = field(default_factory=dict)
    y_ticks: dict[float, str] | None = None
    has_scale: bool = True
    raster: Raster | None = None

    @property
    def is_linked(self) -> bool:
        """Whether its marks belong to samples, so that a page can point one sample out."""
        return any(series.samples for series in self.series)


CURVE_STEPS = 120  # A curve over the steps of a solve is thinned to about this many.
LIMIT = Style(GREY, "dash")
OWN_DEPTH = Style(PURPLE, "dash", width=2)


def thin(values: ArrayLike, most: int) -> NDArray[np.intp]:
    """Return about `most` indices into `values` (n,) that keep the look of their curve.

    The values are cut into buckets. Both ends are kept, and of each bucket its highest, its lowest
    and its first NaN.
    """
    y = np.asarray(values, dtype=float)
    if len(y) <= most:
        return np.arange(len(y))
    size = math.ceil(2 * len(y) / most)
    buckets = np.pad(y, (0, -len(y) % size), mode="edge").reshape(-1, size)
    gaps = np.isnan(buckets)
    starts = np.arange(len(buckets)) * size
    highest = starts + np.where(gaps, -np.inf, buckets).argmax(1)
    lowest = starts + np.where(gaps, np.inf, buckets).argmin(1)
    first_gaps = (starts + gaps.argmax(1))[gaps.any(1)]
    last = len(y) - 1
    return np.unique(np.concatenate([highest, lowest, first_gaps, [0, last]]).clip(max=last))


def stride(length: int, most: int) -> int:
    """Return the least step that takes at most `most` of `length` items, evenly spread."""
    return max(math.ceil(length / most), 1)


def lift_zeros(chart: Chart) -> Chart:
    """Return the chart, with exact zeros moved a decade under the rest for a logarithmic y axis."""
    columns = [np.asarray(series.y, dtype=float) for series in chart.series]
    if any((y == 0).any() for y in columns):
        bottom = min(y[y > 0].min(initial=1.0) for y in columns) / 10
        for series, y in zip(chart.series, columns, strict=True):
            series.y = np.where(y == 0, bottom, y)
        chart.reading += " Exact zeros are drawn at the bottom."
    return chart

"""The table as a reader is shown it, in the terminal, in LaTeX and on the page."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...report.record import Number
from ...report.wording import number
from .table import FIGURES, NO_POINT, VERDICTS, Row

_MOST_DECIMALS, _MOST_DIGITS = 4, 5
_PARTIAL = "*"


class Cell(NamedTuple):
    """A mean with its standard deviation, and what qualifies it, such as "2 of 3 runs"."""

    text: str
    remark: str = ""


class Line(NamedTuple):
    """A row of the table. `verdicts` counts the runs that have each verdict that occurs."""

    group: str
    point: str
    runs: int
    verdicts: dict[str, int]
    cells: list[Cell]

    @property
    def tally(self) -> list[str]:
        """The verdicts, as in ["2 pass", "1 fail"]."""
        return [f"{n:,} {verdict}" for verdict, n in self.verdicts.items()]


class Layout:
    """The rows as text. The metric has a column only if some run has one."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._metrics = list(dict.fromkeys(metric for row in rows for metric in row.metrics))
        self.figures = [name for name in FIGURES if name != "metric" or self._metrics]
        self.has_points = len({row.point for row in rows}) > 1 or rows[0].point == NO_POINT
        self.lines = [self._line(row) for row in rows]

    @property
    def headings(self) -> list[str]:
        """The title of each figure's column."""
        titles = {name: name.capitalize() for name in self.figures} | {"converged": "Converged (%)"}
        if len(self._metrics) == 1:
            name = next(row.metric_name for row in self._rows if row.metric_name)
            titles["metric"] = "Accuracy (%)" if name == "accuracy" else name
        return list(titles.values())

    @property
    def legend(self) -> str:
        """Sentences on how to read the table."""
        sentences = ["Mean ± sample standard deviation over all runs, whatever their verdict."]
        if any(len(row.runs) == 1 for row in self._rows):
            sentences.append("A single run has no deviation.")
        if not self.has_points:
            sentences.append(f"Every run has one point, named {self._rows[0].point}.")
        if len(self._metrics) == 1:
            sentences.append(f"Metric: {self._metrics[0]}.")
        sentences.append(
            "Converged: a run's share of samples within the residual limit. "
            "Radius and steps: a run's medians of the damped spectral radius where the solver "
            "stopped, and of the steps needed to reach that limit."
        )
        if self.has_points:
            sentences.append("A verdict and a metric are of the whole model.")
        if any(row.left_out(name) for row in self._rows for name in self.figures):
            sentences.append(f"{_PARTIAL} marks a median that leaves out samples.")
        return " ".join(sentences)

    def _line(self, row: Row) -> Line:
        verdicts: dict[str, int] = {v: row.verdicts[v] for v in VERDICTS if row.verdicts[v]}
        cells = [self._cell(row, name) for name in self.figures]
        return Line(row.group, row.point or "none found", len(row.runs), verdicts, cells)

    def _cell(self, row: Row, name: str) -> Cell:
        summary = row.summaries[name]
        if summary.mean is None:
            return Cell("mixed" if name == "metric" and len(row.metrics) > 1 else "n/a")
        is_share = name == "converged" or (name == "metric" and row.metric_name == "accuracy")
        remarks = []
        if name == "metric" and len(self._metrics) > 1:
            remarks.append("accuracy, %" if is_share else row.metric_name)
        if summary.runs < len(row.runs):
            remarks.append(f"{summary.runs:,} of {len(row.runs):,} runs")
        if is_share:
            text = _with_deviation(100 * summary.mean, summary.sd and 100 * summary.sd, limit=100)
        else:
            text = _with_deviation(summary.mean, summary.sd, limit=1 if name == "radius" else None)
        return Cell(text + (_PARTIAL if row.left_out(name) else ""), "; ".join(remarks))


def _with_deviation(mean: float, sd: Number, limit: float | None) -> str:
    """Return the deviation to two digits, and the mean to the same decimal place where it can be.

    The mean gets more digits where rounding would carry it to or across the `limit`.
    """
    if not sd or not mean:
        return number(mean, limit) + ("" if sd is None else f" ± {number(sd, digits=2)}")
    magnitude = math.floor(math.log10(abs(mean)))
    decimals = 1 - math.floor(math.log10(float(f"{sd:.1e}")))
    digits = decimals + magnitude + 1
    rounded = round(mean, decimals)
    crosses = limit is not None and mean != limit and (rounded - limit) * (mean - limit) <= 0
    if 0 <= decimals <= _MOST_DECIMALS and digits >= 2 and not crosses:
        return f"{mean:.{decimals}f} ± {sd:.{decimals}f}"
    return f"{number(mean, limit, min(max(digits, 2), _MOST_DIGITS))} ± {number(sd, digits=2)}"

"""The rows of a sweep or of a training, as columns."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from ..digest import Values

Row = Mapping[str, object]
Indices = NDArray[np.intp]
TROUBLE = ("fail", "error", "inconclusive")


class Run:
    """Rows that are plotted and told together.

    Attributes:
        x: The rows' key for the checkpoint's name or the step's number.
        title: "Training" or "Validation" for the solves of one mode, and otherwise "".
        order: The index of each checkpoint or step, by its name.
        numbered: Whether those names are numbers, which then are positions on the x axis.
        positions: Each row's position on the x axis, (rows,).
        in_run: Whether each row has a place in time, (rows,). A seed or a `best.pt` has none.
        points: The indices of each equilibrium point's rows, by its name.
        metrics: The same for each metric, with one row for each position.
    """

    def __init__(self, rows: Sequence[Row], x: str, title: str = "") -> None:
        self.rows, self.x, self.title = rows, x, title
        self._columns: dict[str, Values] = {}
        self.order = {name: k for k, name in enumerate(dict.fromkeys(row[x] for row in rows))}
        self.numbered = all(isinstance(name, Real) for name in self.order)
        if self.numbered:
            self.positions = self.column(x)
        else:
            self.positions = np.array([self.order[row[x]] for row in rows], dtype=float)
        self.in_run = np.array([bool(row.get("in_run", True)) for row in rows], dtype=bool)
        self.verdicts = np.array([str(row.get("verdict")) for row in rows])
        self.points = self._grouped("point")
        self.metrics = {
            name: members[np.unique(self.positions[members], return_index=True)[1]]
            for name, members in self._grouped("metric_name").items()
        }

    def column(self, field: str) -> Values:
        """Return a field of every row, (rows,), with NaN where it is not a finite number."""
        if field not in self._columns:
            values = [as_float(row.get(field)) for row in self.rows]
            self._columns[field] = np.array(values, dtype=float)
        return self._columns[field]

    def label(self, k: int) -> str:
        """Return the name of row `k`, such as "epoch2.pt" or "step 200"."""
        name = self.rows[k][self.x]
        return f"{self.x} {name}" if self.numbered else str(name)

    def having(self, verdict: str) -> Indices:
        """Return the first row of each checkpoint or step that has this verdict at some point."""
        members = np.flatnonzero(self.verdicts == verdict)
        return members[np.unique(self.positions[members], return_index=True)[1]]

    def first_failure(self) -> int | None:
        """Return the first row that failed, of those that have a place in time."""
        return next((int(k) for k in self.having("fail") if self.in_run[k]), None)

    def _grouped(self, field: str) -> dict[str, Indices]:
        groups: dict[str, list[int]] = {}
        for k, row in enumerate(self.rows):
            if row.get(field):
                groups.setdefault(str(row[field]), []).append(k)
        return {name: np.array(members) for name, members in groups.items()}


def as_float(value: object) -> float:
    """Return a finite number as a float, and NaN for anything else."""
    if isinstance(value, float | int | Real) and math.isfinite(value):
        return float(value)
    return math.nan

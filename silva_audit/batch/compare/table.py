"""The comparison's table: a row for each group and point, with means and standard deviations."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from ...report.document import Verdict
from ...report.record import Number
from .runs import PointFigures, Run

FIGURES = ("metric", "converged", "radius", "steps")
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
NO_POINT = ""
"""The point in the row of those runs in which no equilibrium was found."""

Groups = Mapping[str, Sequence[Run]]


@dataclass(frozen=True)
class Summary:
    """A figure's mean and sample standard deviation, over the `runs` in which it is finite."""

    mean: Number
    sd: Number
    runs: int


@dataclass(frozen=True)
class Row:
    """The runs of one group that have one point.

    Attributes:
        metrics: The metrics that those runs have. Several are never averaged.
    """

    group: str
    point: str
    runs: list[Run]
    metrics: list[str]
    summaries: dict[str, Summary]

    @property
    def verdicts(self) -> Counter[Verdict]:
        """How many of the runs have each verdict. A verdict is of the whole model."""
        return Counter(run.verdict for run in self.runs)

    @property
    def metric_name(self) -> str:
        """The name of the runs' one metric, or "" if they have none or several."""
        names = (run.quality.metric for run in self.runs if run.quality)
        return next(names) if len(self.metrics) == 1 else ""

    def samples(self, figure: str) -> int:
        """Return how many samples were audited, in the runs that have a figure."""
        return sum(point.sample_count for point in self._having(figure))

    def _having(self, figure: str) -> list[PointFigures]:
        return [point for point in self.points if point.figures.get(figure) is not None]

    @property
    def points(self) -> list[PointFigures]:
        """The row's point in each run."""
        return [run.points[self.point] for run in self.runs if self.point in run.points]

    def left_out(self, figure: str) -> int:
        """Return how many samples a figure leaves out, in the runs that have it."""
        return sum(point.left_out.get(figure, 0) for point in self._having(figure))


def rows_of(groups: Groups) -> list[Row]:
    """Return the rows, with the groups as given and their points in solve order."""
    rows = []
    for group, runs in groups.items():
        runs_by_point: dict[str, list[Run]] = {}
        for run in runs:
            for point in run.points or (NO_POINT,):
                runs_by_point.setdefault(point, []).append(run)
        points = sorted(runs_by_point, key=lambda point: point == NO_POINT)
        rows += [_row(group, point, runs_by_point[point]) for point in points]
    return rows


def _row(group: str, point: str, runs: list[Run]) -> Row:
    metrics = list(dict.fromkeys(run.metric for run in runs if run.metric))
    summaries = {name: _summary([run.figure(name, point) for run in runs]) for name in FIGURES}
    if len(metrics) > 1:
        summaries["metric"] = _summary([])
    return Row(group, point, runs, metrics, summaries)


def _summary(values: list[Number]) -> Summary:
    known = [value for value in values if value is not None]
    mean = statistics.mean(known) if known else None
    return Summary(mean, statistics.stdev(known) if len(known) > 1 else None, len(known))


def records(rows: Sequence[Row], caveats: Sequence[str]) -> list[dict[str, object]]:
    """Return the rows as the CSV holds them. Each has the `caveats`, so that it can stand alone."""
    return [_record(row) | {"caveats": " ".join(caveats)} for row in rows]


def _record(row: Row) -> dict[str, object]:
    record: dict[str, object] = {"group": row.group, "point": row.point, "runs": len(row.runs)}
    for name, summary in row.summaries.items():
        record |= {f"{name}_mean": summary.mean, f"{name}_sd": summary.sd}
    record |= {f"{name}_runs": summary.runs for name, summary in row.summaries.items()}
    record |= {f"{verdict}_runs": row.verdicts[verdict] for verdict in VERDICTS}
    return record | {"metric_name": row.metric_name}

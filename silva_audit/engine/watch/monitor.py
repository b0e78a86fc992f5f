"""The record that a `watch` keeps."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

from ...errors import AuditError
from ...render import timeline_html, write_atomically
from .clock import Clock

if TYPE_CHECKING:
    import pandas as pd

_KEPT_ROWS = 2_000  # Of the uneventful ones in a saved history, so that checkpoints stay small.
_BRIEF_STRETCH = 50  # Over so few steps, a radius still speaks for the weights.


class WatchedSolve(NamedTuple):
    """One solve. `verdict` judges these figures alone, so it is not an audit's.

    `residual` and `damped_radius` are the worst sample's, and `converged` is the samples' share.
    """

    step: int
    point: str
    training: bool
    residual: float
    iterations: int | None
    damped_radius: float
    max_residual: float
    max_radius: float
    verdict: str
    converged: float
    residual_median: float
    residual_p95: float
    damped_radius_median: float
    damped_radius_p95: float
    accelerated: bool
    message: str
    """Why it has no radius, if one was due."""

    @property
    def was_due(self) -> bool:
        """Whether a radius was sought for it, with or without success."""
        return bool(self.message) or not math.isnan(self.damped_radius)


class LoggedMetric(NamedTuple):
    """One value of the user's own, such as a loss or an accuracy."""

    step: int
    training: bool
    metric_name: str
    metric: float


WORST = ("residual", "iterations", "damped_radius")
_DISTRIBUTION = (
    "converged",
    "residual_median",
    "residual_p95",
    "damped_radius_median",
    "damped_radius_p95",
)


def worst_figures(
    solves: Iterable[WatchedSolve], prefix: str, names: Sequence[str]
) -> dict[str, float]:
    """Return each point's worst figures under a logger's names, without those not measured.

    `converged` is the mean.
    """
    points: dict[str, list[WatchedSolve]] = {}
    for solve in solves:
        points.setdefault(solve.point, []).append(solve)
    figures = {}
    for point, rows in points.items():
        for name in names:
            values = [getattr(row, name) for row in rows]
            known = [value for value in values if value is not None and not math.isnan(value)]
            key = f"{prefix}{point}/{name}"
            if name.startswith("residual") and len(known) < len(values):
                figures[key] = math.nan  # A residual that is NaN is news.
            elif known:
                figures[key] = fmean(known) if name == "converged" else max(known)
    return figures


class Monitor:
    """The record of a `watch`: a row for each measured solve, and the logged metrics.

    Attributes:
        solves: The rows so far, in order.
        logged: The values given to `log`, in order.
        failure: What first went wrong in the watch itself, if anything did.
    """

    def __init__(self, name: str, clock: Clock) -> None:
        self._name, self._clock = name, clock
        self._rounds = array("q")
        """The clock's round at each of the last rows, in ascending order."""
        self.solves: list[WatchedSolve] = []
        self.logged: list[LoggedMetric] = []
        self.failure: str | None = None

    @property
    def frame(self) -> pd.DataFrame:
        """The rows so far. `damped_radius` is NaN at the steps between measurements."""
        import pandas as pd

        return pd.DataFrame(self.solves, columns=list(WatchedSolve._fields))

    def metrics(self, prefix: str = "silva/", *, distribution: bool = False) -> dict[str, float]:
        """Return the figures that were measured at this step, as a flat dict for any logger.

        They are each point's worst sample's, in the mode in which the model last ran. After an
        optimiser's step they cover all the measured batches that went into it. A step at which
        nothing was measured gives an empty dict, so call this at every step. `distribution` adds
        the share that converged, and the medians and 95th percentiles.
        """
        count = len(self._rounds) - bisect_left(self._rounds, self._clock.first_current_round)
        current = self.solves[-count:] if count else []
        in_mode = [solve for solve in current if solve.training == self._clock.training]
        return worst_figures(in_mode, prefix, (*WORST, *_DISTRIBUTION) if distribution else WORST)

    def log(self, name: str, value: SupportsFloat, training: bool | None = None) -> None:
        """Note a loss or a metric at the current step, for the page to show beside the solves.

        `training` says whether it is of training or of validation. By default it is of the mode in
        which the model last ran.
        """
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise AuditError(f"the metric {name!r} must be one number") from None
        mode = self._clock.training if training is None else bool(training)
        self.logged.append(LoggedMetric(self._clock.step, mode, str(name), number))

    @property
    def shortfall(self) -> str:
        """A sentence saying that most of the run came after its last radius, or else ""."""
        last, end = self._last_radius_step(), self._clock.step
        if last is None or end - last <= max(last, _BRIEF_STRETCH):
            return ""
        return (
            f"The radius was last measured at step {last:,} of {end + 1:,}, so most of the run was "
            "not judged. Give a run of this length a lower `every`."
        )

    def _last_radius_step(self) -> int | None:
        """Return the last step at which a radius was due and sought, if there was one."""
        return next((solve.step for solve in reversed(self.solves) if solve.was_due), None)

    def save(self, path: str | Path) -> None:
        """Write the timeline as one HTML page."""
        note = (
            "This is not an audit: only these figures are judged, by each solve's worst sample, "
            "and only at the steps where they were measured."
        )
        if (last := self._last_radius_step()) is not None:
            note += f" The last radius is of step {last:,}, of {self._clock.step + 1:,} that ran."
        if self.failure:
            note += f" Some solves may be missing, as {self.failure}."
        rows = [row._asdict() for rows in (self.solves, self.logged) for row in rows]
        page = timeline_html(
            f"Training of {self._name}", rows, x="step", note=note, shortfall=self.shortfall
        )
        write_atomically({Path(path): page})

    def state_dict(self) -> dict[str, list[list[Any]]]:
        """Return the history as plain lists, for a checkpoint. A long one is thinned.

        It keeps the rows with a radius, and those where a point first gets each verdict.
        """
        firsts = {(s.point, s.training, s.verdict): s for s in reversed(self.solves)}
        kept = {id(solve) for solve in firsts.values()}
        kept |= {id(solve) for solve in self.solves if solve.was_due}
        kept |= _thinned(self.solves, [(s.point, s.training) for s in self.solves])
        kept |= _thinned(self.logged, [(m.metric_name, m.training) for m in self.logged])
        return {
            "solves": [list(row) for row in self.solves if id(row) in kept],
            "logged": [list(row) for row in self.logged if id(row) in kept],
        }

    def load_state_dict(self, state: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        """Put the history of `state_dict` before this one, as for a run that is resumed."""
        try:
            solves = [WatchedSolve(*row) for row in state["solves"]]
            logged = [LoggedMetric(*row) for row in state["logged"]]
        except (KeyError, TypeError):
            raise AuditError("this is not the history of a watch") from None
        self.solves[:0], self.logged[:0] = solves, logged
        self._clock.go_on_after(max((solve.step for solve in solves), default=-1))

    def add(self, solve: WatchedSolve) -> None:
        """Take the next row."""
        self.solves.append(solve)
        self._rounds.append(self._clock.round)

    def renumber(self, step: int) -> None:
        """Give this step to the rows that were counted as later ones."""
        del self._rounds[:]
        self.solves[:] = [row._replace(step=min(row.step, step)) for row in self.solves]
        self.logged[:] = [row._replace(step=min(row.step, step)) for row in self.logged]


def _thinned(rows: Sequence[object], curves: Sequence[object]) -> set[int]:
    """Return the ids of some rows of each curve, with its last, spread evenly over its steps."""
    members: dict[object, list[Any]] = {}
    for row, curve in zip(rows, curves, strict=True):
        members.setdefault(curve, []).append(row)
    kept = set()
    for curve_rows in members.values():
        if len(curve_rows) <= _KEPT_ROWS:
            kept |= set(map(id, curve_rows))
        else:
            stride = curve_rows[-1].step // _KEPT_ROWS + 1
            kept |= {id(row) for row in {row.step // stride: row for row in curve_rows}.values()}
    return kept

"""The stages of one audit: which is running, and how long each took."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from .progress import Progress

_STEPS_IN_A_BATCH = 100


class Stages:
    """Times each stage of an audit, and shows it as a step of the work in hand."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._progress = progress
        self._began = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self._is_timing = False
        self._work: tuple[str, int, int | None] = "", 0, None

    def show(self, work: str, done: int, total: int | None) -> None:
        """Say what the next stages are for, and how many of its batches or points are done."""
        self._work = work, done, total
        self._report(work, 0.0)

    @contextmanager
    def timed(self, stage: str, share_done: float = 0.0) -> Iterator[None]:
        """Count the block's time for a stage. One within another counts for the outer one.

        `share_done` is how far the work on the present batch has come.
        """
        if self._is_timing:
            yield
            return
        self._report(f"{self._work[0]}: {stage.replace('_', ' ')}", share_done)
        began, self._is_timing = time.perf_counter(), True
        try:
            yield
        finally:
            self._seconds[stage] += time.perf_counter() - began
            self._is_timing = False

    def elapsed(self) -> float:
        """Return the seconds since the audit began."""
        return time.perf_counter() - self._began

    def seconds(self) -> dict[str, float]:
        """Return each stage's seconds, in the order in which they began, and last the rest's."""
        seconds = self._seconds | {"other": self.elapsed() - sum(self._seconds.values())}
        return {stage: round(value, 3) for stage, value in seconds.items()}

    def _report(self, label: str, share_done: float) -> None:
        _, done, total = self._work
        if self._progress:
            steps = None if total is None else _STEPS_IN_A_BATCH * total
            self._progress(label, round(_STEPS_IN_A_BATCH * (done + share_done)), steps)

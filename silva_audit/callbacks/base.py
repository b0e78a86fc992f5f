"""What the callbacks of all trainers share."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from ..engine.watch.api import DEFAULT_EVERY, check_every, watch
from ..engine.watch.monitor import WORST, Monitor, worst_figures
from ..errors import one_line
from ..plugins import Plugin, as_plugins
from ..runtime.installation import require_own_core
from ..settings import Settings


class TrainerWatch:
    """Watches the model while a trainer trains it, in the first of its processes.

    Args:
        every: The number of optimiser steps between measurements.
        settings: Gives the limits; by default those of the nearest `pyproject.toml`.
        plugins: Further adapters.
        path: Where to write the training page when training ends, if anywhere.

    Attributes:
        monitor: The record of the latest run. It is `None` before one, and in the other processes.
    """

    def __init__(
        self,
        every: int = DEFAULT_EVERY,
        settings: Settings | None = None,
        *,
        plugins: Sequence[Plugin] = (),
        path: str | Path | None = None,
    ) -> None:
        require_own_core()
        check_every(every)
        self._every, self._settings = every, settings or Settings.find()
        self._plugins, self._path = as_plugins(plugins, "plugins"), path
        self.monitor: Monitor | None = None
        self._block: ExitStack | None = None
        self._step = 0
        self._reported = {True: 0, False: 0}
        """How many of the monitor's rows have been looked through, for each mode's log."""
        self._has_failed = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the running watch, as when a trainer is pickled or copied."""
        return {**vars(self), "_block": None, "monitor": None}

    @property
    def _running(self) -> Monitor | None:
        """The monitor, while this process is watching."""
        return self.monitor if self._block else None

    def _start(self, model: nn.Module, step: int, history: Mapping[str, Any] | None) -> None:
        """Begin to watch at a step, after the `history` of the steps before it."""
        self._stop()
        self._step, self._has_failed = step, False
        with self._harmless():
            block = ExitStack()
            watching = watch(
                model, self._every, self._settings, plugins=self._plugins, step=lambda: self._step
            )
            self.monitor, self._block = block.enter_context(watching), block
            self._reported = {True: 0, False: 0}
            if history:
                self.monitor.load_state_dict(history)
                self._reported = dict.fromkeys(self._reported, len(self.monitor.solves))

    def _stop(self) -> None:
        """End the watch, if one is running, and write its page."""
        block, monitor, self._block = self._block, self.monitor, None
        if block and monitor:
            block.close()
            if self._path is not None:
                with self._harmless():
                    monitor.save(self._path)

    def _note(self, metrics: Mapping[str, Any], training: bool) -> None:
        """Hand those of the trainer's metrics that are single numbers to the monitor."""
        for name, value in metrics.items():
            is_number = isinstance(value, int | float) or getattr(value, "ndim", None) == 0
            if self._running and is_number:
                self._running.log(name, value, training)

    def _new_figures(self, training: bool, prefix: str) -> dict[str, float]:
        """Return each point's worst figures in one mode since they were last asked for."""
        solves = self._running.solves if self._running else []
        new = [solve for solve in solves[self._reported[training] :] if solve.training == training]
        self._reported[training] = len(solves)
        return worst_figures(new, prefix, (*WORST, "converged"))

    def _last_measured_step(self, training: bool) -> int:
        """Return the step of the latest row in one mode, which may lie some way back."""
        solves = self._running.solves if self._running else []
        return next(solve.step for solve in reversed(solves) if solve.training == training)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Turn a failure in the block into one warning for the run."""
        try:
            yield
        except Warning:  # The user's filter has made it an error.
            raise
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                message = f"watch's callback failed, and training goes on: {one_line(error)}"
                warnings.warn(message, stacklevel=3)

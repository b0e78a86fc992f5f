"""The hooks of a Lightning callback, which are the same under both of that library's names."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from .base import TrainerWatch

_TRAINING, _VALIDATION = "silva/", "silva/val/"


class LightningWatch(TrainerWatch):
    """A step is the one that the trainer's loggers count: an update, over however many batches."""

    _history: Mapping[str, Any] | None = None
    """From the checkpoint that the next run resumes."""
    _before_validation: Mapping[str, Any] = {}
    _is_measured = False
    """Whether a radius waits to be logged."""
    _first_row = 0
    """The monitor's first row of the batch that is running."""

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        """Begin to watch. The sanity check has run by now, and is left out."""
        step, history, self._history = _step_of(trainer), self._history, None
        if trainer.is_global_zero:
            if history is None and step and self.monitor:  # A second `fit` goes on from the first.
                history = self.monitor.state_dict()
            self._start(pl_module, step, history)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """Log the last step's figures, if this batch begins another."""
        if self._running:
            if _step_of(trainer) != self._step:
                if self._is_measured or self._is_logged(trainer):
                    self._log(trainer, training=True)
                self._step = _step_of(trainer)
            self._first_row = len(self._running.solves)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        """Note the loss, at the steps that the trainer logs."""
        if not self._running:
            return
        with self._harmless():
            rows = self._running.solves[self._first_row :]
            self._is_measured |= any(not math.isnan(row.damped_radius) for row in rows)
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if loss is not None and (self._is_measured or self._is_logged(trainer)):
                # Lightning has divided it by the number of batches in a step.
                self._note({"loss": loss * trainer.accumulate_grad_batches}, training=True)

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        """Remember which metrics are of training."""
        # Every process reads the metrics, since that may average them over all.
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        """Note the validation's metrics, and log its figures."""
        before, self._before_validation = self._before_validation, {}
        new = {
            k: value for k, value in trainer.callback_metrics.items() if value is not before.get(k)
        }
        with self._harmless():
            self._note(new, training=False)
        self._log(trainer, training=False)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        """Log what is left, and end the watch."""
        self._log(trainer, training=True)
        self._stop()

    def on_exception(self, *_: Any) -> None:
        """End the watch. Its page shows the run up to here."""
        self._stop()

    def state_dict(self) -> dict[str, Any]:
        """Return the history as plain lists, which a checkpoint keeps."""
        return self.monitor.state_dict() if self.monitor else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a checkpoint's history, for the run that resumes from it."""
        self._history = state_dict

    def _is_logged(self, trainer: Any) -> bool:
        every: int = trainer.log_every_n_steps
        return every > 0 and (self._step + 1) % every == 0

    def _log(self, trainer: Any, training: bool) -> None:
        """Hand the new figures straight to the loggers, so that no other process is waited for."""
        self._is_measured &= not training
        with self._harmless():
            if figures := self._new_figures(training, _TRAINING if training else _VALIDATION):
                for logger in trainer.loggers:
                    logger.log_metrics(figures, step=self._last_measured_step(training))


def _step_of(trainer: Any) -> int:
    """Return the loggers' step. `global_step` would count each optimiser's update apart."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)

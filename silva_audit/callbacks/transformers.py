"""`watch` for Hugging Face's `Trainer`."""

import inspect
import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..render import write_atomically
from .base import TrainerWatch

_HISTORY = "silva_watch.json"
_EVALUATION = "eval_"
_TIMINGS = ("_runtime", "_per_second", "_time")


class WatchCallback(TrainerWatch, TrainerCallback):  # type: ignore[misc]
    """Watches the model during `train`, and logs its figures under "silva/" and "eval_silva/".

        Trainer(model, args, callbacks=[WatchCallback(path="reports/training.html")])

    It takes `every`, `settings` and `plugins` as `watch` does, and `path` for the training page.
    Its `monitor` holds the history, which each checkpoint's folder keeps. Steps count from 1, as
    in the trainer's logs.
    """

    def on_train_begin(self, args: Any, state: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        """Begin to watch, after the history of the checkpoint that is resumed."""
        if not state.is_world_process_zero:
            return
        history = None
        with self._harmless():
            self._go_first()
            folders = [_checkpoint(args, state), Path(str(args.resume_from_checkpoint))]
            files = [folder / _HISTORY for folder in folders if (folder / _HISTORY).is_file()]
            if state.global_step and files:
                history = json.loads(files[0].read_text(encoding="utf-8"))
        self._start(model, state.global_step, history)

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """Count an update, over however many batches it takes."""
        self._step = state.global_step + 1

    def on_log(self, args: Any, state: Any, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        """Note the trainer's loss or metrics, and add the new figures to its logs."""
        with self._harmless():
            metrics = {
                name.removeprefix(_EVALUATION): value
                for name, value in logs.items()
                if name.startswith(_EVALUATION) and not name.endswith(_TIMINGS)
            }
            is_training = not any(name.startswith(_EVALUATION) for name in logs)
            self._note({"loss": logs.get("loss")} if is_training else metrics, is_training)
            prefix = "silva/" if is_training else f"{_EVALUATION}silva/"
            if figures := self._new_figures(is_training, prefix):
                figures[f"{prefix}measured_at_step"] = self._last_measured_step(is_training)
                logs.update(figures)
                state.log_history[-1].update(figures)

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """Put the history into the checkpoint's folder."""
        folder = _checkpoint(args, state)
        if self._running and folder.is_dir():
            with self._harmless():
                write_atomically({folder / _HISTORY: json.dumps(self._running.state_dict())})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """End the watch."""
        self._stop()

    def _go_first(self) -> None:
        """Move before the callbacks that report the logs, so that they get what this one adds.

        The trainer puts those first, and tells a callback neither of itself nor of its handler.
        """
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
            frame = frame.f_back
        if frame:
            handler = frame.f_locals["self"]
            handler.callbacks = sorted(handler.callbacks, key=lambda each: each is not self)


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"

"""`watch` for `lightning.pytorch.Trainer`."""

from lightning.pytorch import Callback

from .lightning_hooks import LightningWatch


class WatchCallback(LightningWatch, Callback):  # type: ignore[misc]
    """Watches the model during `fit`, and logs its figures under "silva/" and "silva/val/".

        Trainer(callbacks=[WatchCallback(path="reports/training.html")])

    It takes `every`, `settings` and `plugins` as `watch` does, and `path` for the training page.
    Its `monitor` holds the history, which checkpoints keep.
    """

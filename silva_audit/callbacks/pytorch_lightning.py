"""`watch` for `pytorch_lightning.Trainer`, which takes no callback of `lightning.pytorch`."""

from pytorch_lightning import Callback

from .lightning_hooks import LightningWatch


class WatchCallback(LightningWatch, Callback):  # type: ignore[misc]
    """Does what `silva_audit.callbacks.lightning.WatchCallback` does."""

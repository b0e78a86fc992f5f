"""`watch` as a callback of a trainer. Each module imports its trainer, and only when it is used.

- `silva_audit.callbacks.lightning.WatchCallback`, for `lightning.pytorch`
- `silva_audit.callbacks.pytorch_lightning.WatchCallback`, for the package of that name
- `silva_audit.callbacks.transformers.WatchCallback`, for Hugging Face's `Trainer`
"""

"""The page of a run: over a sweep's checkpoints, or over the steps of a training."""

from .page import timeline_html

__all__ = ["timeline_html"]

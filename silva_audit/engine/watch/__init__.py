"""Watching the solves of a training run, without changing it.

The `watcher` hears of each solve that an adapter knows once it has ended, and takes its `figures`.
Every so often it also hands one call of the model to the `search`, which runs it again as an audit
would, for the loops that nobody points out. All that runs the model's code goes through `caution`.
The `clock` counts steps, `judging` makes the rows and the warnings, and the `monitor` keeps them.
"""

from .api import watch
from .monitor import Monitor

__all__ = ["Monitor", "watch"]

"""`watch` itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ...errors import AuditError
from ...plugins import Plugin, as_plugins
from ...settings import Settings
from ..plan import make_plan
from .clock import Clock
from .entries import unwrapped
from .monitor import Monitor
from .watcher import Watcher

# A measured step costs as much as 10 to 30 others, and the check at each of those up to 4% of a
# small model's. This keeps their sum within 5%.
DEFAULT_EVERY = 2000


@contextmanager
def watch(
    model: nn.Module,
    every: int = DEFAULT_EVERY,
    settings: Settings | None = None,
    *,
    plugins: Sequence[Plugin] = (),
    step: Callable[[], int] | None = None,
) -> Iterator[Monitor]:
    """Yield a `Monitor` that records the model's solves in the block, which trains as without it.

    The radius is measured at every `every`th step, and so is any loop without a mark that `audit`
    finds. SILVA layers get a residual at every solve. For TorchDEQ cores and marked loops that
    takes a call of f, so they get one at every `every // 40`th step (each, below 80), and
    at any step whose state is not finite. A solve that was not measured has no row.

    It warns once when a point first stops converging or nears instability, and once if it fails
    itself.

    Args:
        model: The module that is trained.
        every: The number of steps between measurements.
        settings: Gives the limits; by default those of the nearest `pyproject.toml`.
        plugins: Further adapters.
        step: Returns the current step, such as a trainer's count of optimiser steps. By default
            a step is one round of solves in training.
    """
    if not isinstance(model, nn.Module):
        raise AuditError(f"watch takes a module, not {type(model).__name__}")
    check_every(every)
    if step is not None and not callable(step):
        raise AuditError("watch takes as `step` a function that returns the current step")
    plan = make_plan(settings or Settings.find(), as_plugins(plugins, "plugins"))
    model, clock = unwrapped(model), Clock(every, step)
    monitor = Monitor(type(model).__name__, clock)
    with Watcher(model, plan, clock, monitor).watching():
        yield monitor


def check_every(every: int) -> None:
    """Raise `AuditError` unless this is a number of steps between measurements."""
    if not isinstance(every, int) or every < 1:
        raise AuditError(f"watch takes `every` of 1 or more, not {every!r}")

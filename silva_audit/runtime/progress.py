"""A progress bar for long work, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

Progress = Callable[[str, int, int | None], None]
"""Told the stage, the work done in it, and its total if known."""


@contextmanager
def progress_bar(after: float = 1.0) -> Iterator[Progress]:
    """Yield a function to report progress to.

    Its bar appears on standard error, if that is a terminal, once the work has taken `after`
    seconds.
    """
    began = time.monotonic()
    update: Progress | None = None
    with ExitStack() as stack:

        def report(stage: str, done: int, total: int | None) -> None:
            nonlocal update
            if update is None and time.monotonic() - began >= after and sys.stderr.isatty():
                update = stack.enter_context(_bar())
            if update:
                update(stage, done, total)

        yield report


@contextmanager
def _bar() -> Iterator[Progress]:
    """Yield a function that draws the current stage's bar. Until now, rich is not imported."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        tasks: dict[tuple[str, int | None], rich.progress.TaskID] = {}

        def update(stage: str, done: int, total: int | None) -> None:
            # What follows a colon is a step of the same work, and keeps its bar.
            work = stage.partition(":")[0], total
            if work not in tasks:
                for task in tasks.values():
                    bar.remove_task(task)
                tasks.clear()
                tasks[work] = bar.add_task(stage, total=total)
            bar.update(tasks[work], completed=done, description=stage)

        yield update

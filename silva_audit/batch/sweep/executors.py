"""Where a sweep's audits run. Each executor yields every job's outcome exactly once."""

import contextlib
import logging
import multiprocessing
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from ...errors import AuditError, describe
from ..job import Job
from ..process import WorkerProcess
from .fingerprints import plugin_fingerprints
from .worker import Outcome, Task

Outcomes = Generator[tuple[int, Outcome], None, None]

# Ctrl-C does not end a wait that was just beginning, nor any wait on Windows. So waits are short.
_WAKE_SECONDS = 0.5


class Executor(Protocol):
    """Something that runs jobs in other processes."""

    def run(self, jobs: Sequence[Job], known: Sequence[str]) -> Outcomes:
        """Yield each job's index and outcome as it finishes. Closing the generator stops them.

        `known` has each job's digest from its earlier audit, or ""; see `outcome_of`.
        """


@dataclass(frozen=True)
class Processes:
    """Up to `count` local workers, each of which serves many jobs with `threads` threads."""

    count: int
    threads: int = 1

    def run(self, jobs: Sequence[Job], known: Sequence[str]) -> Outcomes:
        """Yield each job's index and outcome as it finishes."""
        tasks = _tasks(jobs, known, self.threads)
        waiting = deque(range(len(tasks)))
        running: dict[Future[Outcome], tuple[int, WorkerProcess]] = {}

        def start_next(worker: WorkerProcess) -> None:
            if waiting:
                index = waiting.popleft()
                running[worker.submit(tasks[index].run)] = index, worker

        with contextlib.ExitStack() as workers:
            for _ in range(self.count):
                start_next(workers.enter_context(contextlib.closing(WorkerProcess())))
            while running:
                finished = []
                # Every idle worker gets its next job before the caller spends time on a report.
                for future in wait(running, _WAKE_SECONDS, FIRST_COMPLETED).done:
                    index, worker = running.pop(future)
                    finished.append((index, _outcome(future, worker, tasks[index])))
                    start_next(worker)
                yield from finished


@dataclass(frozen=True)
class Cluster:
    """The Dask cluster at `address`, whose workers have silva-audit and see the same files.

    The scheduler gives a lost worker's jobs to another. It also counts the loss against every job
    that the worker held, so each audit runs in a child process, whose crash Dask never sees.
    """

    address: str
    threads: int = 1

    def run(self, jobs: Sequence[Job], known: Sequence[str]) -> Outcomes:
        """Yield each job's index and outcome as it finishes."""
        try:
            import distributed
        except ImportError:
            raise AuditError("--scheduler needs Dask; install the extra `cluster`") from None
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # We tell its errors.
        try:
            client = distributed.Client(self.address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise AuditError(
                f"cannot reach the scheduler {self.address}: {describe(error)}"
            ) from None
        with client:
            pending = {
                client.submit(partial(_run_on_dask_worker, task), pure=False): index
                for index, task in enumerate(_tasks(jobs, known, self.threads))
            }
            # With results, one that is lost with its worker is awaited again.
            finished = distributed.as_completed(
                pending, loop=client.loop, with_results=True, raise_errors=False
            )
            for future, result in finished:
                if future.status == "error":
                    _, exception, _ = result
                    result = Outcome(error=f"Dask could not run it: {describe(exception)}")
                if not isinstance(result, Outcome):
                    raise AuditError("the scheduler went away; run the sweep again to resume it")
                yield pending.pop(future), result


def _tasks(jobs: Sequence[Job], known: Sequence[str], threads: int) -> list[Task]:
    plugins = plugin_fingerprints()
    return [Task(job, threads, plugins, digest) for job, digest in zip(jobs, known, strict=True)]


def _outcome(future: Future[Outcome], worker: WorkerProcess, task: Task) -> Outcome:
    try:
        return future.result()
    except BrokenProcessPool:
        return task.died(worker.close())


def _run_on_dask_worker(task: Task) -> Outcome:
    """Return the task's outcome from a new process, which has none of an earlier sweep's code."""
    # Dask's workers are daemons, which may have no children lest those be orphaned. Ours never are.
    multiprocessing.current_process().daemon = False
    with contextlib.closing(WorkerProcess()) as worker:
        return _outcome(worker.submit(task.run), worker, task)

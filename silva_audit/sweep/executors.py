"""Where a sweep's audits run. Each executor yields every job's outcome exactly once."""

import contextlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ..errors import AuditError, describe
from ..job import Job
from ..report import Report

Outcome = Report | str
"""A report, or why there is none."""
_CRASHED = "the process that audited it died; it may have run out of memory"


class Executor(Protocol):
    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        """Each job's index and outcome, as they finish."""


def work(job: Job, threads: int) -> tuple[bool, str]:
    """One audit, in a worker: whether it gave a report, and its JSON or the error.

    The thread count is the caller's, since it decides the order of sums and so the last digits.
    """
    try:
        import torch

        from ..isolation import TURN

        with TURN, contextlib.chdir(job.folder):
            torch.set_num_threads(threads)
            return True, job.run().model_dump_json()
    except Exception as error:
        return False, str(error) if isinstance(error, AuditError) else describe(error)


def _outcome(future: Any) -> Outcome:
    if future.exception() is not None:
        return _CRASHED
    succeeded, text = future.result()
    return Report.model_validate_json(text) if succeeded else str(text)


@dataclass(frozen=True)
class Processes:
    """Local workers. Each has a pool of its own, so that a crash costs only its own job."""

    count: int
    threads: int = 1

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        waiting = list(enumerate(jobs))[::-1]
        running: dict[Future[tuple[bool, str]], tuple[int, ProcessPoolExecutor]] = {}
        others = set(multiprocessing.active_children())

        def start(pool: ProcessPoolExecutor | None) -> None:
            if waiting:
                pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                index, job = waiting.pop()
                running[pool.submit(work, job, self.threads)] = index, pool
            elif pool:
                pool.shutdown(wait=False)

        try:
            for _ in range(self.count):
                start(None)
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index, pool = running.pop(future)
                    start(None if future.exception() else pool)
                    yield index, _outcome(future)
        finally:
            for worker in set(multiprocessing.active_children()) - others if running else ():
                worker.kill()


@dataclass(frozen=True)
class Cluster:
    """A Dask cluster whose workers have silva-audit and see the same files.

    The scheduler gives a lost worker's job to another.
    """

    address: str
    threads: int = 1

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        try:
            import distributed
        except ImportError:
            raise AuditError("--scheduler needs Dask; install the extra `cluster`") from None
        try:
            client = distributed.Client(self.address, timeout=20, set_as_default=False)
        except (OSError, ValueError) as error:
            raise AuditError(
                f"cannot reach the scheduler {self.address}: {describe(error)}"
            ) from None
        with client:
            tasks = (partial(work, job, self.threads) for job in jobs)
            pending = {client.submit(task, pure=False): i for i, task in enumerate(tasks)}
            for future in distributed.as_completed(list(pending), loop=client.loop):
                if future.cancelled():
                    raise AuditError("the scheduler went away; run the sweep again to resume it")
                yield pending.pop(future), _outcome(future)

"""One checkpoint's audit in a worker process, and what comes back from it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

from ...errors import AuditError, one_line, without_folders
from ..job import Job
from ..process import death
from .fingerprints import imported_versions, plugin_fingerprints
from .reads import UserFiles

_OVERDUE_EXIT_CODE = 124  # As the `timeout` command's.


@dataclass(frozen=True)
class Outcome:
    """What became of one audit.

    Attributes:
        report: The report's JSON, if there is one.
        error: Otherwise, why there is none.
        read: The fingerprint of each file that the user's code read, by its relative path.
        behaviour: The job's `behaviour_digest`, if it runs code of the user's.
        unchanged: Whether that is as at the earlier audit, so that no new one was made.
        packages: The version of each distribution that the worker has imported.
    """

    report: str = ""
    error: str = ""
    read: dict[str, str | None] = field(default_factory=dict)
    behaviour: str = ""
    unchanged: bool = False
    packages: dict[str, str] = field(default_factory=dict)


def outcome_of(job: Job, known: str, give_up: Callable[[], object]) -> Outcome:
    """Return the job's audit, unless its `behaviour_digest` is the `known` one of an earlier audit.

    `give_up` is as for `Job.run`.
    """
    behaviour = _behaviour(job, give_up) if job.runs_code else ""
    if known and behaviour == known:
        return Outcome(behaviour=behaviour, unchanged=True)
    return Outcome(job.run(give_up=give_up).model_dump_json(), behaviour=behaviour)


def _behaviour(job: Job, give_up: Callable[[], object]) -> str:
    """Return the job's digest, from a load of its own, so that the audit finds the data unread."""
    with job.opened(give_up) as opened:
        from .behaviour import behaviour_digest

        return behaviour_digest(opened)


@dataclass(frozen=True)
class Task:
    """A job, with what else decides its report.

    Attributes:
        threads: For torch. They decide the order of sums, and so the last digits.
        plugins: The sweep's `plugin_fingerprints`, which the worker's must equal.
        known: As for `outcome_of`.
    """

    job: Job
    threads: int
    plugins: dict[str, str]
    known: str

    def run(self) -> Outcome:
        """Return the audit's outcome. Call it in a worker process: a stuck audit ends that."""
        try:
            os.chdir(self.job.folder)
            self._require_same_plugins()
            import torch

            torch.set_num_threads(self.threads)
            user_files = _user_files()
            if self.job.runs_code:
                user_files.watch(self.job)
            outcome = outcome_of(self.job, self.known, lambda: os._exit(_OVERDUE_EXIT_CODE))
            return replace(outcome, read=user_files.fingerprints(), packages=imported_versions())
        except BaseException as error:  # The pool would raise it again in the sweep.
            return Outcome(error=without_folders(one_line(error), self.job.files))

    def died(self, exit_code: int | None) -> Outcome:
        """Return the outcome of this task when its process has ended with `exit_code`."""
        if exit_code == _OVERDUE_EXIT_CODE:
            return Outcome(error=self.job.overdue)
        return Outcome(error=f"the process that audited it {death(exit_code)}")

    def _require_same_plugins(self) -> None:
        """Raise `AuditError` if this worker might pass a model for want of a plug-in's rule."""
        differing = {name for name, _ in _worker_plugins().items() ^ self.plugins.items()}
        if differing:
            raise AuditError(
                f"the worker and the sweep differ in the plug-in {', '.join(sorted(differing))}; "
                "install the same version for both, and run the sweep again"
            )


# A module is imported once and serves later tasks too, so these last as long as the process.
_user_files = cache(UserFiles)
_worker_plugins = cache(plugin_fingerprints)

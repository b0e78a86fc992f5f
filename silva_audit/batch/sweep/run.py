"""A sweep from end to end."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import AuditError, one_line, without_folders
from ...render.atomic import write_atomically
from ...render.files import FormatError
from ...render.outdated import outdated_path
from ...report.document import EXIT_CODES
from ...runtime.installation import require_own_core
from ...runtime.progress import Progress
from ..destination import SWEEP_LEDGER, SWEEP_PAGE, SWEEP_TABLE, Destination, Inputs
from ..job import Job
from ..lock import locked
from ..places import place_of
from .checkpoints import gather, names
from .executors import Executor
from .fingerprints import checkpoint_digest
from .ledger import Ledger, LedgerEntry
from .table import CheckpointReport, Row, error_rows, report_rows, summary_csv, summary_page
from .worker import Outcome

_UNFINISHED = "not audited yet; run the sweep again to resume it"


@dataclass
class Checkpoint:
    """One model of a sweep, and how far the sweep has come with it.

    Attributes:
        label: Its name in the table, with as few folders as tell it apart.
        sha256: The digest of its content, once that has been read.
        rows: Its rows in the table; none until it has been audited.
        earlier: Its earlier audit, if none of the files and settings behind that has changed.
        reused: Whether its reports were already up to date.
    """

    label: str
    path: Path
    destination: Destination
    sha256: str | None = None
    rows: list[Row] = field(default_factory=list)
    earlier: LedgerEntry | None = None
    reused: bool = False

    @property
    def verdict(self) -> str:
        """The verdict of its report, or "error" if it has none."""
        return self.rows[0].checkpoint_verdict if self.rows else "error"


class Sweep:
    """The audits of many checkpoints, into one folder.

    Args:
        paths: Checkpoints, or folders of them.
        folder: Where the reports and the summaries go.
        formats: The names of the formats that each report is written in.
        others: The further files that the audits read, such as the data.
    """

    def __init__(
        self, paths: Sequence[Path], folder: Path, formats: tuple[str, ...], others: Sequence[Path]
    ) -> None:
        self.folder = folder
        self.checkpoints: list[Checkpoint] = []
        self.summaries = [folder / SWEEP_PAGE, folder / SWEEP_TABLE]
        self._others = others
        self._inputs = Inputs([*paths, *others])
        with self.outdating():
            files = gather(paths, Inputs(others))
        self._inputs = Inputs([*files, *others])
        for path, (label, stem) in zip(files, names(files), strict=True):
            destination = Destination(folder, stem, formats, self._inputs, place_of(path, folder))
            self.checkpoints.append(Checkpoint(label, path, destination))

    @property
    def exit_code(self) -> int:
        """2 if any checkpoint could not be audited, and otherwise that of the worst verdict."""
        verdicts = {checkpoint.verdict for checkpoint in self.checkpoints}
        if "error" in verdicts:
            return 2
        return next(EXIT_CODES[v] for v in ("fail", "inconclusive", "pass") if v in verdicts)

    @contextlib.contextmanager
    def outdating(self) -> Iterator[None]:
        """If the block ends in an error, set aside every report that is not known to hold."""
        try:
            yield
        except BaseException as error:
            reason = without_folders(one_line(error), [*self._others, self.folder])
            for checkpoint in self.checkpoints:
                if not checkpoint.rows:
                    checkpoint.destination.outdate(reason)
            with contextlib.suppress(AuditError):  # The first error is the one to tell.
                if any(path.exists() for path in self.summaries):
                    self._summarise(f"not audited: {reason}")
            raise

    def run(self, job: Job, executor: Executor, progress: Progress, fresh: bool = False) -> None:
        """Audit the checkpoints that have changed, or all if `fresh`, and write the summaries.

        `job` holds what the checkpoints share; its model is ignored.
        """
        require_own_core()
        reports = [path for each in self.checkpoints for path in each.destination.paths]
        self._inputs.refuse([*self.summaries, *reports])
        ledger = Ledger(self.folder / SWEEP_LEDGER, job)
        for done, checkpoint in enumerate(self.checkpoints):
            progress("Reading checkpoints", done, len(self.checkpoints))
            checkpoint.sha256 = checkpoint_digest(checkpoint.path)
            if not fresh:
                checkpoint.earlier = _earlier_audit(checkpoint, ledger)
            # Where the user's code runs, a worker must first see that it still does the same.
            if checkpoint.earlier and not job.runs_code:
                _reuse(checkpoint, checkpoint.earlier)
            else:
                checkpoint.destination.suspend()
        if pending := [checkpoint for checkpoint in self.checkpoints if not checkpoint.reused]:
            self._summarise()  # So that a kill leaves no older pass in the summary.
            progress("Auditing checkpoints", 0, len(pending))
            jobs = [replace(job, model=each.path, out=self.folder) for each in pending]
            known = [each.earlier.behaviour if each.earlier else "" for each in pending]
            with contextlib.closing(executor.run(jobs, known)) as outcomes:
                for done, (index, outcome) in enumerate(outcomes, 1):
                    _finish(pending[index], outcome, ledger)
                    progress("Auditing checkpoints", done, len(pending))
        self._summarise()

    def _summarise(self, why_missing: str = _UNFINISHED) -> None:
        """Write the page and the table. A checkpoint with no rows is an error, `why_missing`."""
        rows: list[Row] = []
        for checkpoint in self.checkpoints:
            rows += checkpoint.rows or error_rows(checkpoint.label, why_missing)
        rows = rows or error_rows("the sweep", why_missing)
        files = zip(self.summaries, (summary_page(rows), summary_csv(rows)), strict=True)
        with locked(self.folder):
            write_atomically({path: text for path, text in files if path not in self._inputs})


def _earlier_audit(checkpoint: Checkpoint, ledger: Ledger) -> LedgerEntry | None:
    """Return the checkpoint's entry in the ledger, if its files and settings are as they were."""
    paths = checkpoint.destination.paths
    on_disk = [path if path.exists() else outdated_path(path) for path in paths]
    return ledger.entry(checkpoint.label, checkpoint.sha256, on_disk)


def _reuse(checkpoint: Checkpoint, earlier: LedgerEntry) -> None:
    """Give the checkpoint its earlier rows.

    Reports that an error set aside come back, so that a mistyped flag costs no audit.
    """
    checkpoint.destination.restore()
    checkpoint.rows, checkpoint.reused = earlier.rows, True


def _finish(checkpoint: Checkpoint, outcome: Outcome, ledger: Ledger) -> None:
    """Write an audit's reports and enter them in the ledger, or else note the error."""
    if outcome.error:
        checkpoint.destination.outdate(outcome.error)
        checkpoint.rows = error_rows(checkpoint.label, outcome.error)
        return
    if outcome.unchanged and checkpoint.earlier:
        _reuse(checkpoint, checkpoint.earlier)
        return
    report = CheckpointReport.model_validate_json(outcome.report)
    try:
        paths = checkpoint.destination.write(report)
    except FormatError as error:
        checkpoint.rows = error_rows(checkpoint.label, str(error))
        return
    page = next((path.name for path in paths if path.suffix == ".html"), None)
    checkpoint.rows = report_rows(checkpoint.label, report, page)
    ledger.add(checkpoint.label, checkpoint.sha256, paths, outcome, checkpoint.rows)

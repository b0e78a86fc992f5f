"""A sweep from end to end, with the ledger that lets it resume."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from ..destination import Destination, first_shared
from ..errors import AuditError
from ..job import Job
from ..progress import Progress
from ..render import write_atomically
from ..report import EXIT_CODES
from .checkpoints import RESERVED, digest, gather, names, shared_digest
from .executors import Executor, Outcome
from .table import Row, rows_of, summary_files

_LEDGER = ".sweep.json"


@dataclass
class Record:
    """What a finished checkpoint's reports were made from, and their own digests."""

    made_from: list[str | None]
    rows: list[Row]


@dataclass
class Entry:
    """One checkpoint. `reused` says that its reports were already up to date."""

    label: str
    job: Job
    destination: Destination
    rows: list[Row] = field(default_factory=list)
    reused: bool = False

    @property
    def verdict(self) -> str:
        return self.rows[0].checkpoint_verdict if self.rows else "error"


class Sweep:
    """`job` holds what the checkpoints share; its own model is ignored."""

    def __init__(
        self,
        paths: Sequence[Path],
        job: Job,
        folder: Path,
        formats: tuple[str, ...],
        inputs: Sequence[Path] = (),
    ) -> None:
        checkpoints = gather(paths)
        inputs = (*checkpoints, *job.files[1:], *inputs)
        self.entries = [
            Entry(
                label,
                replace(job, model=path),
                Destination(folder, stem, formats, (path, *inputs[len(checkpoints) :])),
            )
            for path, (label, stem) in zip(checkpoints, names(checkpoints), strict=True)
        ]
        self.folder = folder
        self.summaries = [folder / f"{RESERVED}.html", folder / f"{RESERVED}.csv"]
        written = [
            *self.summaries,
            *(path for entry in self.entries for path in entry.destination.paths),
        ]
        if clash := first_shared(written, inputs):
            raise AuditError(f"the sweep would overwrite the input {clash}; pass another --out")
        self._shared = shared_digest(job)
        self._ledger_format = TypeAdapter(dict[str, Record])
        self._ledger: dict[str, Record] = {}

    @property
    def exit_code(self) -> int:
        """2 if any checkpoint could not be audited, and otherwise that of the worst verdict."""
        verdicts = {entry.verdict for entry in self.entries}
        if "error" in verdicts:
            return 2
        return next(EXIT_CODES[v] for v in ("fail", "inconclusive", "pass") if v in verdicts)

    def run(self, executor: Executor, progress: Progress, fresh: bool = False) -> None:
        """Audit what has changed. However it ends, the summary shows only what is known to hold."""
        with contextlib.suppress(OSError, ValueError):  # Without a ledger, everything is redone.
            self._ledger = (
                {}
                if fresh
                else self._ledger_format.validate_json((self.folder / _LEDGER).read_bytes())
            )
        sources = {entry.label: digest(entry.job.model) for entry in self.entries}
        for entry in self.entries:
            record = self._ledger.get(entry.label)
            if record and record.made_from == self._made_from(entry, sources[entry.label]):
                entry.rows, entry.reused = record.rows, True
        pending = [entry for entry in self.entries if not entry.reused]
        self._summarise()
        try:
            progress("Auditing checkpoints", 0, len(pending))
            outcomes = executor.run([entry.job for entry in pending]) if pending else ()
            for done, (index, outcome) in enumerate(outcomes, 1):
                self._finish(pending[index], outcome, sources[pending[index].label])
                progress("Auditing checkpoints", done, len(pending))
        finally:
            for entry in pending:
                if not entry.rows:
                    entry.destination.outdate("the sweep ended before this checkpoint was audited")
            self._summarise()

    def _made_from(self, entry: Entry, source: str | None) -> list[str | None]:
        return [self._shared, source, *map(digest, entry.destination.paths)]

    def _finish(self, entry: Entry, outcome: Outcome, source: str | None) -> None:
        if isinstance(outcome, str):
            entry.destination.outdate(outcome)
            entry.rows = rows_of(entry.label, outcome, None)
            return
        page = next((p.name for p in entry.destination.write(outcome) if p.suffix == ".html"), None)
        entry.rows = rows_of(entry.label, outcome, page)
        self._ledger[entry.label] = Record(self._made_from(entry, source), entry.rows)
        write_atomically(
            {self.folder / _LEDGER: self._ledger_format.dump_json(self._ledger).decode()}
        )

    def _summarise(self) -> None:
        unfinished = "not audited yet; run the sweep again to resume it"
        rows = [
            row
            for entry in self.entries
            for row in entry.rows or rows_of(entry.label, unfinished, None)
        ]
        write_atomically(dict(zip(self.summaries, summary_files(rows), strict=True)))

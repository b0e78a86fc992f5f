"""What each finished checkpoint's reports were made from, so that a sweep can resume.

A checkpoint is audited again if it had an error, or if any of these has changed:

- its content, or one of its reports;
- the options, the settings, the data, the metric's file or the baseline;
- the version of any package that the audit or the model imported, or the installed plug-ins;
- the user's Python files that the audit imported, and the first 1,000 files that they opened;
- what the user's code does, which a digest of the loaded model, its data, its outputs and one
  training gradient shows. A model whose numbers do not repeat bit for bit is always redone.

While a plug-in's rule, measurement or adapter is installed, every checkpoint is redone, since what
it takes from the environment cannot be watched.
"""

import contextlib
import functools
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from ...errors import AuditError
from ...plugins import installed_plugins
from ...render import write_atomically
from ...render.formats import Format
from ...runtime.installation import version
from ..job import Job
from ..lock import locked
from .fingerprints import digest, digest_of, fingerprint, plugin_fingerprints
from .table import Row
from .worker import Outcome


@dataclass
class LedgerEntry:
    """One finished audit.

    Attributes:
        label: The checkpoint's name in the sweep.
        made_from: The digests of what all checkpoints share, of this one, and of each report.
        read: The fingerprint of each file that the user's code read, by its relative path.
        rows: The checkpoint's rows in the sweep's table.
        behaviour: The `behaviour_digest` of a job that runs code of the user's.
        packages: The version of each distribution that had been imported when the audit ended.
    """

    label: str
    made_from: list[str | None]
    read: dict[str, str | None]
    rows: list[Row]
    behaviour: str = ""
    packages: dict[str, str] = field(default_factory=dict)


class Ledger:
    """The finished audits, a line of JSON each, so that adding one has a constant cost.

    Opening it drops all but each checkpoint's latest line. `job` holds what the checkpoints share.
    It stays empty while a plug-in's rule, measurement or adapter is installed.
    """

    def __init__(self, path: Path, job: Job) -> None:
        self._path = path
        self._fingerprint = functools.cache(fingerprint)
        self._version = functools.cache(version)
        self._shared = _shared_digest(job)
        # What a plug-in's check takes from the environment or another package cannot be watched.
        self._is_kept = all(isinstance(plugin, Format) for plugin in installed_plugins())
        with locked(path.parent):
            self._entries = _read(path) if self._is_kept else {}
            write_atomically({path: "".join(map(_line, self._entries.values()))})

    def entry(self, label: str, sha256: str | None, reports: list[Path]) -> LedgerEntry | None:
        """Return a checkpoint's entry, unless a file, setting or package behind it has changed."""
        entry = self._entries.get(label)
        if not sha256 or entry is None or entry.made_from != self._made_from(sha256, reports):
            return None
        if any(self._version(name) != then for name, then in entry.packages.items()):
            return None
        if any(self._fingerprint(Path(name)) != then for name, then in entry.read.items()):
            return None
        return entry

    def add(
        self,
        label: str,
        sha256: str | None,
        reports: list[Path],
        outcome: Outcome,
        rows: list[Row],
    ) -> None:
        """Note that the checkpoint with the digest `sha256` has been audited into `reports`."""
        if not self._is_kept:
            return
        made_from = self._made_from(sha256, reports)
        entry = LedgerEntry(
            label, made_from, outcome.read, rows, outcome.behaviour, outcome.packages
        )
        try:
            with locked(self._path.parent), self._path.open("a", encoding="ascii") as file:
                file.write(_line(entry))
        except OSError as error:
            raise AuditError(f"cannot write {self._path}: {error.strerror}") from None

    def _made_from(self, sha256: str | None, reports: list[Path]) -> list[str | None]:
        return [self._shared, sha256, *map(digest, reports)]


def _shared_digest(job: Job) -> str:
    """Return a digest of all that decides a report, but for the checkpoint itself."""
    options = (job.data, job.target, job.metric, job.factory, job.key, job.trust, job.input_shape)
    versions = [version(name) for name in ("silva-audit", "torch", "torchdeq")]
    _checkpoint, *other_files = job.files
    files = [digest(file) for file in other_files]
    settings = job.settings.model_dump_json()
    plugins = sorted(plugin_fingerprints().items())
    return digest_of((options, job.arguments, settings, versions, files, plugins))


def _read(path: Path) -> dict[str, LedgerEntry]:
    """Return the latest entry of each checkpoint, by its label."""
    entries: dict[str, LedgerEntry] = {}
    parse = TypeAdapter(LedgerEntry).validate_python
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines():
            # A kill can cut a line short. That checkpoint is redone.
            with contextlib.suppress(ValueError, RecursionError):
                entry = parse(json.loads(line))
                entries[entry.label] = entry
    return entries


def _line(entry: LedgerEntry) -> str:
    return json.dumps(asdict(entry)) + "\n"

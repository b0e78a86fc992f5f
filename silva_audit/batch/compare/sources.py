"""Finding a group's reports among the other files that lie with them."""

import csv
import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import AuditError
from ...render.stamp import read_stamp
from ...report.document import ReportData
from ...report.wording import listed
from ..destination import SWEEP_TABLE, stem_of

_REPEATED = "named more than once, and counted once"
_SCHEMA_FIELD = re.compile(rb'"schema"\s*:\s*\d')
_OUTDATED = re.compile(r"\.previous(-\d+)?$")
# The digest tells apart the reports of two models that have one name.
_OF_A_REPAIR = re.compile(r"\.(before|repaired|attempt)(\.[0-9a-f]{8})?$")


@dataclass
class Matches:
    """The files and folders that a pattern matched. Unlike a named file, each may be left out."""

    paths: list[Path]


Source = str | os.PathLike[str] | ReportData | Matches


@dataclass
class Finder:
    """Reads the reports of the group `name`, and remembers what it left out.

    Attributes:
        left_out: The files that could have been taken for runs, by the reason why they were not.
        unaudited: The checkpoints whose audit ended in an error, and so left no current report.
    """

    name: str
    left_out: dict[str, list[Path]] = field(default_factory=dict)
    unaudited: set[str] = field(default_factory=set)
    _seen: set[str] = field(default_factory=set)
    _given: list[ReportData] = field(default_factory=list)

    def reports(self, sources: Iterable[Source]) -> Iterator[tuple[Path | None, ReportData]]:
        """Yield each report once, with its file. Raises `AuditError` if one cannot be read."""
        for source in sources:
            if isinstance(source, ReportData):
                if all(source is not earlier for earlier in self._given):
                    self._given.append(source)
                    yield None, source
                else:
                    self._leave_out(Path(source.provenance.model.name), _REPEATED)
                continue
            for path in self._files(source):
                if (real := os.path.realpath(path)) in self._seen:
                    self._leave_out(path, _REPEATED)
                    continue
                self._seen.add(real)
                yield path, ReportData.load(path)

    def _files(self, source: str | os.PathLike[str] | Matches) -> list[Path]:
        if isinstance(source, Matches):
            return self._reports_among(source.paths)
        if not isinstance(source, str | os.PathLike):
            raise AuditError(
                f"the group {self.name!r} takes reports and their paths, "
                f"not {type(source).__name__}"
            )
        text = os.fspath(source)
        paths = matches_of(text)
        if os.path.isfile(os.path.expanduser(text)):  # noqa: PTH111, PTH113
            return paths
        if not (reports := self._reports_among(paths)):
            reasons = "".join(f" Left out: {line}" for line in self.remarks())
            raise AuditError(
                f"{text} holds no report's JSON for the group {self.name!r}.{reasons} "
                "For reports in folders below, give a pattern such as 'runs/**/*.json'"
            )
        return reports

    def _reports_among(self, paths: list[Path]) -> list[Path]:
        """Return the current reports among these files, and in these folders."""
        files = [file for path in paths for file in _files_in(path)]
        with_json = {file.with_suffix("") for file in files if file.suffix.lower() == ".json"}
        reports = []
        for file in dict.fromkeys(files):
            if file.name == SWEEP_TABLE:
                self.unaudited |= _errors_of_sweep(file)
            elif file.suffix.lower() != ".json":
                stamp = None if file.with_suffix("") in with_json else read_stamp(file)
                if stamp and stamp.place and not _OUTDATED.search(file.stem):
                    self._leave_out(file, "without its JSON; audit with json in --format")
            elif not _is_a_report(file):
                self._leave_out(file, "not a report")
            elif outdated := _OUTDATED.search(file.stem):
                self._leave_out(file, "out of date")
                stem = file.stem[: outdated.start()]
                if not file.with_stem(stem).exists():
                    self.unaudited.add(str(file.with_name(stem)))
            else:
                reports.append(file)
        return self._of_one_method(reports)

    def _of_one_method(self, reports: list[Path]) -> list[Path]:
        """Return the reports without those of repairs, unless they are all from one side of one."""
        stages = {path: match[1] for path in reports if (match := _OF_A_REPAIR.search(path.stem))}
        if plain := [path for path in reports if path not in stages]:
            for path in stages:
                self._leave_out(path, "from a repair; a pattern such as '*.repaired.json' takes it")
            return plain
        if "before" in stages.values() and len(set(stages.values())) > 1:
            raise AuditError(
                f"the group {self.name!r} would mix reports from before and after a repair; "
                "choose with a pattern, such as '*.before.json' or '*.repaired.json'"
            )
        return reports

    def _leave_out(self, path: Path, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(path)

    def remarks(self) -> list[str]:
        """Return a sentence for each reason why files were left out. It names no folder."""
        return [
            f"{listed((path.name for path in paths), 4)} ({reason})."
            for reason, paths in self.left_out.items()
        ]


def matches_of(text: str) -> list[Path]:
    """Return the path that `text` is, or else those that it matches. None is an `AuditError`."""
    expanded = os.path.expanduser(text)  # noqa: PTH111  It does not raise for an unknown user.
    if os.path.exists(expanded):  # noqa: PTH110  A name such as `run[1]` is no pattern.
        return [Path(expanded)]
    # `Path.glob` takes no absolute pattern, and matches hidden files.
    if matches := sorted(glob.glob(expanded, recursive=True)):  # noqa: PTH207
        return [Path(match) for match in matches]
    raise AuditError(f"no file or folder matches {text!r}")


def _files_in(path: Path) -> list[Path]:
    """Return a file, or the files directly in a folder but for hidden ones."""
    if not path.is_dir():
        return [path]
    try:
        return sorted(p for p in path.iterdir() if not p.name.startswith(".") and not p.is_dir())
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from None


def _is_a_report(path: Path) -> bool:
    """Return whether a file is meant as a report. A damaged one is, so that no run is lost."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from None
    return bool(_SCHEMA_FIELD.search(content)) and b'"verdict"' in content


def _errors_of_sweep(table: Path) -> set[str]:
    """Return the checkpoints that a sweep could not audit, as paths beside its table."""
    try:
        with table.open(encoding="utf-8", errors="replace", newline="") as stream:
            rows = [row for row in csv.DictReader(stream) if row.get("verdict") == "error"]
    except (OSError, csv.Error) as error:
        raise AuditError(f"cannot read {table}: {error}") from None
    checkpoints = (Path(row.get("checkpoint") or "") for row in rows)
    return {str(table.parent / each.parent / stem_of(each)) for each in checkpoints}

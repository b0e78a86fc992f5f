"""Where a model's reports go, and what must not be lost when they do.

A report that would overwrite an input, such as the baseline, is an error before any work is done.
If two model files have the same stem, the latest gets `STEM.html`, and the other's reports are kept
as `STEM.DIGEST.html`, with a digest of its path. A format of an earlier run that is not rewritten
is set aside if the model file or the verdict has changed.
"""

import contextlib
import glob
import os
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import AuditError, one_line
from ..render.files import FormatError, outputs, write
from ..render.outdated import Suspended, mark_outdated, reports_on_disk, restore, suspend
from ..render.report import Report
from ..render.stamp import is_ours, move_report, read_stamp, stamp_of
from ..runtime.locations import files_of_model, weights_file
from .lock import locked

SWEEP_PAGE, SWEEP_TABLE, SWEEP_LEDGER = "sweep.html", "sweep.csv", ".sweep.jsonl"
SWEEP_FILES = (SWEEP_PAGE, SWEEP_TABLE, SWEEP_LEDGER)
"""What a sweep writes beside its checkpoints' reports."""


def stem_of(model: Path) -> str:
    """Return a model file's name without its suffix.

    `.pth.tar` counts as one suffix, and the `.5` of `lr0.5` as none. A folder has none but
    Lightning's `.ckpt`.
    """
    whole = Path(os.path.normpath(model.absolute())).name
    if os.path.isdir(model):  # noqa: PTH112  Unlike `Path.is_dir`, it never raises.
        return whole.removesuffix(".ckpt")
    name = Path(whole.removesuffix(".tar"))
    return name.stem if name.suffix[1:2].isalpha() else name.name


class Inputs:
    """The files that a run reads. They are never overwritten or moved, under any name or link.

    A model's folder stands for its files too, but for reports of ours.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        named = list(paths)
        for folder in list(filter(weights_file, named)):
            with contextlib.suppress(OSError):  # Loading the model will say what is wrong.
                named += [file for file in files_of_model(folder) if not is_ours(file)]
        self._identities = {_identity(path) for path in named} - {None}

    def __contains__(self, path: Path) -> bool:
        return _identity(path) in self._identities

    def refuse(self, written: Iterable[Path]) -> None:
        """Raise `AuditError` if a path that is about to be `written` is one of the inputs."""
        for path in written:
            if path in self:
                raise AuditError(
                    f"{path} is an input, and a report would overwrite it; "
                    "copy it elsewhere, or pass another --out"
                )


def _identity(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all names of a file share; `None` if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class Destination:
    """The files `folder/stem.*` that hold one model's reports.

    Another model file may have the same stem. Its reports are kept, as `stem.<its place>.*`.
    Every change is made under the folder's lock, so that this holds for runs at the same time.

    Attributes:
        formats: The names of the formats to write.
        inputs: The files that must stay as they are.
        place: The digest of the model file's path, from `place_of`.
    """

    folder: Path
    stem: str
    formats: tuple[str, ...]
    inputs: Inputs
    place: str
    _suspended: list[Suspended] = field(default_factory=list, init=False)

    @property
    def paths(self) -> list[Path]:
        """The files that `write` writes."""
        return outputs(self.folder, self.stem, self.formats)

    def check(self) -> None:
        """Raise `AuditError` now if the files cannot be written, rather than waste an audit."""
        self._refuse_to_overwrite(self.paths)
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not nearest.is_dir():
            raise AuditError(f"{nearest} is a file, not a folder; pass another --out")
        if not os.access(nearest, os.W_OK):
            raise AuditError(f"cannot write in {nearest}; pass another --out")

    def write(self, report: Report) -> list[Path]:
        """Write a new audit's files and return them. Earlier ones that disagree are set aside.

        Raises `FormatError` if a format's function fails; the other files are then up to date.
        """
        with locked(self.folder):
            self._claim_stem()
            try:
                paths = write(report, self.folder, self.stem, self.formats)
            except FormatError as error:
                self._outdate_disagreeing(report, error.written)
                raise
            self._outdate_disagreeing(report, paths)
        return paths

    def add(self, report: Report) -> list[Path]:
        """Write further formats of a saved report and return them. Its own file stays as it is."""
        formats = list(self.formats)
        if self.folder / f"{self.stem}.json" in self.inputs:
            formats = [name for name in formats if name != "json"]
        self._refuse_to_overwrite(outputs(self.folder, self.stem, formats))
        with locked(self.folder):
            self._claim_stem()
            write(report, self.folder, self.stem, formats)
        return self.paths

    @contextlib.contextmanager
    def outdating(self) -> Iterator[None]:
        """Set the earlier reports aside during the block, and for good if it ends in an error."""
        try:
            self.suspend()
            yield
        except FormatError:
            raise  # The audit finished, and `write` has left only what agrees with it.
        except BaseException as error:
            self.outdate(one_line(error))
            raise

    def suspend(self) -> None:
        """Set the model's reports aside until the run ends, so that a kill leaves no older pass.

        `write`, `outdate` or `release` ends that.
        """
        if not self.folder.is_dir():
            return
        with locked(self.folder):
            self._claim_stem()
            if reports := [path for path in self._on_disk() if not self._is_protected(path)]:
                self._suspended.append(suspend(reports))

    def release(self, rewritten: Container[Path] = ()) -> None:
        """Bring back the reports that `suspend` set aside, but for those that were `rewritten`."""
        if self._suspended:
            # What cannot be moved stays marked as out of date, which is safe.
            with contextlib.suppress(AuditError, OSError), locked(self.folder):
                self._claim_stem()
                self._suspended.pop().release(rewritten)

    def restore(self) -> None:
        """Bring back the reports that were set aside, now that they are known to hold."""
        with locked(self.folder):
            self.release()
            for path in self.paths:
                if not path.exists():
                    restore(path)

    def outdate(self, reason: str) -> None:
        """Set the model's reports aside, whole, since a later run failed for this `reason`."""
        if not self.folder.is_dir():
            return
        # The run's own error is the one to tell, so none is raised here.
        with contextlib.suppress(AuditError), locked(self.folder):
            self.release()
            with contextlib.suppress(AuditError):
                self._claim_stem()
            self._mark_outdated(f"it ended in an error: {reason}")

    def _outdate_disagreeing(self, report: Report, written: Collection[Path]) -> None:
        self.release(written)
        stamp = stamp_of(report)
        agreeing = [path for path in self._on_disk() if read_stamp(path) == stamp]
        self._mark_outdated("it has another model or verdict", [*written, *agreeing])

    def _mark_outdated(self, reason: str, current: Collection[Path] = ()) -> None:
        """Set aside all reports but the `current` ones. No protected file is moved or replaced."""
        reports = self._on_disk()
        if any(path not in current for path in reports):
            # The baseline may be a report that was set aside earlier.
            earlier = list(self.folder.glob(f"{glob.escape(self.stem)}.previous*"))
            protected = filter(self._is_protected, (*reports, *earlier))
            # A namesake that is still running may bring its own back.
            namesakes = filter(self._place_of_namesake, earlier)
            mark_outdated(self.folder, self.stem, reason, [*current, *protected, *namesakes])

    def _on_disk(self) -> list[Path]:
        return reports_on_disk(self.folder, self.stem)

    def _is_protected(self, path: Path) -> bool:
        return path in self.inputs or self._belongs_to_sweep(path)

    def _belongs_to_sweep(self, path: Path) -> bool:
        return path.name in SWEEP_FILES and os.path.lexists(self.folder / SWEEP_LEDGER)

    def _refuse_to_overwrite(self, paths: list[Path]) -> None:
        self.inputs.refuse(paths)
        for path in paths:
            if self._belongs_to_sweep(path):
                raise AuditError(
                    f"{path} belongs to a sweep, and a report would overwrite it; "
                    "pass another --out"
                )

    def _place_of_namesake(self, path: Path) -> str | None:
        """Return the place in a report's stamp, if that is another model's."""
        stamp = read_stamp(path)
        return stamp.place if stamp and stamp.place not in ("", self.place) else None

    def _claim_stem(self) -> None:
        """Move aside the reports of another model with this stem, and take back this model's."""
        for path in self._on_disk():
            if place := self._place_of_namesake(path):
                self._move(path, path.with_suffix(f".{place}{path.suffix}"))
        if not self.place:
            return
        for path in reports_on_disk(self.folder, f"{self.stem}.{self.place}"):
            stamp = read_stamp(path)
            if stamp and stamp.place == self.place:
                self._move(path, self.folder / f"{self.stem}{path.suffix}")

    def _move(self, source: Path, target: Path) -> None:
        """Rename a report, unless that would touch a protected file or replace someone else's."""
        if self._is_protected(source) or self._is_protected(target):
            return
        if is_ours(target) or not os.path.lexists(target):
            move_report(source, target)

"""Where a model's reports go, and what must not be lost when they do."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import AuditError, describe
from .render import FORMATS, mark_outdated, outputs, write
from .report import Report


def stem_of(model: Path) -> str:
    """A checkpoint's name without its suffix; `.pth.tar` is one, and the `.5` of `lr0.5` none."""
    name = Path(model.absolute().name.removesuffix(".tar"))
    return name.stem if name.suffix[1:2].isalpha() else name.name


@dataclass(frozen=True)
class Destination:
    """The files `folder/stem.*`. `inputs` are never overwritten or moved."""

    folder: Path
    stem: str
    formats: tuple[str, ...]
    inputs: tuple[Path, ...] = ()

    @property
    def paths(self) -> list[Path]:
        return outputs(self.folder, self.stem, self.formats)

    def check(self) -> None:
        """Refuse before any work is done."""
        if clash := first_shared(self.paths, self.inputs):
            raise AuditError(f"the report would overwrite the input {clash}; pass another --out")

    def write(self, report: Report) -> list[Path]:
        self._make_way(report.provenance.model.place)
        return write(report, self.folder, self.stem, self.formats)

    @contextlib.contextmanager
    def outdating(self) -> Iterator[None]:
        """After an error in the block, an earlier report stays whole but stops looking current."""
        try:
            yield
        except BaseException as error:
            self.outdate(str(error) if isinstance(error, AuditError) else describe(error))
            raise

    def outdate(self, reason: str) -> None:
        if not first_shared(outputs(self.folder, self.stem, FORMATS), self.inputs):
            with contextlib.suppress(AuditError):  # The first error is the one to tell.
                mark_outdated(self.folder, self.stem, reason)

    def _make_way(self, place: str | None) -> None:
        """Keep the report of another checkpoint of the same name, as `stem.<digest>.*`."""
        with contextlib.suppress(AuditError):
            other = Report.load(self.folder / f"{self.stem}.json").provenance.model.place
            if other and other.isalnum() and other != place:
                kept = outputs(self.folder, f"{self.stem}.{other}", (*self.formats, "html", "json"))
                for path, new in zip(
                    outputs(self.folder, self.stem, (*self.formats, "html", "json")),
                    kept,
                    strict=True,
                ):
                    if path.is_file() and not first_shared([path, new], self.inputs):
                        path.replace(new)


def first_shared(paths: Iterable[Path], inputs: Iterable[Path]) -> Path | None:
    """The first of `inputs` that is the same file as one of `paths`, through links too."""
    existing = [path for path in paths if path.exists()]
    shared = (given for given in inputs if given.exists() and any(map(given.samefile, existing)))
    return next(shared, None)

"""A sweep's checkpoints: their order, their names, and whether they have changed."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from os.path import commonpath
from pathlib import Path

from ..destination import stem_of
from ..errors import AuditError
from ..installation import version
from ..job import Job, file_of

_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors", ".bin")
RESERVED = "sweep"


def gather(paths: Iterable[Path]) -> list[Path]:
    """The files named and those in the folders named, once each, with epoch 2 before epoch 10."""
    found: dict[Path, Path] = {}
    for path in paths:
        inside = [p for p in path.iterdir() if p.suffix in _SUFFIXES] if path.is_dir() else [path]
        if not inside:
            raise AuditError(f"{path} holds no checkpoint ({', '.join(_SUFFIXES)})")
        found |= {file.absolute(): file for file in inside}

    def natural(path: Path) -> list[str | int]:
        return [
            int(part) if i % 2 else part
            for i, part in enumerate(re.split(r"(\d+)", str(path).lower()))
        ]

    return sorted(found.values(), key=natural)


def names(paths: Sequence[Path]) -> list[tuple[str, str]]:
    """Each checkpoint's label (its path from the common folder), and a stem that is its alone."""
    root = commonpath([path.absolute().parent for path in paths])
    labels = [path.absolute().relative_to(root) for path in paths]
    counts = Counter(stem_of(path).lower() for path in paths)
    taken, stems = {RESERVED}, []
    for label in labels:
        stem = stem_of(label)
        if counts[stem.lower()] > 1:
            stem = "-".join((*label.parent.parts, stem)) if label.parent.parts else label.name
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        stems.append(stem)
    return [(label.as_posix(), stem) for label, stem in zip(labels, stems, strict=True)]


def shared_digest(job: Job) -> str:
    """All that decides a report besides the checkpoint: settings, data, code and versions."""
    files = job.files[1:]
    for spec in (job.factory, job.data):
        if spec and ":" in spec and not file_of(spec):
            package = PathFinder.find_spec(re.split(r"[.:]", spec)[0])
            files += [Path(package.origin)] if package and package.origin else []
    # Code imports its neighbours, so a change to any of those may change the model.
    folders = [
        (path.parent, "**/*.py" if path.stem == "__init__" else "*.py")
        for path in files
        if path.suffix == ".py"
    ]
    files += sorted({file for folder, pattern in folders for file in folder.glob(pattern)})
    options = (job.data, job.target, job.factory, job.key, job.trust, job.input_shape)
    described = (options, job.settings.model_dump_json(), version("silva-audit"), version("torch"))
    return hashlib.sha256(repr((described, [digest(file) for file in files])).encode()).hexdigest()


def digest(path: Path) -> str | None:
    """A file's SHA-256; for a folder, that of its files' names, sizes and times."""
    try:
        if path.is_dir():
            listing = [(p, p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(path.rglob("*"))]
            return hashlib.sha256(repr(listing).encode()).hexdigest()
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None

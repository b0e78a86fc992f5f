"""What tells apart two model files of one name."""

import hashlib
import os
from pathlib import Path


def relative_path(path: Path, start: Path) -> str:
    """Return the path that leads from `start` to `path`, or else the absolute one."""
    try:
        return os.path.relpath(path, start)
    except ValueError:  # On Windows, no relative path leads to another drive.
        return str(path.absolute())


def place_of(path: Path, out: Path = Path()) -> str:
    """Return a short digest of a model's path, which survives a move of the whole project.

    The path is taken from the nearest folder that holds both the working folder and the output
    folder `out`. So `best.pt` gets two digests from jobs that run in `a/` and `b/` and write to
    `../reports`.
    """
    here, out = Path.cwd(), Path(os.path.realpath(out))
    shared = next((folder for folder in (here, *here.parents) if out.is_relative_to(folder)), None)
    place = relative_path(path, shared) if shared else str(path.absolute())
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:8]

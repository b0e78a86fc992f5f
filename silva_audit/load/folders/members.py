"""The files of a model's folder, and how a fault of one is told."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from ...runtime.quoting import quoted
from ...settings import Limits
from ..files import FileFault, cause_of, check_unpacked
from ..tolerances import BYTES_A_JSON_BYTE


@contextmanager
def member(path: Path) -> Iterator[None]:
    """Word any failure to read one of a folder's files as a fault of the folder."""
    try:
        if not path.is_file():
            raise FileFault("is missing; copy or download the whole folder again")
        yield
    except Exception as error:
        raise FileFault(f"needs {quoted(path.name)}, which {cause_of(error)}") from None


def shard_path(index: Path, name: Any) -> Path:
    """Return the path of a shard that an index names, which must be a file beside the index.

    That file may be a link, as all are in the hub's cache: the index cannot make one.
    """
    # Windows' rules know both kinds of slash, and drives.
    if not isinstance(name, str) or name in ("", "..") or PureWindowsPath(name).name != name:
        raise FileFault(
            f"has an index, {index.name}, that points outside its folder, to {quoted(name)}; "
            "every shard must lie beside it"
        )
    return index.parent / name


def read_json(path: Path, limits: Limits) -> dict[str, Any]:
    """Return the table in one of a folder's JSON files."""
    with member(path):
        check_unpacked(BYTES_A_JSON_BYTE * path.stat().st_size, limits)
        table = json.loads(path.read_bytes())
        if not isinstance(table, dict):
            raise FileFault("is not a JSON object; save the model again")
        return table

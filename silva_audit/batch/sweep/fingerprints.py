"""Short texts that change when a file, a folder, a package or an installed plug-in does."""

import hashlib
import sys
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ...plugins import ENTRY_POINT_GROUP, plugin_versions
from ...runtime.installation import version
from ...runtime.locations import files_of_model

_MOST_HASHED_BYTES = 2**20  # Source and settings are smaller; a larger file is data.
_distributions = cache(metadata.packages_distributions)


def digest(path: Path) -> str | None:
    """Return a file's SHA-256, or for a folder that of its files' names, sizes and times.

    Returns `None` if the path cannot be read.
    """
    try:
        if path.is_dir():
            listing = [(p, p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(path.rglob("*"))]
            return digest_of(listing)
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def checkpoint_digest(path: Path) -> str | None:
    """Return a digest of the content of a model's file or folder, or `None` if it is unreadable."""
    if not path.is_dir():
        return digest(path)
    try:
        return digest_of([(file.name, digest(file)) for file in files_of_model(path)])
    except OSError:
        return None


def digest_of(value: object) -> str:
    """Return the SHA-256 of a value's `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def fingerprint(path: Path) -> str | None:
    """Return a small file's digest, a large one's size and time, or `None` for a missing one."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if status.st_size < _MOST_HASHED_BYTES:
        return digest(path)
    return f"{status.st_size} {status.st_mtime_ns}"


def imported_versions() -> dict[str, str]:
    """Return the version of each distribution that this process has imported a module of."""
    imported = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    versions: dict[str, str] = {}
    for package in sorted(filter(str.isidentifier, imported)):
        versions |= _versions_behind(package)
    return versions


@cache  # An upgrade while the process runs does not change the code that it has imported.
def _versions_behind(package: str) -> dict[str, str]:
    """Return the version of each distribution that provides a top-level package or module."""
    # An editable install may list none of its files, but is named after its package as a rule.
    names = _distributions().get(package, [package])
    return {name: installed for name in filter(None, names) if (installed := version(name))}


def plugin_fingerprints() -> dict[str, str]:
    """Return a digest of the version and the source of each package that declares plug-ins.

    The version alone would miss an edit to a package that is installed editable. No path is part
    of a digest, so that two machines agree on it.
    """
    versions = plugin_versions()
    sources: dict[str, dict[str, object]] = {name: {} for name in versions}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        if entry.dist and entry.dist.name in sources:
            sources[entry.dist.name][entry.value] = _source_digests(entry.module.partition(".")[0])
    return {name: digest_of((versions[name], sorted(sources[name].items()))) for name in versions}


def _source_digests(name: str) -> list[str | None]:
    """Return the digest of each Python file of a top-level package or module, unimported."""
    spec = find_spec(name)
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        return [digest(Path(str(spec.origin)))]
    folders = map(Path, spec.submodule_search_locations)
    return [digest(file) for folder in folders for file in sorted(folder.rglob("*.py"))]

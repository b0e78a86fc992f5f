"""Noticing which of the user's files an audit depends on, so that a change to one is seen."""

import os
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from ...runtime.locations import files_of_model
from ..job import Job
from ..places import relative_path
from .fingerprints import fingerprint

_MOST_OPENED_FILES = 1000  # A data set may open millions; settings are opened first.
_OWN_PACKAGES = ("silva_audit", "silva_audit.cli", "silva_audit.templates", "silva_networks")
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev")
_LIBRARY_PARTS = ("site-packages", "dist-packages", "__pycache__")


class UserFiles:
    """The user's modules in this process, and the first files opened, such as a configuration."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._opened: set[str] = set()
        self._job_files: set[Path] = set()
        self._fingerprints: dict[str, str | None] = {}
        folders = [sysconfig.get_path("stdlib"), *_SYSTEM_FOLDERS]
        for spec in filter(None, map(find_spec, _OWN_PACKAGES)):
            folders += spec.submodule_search_locations or ()
        self._library_folders = tuple(folder + os.sep for folder in folders)

    def watch(self, job: Job) -> None:
        """Note what is read from now on, but for the job's own files: the ledger has those."""
        if self._folder is None:
            sys.addaudithook(self._note_opening)
        self._folder = job.folder
        self._job_files |= {path.resolve() for path in job.files}
        if job.model.is_dir():
            # Otherwise a trainer that deletes an old checkpoint would outdate the later ones.
            saved = (path for path in files_of_model(job.model) if path.suffix != ".py")
            self._job_files |= {path.resolve() for path in saved}

    def fingerprints(self) -> dict[str, str | None]:
        """Return each file's fingerprint as first seen, by its path from the job's folder."""
        if self._folder is None:
            return {}
        for path in {Path(name) for name in (*self._imported(), *self._opened)}:
            name = relative_path(path, self._folder)
            is_new = name not in self._fingerprints
            if is_new and path.is_file() and path.resolve() not in self._job_files:
                self._fingerprints[name] = fingerprint(path)
        return self._fingerprints

    def _imported(self) -> list[str]:
        """Return the files of the user's modules. The script that started the sweep is not one."""
        modules = [m for m in list(sys.modules.values()) if m is not sys.modules["__main__"]]
        # Asking a lazy module for an attribute would import it.
        files = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
        return [file for file in files if isinstance(file, str) and not self._is_library(file)]

    def _note_opening(self, event: str, arguments: tuple[object, ...]) -> None:
        if event != "open" or len(self._opened) >= _MOST_OPENED_FILES:
            return
        name, _, flags = arguments
        reading = isinstance(flags, int) and not flags & (os.O_WRONLY | os.O_RDWR)
        if reading and isinstance(name, str | Path) and not self._is_library(str(name)):
            self._opened.add(str(Path(name).absolute()))

    def _is_library(self, file: str) -> bool:
        return file.startswith(self._library_folders) or any(p in file for p in _LIBRARY_PARTS)

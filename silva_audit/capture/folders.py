"""Which folder a source file is in, as the system at hand compares paths."""

import os
from collections.abc import Iterable
from pathlib import PurePath, PurePosixPath, PureWindowsPath

_INSTALLED = ("site-packages", "dist-packages")


class Folders:
    """Some folders. On Windows, case and the kind of slash make no difference, and drives do."""

    def __init__(self, folders: Iterable[str], system: str = os.name) -> None:
        self._kind = PureWindowsPath if system == "nt" else PurePosixPath
        self._folders = [self._path(folder) for folder in folders]

    def hold(self, file: str) -> bool:
        """Return whether a file is in one of them, other than in a package installed below it."""
        path = self._path(file)
        for folder in self._folders:
            if path.is_relative_to(folder):
                below = path.relative_to(folder).parts
                if not any(part.lower() in _INSTALLED for part in below):
                    return True
        return False

    def _path(self, text: str) -> PurePath:
        # Windows may give either path with the prefix that lifts its limit on their length.
        return self._kind(text.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\"))

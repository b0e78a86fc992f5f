"""Paths as a report may show them: usable from the working folder, and silent about the user."""

import os
import re
from itertools import pairwise
from pathlib import Path, PurePath

_PARENTS_OF_HOMES = ("home", "users")


def shareable_path(typed: str | Path) -> str:
    """Return a path, or a `file.py:function`, for a command that is run from the working folder.

    A relative path keeps its folders. An absolute one is made relative if it lies in the working
    folder, or if both lie in the user's home. Of any other, and of one whose folders name a user,
    only the file's name is left.
    """
    # Unlike `Path.expanduser`, this does not raise for a user who has no home.
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    path, folder = Path(os.path.expanduser(typed)), Path.cwd()  # noqa: PTH111
    if path.is_absolute() and not path.is_relative_to(folder):
        # The working folder is known by its real name, and `$PWD` may lead there through a link.
        path = Path(os.path.realpath(path.parent), path.name)
    shown = seen_from(folder, path, home)
    # Without its "./", a file could be taken for a flag, a command or a bundled data set.
    needs_dot = shown.startswith("-") or str(typed) == f"./{shown}"
    return f"./{shown}" if needs_dot else shown


def seen_from(folder: PurePath, path: PurePath, home: PurePath) -> str:
    """Return what `shareable_path` shows of `path`, with forward slashes. It reads no disk."""
    if path.anchor:
        above = [each for each in folder.parents if each.is_relative_to(home) and home.name]
        for climbed, shared in enumerate([folder, *above]):
            if shared.name and path.is_relative_to(shared):
                path = type(path)(*[".."] * climbed, path.relative_to(shared))
                break
    if path.anchor or _names_a_user(path, home.name):
        return path.name
    return path.as_posix()


def _names_a_user(path: PurePath, user: str) -> bool:
    """Return whether a folder of the path is someone's home, or has the user's name as a word."""
    folders = [name.lower() for name in path.parent.parts]
    if any(parent in _PARENTS_OF_HOMES for parent, _ in pairwise(folders)):
        return True
    word = re.compile(rf"(?<![a-z]){re.escape(user.lower())}(?![a-z])")
    return bool(user) and any(map(word.search, folders))

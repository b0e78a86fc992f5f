"""The errors that users meet."""

import re
from collections.abc import Iterable
from pathlib import Path

_FOLDERS = re.compile(r"(?<![\w.)\]])(?:[A-Z]:)?(?:[/\\][\w.@+-]+)+[/\\]")


class AuditError(Exception):
    """Bad usage or unreadable input. The message names the cause and the cure (exit code 2)."""


class VerdictError(AssertionError):
    """A report's verdict is not "pass"; raised by `Report.raise_for_verdict`."""


def describe(error: BaseException) -> str:
    """Another library's exception as one line, without folders: it may end up in a report."""
    lines = _FOLDERS.sub("", str(error)[:2000]).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def one_line(error: BaseException) -> str:
    """Why a run ended, whatever ended it."""
    if isinstance(error, KeyboardInterrupt):
        return "the run was interrupted"
    return str(error) if isinstance(error, AuditError) else f"unexpected {describe(error)}"


def without_folders(message: str, paths: Iterable[Path]) -> str:
    """A message fit for a report. `paths` are those it may name, whose folders may hold spaces."""
    for path in paths:
        message = message.replace(str(path), path.name) if path.is_absolute() else message
    return _FOLDERS.sub("", message)

"""The errors that users meet."""

import re

_FOLDERS = re.compile(r"(?<![\w.)\]])(?:[A-Z]:)?(?:[/\\][\w.@+-]+)+[/\\]")


class AuditError(Exception):
    """Bad usage or unreadable input. The message names the cause and the cure (exit code 2)."""


class VerdictError(AssertionError):
    """A report's verdict is not "pass"; raised by `Report.raise_for_verdict`."""


def describe(error: BaseException) -> str:
    """Another library's exception as one line, without folders: it may end up in a report."""
    lines = _FOLDERS.sub("", str(error)[:2000]).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__

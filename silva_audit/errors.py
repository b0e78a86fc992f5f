"""The errors that users meet."""


class AuditError(Exception):
    """Bad usage or unreadable input. The message names the cause and the cure (exit code 2)."""


class VerdictError(AssertionError):
    """A report's verdict is not "pass"; raised by `Report.raise_for_verdict`."""


def describe(error: BaseException) -> str:
    """Another library's exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__

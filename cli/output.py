"""What the command prints, and how it ends."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from silva_audit.errors import AuditError, describe

if TYPE_CHECKING:
    from rich.console import Console

    from silva_audit.report import Report
    from silva_audit.sweep import Sweep

_LISTED_CHECKPOINTS = 20


def console() -> "Console":
    """Plain without a terminal or with NO_COLOR; users' text is never read as markup."""
    from rich.console import Console

    plain = bool(os.environ.get("NO_COLOR")) or not sys.stdout.isatty()
    return Console(
        markup=False, highlight=False, emoji=False, color_system=None if plain else "auto"
    )


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


@contextmanager
def guarded() -> Iterator[None]:
    """Turn every error into one line and exit code 2, so that a crash is never 0 or 1."""
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(130) from None
    except (Exception, SystemExit) as error:
        if os.environ.get("SILVA_AUDIT_TRACEBACK"):
            traceback.print_exc()
        unexpected = f"unexpected {describe(error)} (SILVA_AUDIT_TRACEBACK=1 shows where)"
        message = str(error) if isinstance(error, AuditError) else unexpected
        typer.echo(f"Error: {_printable(message)}", err=True)
        raise typer.Exit(2) from None


def show_paths(paths: Sequence[Path]) -> None:
    typer.echo(_printable(f"Wrote {', '.join(map(str, paths))}"))


def show_report(report: "Report", paths: Sequence[Path]) -> None:
    """The summary, and in GitHub Actions the annotations and the job summary too."""
    from silva_audit.render import github_annotations, markdown, print_summary

    print_summary(report, console())
    show_paths(paths)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        typer.echo(github_annotations(report))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        # The verdict must not hang on a file that only decorates the run.
        with suppress(OSError), Path(summary).open("a", encoding="utf-8") as file:
            file.write(markdown(report) + "\n")


def show_sweep(sweep: "Sweep") -> None:
    """A line for each checkpoint, or for the first that did not pass if there are many."""
    entries = sweep.entries
    shown = (
        entries
        if len(entries) <= _LISTED_CHECKPOINTS
        else [e for e in entries if e.verdict != "pass"]
    )
    for entry in shown[:_LISTED_CHECKPOINTS]:
        causes = "; ".join(dict.fromkeys(row.message for row in entry.rows if row.message))
        typer.echo(_printable(f"{entry.verdict.upper():<13}{entry.label}  {causes}".rstrip()))
    verdicts = [entry.verdict for entry in entries]
    counts = ", ".join(
        f"{verdicts.count(verdict)} {verdict}" for verdict in dict.fromkeys(verdicts)
    )
    reused = sum(entry.reused for entry in entries)
    typer.echo(f"{len(entries)} checkpoint(s): {counts}; {reused} already up to date.")
    if any(row.synthetic_inputs for entry in entries for row in entry.rows):
        typer.echo("No data was given, so the inputs are synthetic.")
    show_paths(sweep.summaries)

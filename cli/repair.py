"""`silva-audit repair`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .options import Options, model_path, with_options
from .output import guarded, say, show_paths
from .paper import show_steps_for_several
from .supervisor import abort

if TYPE_CHECKING:
    from silva_audit.runtime.progress import Progress

EPILOG = (
    "Writes MODEL's name with .repaired before its suffix, and the reports, into --out. "
    "Exit codes: 0 it passes and its answers held, 1 it fell short, 2 bad usage or unreadable "
    "input, 3 inconclusive."
)


def _flag(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Repair", show_default=False)


@with_options
def repair(
    model: Annotated[
        Path, typer.Argument(help="As for an audit.", metavar="MODEL", parser=model_path)
    ],
    options: Options,
    max_steps: Annotated[
        int | None, _flag("Steps that a solve may take; the model's own budget by default.", "N")
    ] = None,
    allowed_loss: Annotated[
        float | None, _flag("How much worse the answers may get; 0.01, one point, by default.", "X")
    ] = None,
    rounds: Annotated[
        int | None, _flag("Most rounds of fine-tuning; 3 by default, 0 for settings alone.", "N")
    ] = None,
) -> None:
    """Make a failing model pass, with the same answers: by solver settings, or by fine-tuning."""
    with guarded():
        job = options.job(model)

        from silva_audit.runtime.installation import require_own_core

        require_own_core()

        from silva_audit.batch.destination import Inputs
        from silva_audit.batch.repair import RepairJob
        from silva_audit.engine.repair.request import Request
        from silva_audit.report.document import EXIT_CODES

        def give_up() -> None:
            abort(job.overdue)

        flags: dict[str, Any] = {
            "max_steps": max_steps,
            "allowed_loss": allowed_loss,
            "rounds": rounds,
        }
        request = Request(**{name: value for name, value in flags.items() if value is not None})
        inputs = Inputs((model, *options.own_files))
        run = RepairJob(job, request, options.out, options.format_names, inputs)
        try:
            with _progress() as progress:
                result, paths = run.run(progress, give_up)
        finally:
            if run.checkpoint.exists():
                print("The fine-tuning so far is saved; the same command resumes.", file=sys.stderr)
        say(str(result))
        show_paths(paths)
        show_steps_for_several(options.format_names)
    nothing_failed = result.answers.held and result.training_samples_pass
    is_only_undecided = result.after.verdict == "inconclusive" and nothing_failed
    if not result.succeeded:
        raise typer.Exit(EXIT_CODES["inconclusive" if is_only_undecided else "fail"])


@contextmanager
def _progress() -> Iterator["Progress"]:
    """Yield a function to report progress to: a bar on a terminal, and in a log a line a stage."""
    from silva_audit.runtime.progress import progress_bar

    logged: set[str] = set()
    with progress_bar(after=0) as bar:

        def report(stage: str, done: int, total: int | None) -> None:
            bar(stage, done, total)
            if stage not in logged and not sys.stderr.isatty():
                logged.add(stage)
                print(f"{stage}...", file=sys.stderr, flush=True)

        yield report

"""The commands. `silva-audit MODEL` is short for `silva-audit audit MODEL`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from silva_audit.errors import AuditError

from .options import Formats, Options, Out, split, with_options
from .output import console, guarded, show_paths, show_report, show_sweep

_OWN_FLAGS = ("--version", "--install-completion", "--show-completion")
_EPILOG = (
    "Exit codes: 0 pass, 1 fail, 2 bad usage or unreadable input, 3 inconclusive.\n\n"
    "Other commands: silva-audit explain [RULE], silva-audit render REPORT.json, "
    "silva-audit sweep MODEL..., silva-audit --version, silva-audit --install-completion."
)


class _AuditByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *_OWN_FLAGS):
            args = ["audit", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_AuditByDefault,
    no_args_is_help=True,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from silva_audit.installation import version

        typer.echo(f"silva-audit {version('silva-audit')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Audit an equilibrium model: silva-audit MODEL --data FILE."""


@app.command(epilog=_EPILOG)
@with_options
def audit(
    model: Annotated[
        Path,
        typer.Argument(help='A saved module, a {"model", "inputs"} dict, or weights for --model.'),
    ],
    options: Options,
) -> None:
    """Check that every sample reaches a stable fixed point. The word "audit" may be left out."""
    with guarded():
        from dataclasses import replace

        from silva_audit.destination import Destination, stem_of
        from silva_audit.progress import progress_bar
        from silva_audit.report import EXIT_CODES

        destination = Destination(
            options.out, stem_of(model), options.format_names, (model, *options.own_files)
        )
        with destination.outdating():
            job = options.job(model)
            destination = replace(destination, inputs=(*destination.inputs, *job.files))
            destination.check()
            with progress_bar() as progress:
                report = job.run(progress)
            paths = destination.write(report)
        show_report(report, paths)
    raise typer.Exit(EXIT_CODES[report.verdict])


@app.command()
@with_options
def sweep(
    models: Annotated[list[Path], typer.Argument(help="Checkpoints, or folders of them.")],
    options: Options,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Local processes; up to 4 by default.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(help="A Dask scheduler.", metavar="ADDRESS")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, help="Threads for each audit.")] = 1,
    fresh: Annotated[bool, typer.Option("--fresh", help="Redo what is up to date too.")] = False,
) -> None:
    """Audit the checkpoints of a run, and plot them along it. Resumes where it left off."""
    with guarded():
        from silva_audit.progress import progress_bar
        from silva_audit.sweep import Cluster, Processes, Sweep

        if jobs and scheduler:
            raise AuditError("--jobs and --scheduler exclude each other")
        job = options.job(models[0])
        usual = 1 if job.settings.device not in (None, "cpu") else min(4, os.cpu_count() or 1)
        run = Sweep(models, job, options.out, options.format_names, options.own_files)
        with progress_bar(after=0) as progress:
            executor = (
                Cluster(scheduler, threads) if scheduler else Processes(jobs or usual, threads)
            )
            run.run(executor, progress, fresh)
        show_sweep(run)
    raise typer.Exit(run.exit_code)


@app.command()
def render(
    report: Annotated[Path, typer.Argument(help="A report's JSON file.")],
    out: Out = Path("reports"),
    formats: Formats = None,
) -> None:
    """Make any format from a saved report, without torch or the model. HTML by default."""
    with guarded():
        from silva_audit.destination import Destination
        from silva_audit.report import Report

        destination = Destination(out, report.stem, split(formats) or ("html",), (report,))
        destination.check()
        show_paths(destination.write(Report.load(report)))


def _rule_names(incomplete: str) -> list[str]:
    from silva_audit.rules import RULES

    return [name for name in RULES if name.startswith(incomplete)]


@app.command()
def explain(
    rule: Annotated[
        str | None, typer.Argument(help="A rule's name.", autocompletion=_rule_names)
    ] = None,
) -> None:
    """Say what a rule means, with its formula, usual causes and cures; or list the rules."""
    with guarded():
        from rich.markdown import Markdown

        from silva_audit.rules import RULES
        from silva_audit.settings import rule_name

        if rule is None:
            for each in RULES.values():
                typer.echo(f"{each.name:<26}{each.severity}  {each.summary}")
            return
        try:
            page = RULES[rule_name(rule)].explanation()
        except ValueError as error:
            raise AuditError(str(error)) from None
        console().print(Markdown(page))

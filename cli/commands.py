"""The commands. `silva-audit MODEL` is short for `silva-audit audit MODEL`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from silva_audit.errors import AuditError

from .compare import EPILOG as COMPARE_EPILOG
from .compare import compare
from .options import Options, Out, RenderFormats, model_path, split, with_options
from .output import guarded, say, show_markdown, show_paths, show_report, show_sweep
from .paper import Label, Title, heading_for, show_appendix_steps, show_steps_for_several
from .repair import EPILOG as REPAIR_EPILOG
from .repair import repair
from .supervisor import abort

_MOST_DEFAULT_JOBS = 4  # Each job holds a model and its data in memory.
_OWN_FLAGS = ("--version", "--install-completion", "--show-completion")
_EPILOG = (
    "Exit codes: 0 pass, 1 fail, 2 bad usage or unreadable input, 3 inconclusive.\n\n"
    "Other commands: silva-audit repair MODEL, "
    "silva-audit explain [RULE], silva-audit render REPORT.json, "
    "silva-audit sweep MODEL..., silva-audit compare NAME=REPORTS..., "
    "silva-audit --version, silva-audit --install-completion."
)


class _AuditByDefault(TyperGroup):
    """The group of commands, in which a line that names none means `audit`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the line, with `audit` in front unless it starts with a command."""
        if args:
            means_audit = args[0] not in (*self.commands, *_OWN_FLAGS)
        else:
            # Completion parses leniently, and must still see the other commands.
            means_audit = not ctx.resilient_parsing
        if means_audit:
            args = ["audit", *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        """Return the completions of the first word: the commands, and the audit's flags."""
        flags = self.commands["audit"].shell_complete(ctx, incomplete)
        both = [*super().shell_complete(ctx, incomplete), *flags]
        return list({item.value: item for item in both}.values())


app = typer.Typer(
    cls=_AuditByDefault,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from silva_audit.runtime.installation import version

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
        typer.Argument(
            help="A saved module, weights for --model, a model's folder, or OWNER/NAME on the hub.",
            metavar="MODEL",
            parser=model_path,
        ),
    ],
    options: Options,
    title: Title = None,
    label: Label = None,
) -> None:
    """Check that every sample reaches a stable fixed point. The word "audit" may be left out."""
    with guarded():
        from silva_audit.batch.destination import Destination, Inputs, stem_of
        from silva_audit.batch.places import place_of
        from silva_audit.report.document import EXIT_CODES
        from silva_audit.runtime.progress import progress_bar

        inputs = Inputs((model, *options.own_files))
        destination = Destination(
            options.out, stem_of(model), options.format_names, inputs, place_of(model, options.out)
        )

        def give_up() -> None:
            destination.outdate(job.overdue)
            abort(job.overdue)

        with destination.outdating():
            job = options.job(model)
            heading = heading_for(options.format_names, title, label)
            destination.check()
            with progress_bar() as progress:
                report = job.run(progress, give_up=give_up).with_heading(heading)
            paths = destination.write(report)
        show_report(report, paths)
        show_appendix_steps(report, paths)
    raise typer.Exit(EXIT_CODES[report.verdict])


app.command(epilog=REPAIR_EPILOG)(repair)


@app.command()
@with_options
def sweep(
    models: Annotated[
        list[Path],
        typer.Argument(help="Checkpoints, or folders of them.", metavar="MODEL", parser=model_path),
    ],
    options: Options,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Audits to run at once; up to 4 by default.", metavar="N"),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(help="Run the audits on this Dask cluster.", metavar="ADDRESS")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, help="Threads for each audit.", metavar="N")] = 1,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Audit again even what is up to date.")
    ] = False,
) -> None:
    """Audit the checkpoints of a run, and plot them along it. Resumes where it left off."""
    with guarded():
        from silva_audit.batch.sweep import Cluster, Executor, Processes, Sweep
        from silva_audit.runtime.progress import progress_bar

        run = Sweep(models, options.out, options.format_names, options.own_files)
        with run.outdating(), progress_bar(after=0) as progress:
            if jobs and scheduler:
                raise AuditError("--jobs and --scheduler exclude each other")
            job = options.job(models[0])
            executor: Executor
            if scheduler:
                executor = Cluster(scheduler, threads)
            else:
                executor = Processes(jobs or _default_jobs(job.settings.device), threads)
            run.run(job, executor, progress, fresh)
        show_sweep(run)
        show_steps_for_several(options.format_names)
    raise typer.Exit(run.exit_code)


def _default_jobs(device: str | None) -> int:
    """Return how many local processes a sweep uses: one a core, or one in all on a GPU."""
    if device not in (None, "cpu"):
        return 1
    return min(_MOST_DEFAULT_JOBS, os.cpu_count() or 1)


app.command(epilog=COMPARE_EPILOG)(compare)


@app.command()
def render(
    report: Annotated[Path, typer.Argument(help="A report's JSON file.", metavar="REPORT.json")],
    out: Out = Path("reports"),
    formats: RenderFormats = None,
    title: Title = None,
    label: Label = None,
) -> None:
    """Make any format from a saved report, without torch or the model. HTML by default."""
    with guarded():
        from silva_audit.batch.destination import Destination, Inputs
        from silva_audit.batch.places import place_of
        from silva_audit.render.report import Report

        names = split(formats) or ("html",)
        saved = Report.load(report).with_heading(heading_for(names, title, label))
        saved = saved.read_from(place_of(report, out))
        destination = Destination(out, report.stem, names, Inputs([report]), saved.stamp.place)
        paths = destination.add(saved)
        show_paths(paths)
        show_appendix_steps(saved, paths)


def _rule_names(incomplete: str) -> list[str]:
    from silva_audit.rules.registry import all_rules

    return [name for name in all_rules() if name.startswith(incomplete)]


@app.command()
def explain(
    rule: Annotated[
        str | None, typer.Argument(help="A rule's name.", autocompletion=_rule_names)
    ] = None,
) -> None:
    """Say what a rule means, with its formula, usual causes and cures; or list the rules."""
    with guarded():
        from silva_audit.rules.registry import all_rules, rule_named

        if rule is None:
            for each in all_rules().values():
                say(f"{each.name:<26}{each.severity}  {each.summary}")
            return
        show_markdown(rule_named(rule, all_rules()).explanation())

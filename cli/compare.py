"""`silva-audit compare`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import Out, split
from .output import guarded, say, show_paths
from .paper import Label, Title, show_steps

EPILOG = (
    "Example: silva-audit compare baseline=reports/baseline 'ours=runs/ours-*/reports'\n\n"
    "Writes compare.csv, compare.tex and compare.html into --out. It judges nothing, so the exit "
    "code is 0 whatever the runs' verdicts, and 2 for bad usage or unreadable input."
)


def compare(
    groups: Annotated[
        list[str],
        typer.Argument(
            help="A method's name, and its runs' JSON reports: a folder, a file or a pattern.",
            metavar="NAME=REPORTS",
        ),
    ],
    out: Out = Path("reports"),
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            help="Any of csv,tex,html; all three by default.",
            metavar="LIST",
            rich_help_panel="Output",
            show_default=False,
        ),
    ] = None,
    title: Title = None,
    label: Label = None,
) -> None:
    """Compare methods over seeds, from saved reports: each figure's mean and standard deviation."""
    with guarded():
        from silva_audit.batch.compare.arguments import parse_groups
        from silva_audit.batch.compare.comparison import FORMATS
        from silva_audit.batch.compare.comparison import compare as compare_groups
        from silva_audit.render import log_safe
        from silva_audit.render.heading import Heading

        heading, names = Heading(title, label), split(formats) or tuple(FORMATS)
        comparison = compare_groups(parse_groups(groups))
        paths = comparison.write(out, names, heading)
        say("\n".join(comparison.lines(log_safe)))
        show_paths(paths)
        if "tex" in names:
            steps = [
                rf"Add \usepackage{{booktabs}} and \input{{{(out / 'compare.tex').as_posix()}}}.",
                rf"Refer to it as \ref{{tab:{comparison.label(heading)}}}.",
            ]
            show_steps("To put the table in a paper:", steps)

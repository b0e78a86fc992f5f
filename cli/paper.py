"""The flags of the LaTeX formats, and what the terminal tells an author about their files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .output import say

if TYPE_CHECKING:
    from silva_audit.render.heading import Heading
    from silva_audit.render.report import Report


def _flag(name: str, text: str, metavar: str) -> Any:
    return typer.Option(
        name, help=text, metavar=metavar, rich_help_panel="Output", show_default=False
    )


Title = Annotated[str | None, _flag("--title", "The title in LaTeX, as plain text.", "TEXT")]
Label = Annotated[
    str | None,
    _flag("--label", "Names the LaTeX labels, as in tab:NAME; a unique one by default.", "NAME"),
]


def heading_for(formats: Sequence[str], title: str | None, label: str | None) -> "Heading":
    """Return an appendix's heading. Raises `AuditError` if no format would use what was given."""
    from silva_audit.render.heading import Heading

    heading = Heading(title, label)
    heading.require_latex("tex" in formats, "add tex to --format")
    return heading


def show_appendix_steps(report: "Report", paths: Sequence[Path]) -> None:
    """Print how to put the appendix among `paths` into a paper, and what it still lacks."""
    from silva_audit.render.latex import label_of

    for path in paths:
        if path.suffix != ".tex":
            continue
        name, data = path.with_suffix("").as_posix(), report.provenance.data
        label = label_of(report)
        steps = [
            rf"Add \usepackage{{booktabs,pgfplots}} and \input{{{path.as_posix()}}}.",
            rf"Add {name} to the list in \bibliography{{...}}.",
            rf"Refer to it as \ref{{sec:{label}}}.",
        ]
        if not report.heading.label:
            steps.append("That label changes with the results; --label NAME gives one that stays.")
        known = {"source": data.source, "licence": data.licence, "split": data.split}
        if not data.synthetic and (lacking := [f"--data-{k}" for k in known if not known[k]]):
            steps.append(f"To say more of the data in it, audit with {', '.join(lacking)}.")
        show_steps("To put the appendix in a paper:", steps)


def show_steps_for_several(formats: Sequence[str]) -> None:
    """Print how to put any of several appendices into a paper, if `formats` made some."""
    if "tex" in formats:
        steps = [
            r"Add \usepackage{booktabs,pgfplots}, \input its .tex file, and list its .bib file in "
            r"\bibliography{...}.",
            "For a title and a label: silva-audit render REPORT.json --format tex "
            "--title TEXT --label NAME",
        ]
        show_steps("To put an appendix in a paper:", steps)


def show_steps(purpose: str, steps: Sequence[str]) -> None:
    """Print some steps, indented under their purpose."""
    from silva_audit.render import log_safe

    say("\n  ".join([purpose, *map(log_safe, steps)]))

"""The report as a LaTeX appendix of about one page, worded for a paper's reader."""

from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING

from markupsafe import Markup

from . import appendix
from .bibliography import bibliography, cited
from .outline import Outline
from .pgfplots import axis
from .templating import environment
from .tex_text import escape, typewriter

if TYPE_CHECKING:
    from .report import Report

latex_environment = partial(
    environment,
    escape,
    typewriter,
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="<<",
    variable_end_string=">>",
    comment_start_string="<#",
    comment_end_string="#>",
)
"""Returns the Jinja environment for LaTeX, in which braces are not delimiters."""


def latex(report: "Report") -> str:
    """Return a section to `\\input`. It needs the packages booktabs and pgfplots."""
    outline, label = Outline(report), label_of(report)
    template = latex_environment().get_template("report.tex.j2")
    return template.render(
        outline=outline,
        title=report.heading.title or f"{outline.title} of {outline.name}",
        label=Markup(label),
        keys={key: Markup(entry.key) for key, entry in cited(report, label).items()},
        appendix=appendix,
        axis=axis,
    )


def references(report: "Report") -> str:
    """Return the `.bib` file that goes with the appendix."""
    return bibliography(report, label_of(report))


def label_of(report: "Report") -> str:
    """Return what follows `sec:`, `tab:` and `fig:` in the appendix's labels.

    By default it stays the same when an audit is repeated, and differs if anything else does.
    """
    content = report.to_dict()
    for name in ("created", "seconds", "versions"):
        del content["provenance"][name]
    name = PurePath(report.provenance.model.name).stem
    return report.heading.label_for(f"audit {name}", content)

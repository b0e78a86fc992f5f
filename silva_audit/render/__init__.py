"""From a `Report` to terminal text, HTML, JSON, Markdown, LaTeX and JUnit. Imports no torch."""

from .atomic import write_atomically
from .formats import FORMATS, Format, mark_outdated, outputs, save, write
from .github import github_annotations
from .md import markdown, notebook_html
from .terminal import plain_text, print_summary
from .timeline import timeline_html

__all__ = [
    "FORMATS",
    "Format",
    "github_annotations",
    "mark_outdated",
    "markdown",
    "notebook_html",
    "outputs",
    "plain_text",
    "print_summary",
    "save",
    "timeline_html",
    "write",
    "write_atomically",
]

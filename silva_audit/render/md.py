"""The report as GitHub-flavoured Markdown, and that Markdown in a notebook."""

import re

from ..report.document import ReportData
from .outline import READERS, Outline
from .templating import environment, html_code

_SUMMARY_BYTES = 1_000_000  # GitHub refuses a step's summary above 1 MiB.
# Markup of GitHub and Jekyll; an underscore inside a word is not.
_MARKUP = re.compile(r"[\\`*\[\]{}|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?=[-+= ]|$)")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def markdown(report: ReportData) -> str:
    """Return the report for a pull request, a model card or a job summary.

    Its lists are halved until it is within the size limit of a job summary.
    """
    outline = Outline(report)
    template = environment(_escape, html_code).get_template("report.md.j2")
    most = max(len(outline.checks), len(outline.points), len(report.citations), len(report.loops))
    while True:
        text = template.render(outline=outline, most=most, **READERS)
        if len(text.encode()) <= _SUMMARY_BYTES or not most:
            return text
        most //= 2


def notebook_html(report: ReportData) -> str:
    """Return a few kilobytes of HTML without scripts or styles, in the notebook's own look."""
    from markdown_it import MarkdownIt

    body = MarkdownIt("commonmark").enable("table").render(markdown(report))
    hint = '<p>For the plots: <code>report.save("report.html")</code></p>'
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}{hint}</div>'


def _escape(text: str) -> str:
    """Return Markdown that shows `text` as it is."""
    text = _MARKUP.sub(r"\\\g<0>", text).translate(_ENTITIES)
    # A word joiner after @ keeps a name from notifying someone.
    return _LIST_NUMBER.sub(r"\1\\\2", text).replace("@", "@&#8288;")

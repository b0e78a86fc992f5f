"""Jinja environments in which every value is escaped unless it is marked as `Markup`."""

import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from ..report import wording
from .phrases import capitalised
from .stamp import SIGNATURE

# The sentence's own punctuation is no part of a DOI at its end.
_DOI = re.compile(r"(?:doi:|https://doi\.org/)(10\.\d+/\S*[^\s.,;])")


def asset(name: str) -> str:
    """Return the text of a file in `templates/`."""
    return files("silva_audit.templates").joinpath(name).read_text(encoding="utf-8")


def html_code(escaped: str) -> str:
    """Return an escaped text as code in HTML, which Markdown may hold too."""
    return f"<code>{escaped}</code>"


@cache
def environment(
    escape: Callable[[str], str], code: Callable[[str], str], **syntax: Any
) -> Environment:
    """Return the Jinja environment for one language, such as HTML.

    Beside the filters for numbers, it has `prose` for a message with code between backticks,
    `code` for a value that is all code, `verbatim` for a value inside a code block, and
    `linked(form)` for a text whose DOIs become links in a `form` with `{url}` and `{text}`.

    Args:
        escape: Returns the language's spelling of a plain text.
        code: Returns an escaped text in the language's markup for code.
        syntax: Jinja's delimiters, for a language in which the usual ones mean something.
    """

    def escaped(value: object) -> Markup:
        return value if isinstance(value, Markup) else Markup(escape(wording.clean(value)))

    def prose(message: str) -> Markup:
        pieces = wording.spans(message)
        return Markup("".join(code(escape(s)) if is_code else escape(s) for s, is_code in pieces))

    def linked(value: object, form: str) -> Markup:
        text, end, pieces = wording.clean(value), 0, []
        for doi in _DOI.finditer(text):
            link = form.format(url=f"https://doi.org/{quote(doi[1])}", text=escape(doi[0]))
            pieces += [escape(text[end : doi.start()]), link]
            end = doi.end()
        return Markup("".join([*pieces, escape(text[end:])]))

    jinja = Environment(
        loader=FunctionLoader(asset),
        # `finalize` does the escaping; this makes what a macro returns count as `Markup`.
        autoescape=True,
        finalize=escaped,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **syntax,
    )
    jinja.filters.update(
        prose=prose,
        linked=linked,
        code=lambda value: Markup(code(str(escaped(value)))),
        verbatim=lambda value: Markup(wording.clean(value)),
        number=wording.number,
        capitalised=capitalised,
        counted=wording.count,
        sentence=wording.sentence,
    )
    jinja.globals["signature"] = SIGNATURE
    return jinja

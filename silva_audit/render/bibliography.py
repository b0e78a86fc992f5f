"""BibTeX in and out. An entry is read as text and written afresh, so it cannot carry a command."""

import hashlib
import re
from collections import UserDict
from dataclasses import dataclass, replace
from typing import Any

from ..errors import AuditError, describe
from ..report.document import ReportData
from ..report.wording import clean
from .stamp import SIGNATURE
from .tex_text import escape, plain

_MOST_CHARACTERS = 1_000_000  # Far above what one paper cites, and read in seconds.
_MOST_NAMES = 6  # More authors become "et al".
_VENUES = ("journal", "booktitle", "school", "institution", "publisher", "howpublished")
_LINKS = ("doi", "url")
_DETAILS = ("series", "volume", "number", "pages", "edition", "chapter", "address", "organization")
_FIELDS = ("title", *_VENUES, *_DETAILS, "isbn", "month", "year", "note", *_LINKS)
_PLAIN_LINK = re.compile(r"[A-Za-z0-9./:()-]*")


@dataclass(frozen=True)
class Entry:
    """A cited work, in plain text.

    Attributes:
        key: What `\\cite` calls it.
        kind: Its BibTeX type, such as "article".
        people: For "author" or "editor", a list of (given names, family name).
        fields: The other BibTeX fields, such as "title", by name.
    """

    key: str
    kind: str
    people: dict[str, list[tuple[str, str]]]
    fields: dict[str, str]

    @property
    def text(self) -> str:
        """The reference as one line: authors, title, where it appeared, note and link."""
        fields = self.fields
        people = next(iter(self.people.values()), [])
        names = [" ".join(filter(None, person)) for person in people]
        authors = f"{names[0]} et al" if len(names) > _MOST_NAMES else ", ".join(names)
        venue = next(filter(None, map(fields.get, _VENUES)), "")
        issue = fields.get("volume", "")
        if fields.get("number"):
            issue += f"({fields['number']})"
        source = (f"{venue} {issue}".strip(), fields.get("pages"), fields.get("year"))
        appeared = ", ".join(filter(None, source))
        link = f"doi:{fields['doi']}" if fields.get("doi") else fields.get("url")
        parts = (authors, fields.get("title"), appeared, fields.get("note"), link)
        return ". ".join(part.rstrip(".") for part in parts if part) + "."

    @property
    def bibtex(self) -> str:
        """The entry as BibTeX in ASCII, for any bibliography style."""
        from .bibtex_writer import write_entry

        people = {role: list(map(_latex_name, names)) for role, names in self.people.items()}
        return write_entry(self.key, self.kind, people, _latex_fields(self.fields))


def bibliography(report: ReportData, label: str) -> str:
    """Return the `.bib` file of the LaTeX appendix that has this `label`."""
    texts = [entry.bibtex for entry in cited(report, label).values()]
    return "\n\n".join([f"% {SIGNATURE}: the works that its LaTeX appendix cites", *texts]) + "\n"


def cited(report: ReportData, label: str) -> dict[str, Entry]:
    """Return the entry of each of the report's citations that has one, by the citation's key.

    BibTeX stops at a key that two files hold, so an entry's own key ends in the appendix's `label`.
    What comes before that names the work, in every appendix alike.
    """
    entries = {}
    for work in report.citations:
        for entry in read(work.bibtex)[:1]:
            name = entry.key
            if work.group == "user":  # Two users' files may give one key to two works.
                name += "-" + hashlib.sha256(entry.bibtex.encode()).hexdigest()[:4]
            entries[work.key] = replace(entry, key=f"{name}-{label}")
    return entries


def read(text: str) -> list[Entry]:
    """Return the entries of a `.bib` file's text. Raises `AuditError` if it is not BibTeX."""
    from pybtex.database.input.bibtex import Parser
    from pybtex.exceptions import PybtexError

    if len(text) > _MOST_CHARACTERS:
        raise AuditError(f"bibtex: over {_MOST_CHARACTERS:,} characters; give only what you cite")
    parser = Parser()
    parser.macros = _Macros(parser.macros)
    try:
        return [_as_text(key, entry) for key, entry in parser.parse_string(text).entries.items()]
    except (PybtexError, RecursionError) as error:
        raise AuditError(f"bibtex: not valid BibTeX: {clean(describe(error))}") from None


class _Macros(UserDict[str, str]):
    """`@string` macros with a limit on what they expand to, since each may double the last."""

    expanded = 0

    def __setitem__(self, name: str, value: str) -> None:
        super().__setitem__(name.lower(), value)

    def __getitem__(self, name: str) -> str:
        value = super().__getitem__(name.lower())
        self.expanded += len(value)
        if self.expanded > _MOST_CHARACTERS:
            raise AuditError(f"bibtex: @string expands to over {_MOST_CHARACTERS:,} characters")
        return value


def _as_text(key: str, parsed: Any) -> Entry:
    """Return pybtex's entry as plain text, with only the fields that a reference shows."""

    def text(*words: str) -> str:
        return clean(plain(" ".join(words)))

    people = {
        role: [
            (
                text(*person.first_names, *person.middle_names),
                text(*person.prelast_names, *person.last_names, *person.lineage_names),
            )
            for person in parsed.persons[role]
        ]
        for role in ("author", "editor")
        if parsed.persons.get(role)
    }
    given = {name: parsed.fields[name] for name in _FIELDS if name in parsed.fields}
    fields = {name: clean(v) if name in _LINKS else text(v) for name, v in given.items()}
    kind = parsed.type if parsed.type.isalpha() else "misc"
    return Entry(re.sub(r"[^A-Za-z0-9_:./+-]", "-", key), kind, people, fields)


def _latex_fields(plain_fields: dict[str, str]) -> dict[str, str]:
    """Return the fields as LaTeX that prints them."""
    fields = dict(plain_fields)
    for name in _LINKS:
        # Styles set a link verbatim or not, so one that needs escaping goes into the note.
        if not _PLAIN_LINK.fullmatch(fields.get(name, "")):
            fields["note"] = ". ".join(filter(None, (fields.get("note"), fields.pop(name))))
    values = {name: text if name in _LINKS else _latex(text) for name, text in fields.items()}
    if "title" in values:
        values["title"] = _braced(values["title"])  # Styles then keep its capitals.
    if "pages" in values:
        values["pages"] = values["pages"].replace(r"{{\textendash}}", "--")
    return values


def _latex_name(person: tuple[str, str]) -> tuple[str, str]:
    """Return a person's given and family names as LaTeX that BibTeX splits in the same place."""
    given, family = map(_latex_name_part, person)
    # A name in one part is an organisation's, but for BibTeX's own word for "et al".
    if not given and family != "others":
        family = _braced(family)
    return given, family


def _latex_name_part(part: str) -> str:
    # Braces keep a comma or an "and" inside a name from splitting it.
    if re.search(r",|\band\b", part, re.IGNORECASE):
        return _braced(_latex(part))
    return _latex(part)


def _latex(text: str) -> str:
    return escape(text).replace(r"\allowbreak{}", "")


def _braced(latex: str) -> str:
    return "{" + latex + "}"

"""The file formats: ours, and those that plug-ins add."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import AuditError
from ..plugins import Plugin, register
from .junit import junit
from .latex import latex, references
from .md import markdown
from .page import page
from .schema import report_json
from .stamp import SUFFIX_PATTERN

if TYPE_CHECKING:
    from .report import Report

Renderer = Callable[["Report"], str]


@dataclass(frozen=True)
class Format(Plugin):
    """A kind of file that a report can be saved as, such as `Format("csv", ".csv", to_csv)`.

    Attributes:
        name: What `--format` calls it, in lower case.
        suffix: The end of its files' names, by which `Report.save` chooses it.
        render: Returns the file's text for a report. The text needs no mark of ours.
        companions: Further files that go with it: a function like `render` for each suffix.
    """

    suffix: str
    render: Renderer
    companions: Mapping[str, Renderer] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.+-]*", str(self.name)):
            raise AuditError(f"a format's name must be one word in lower case, not {self.name!r}")
        if self.suffix in self.companions:
            raise AuditError(f"the format {self.name!r} has two files that end in {self.suffix}")
        for suffix, render in self.files.items():
            # With a second dot, `net.x.json` would also be the JSON of a model named `net.x`.
            if not re.fullmatch(SUFFIX_PATTERN, str(suffix)):
                raise AuditError(
                    f"the format {self.name!r} needs a suffix in lower case with one dot, "
                    f"such as '.csv', not {suffix!r}"
                )
            if not callable(render):
                raise AuditError(f"the format {self.name!r} needs a function from report to text")

    @property
    def files(self) -> dict[str, Renderer]:
        """The function that renders each of the format's files, by suffix."""
        return {self.suffix: self.render, **self.companions}


OWN_FORMATS = (
    Format("html", ".html", page),
    Format("json", ".json", report_json),
    Format("md", ".md", markdown),
    Format("tex", ".tex", latex, {".bib": references}),
    Format("junit", ".xml", junit),
)
OWN_SUFFIXES = tuple(suffix for own in OWN_FORMATS for suffix in own.files)


def all_formats(given: Iterable[Plugin] = ()) -> dict[str, Format]:
    """Return every format by name: ours, the installed ones, then those among `given`.

    Raises `AuditError` if two share a name or a suffix, since one would overwrite the other's file.
    """
    formats = register(Format, OWN_FORMATS, given)
    writers: dict[str, str] = {}
    for name, file_format in formats.items():
        for suffix in file_format.files:
            if suffix in writers:
                raise AuditError(
                    f"the formats {writers[suffix]!r} and {name!r} both write {suffix} files; "
                    f"give {name!r} another suffix"
                )
            writers[suffix] = name
    return formats


def formats_named(names: Iterable[str]) -> list[Format]:
    """Return the formats with these names, once each. Raises `AuditError` for an unknown name."""
    formats = all_formats()
    try:
        return [formats[name] for name in dict.fromkeys(names)]
    except KeyError as error:
        raise AuditError(f"unknown format {error}; choose from {', '.join(formats)}") from None

"""Writing a report's files.

All of a report's files are written beside their targets before any is replaced, so a full disk or a
kill leaves each earlier file whole. A kill can leave a `.silva-audit-*.tmp` file behind. When
earlier reports are set aside, a JUnit file becomes `NAME.previous.xml.txt`, so that CI does not
collect it. A file that silva-audit did not write, such as a paper's own `.bib`, is never moved or
overwritten.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import AuditError, describe
from ..plugins import Plugin
from .atomic import write_atomically
from .formats import OWN_SUFFIXES, Format, Renderer, all_formats, formats_named
from .stamp import is_ours, stamp_lists, stamped

if TYPE_CHECKING:
    from .report import Report


class FormatError(AuditError):
    """A format's function failed. The files of the other formats, `written`, are on disk."""

    written: tuple[Path, ...] = ()


def save(report: "Report", path: Path, given: Iterable[Plugin] = ()) -> None:
    """Write the format that the suffix of `path` names, which may be one of those `given`."""
    by_suffix = {file_format.suffix: file_format for file_format in all_formats(given).values()}
    if path.suffix.lower() not in by_suffix:
        raise AuditError(f"cannot tell the format of {path}; end it in {', '.join(by_suffix)}")
    _write(report, {path: by_suffix[path.suffix.lower()]})


def write(report: "Report", folder: Path, stem: str, formats: Iterable[str]) -> list[Path]:
    """Write `folder/stem.suffix` in each named format, and return the paths.

    No file is replaced until all are on disk. If a format's function fails, the other formats are
    still written, so that the audit is not lost, and then `FormatError` is raised.
    """
    targets = {folder / f"{stem}{each.suffix}": each for each in formats_named(formats)}
    return _write(report, targets)


def outputs(folder: Path, stem: str, formats: Iterable[str]) -> list[Path]:
    """Return the paths that `write` would write."""
    return [folder / f"{stem}{suffix}" for each in formats_named(formats) for suffix in each.files]


def _write(report: "Report", targets: Mapping[Path, Format]) -> list[Path]:
    texts: dict[Path, str] = {}
    failures: list[FormatError] = []
    for path, file_format in targets.items():
        try:
            texts |= _texts(report, path, file_format)
        except FormatError as error:
            failures.append(error)
    stamp = report.stamp
    own = {p: stamped(text, stamp) for p, text in texts.items() if p.suffix.lower() in OWN_SUFFIXES}
    added = {path: text for path, text in texts.items() if path not in own}
    # The stamps are renamed into place first, so that a kill leaves no report without one.
    write_atomically(stamp_lists(added, stamp) | own | added)
    if failures:
        failures[0].written = tuple(texts)
        raise failures[0]
    return list(texts)


def _texts(report: "Report", path: Path, file_format: Format) -> dict[Path, str]:
    """Return the text of the format's file at `path` and of its companions, by their paths."""
    renderers = {path: file_format.render}
    for suffix, render in file_format.companions.items():
        # Nobody asked for this path by name, and it may be the paper's own bibliography.
        companion = path.with_suffix(suffix)
        if os.path.lexists(companion) and not is_ours(companion):
            raise AuditError(f"{companion} is not from silva-audit; move it or write elsewhere")
        renderers[companion] = render
    return {file: _text(report, render, file_format.name) for file, render in renderers.items()}


def _text(report: "Report", render: Renderer, name: str) -> str:
    try:
        text: object = render(report)
    except AuditError as error:
        raise FormatError(f"the format {name!r} was not written: {error}") from error
    except (Exception, SystemExit) as error:
        raise FormatError(f"the format {name!r} was not written: {describe(error)}") from error
    if not isinstance(text, str):
        raise FormatError(
            f"the format {name!r} was not written: its function returned "
            f"{type(text).__name__}, not text"
        )
    return text

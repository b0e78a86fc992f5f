"""The `Report` that users hold: an audit's data, with the methods that render it."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import VerdictError
from ..plugins import Plugin
from ..report.document import ReportData
from .files import save
from .formats import Format
from .heading import Heading
from .md import notebook_html
from .stamp import Stamp, stamp_of
from .terminal import plain_text


class Report(ReportData):
    """The result of an audit: its verdict, findings and numbers, and the means to save them."""

    _formats: tuple[Format, ...] = ()
    _heading: Heading = Heading()
    _json_place: str = ""

    @property
    def stamp(self) -> Stamp:
        """What marks its files as this model's. A model without a file is known by the JSON's."""
        stamp = stamp_of(self)
        return stamp if stamp.place else Stamp(self._json_place, self._json_place)

    def read_from(self, place: str) -> "Report":
        """Return a copy that knows the digest of its JSON file's path."""
        copy = self.model_copy()
        copy._json_place = place
        return copy

    @property
    def heading(self) -> Heading:
        """The title and the label that were chosen for the LaTeX appendix."""
        return self._heading

    def with_heading(self, heading: Heading) -> "Report":
        """Return a copy whose LaTeX appendix has this title and label. No JSON holds them."""
        copy = self.model_copy()
        copy._heading = heading
        return copy

    def with_plugins(self, plugins: Sequence[Plugin]) -> "Report":
        """Return a copy whose `save` also knows the formats among `plugins`.

        They are not part of the report's data, so a report that is loaded from JSON lacks them.
        """
        copy = self.model_copy()
        copy._formats += tuple(plugin for plugin in plugins if isinstance(plugin, Format))
        return copy

    def save(self, path: str | Path, *, title: str | None = None, label: str | None = None) -> None:
        """Write the format that the suffix names: .html, .json, .md, .tex, .xml, or a plug-in's.

        A .tex file is an appendix of about one page. `\\input` it in a paper that loads booktabs
        and pgfplots, and add the .bib file that is written beside it to `\\bibliography`.

        Args:
            path: The file to write.
            title: The appendix's title, as plain text. By default it names the model.
            label: Gives the appendix the labels `sec:LABEL`, `tab:LABEL` and `fig:LABEL`. The
                default holds a digest of the results, so it differs from every other appendix's.
        """
        heading = Heading(title, label)
        heading.require_latex(Path(path).suffix.lower() == ".tex", "save a .tex file")
        save(self.with_heading(heading) if heading.is_set else self, Path(path), self._formats)

    def raise_for_verdict(self) -> None:
        """Raise `VerdictError`, an `AssertionError`, unless the verdict is "pass"."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise VerdictError(str(self))

    def __str__(self) -> str:
        return plain_text(self)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {self.provenance.model.name}, {len(self.points)} point(s)>"

    def _repr_html_(self) -> str:
        return notebook_html(self)

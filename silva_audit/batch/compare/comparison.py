"""`compare`, and the `Comparison` that it returns."""

import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from markupsafe import Markup

from ...errors import AuditError
from ...render.atomic import write_atomically
from ...render.heading import Heading
from ...render.latex import latex_environment
from ...render.page import offline_page
from ...render.spreadsheet import csv_text
from ...render.stamp import Stamp, read_stamp
from ...report.document import ReportData
from ...report.wording import clean, count
from ..lock import locked
from .caveats import caveats
from .layout import Layout
from .plots import plots
from .runs import run_of
from .sources import Finder, Source
from .table import Groups, records, rows_of

if TYPE_CHECKING:
    import pandas as pd

_STEM = "compare"
_CSV_START = b"group,point,runs,"


def compare(groups: Mapping[str, Source | Iterable[Source]]) -> "Comparison":
    """Return the mean and standard deviation of each group's figures, over its runs.

    It reads only saved reports, and does not import torch. Raises `AuditError` if a group has no
    report, or if a report cannot be read.

    Args:
        groups: Each method's runs, by its name: a `Report`, a report's JSON file, a folder of
            them, a pattern such as `"runs/*/reports"`, or a list of any of those.
    """
    if not isinstance(groups, Mapping) or not groups:
        raise AuditError('give each group\'s reports by its name, as in {"ours": "reports/ours"}')
    runs, losses, left_out = {}, [], []
    for key, given in groups.items():
        name = clean(key)
        if not name or name in runs:
            raise AuditError("each group needs a name of its own, as in baseline=reports/baseline")
        # A report can be iterated over too, by its fields.
        is_one = isinstance(given, str | ReportData) or not isinstance(given, Iterable)
        finder = Finder(name)
        reports = finder.reports([given] if is_one else given)  # type: ignore[arg-type,list-item]
        runs[name] = [run_of(report, path) for path, report in reports]
        remarks = [f"Left out of {name}: {remark}" for remark in finder.remarks()]
        if not runs[name]:
            raise AuditError(" ".join([f"the group {name!r} has no report's JSON.", *remarks]))
        left_out += remarks
        if finder.unaudited:
            lost = count(len(finder.unaudited), "checkpoint")
            losses.append(f"Not counted in {name}: {lost} whose last audit left no report.")
    return Comparison(runs, losses, left_out)


class Comparison:
    """Some methods' figures over their runs, and the means to save them.

    Attributes:
        caveats: Sentences on what limits the comparison, such as different data or settings.
            Every format has them.
        left_out: Sentences on the files that were passed over, such as outdated reports.
    """

    def __init__(self, groups: Groups, losses: Sequence[str], left_out: Sequence[str]) -> None:
        self._groups = groups
        self._rows = rows_of(groups)
        self._layout = Layout(self._rows)
        self.caveats = [*caveats(groups, self._rows), *losses]
        self.left_out = list(left_out)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each group and point, with the columns of the CSV. NaN is a missing figure."""
        import pandas as pd

        table = pd.DataFrame(records(self._rows, self.caveats))
        return table.astype({name: float for name in table if str(name).endswith(("_mean", "_sd"))})

    def save(self, path: str | Path, *, title: str | None = None, label: str | None = None) -> None:
        """Write the format that the suffix names: .csv, .tex or .html.

        Args:
            path: The file to write. A .tex file is a table to `\\input`, which needs booktabs.
            title: The page's title and the start of the table's caption, as plain text.
            label: Gives the table the label `tab:LABEL`.
        """
        path = Path(path)
        name = path.suffix.lower().removeprefix(".")
        if name not in FORMATS:
            raise AuditError(f"cannot tell the format of {path}; end it in .csv, .tex or .html")
        write_atomically({path: FORMATS[name](self, Heading(title, label))})

    def write(self, folder: Path, formats: Iterable[str], heading: Heading) -> list[Path]:
        """Write `folder/compare.*` and return the paths. Only an earlier comparison is replaced."""
        texts = {}
        for name in formats:
            if name not in FORMATS:
                raise AuditError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
            path = folder / f"{_STEM}.{name}"
            if os.path.lexists(path) and not _is_a_comparison(path):
                raise AuditError(
                    f"{path} is not an earlier comparison; move it or pass another --out"
                )
            texts[path] = FORMATS[name](self, heading)
        with locked(folder):
            write_atomically(texts)
        return list(texts)

    def label(self, heading: Heading) -> str:
        """Return what follows `tab:` in the table's label. More runs of the same kind keep it."""
        firsts = {name: runs[0] for name, runs in self._groups.items()}
        content = [
            (name, run.provenance.data.inputs_digest, run.metric, run.settings, list(run.points))
            for name, run in firsts.items()
        ]
        return heading.label_for(_STEM, content)

    def lines(self, printable: Callable[[str], str] = clean) -> Iterator[str]:
        """Yield the table and its notes as lines of text, with users' text made `printable`."""
        layout = self._layout
        table = [["Group", "Point", "Runs", *layout.headings]]
        for line in layout.lines:
            cells = (f"{c.text} ({c.remark})" if c.remark else c.text for c in line.cells)
            table.append([line.group, line.point, ", ".join(line.tally), *cells])
        table = [list(map(printable, row)) for row in table]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for row in table:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
        yield printable(layout.legend)
        yield from (printable(f"Note: {caveat}") for caveat in self.caveats)
        yield from map(printable, self.left_out)

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _csv(self, _: Heading) -> str:
        table = records(self._rows, self.caveats)
        return csv_text(table[0], (record.values() for record in table))

    def _latex(self, heading: Heading) -> str:
        template = latex_environment().get_template("compare.tex.j2")
        return template.render(
            title=heading.title or "Comparison of methods",
            label=Markup(self.label(heading)),
            wrap=textwrap.wrap,
            layout=self._layout,
            caveats=self.caveats,
        )

    def _page(self, heading: Heading) -> str:
        charts = plots(self._rows)
        return offline_page(
            "compare.html.j2",
            [*charts.over_runs, *charts.over_samples],
            title=heading.title or "Comparison of methods",
            groups=self._groups,
            layout=self._layout,
            caveats=self.caveats,
            left_out=self.left_out,
            plots=charts,
        )


FORMATS = {"csv": Comparison._csv, "tex": Comparison._latex, "html": Comparison._page}


def _is_a_comparison(path: Path) -> bool:
    """Return whether we wrote the file as a comparison, and not as a model's report."""
    if path.suffix != ".csv":
        return read_stamp(path) == Stamp() and read_stamp(path.with_suffix(".json")) is None
    try:
        with path.open("rb") as stream:
            return stream.read(len(_CSV_START)) == _CSV_START
    except OSError:
        return False

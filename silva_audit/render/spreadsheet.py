"""CSV in which users' text stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable

from ..report.wording import clean

# Where a cell starts with a sign that makes a spreadsheet run it.
_FORMULA_START = re.compile(r"""(?:^|(?<=;))(?=[ "]*[=+@-])""")


def csv_text(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Return the rows as CSV, under the header. `None` is an empty cell."""
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_inert, row) for row in rows)
    return table.getvalue()


def _inert(cell: object) -> object:
    """Return the cell with an apostrophe before what a spreadsheet would run as a formula.

    A spreadsheet that splits at semicolons starts a cell after each of those too.
    """
    return _FORMULA_START.sub("'", clean(cell)) if isinstance(cell, str) else cell

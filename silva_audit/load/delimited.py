"""CSV and TSV as people save them: CleverCSV finds the dialect, and pandas reads the cells.

Cells may be quoted, and separated by commas, semicolons, tabs, bars or spaces. Numbers may have
decimal commas or grouped thousands, or be `True` or `False`. The text may be UTF-8, UTF-16 or a
Windows code page. A title above the header, no header, empty rows and the index column of pandas or
R are all understood.

An empty, non-numeric or infinite cell is reported by row and column. Two cases are refused as
ambiguous: numbers such as `1,200` where none in the first 200 rows shows what the mark means, and a
table of whole numbers whose first row is `0,1,2,...`.
"""

import csv
from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import pandas as pd
from clevercsv import Sniffer
from clevercsv.encoding import get_encoding

from ..errors import describe
from ..runtime.binding import is_label
from ..settings import Limits
from .cells import decimal_mark, is_number
from .files import FileFault, check_unpacked
from .tables import Table, check_columns
from .tolerances import (
    BYTES_A_CSV_BYTE,
    CELLS_A_BYTE,
    FREE_CELLS,
    HEAD_CHARACTERS,
    HEAD_ROWS,
    SNIFFED_CHARACTERS,
    SNIFFED_LINES,
)

_MISSING = frozenset(["na", "nan", "n/a", "#n/a", "null", "none", "?", "-", "inf", "-inf"])
_NO_NUMBERS = "holds no row of numbers; pass a table with one sample a row"
_UNKNOWN = (
    "is not a table or any other kind of data read here; pass .pt, .npy, .npz, safetensors, "
    "CSV, TSV, Parquet, a folder of images or FILE.py:FUNCTION"
)

Row = list[str]


def read_delimited(path: Path, limits: Limits) -> Table:
    """Return the cells of a text table, with its column names and decimal mark."""
    size = path.stat().st_size
    check_unpacked(BYTES_A_CSV_BYTE * size, limits)
    encoding = get_encoding(path)
    if encoding is None:
        raise FileFault(_UNKNOWN)
    delimiter, rows = _first_rows(path, encoding)
    header, start = _header(rows)
    width = max(map(len, [header, *rows[start:]]))
    mark = decimal_mark(dict.fromkeys(chain.from_iterable(rows[start:])), delimiter)
    # pandas pads every row to the widest, so one long row would multiply the short ones.
    too_many = (CELLS_A_BYTE * size + FREE_CELLS) // width
    try:
        frame = pd.read_csv(
            path,
            encoding=encoding,
            encoding_errors="replace",
            compression=None,
            sep=r"\s+" if delimiter == " " else delimiter,
            skipinitialspace=True,
            skiprows=start,
            nrows=too_many,
            skip_blank_lines=False,
            header=None,
            names=range(width),
            decimal=mark or ".",
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
            float_precision="round_trip",
        )
    except pd.errors.ParserError as error:
        cause = describe(error).rpartition("error: ")[2]
        raise FileFault(f"has a broken row ({cause}); give every row the same cells") from None
    if len(frame) == too_many:
        raise FileFault(f"has mostly rows far shorter than its {width:,} columns; remove them")
    frame.index = pd.RangeIndex(start + 1, start + 1 + len(frame))
    if header and header[0] and _has_row_names(rows[start:], len(header)):
        header = ["", *header]
    names = [*header, *("" for _ in range(len(header), width))]
    notes = [f"column names taken from row {start}"] if header and is_number(header[-1]) else []
    return Table(frame, names, mark, notes)


def _first_rows(path: Path, encoding: str) -> tuple[str, list[Row]]:
    """Return the delimiter, and enough rows to find the header and the decimal mark."""
    with path.open(encoding=encoding, errors="replace") as file:
        head = file.read(HEAD_CHARACTERS)
    if "\0" in head:
        raise FileFault(_UNKNOWN)
    lines = head.split("\n", HEAD_ROWS)
    if len(lines) > HEAD_ROWS or len(head) == HEAD_CHARACTERS:
        lines.pop()  # The rest of the file, or a line that was cut short.
    delimiter = _delimiter(lines)
    ends = " \t" if delimiter == " " else ""
    source = (f"{line.strip(ends)}\n" for line in lines)
    try:
        rows = list(csv.reader(source, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        raise FileFault(_UNKNOWN) from None
    check_columns(max(map(len, rows)))
    return delimiter, [[cell.strip() for cell in row] for row in rows]


def _delimiter(lines: list[str]) -> str:
    """Return the delimiter, as judged on the last lines at hand, below any title."""
    body = [line for line in lines if any(map(str.isdigit, line))]
    if not body:
        raise FileFault(_NO_NUMBERS)
    later = body[len(body) // 2 :][-SNIFFED_LINES:]
    last = [" ".join(filter(None, line.split(" "))) for line in later]
    longest = max(last, key=len)
    sample = "\n".join(last) if len(longest) <= SNIFFED_CHARACTERS else longest[:SNIFFED_CHARACTERS]
    dialect = Sniffer().sniff(sample, delimiters=list(",;\t| "))
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _extent(row: Row) -> int:
    """Return the number of cells up to the last one that is filled."""
    return max((at + 1 for at, cell in enumerate(row) if cell), default=0)


def _filled_width(rows: list[Row]) -> int:
    """Return the usual width of the later rows."""
    extents = list(filter(None, map(_extent, rows)))
    return Counter(extents[len(extents) // 2 :]).most_common(1)[0][0] if extents else 0


def _has_row_names(rows: list[Row], named: int) -> bool:
    """Return whether each row starts with a name or number that has no cell in the header.

    R writes tables so. `named` is the number of cells in the header.
    """
    firsts = [row[0] for row in rows if any(row)]
    counting = firsts == [str(n + 1) for n in range(len(firsts))]
    return _filled_width(rows) == named + 1 and (counting or not any(map(is_number, firsts)))


def _header(rows: list[Row]) -> tuple[Row, int]:
    """Return the column names, if there are any, and the number of rows above the data.

    Only a title or a header is ever skipped. A doubtful row counts as data, so that a bad cell
    in it is reported.
    """
    width = _filled_width(rows)
    header: Row = []
    start = 0
    for at, row in enumerate(rows):
        cells = [cell for cell in row if cell]
        if not cells:
            continue
        numeric = sum(map(is_number, cells))
        missing = all(cell.lower() in _MISSING for cell in cells)
        if not header and _is_numbered(cells, width, islice(rows, at + 1, None)):
            return row[: _extent(row)], at + 1
        named = numeric == 0 or (not header and any(map(is_label, cells)))
        # Of two such rows the first was a title, if it is narrower or stands apart.
        better = len(cells) > sum(map(bool, header)) or at > start
        if named and better and not missing and len(cells) >= max(width - 1, min(width, 2)):
            header, start = row[: _extent(row)], at + 1
            header[0] = header[0].lstrip("# ")
            if row[0] == "#" and len(header) > width:  # NumPy's comment mark, in a cell of its own.
                header = header[1:]
        elif header or missing or is_number(cells[0]) or 2 * numeric >= width:
            return header, start if header else at
    raise FileFault(_NO_NUMBERS)


def _is_numbered(cells: Row, width: int, below: Iterable[Row]) -> bool:
    """Return whether these are the names 0, 1, 2, ... that pandas gives to unnamed columns."""
    counting = len(cells) >= max(2, width - 1) and cells == [str(n) for n in range(len(cells))]
    if counting and len(cells) == width and all(c.isdigit() for row in below for c in row if c):
        raise FileFault(
            f"starts with the row 0 to {width - 1}, which may be a sample or pandas' column "
            "names; put a header of words in the first row"
        )
    return counting

"""Numbers and users' text as every format prints them."""

import math
import re
from collections.abc import Iterable, Sequence

# Control characters, overrides of the writing direction, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_CODE = re.compile(r"`([^`]+)`")


def clean(value: object, most: int = 4000) -> str:
    """Return one printable line of at most `most` characters, with control characters escaped."""
    line = " ".join(str(value).split())
    line = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], line)
    return line if len(line) <= most else line[: most - 3] + "..."


def spans(prose: str) -> list[tuple[str, bool]]:
    """Return the pieces of a message, each with whether it stood between backticks."""
    return [(piece, bool(k % 2)) for k, piece in enumerate(_CODE.split(clean(prose)))]


def number(value: float | None, limit: float | None = None, digits: int | None = None) -> str:
    """Return a figure for a reader, with more digits where rounding would reach or cross `limit`.

    It has `digits` significant digits: by default three, or four near 1, where radii lie.
    """
    if value is None or not math.isfinite(value):
        return "n/a"
    if digits is None:
        digits = 4 if 0.5 < value < 2 else 3
    while limit is not None and abs(value - limit) > 0 and digits < 17:
        if (float(f"{value:.{digits}g}") - limit) * (value - limit) > 0:
            break
        digits += 1
    if value == 0 or 1e-2 <= abs(value) < 1e5:
        return f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):.{digits}g}e{int(exponent)}"


def estimate(value: float | None, error: float | None, limit: float | None = None) -> str:
    """Return a value and its error bar, if it has one."""
    text = number(value, limit, digits=4)
    if value is None or error is None or not math.isfinite(value + error):
        return text
    if (
        "e" not in text
        and len(padded := f"{value:#.4g}".rstrip(".")) > len(text)
        and abs(value) < 1e3
    ):
        text = padded
    return f"{text} ± {number(error, digits=2)}"


def percent(share: float | None) -> str:
    """Return a share as in "95.3%". Only 0 and 1 themselves read as "0%" and "100%"."""
    if share is None or math.isnan(share):
        return "n/a"
    return f"{100 * share:.2g}%" if share < 0.1 else f"{number(100 * share, 100, digits=3)}%"


def metric_text(name: str | None, value: float | None) -> str:
    """Return a value of the metric called `name`. An accuracy is a percentage."""
    if value is None or not math.isfinite(value):
        return "not finite"
    return percent(value) if name == "accuracy" and 0 <= value <= 1 else number(value, digits=4)


def metric_change(name: str | None, before: float | None, after: float | None) -> str:
    """Return a phrase such as "accuracy goes from 95% to 90%" or "mse stays at 0.25"."""
    old, new = metric_text(name, before), metric_text(name, after)
    change = f"stays at {old}" if old == new else f"goes from {old} to {new}"
    return f"{name or 'metric'} {change}"


def count(n: int, noun: str) -> str:
    """Return a phrase such as "1 sample" and "2,048 samples"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def shape(sizes: Sequence[int]) -> str:
    """Return a shape as in "(128, 64)"."""
    return f"({', '.join(map(str, sizes))})"


def listed(items: Iterable[object], most: int = 8) -> str:
    """Return the first distinct items, and how many more there are."""
    names = list(dict.fromkeys(map(str, items)))
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def sentence(text: str) -> str:
    """Return `text` with a full stop, unless it is empty or has one."""
    text = text.strip()
    return text if not text or text[-1] in ".!?" else text + "."

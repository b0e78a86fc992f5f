"""Small turns of phrase that the formats share."""

import re
from collections.abc import Sequence


def capitalised(text: str) -> str:
    """Return `text` with a capital first letter, and the rest as it is."""
    return text[:1].upper() + text[1:]


def named(kind: str, path: str) -> str:
    """Return a module path for a sentence. One of digits alone gets its kind, as in "point 0"."""
    return f"{kind} {path}" if re.fullmatch(r"[\d.]+", path) else path


def joined(parts: Sequence[str]) -> str:
    """Return the parts as in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))

"""Reads `--arg NAME=VALUE`.

A value is a Python literal, such as `24`, `1e-4`, `None`, `(8, 8)` or `"10"`, or else text. `true`,
`false`, `none` and `null` may be written in any case. If a name is given twice, the last wins.
"""

import ast
from collections.abc import Iterable
from typing import Any

from ..errors import AuditError
from ..runtime.quoting import quoted

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_arguments(typed: Iterable[str]) -> dict[str, Any]:
    """Return the keywords that the values of `--arg` stand for. No code in a value runs."""
    keywords = {}
    for argument in typed:
        name, equals, value = argument.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name.isidentifier():
            raise AuditError(f"--arg takes NAME=VALUE, such as steps=24, not {quoted(argument)}")
        keywords[name] = _value(value.strip())
    return keywords


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text

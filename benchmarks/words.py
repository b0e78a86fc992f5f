"""The words on a benchmark's command line, which narrow its run down."""

import sys
from collections.abc import Sequence


def picked(words: Sequence[str]) -> list[str]:
    """Those of the words that are on the command line, or all of them if none is."""
    return [word for word in words if word in sys.argv[1:]] or list(words)

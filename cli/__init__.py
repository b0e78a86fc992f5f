"""The `silva-audit` command: flags in, exit code out. Nothing here imports torch until it must."""

import io
import sys

from .commands import app

__all__ = ["app", "main"]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="silva-audit")

"""The `silva-audit` command: flags in, exit code out. Nothing here imports torch until it must."""

from .commands import app

__all__ = ["app", "main"]


def main() -> None:
    app(prog_name="silva-audit")

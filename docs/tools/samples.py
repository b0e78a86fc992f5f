"""Running the samples of a page of the manual, in the working folder.

A page's fenced blocks run in order:

- A block whose first line is a comment with a file's name, as in `# net.py`, is saved as that file.
- `python` blocks share one namespace, and the `test_` functions that they define are called.
- `toml` blocks that hold `[tool.silva-audit` must be valid settings.
- In `sh` blocks each line must end with exit code 0, or with N if it has the comment
  `# exit code N`. Lines that set up or test the project are skipped: see `SKIPPED`.
- A block right after a line `<!-- not run: why -->` is skipped, though Python must still parse.
- A block right after a line `<!-- output -->` shows what the last command printed, and one after
  `<!-- output: N lines -->` shows the start of that.
"""

import re
import runpy
import shlex
import sys
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from markdown_it import MarkdownIt
from markdown_it.token import Token

from silva_audit import Settings
from tests.cli.running import run

from . import ROOT

SKIPPED = ("make", "pip", "source")


class Output(NamedTuple):
    """A block that shows a command's output, and what the command printed this time."""

    block: Token
    printed: str


def tokens(page: Path) -> list[Token]:
    """Return a page as Markdown tokens."""
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def run_script(path: str | Path, *arguments: str) -> None:
    """Run a script as `python` would, but without the cost of importing torch again."""
    with (
        patch.object(sys, "argv", [str(path), *arguments]),
        patch.object(sys, "path", [str(Path(path).absolute().parent), *sys.path]),
    ):
        runpy.run_path(str(path), run_name="__main__")


def make_demo(folder: Path) -> None:
    """Train the models that `make demo` leaves in build/demo/."""
    run_script(ROOT / "examples" / "demo.py", str(folder))


def run_line(line: str) -> str:
    """Return what one line of a shell block printed, after checking its exit code."""
    program, *words = shlex.split(line, comments=True)
    if program in SKIPPED:
        return ""
    if program == "python":
        run_script(*words)
        return ""
    assert program == "silva-audit", f"cannot run {line}"
    expanded = [path for word in words for path in sorted(glob(word)) or [word]]  # noqa: PTH207
    result = run(*expanded)
    expected = re.search(r"#.*exit code (\d+)", line)
    assert result.code == (int(expected[1]) if expected else 0), (line, result.out, result.err)
    return result.out


def run_block(block: Token, namespace: dict[str, Any]) -> str:
    """Run one block, and return what its last command printed if it is a shell block."""
    text, printed = block.content, ""
    if block.info == "toml" and "[tool.silva-audit" in text:
        Path("sample.toml").write_text(text, encoding="utf-8")
        Settings.read("sample.toml")
    if name := re.match(r"# ([\w-]+\.\w+)\n", text):
        Path(name[1]).write_text(text, encoding="utf-8")
    elif block.info == "python":
        exec(text, namespace)
        for test in re.findall(r"^def (test_\w+)\(\)", text, re.MULTILINE):
            namespace[test]()
    elif block.info == "sh":
        for line in text.replace("\\\n", " ").splitlines():
            printed = run_line(line)
    return printed


def run_page(page: Path) -> list[Output]:
    """Run a page's samples, and return its blocks of output with what they should show."""
    namespace, blocks = {"__name__": "__main__"}, tokens(page)
    outputs, printed = [], ""
    try:
        for before, block in zip([None, *blocks], blocks, strict=False):
            if block.type != "fence":
                continue
            comment = before.content if before else ""
            if shown := re.match(r"<!-- output(?:: (\d+) lines)? -->", comment):
                lines = printed.splitlines()[: int(shown[1]) if shown[1] else None]
                outputs.append(Output(block, "".join(f"{line.rstrip()}\n" for line in lines)))
            elif not comment.startswith("<!-- not run: "):
                with patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
                    printed = run_block(block, namespace)
            elif block.info == "python":
                compile(block.content, page.name, "exec")
    finally:
        for saved in Path().glob("*.py"):
            sys.modules.pop(saved.stem, None)
    return outputs

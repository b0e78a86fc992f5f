"""Run the README and the tutorial, and put their real output and reports into them.

OMP_NUM_THREADS=1 python -m docs.tools.outputs

The tutorial describes the model that one thread trains. Other rounding trains another.
"""

import contextlib
import tempfile
from pathlib import Path

from . import DOCS, ROOT
from .browser import take_picture
from .samples import make_demo, run_page

WIDTH, HEIGHT = 1200, 800


def refresh(page: Path) -> None:
    """Run a page's samples in the working folder, and rewrite its blocks of output."""
    lines = page.read_text(encoding="utf-8").splitlines(keepends=True)
    for block, printed in reversed(run_page(page)):
        assert block.map is not None
        opening_fence, end = block.map
        lines[opening_fence + 1 : end - 1] = [printed]
    page.write_text("".join(lines), encoding="utf-8")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_demo(Path("build/demo"))
        refresh(ROOT / "README.md")
        take_picture(Path("reports/ordinary.html"), "demo-report", WIDTH, HEIGHT)
        refresh(DOCS / "tutorial.md")
        take_picture(Path("reports/net.html"), "tutorial-report", WIDTH, HEIGHT)


if __name__ == "__main__":
    main()

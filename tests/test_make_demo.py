"""`make demo` goes from a failed audit, through a repair with the real defaults, to a pass."""

import re
import runpy
import sys
from pathlib import Path

from tests.cli.running import enter, report, run

ROOT = Path(__file__).parents[1]


def test_the_commands_of_make_demo_fail_then_repair_then_pass(tmp_path, monkeypatch):
    recipe = re.search(r"^demo:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    script, *commands = (line.partition(";")[0].split()[1:] for line in recipe.splitlines())
    enter(tmp_path, monkeypatch)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", script)
    runpy.run_path(str(ROOT / script[0]), run_name="__main__")

    assert [run(*command).code for command in commands] == [1, 0, 0]

    before, after = report("reports/ordinary.json"), report("reports/ordinary.repaired.json")
    assert after["quality"]["value"] >= before["quality"]["value"] - 0.01
    assert after["provenance"]["data"]["source"]

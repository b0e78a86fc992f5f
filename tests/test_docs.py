"""The manual's samples run, its links lead somewhere, and its site builds.

`docs/tools/samples.py` says how a page's samples are run.
"""

import re
import shutil
import subprocess
import sys

import pytest
import typer

import silva_audit
import silva_networks
from docs.tools import DOCS, ROOT
from docs.tools.rules import rules_page
from docs.tools.samples import make_demo, run_page, tokens
from silva_audit import Settings, cli
from tests.cli.running import enter

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)


def text_of(pages):
    return "".join(page.read_text(encoding="utf-8") for page in pages)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    make_demo(folder := tmp_path_factory.mktemp("demo"))
    return folder


@each_page
def test_the_samples_run(page, tmp_path, monkeypatch, request):
    enter(tmp_path, monkeypatch)
    shutil.copytree(
        ROOT / "reports/gallery", "reports/gallery", ignore=shutil.ignore_patterns("*.html")
    )
    if "build/demo" in text_of([page]):
        shutil.copytree(request.getfixturevalue("demo"), "build/demo")
    for block, printed in run_page(page):
        # Numbers differ between machines, but the line with the verdict must not.
        shown = block.content.partition("\n")[0]
        assert shown == printed.partition("\n")[0], "run: python -m docs.tools.outputs"


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    found = tokens(page)
    titles = [found[k + 1].content for k, token in enumerate(found) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@each_page
def test_the_links_lead_somewhere(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    for link in filter(None, (t.attrs.get("href") or t.attrs.get("src") for t in inline)):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / (name or page.name)
            assert target.exists(), link
            # The anchor of a Python name exists only in the site, whose build checks it.
            if anchor and not anchor.startswith("silva_"):
                assert anchor in anchors(target), link


def test_the_site_builds_with_every_public_name_and_loads_nothing_from_the_network(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert built.returncode == 0, built.stderr
    site = text_of(tmp_path.rglob("*.html"))
    names = [f"silva_audit.{name}" for name in silva_audit.__all__]
    names += [f"silva_networks.{name}" for name in silva_networks.__all__]
    assert [name for name in names if f'id="{name}"' not in site] == []
    assert re.findall(r'<(?:script|link|img)[^>]*"(?:https?:)?//[^>]*', site) == []


def test_every_flag_and_setting_is_documented():
    commands = typer.main.get_command(cli.app).commands.values()
    flags = {option.opts[0] for command in commands for option in command.params}
    keys = [field.alias for field in Settings.model_fields.values()]
    named = [flag for flag in flags if flag.startswith("--")] + keys
    manual = text_of(PAGES)
    assert [name for name in named if not re.search(f"`{name}[ `]", manual)] == []


def test_the_rules_page_is_current():
    assert text_of([DOCS / "rules.md"]) == rules_page(), "run: python -m docs.tools.rules"

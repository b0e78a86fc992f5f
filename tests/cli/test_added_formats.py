"""Formats that plug-ins add, whose files have no comment to carry a stamp."""

import csv
import sys
from pathlib import Path

import pytest

from silva_audit import AuditError, Format, Report, plugins
from silva_audit.batch.job import Job
from silva_audit.batch.places import place_of
from tests.cli.running import install, names, report, run, save, spawn

CSV = Format("csv", ".csv", lambda report: f"verdict\n{report.verdict}\n")
TEXT = Format("text", ".txt", lambda report: report.verdict)


@pytest.fixture
def installed(monkeypatch):
    formats = [CSV, TEXT]
    monkeypatch.setattr(plugins, "installed_plugins", lambda: tuple(formats))
    return formats


def current():
    return [name for name in names() if "previous" not in name and not name.startswith(".")]


def test_an_installed_package_adds_a_format_to_every_command():
    environment = install(
        "from silva_audit import Format\nPLUGINS = Format('csv', '.csv', lambda r: r.verdict)"
    )
    assert spawn("bad.pt", "--quick", "--format", "csv,json", **environment).code == 1
    line = ("render", "reports/bad.json", "--format", "csv", "--out", "again")
    assert spawn(*line, **environment).code == 0
    line = ("sweep", "bad.pt", "--quick", "--format", "csv", "--out", "swept")
    assert spawn(*line, **environment).code == 1
    assert "1 already up to date" in spawn(*line, **environment).out
    for folder in ("reports", "again", "swept"):
        assert Path(folder, "bad.csv").read_text() == "fail"
    assert Path("swept/sweep.csv").read_text().startswith("checkpoint,")


def test_a_report_saves_the_formats_that_it_was_given():
    run("good.pt", "--quick")
    loaded = Report.load("reports/good.json")
    assert loaded.with_plugins([]) == loaded
    loaded.with_plugins([CSV]).save("out.CSV")
    assert Path("out.CSV").read_text() == "verdict\npass\n"
    with pytest.raises(AuditError, match="cannot tell the format"):
        loaded.save("out.csv")


@pytest.mark.parametrize("change", ["error", "verdict", "uninstalled", "clash"])
def test_an_old_pass_is_set_aside(change, installed):
    for _ in range(2):
        installed[:] = [CSV, TEXT]
        save("good.pt")
        run("good.pt", "--quick", "--format", "csv,text")
        if change == "error":
            Path("good.pt").write_bytes(b"")
        else:
            save("good.pt", max_iter=2)
        if change == "uninstalled":
            installed.clear()
        if change == "clash":
            installed.append(Format("other", ".csv", str))
        assert run("good.pt", "--quick", "--format", "json").code != 0
        assert set(current()) <= {"good.json"}
    assert Path("reports/good.previous.csv").read_text() == "verdict\npass\n"
    assert Path("reports/good.previous.txt.txt").read_text() == "pass"
    assert "There was a later run" in Path("reports/good.previous.txt").read_text()
    assert not any("previous-2" in name for name in names())


def test_a_file_that_still_agrees_stays(installed):
    run("good.pt", "--quick", "--format", "csv"), run("good.pt", "--quick", "--format", "text")
    assert current() == ["good.csv", "good.txt"]


def test_a_second_run_leaves_no_further_file(installed):
    run("good.pt", "--quick", "--format", "csv,text")
    before = names()
    run("good.pt", "--quick", "--format", "csv")
    assert names() == before


def test_a_file_that_we_never_wrote_stays_and_an_edited_one_is_never_replaced(installed):
    run("good.pt", "--quick", "--format", "csv")
    Path("reports/good.txt").write_text("my notes")
    Path("reports/good.csv").write_text("verdict,remark\npass,mine\n")
    assert run("good.pt", "--data", "absent.csv").refused()
    assert current() == ["good.txt"]
    run("good.pt", "--quick", "--format", "csv"), run("good.pt", "--data", "absent.csv")
    assert current() == ["good.txt"]
    assert "mine" in Path("reports/good.previous.csv").read_text()


def test_two_models_with_one_stem_keep_their_files(installed):
    first, second = save("a/best.pt"), save("b/best.pt", max_iter=2)
    for model in (first, second, first):
        run(model, "--quick", "--format", "text")
    assert current() == [f"best.{place_of(second)}.txt", "best.txt"]
    assert [Path("reports", name).read_text() for name in current()] == ["fail", "pass"]


@pytest.mark.parametrize(
    ("render", "cause"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit"), (lambda _: b"", "bytes")],
)
def test_a_function_that_fails_costs_only_its_own_file(render, cause, installed):
    run("good.pt", "--quick", "--format", "csv")
    installed[0] = Format("csv", ".csv", render)
    save("good.pt", max_iter=2)
    assert run("good.pt", "--quick", "--format", "csv,json").refused("'csv'", cause)
    assert current() == ["good.json"] and report("reports/good.json")["verdict"] == "fail"
    assert Path("reports/good.previous.csv").read_text() == "verdict\npass\n"


@pytest.mark.parametrize(
    "added",
    [
        Format("json", ".js", str),
        Format("mine", ".json", str),
        Format("mine", ".bib", str),
        Format("mine", ".rst", str, {".csv": str}),
    ],
)
def test_a_clash_is_refused_before_the_audit(added, installed, monkeypatch):
    monkeypatch.delattr(Job, "run")
    installed.append(added)
    assert run("good.pt").refused(repr(added.name))
    assert run("sweep", "good.pt").refused(repr(added.name))


@pytest.mark.parametrize(
    "fields",
    [
        ("My format", ".csv", str),
        ("csv", "csv", str),
        ("csv", ".CSV", str),
        ("csv", ".previous.json", str),
        ("csv", "./x", str),
        ("csv", ".csv", "text"),
        ("csv", ".csv", str, {".csv": str}),
    ],
)
def test_a_format_that_could_not_work_is_refused(fields):
    with pytest.raises(AuditError, match="format"):
        Format(*fields)


def test_a_sweep_keeps_its_own_files_and_outlives_a_failing_function(installed):
    installed.append(Format("lines", ".jsonl", lambda report: {"pass": "{}"}[report.verdict]))
    line = ("sweep", save("sweep.pt"), save(".sweep.pt"), "bad.pt", "--quick", "--jobs", 1)
    assert run(*line, "--format", "csv,lines").code == 2
    assert "2 already up to date" in run(*line, "--format", "csv,lines").out
    before = {name: Path("reports", name).read_text() for name in ("sweep.csv", "sweep.html")}
    rows = list(csv.DictReader(before["sweep.csv"].splitlines()))
    assert [row["verdict"] for row in rows] == ["pass", "error", "pass"]
    assert "'lines' was not written: KeyError" in rows[1]["message"]
    assert Path("reports/bad.csv").read_text() == "verdict\nfail\n"
    assert run("sweep.pt", "--format", "csv").refused("belongs to a sweep")
    assert run(".sweep.pt", "--format", "lines").refused("belongs to a sweep")
    assert before == {name: Path("reports", name).read_text() for name in before}

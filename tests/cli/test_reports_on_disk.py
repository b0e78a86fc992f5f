from pathlib import Path

import pytest

from silva_audit.batch.destination import stem_of
from silva_audit.batch.job import Job
from silva_audit.batch.places import place_of
from tests.cli.running import names, report, run, save

ALL = ("--format", "html,json,md,tex,junit")


def current():
    return [name for name in names() if "previous" not in name]


@pytest.mark.parametrize(
    "fault", ["truncated", "settings", "format", "data", "number", "interrupt"]
)
def test_an_error_leaves_no_older_pass_looking_current(fault, monkeypatch):
    run("good.pt", *ALL)
    before = Path("reports/good.json").read_bytes()
    lines = {"format": "--format pdf", "data": "--data absent.csv", "number": "--seed one"}
    flags = lines.get(fault, "").split()
    if fault == "truncated":
        Path("good.pt").write_bytes(Path("good.pt").read_bytes()[:200])
    elif fault == "settings":
        Path("pyproject.toml").write_text("[tool.silva-audit")
    elif fault == "interrupt":

        def interrupt(*_, **__):
            raise KeyboardInterrupt

        monkeypatch.setattr(Job, "run", interrupt)
    assert run("good.pt", *flags).code == (130 if fault == "interrupt" else 2)
    assert current() == []
    assert Path("reports/good.previous.json").read_bytes() == before


@pytest.mark.parametrize("settings", ["", "[tool.silva-audit"])
@pytest.mark.parametrize("flag", ["--baseline", "--data", "--config", "--import", "--bibtex"])
def test_an_input_is_never_overwritten_or_moved(flag, settings):
    run("good.pt")
    before = Path("reports/good.json").read_bytes()
    Path("pyproject.toml").write_text(settings)
    Path("link.json").symlink_to("reports/good.json")
    assert run("good.pt", flag, "link.json").refused()
    assert Path("reports/good.json").read_bytes() == before
    assert current() == ["good.json"]


def contents():
    return {name: Path("reports", name).read_bytes() for name in names()}


def test_no_pass_looks_current_during_a_run_and_no_older_report_is_lost(monkeypatch):
    run("good.pt", "--quick"), run("good.pt", "--data", "absent.csv")
    older = contents()
    run("good.pt", "--quick", *ALL)
    before, during, audit = contents(), {}, Job.run

    def watched(*arguments, **keywords):
        during.update(contents())
        return audit(*arguments, **keywords)

    monkeypatch.setattr(Job, "run", watched)
    assert run("good.pt", "--quick").code == 0
    assert all("previous" in name and not name.endswith(".xml") for name in during)
    assert set(before.values()) < set(during.values())
    assert b"has not finished" in during["good.previous-2.txt"]
    assert names() == sorted(before) and older.items() < contents().items()


@pytest.mark.parametrize("flags", [(), ("--data", "absent.csv"), ("--max-radius", "0.01")])
@pytest.mark.parametrize("baseline", ["good.json", "good.previous.json"])
def test_a_baseline_among_the_earlier_reports_stays_where_it_is(baseline, flags):
    run("good.pt", "--quick", "--seed", 1), run("good.pt", "--data", "absent.csv")
    run("good.pt", "--quick")
    before = contents()
    line = ("good.pt", "--quick", "--format", "md", "--baseline", f"reports/{baseline}", *flags)
    assert "baseline" not in run(*line).err
    assert contents()[baseline] == before[baseline]
    assert before["good.json"] in contents().values()


def test_a_model_named_like_its_report_is_kept():
    before = save("model.json").read_bytes()
    assert run("model.json", "--out", ".").refused("is an input")
    assert Path("model.json").read_bytes() == before


@pytest.mark.parametrize("formats", ["json", "html", "md,tex,junit"])
def test_two_checkpoints_with_one_stem_keep_their_reports(formats):
    first, second = save("a/best.pt"), save("b/best.pt", max_iter=2)
    run(first, "--format", formats)
    before = {path.suffix: path.read_bytes() for path in Path("reports").iterdir()}
    assert run(second, "--format", formats).code == 1
    assert len(names()) == 2 * len(before)
    for suffix, content in before.items():
        assert Path(f"reports/best.{place_of(first)}{suffix}").read_bytes() == content


def test_an_error_outdates_only_its_own_namesake():
    first, second = save("a/best.pt"), save("b/best.pt")
    run(first, "--format", "json"), run(second, "--format", "json")
    first.write_bytes(b"")
    assert run(first).refused()
    assert current() == [f"best.{place_of(second)}.json"]
    run(second, "--format", "json")
    assert current() == ["best.json"]


def test_a_format_that_was_not_rewritten_cannot_contradict_the_new_report():
    run("good.pt", "--format", "junit"), run("good.pt", "--format", "json")
    assert names() == ["good.json", "good.xml"]
    assert run("good.pt", "--format", "json", "--max-radius", "0.01").code == 1
    assert current() == ["good.json"]


def test_rendering_a_report_into_its_own_folder():
    run("bad.pt", *ALL, "--out", "direct")
    Path("reports").mkdir()
    saved = Path("direct/bad.json").rename("reports/bad.json")
    before = saved.read_bytes(), saved.stat().st_mtime_ns
    assert run("render", saved, *ALL).code == 0
    assert (saved.read_bytes(), saved.stat().st_mtime_ns) == before
    for path in Path("direct").iterdir():
        assert Path("reports", path.name).read_bytes() == path.read_bytes()
    assert run("render", saved, "--format", "json", "--out", "copy").code == 0
    assert report("copy/bad.json") == report(saved)


@pytest.mark.parametrize(
    ("name", "stem"),
    [("a.pt", "a"), ("a.pth.tar", "a"), ("lr0.5", "lr0.5"), ("lr0.5.ckpt", "lr0.5"), ("a", "a")],
)
def test_stems(name, stem):
    assert stem_of(Path(name)) == stem

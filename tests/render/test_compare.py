import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from silva_audit import AuditError, compare
from silva_audit.batch.compare.layout import _with_deviation
from silva_audit.batch.compare.plots import plots
from silva_audit.render.report import Report
from silva_audit.report.quality import Quality
from tests.cli.running import enter, run, spawn
from tests.render import sample_reports as sample
from tests.render.browser import assert_usable

RELEASED = Path(__file__).parents[1] / "released/0.1.0/reports"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)


def audit(value=0.9, verdict="pass", metric="accuracy", points=None, settings=None, **data):
    """A report whose samples follow from its metric's `value`."""
    if points is None:
        steps = list(np.arange(48) * (value or 1))
        points = [sample.point(radius=value or 1, iterations_needed=steps)]
    provenance = {
        "model": {"name": "net.pt"},
        "data": {"name": "digits", "samples": 48, "inputs_digest": "a" * 16} | data,
    }
    return Report(
        verdict=verdict,
        provenance=provenance,
        settings=settings or {},
        quality=metric and Quality(metric=metric, better="higher", value=value),
        points=points,
        findings=[],
    )


def rows(*words):
    result = run("compare", *words, "--format", "csv")
    assert result.code == 0, result.err
    with Path("reports/compare.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file)), result.out


def counts(*words):
    return {row["group"]: int(row["runs"]) for row in rows(*words)[0]}


def test_the_figures_are_numpys():
    reports = [audit(0.7), audit(0.9, "fail"), audit(0.95, "inconclusive")]
    for seed, report in enumerate(reports):
        report.save(f"ours/{seed}.json")
    (ours, single), told = rows("ours=ours", "one=ours/0.json")
    points = [report.points[0] for report in reports]
    oracle = {
        "metric": [0.7, 0.9, 0.95],
        "converged": [np.mean(np.array(point.residual) <= 1e-3) for point in points],
        "radius": [np.median(point.damped_radius) for point in points],
        "steps": [np.median(point.iterations_needed) for point in points],
    }
    columns = [f"{figure}_{kind}" for figure in oracle for kind in ("mean", "sd")]
    assert list(ours)[:11] == ["group", "point", "runs", *columns]
    for figure, values in oracle.items():
        assert float(ours[f"{figure}_mean"]) == pytest.approx(np.mean(values))
        assert float(ours[f"{figure}_sd"]) == pytest.approx(np.std(values, ddof=1))
        assert (float(single[f"{figure}_mean"]), single[f"{figure}_sd"]) == (values[0], "")
    assert [ours[f"{name}_runs"] for name in ("pass", "fail", "inconclusive")] == ["1"] * 3
    assert "1 pass, 1 fail, 1 inconclusive" in told and "Note:" not in told
    table = compare({"ours": reports, "one": reports[0]}).table
    assert table.metric_sd[0] == float(ours["metric_sd"]) and np.isnan(table.metric_sd[1])


def test_runs_without_a_figure_or_a_point_are_counted_in_sight():
    broken = sample.point(
        samples=2, residual=[None, 0], finite=[False, True], damped_radius=[None, 0.5]
    )
    runs = [audit(0.8), audit(None, "fail", points=[broken]), audit(metric=None)]
    comparison = compare({"a": [*runs, audit(verdict="inconclusive", points=[])]})
    solved, unsolved = comparison.table.to_dict("records")
    assert (solved["runs"], solved["metric_runs"], solved["metric_mean"]) == (3, 1, 0.8)
    assert (unsolved["point"], unsolved["runs"], unsolved["inconclusive_runs"]) == ("", 1, 1)
    for part in ("80 (1 of 3 runs)", "* marks a median", "none found"):
        assert part in str(comparison)
    for part in ("metric is not finite", "NaN or Inf", "no metric", "No equilibrium was found"):
        assert f"{part} in 1 of 4 runs of a" in solved["caveats"]


def test_different_metrics_are_never_averaged():
    psnr = audit(30.0, metric="psnr")
    comparison = compare({"a": audit(), "b": psnr, "both": [audit(), psnr]})
    assert comparison.table.metric_name.tolist() == ["accuracy", "psnr", ""]
    assert comparison.table.metric_runs.tolist() == [1, 1, 0]
    assert all(part in str(comparison) for part in ("90 (accuracy, %)", "30 (psnr)", "mixed"))


@pytest.mark.parametrize(
    ("change", "caveat"),
    [
        ({"inputs_digest": "b" * 16}, "different data: digits (48 samples, digest aaaaaaaa) in a;"),
        ({"inputs_digest": None, "samples": 9}, "digits (9 samples) in b"),
        ({"inputs_digest": None}, "no digest confirms that for b"),
        ({"labels_digest": "2"}, "different labels"),
        ({"synthetic": True}, "The inputs were synthetic in b"),
        ({"settings": {"max-residual": 0.05}}, "settings: max-residual is 1e-3 in a; 0.05 in b"),
        ({"settings": {"expect": "fixed-depth"}}, "in b, where a pass claims no equilibrium"),
        ({"points": [sample.point("deq")]}, "different points: layers.0 in a; deq in b"),
    ],
)
def test_what_differs_between_groups_is_said(change, caveat):
    comparison = compare({"a": audit(labels_digest="1"), "b": audit(**change)})
    assert caveat in " ".join(comparison.caveats)
    comparison.save("a.tex")
    assert caveat in Path("a.tex").read_text()


def test_what_changes_no_figure_is_no_difference():
    same = audit(name="a copy", settings={"seed": 4, "timeout": 9, "strict": False, "ignore": []})
    other_solver = audit(points=[sample.point(alpha=1.0)])
    assert compare({"a": audit(), "b": same, "c": other_solver}).caveats == []
    assert "mix solvers" in compare({"a": [audit(), other_solver]}).caveats[0]


def test_released_reports_are_compared_without_torch():
    words = ("compare", f"graphs={RELEASED}/graph*.json", f"all={RELEASED}")
    result = spawn(*words, PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +(\w+)$", result.err, re.MULTILINE))
    assert result.code == 0 and "typer" in imported and "torch" not in imported
    assert "1 pass, 1 fail" in result.out and "were waived in 1 of 6 runs of all" in result.out
    files = list(Path("reports").iterdir())
    assert sorted(path.name for path in files) == ["compare.csv", "compare.html", "compare.tex"]
    assert not any(str(RELEASED) in path.read_text(encoding="utf-8") for path in files)


def test_a_folder_gives_only_its_current_runs():
    for name in ("a", "a.0123abcd", "a.previous", "lost.previous", "a.before", "a.repaired"):
        audit().save(f"reports/{name}.json")
    Path("reports/config.json").write_text('{"schema": {"lr": 0.1}}')
    Path("reports/sweep.csv").write_text("checkpoint,verdict\na.pt,pass\nlost.pt,error\nb.pt,error")
    for _ in range(2):  # The second time, the comparison's own files lie there too.
        result = run("compare", "ours=reports", "cured=reports/*.repaired.json")
        assert re.search(r"ours .* 2 pass .*\ncured .* 1 pass", result.out)
    for part in ("2 checkpoints whose last audit left no report", "config.json (not a report)"):
        assert part in result.out
    assert "lost.previous.json (out of date)" in result.out and "(from a repair" in result.out
    assert counts("ours=", *Path("reports").iterdir()) == {"ours": 2}
    assert counts("old=reports/a.previous.json") == {"old": 1}
    assert run("compare", "a=reports/a.[br]*.json").refused("before and after a repair")


def test_patterns_whether_or_not_the_shell_expanded_them():
    files = [f"lr=0.1/run[{seed}]/net.json" for seed in range(3)]
    for file in files:
        audit().save(file)
    assert counts("a=lr=0.1/*", "b=**/net.json", "c=lr=0.1/run[0]") == {"a": 3, "b": 3, "c": 1}
    assert counts(f"a={files[0]}", *files[1:], "b=", *files) == {"a": 3, "b": 3}
    assert counts(*(f"alpha=0.5={file}" for file in files)) == {"alpha=0.5": 3}
    (row,), told = rows("a=lr=0.1/*", f"a=./{files[0]}")
    assert row["runs"] == "3" and "counted once" in told


def test_two_audits_of_one_checkpoint_are_called_dependent():
    for name in "ab":
        shutil.copy(RELEASED / "knn.json", f"{name}.json")
    assert "2 runs share a checkpoint" in str(compare({"a": Path()}))
    assert "more than one group: a, b" in str(compare({"a": "a.json", "b": "b.json"}))
    assert compare({"a": [audit()] * 2}).table.runs.tolist() == [1]


def test_a_long_table_is_split_and_every_lane_has_a_name_of_its_own():
    points = [sample.point(f"encoder.stages.blocks.{k}", samples=2) for k in range(20)]
    comparison = compare({"a method with a very long name": audit(points=points)})
    comparison.save("a.tex")
    text = Path("a.tex").read_text()
    assert (text.count(r"\begin{table*}"), text.count(r"\label"), text.count("1 pass")) == (
        2,
        1,
        20,
    )
    charts = plots(comparison._rows).over_samples
    assert len({name[:24] for chart in charts for name in chart.y_ticks.values()}) == 20


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a.json", "has no group"),
        ("=a.json", "needs a name"),
        ("a=", "has no report"),
        ("a=a.json typo.json", "typo.json"),
        ("a=absent/*.json", "no file or folder matches"),
        ("a=empty", "holds no report"),
        ("a=other.json", "not a silva-audit report"),
        ("a=damaged", "b.json is not a report's JSON"),
        ("a=a.json --format md", "choose from csv, tex, html"),
        ("a=a.json --out paper", "not an earlier comparison"),
        ("a=a.json --out a.json", "is a file"),
    ],
)
def test_bad_input_is_one_error_and_writes_nothing(words, cause):
    for path in ("a.json", "damaged/a.json"):
        audit().save(path)
    Path("damaged/b.json").write_text(Path("a.json").read_text()[:900])
    Path("other.json").write_text("{}")
    for name in ("empty", "paper"):
        Path(name).mkdir()
    Path("paper/compare.tex").write_text("My section")
    before = sorted(Path().rglob("*"))
    assert run("compare", *words.split()).refused(cause)
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("groups", [{}, ["a.json"], {"a": []}, {"a": 3}, {"a": [{"schema": 1}]}])
def test_bad_groups_in_python(groups):
    with pytest.raises(AuditError):
        compare(groups)


def test_names_stay_text_in_a_spreadsheet_and_a_terminal():
    comparison = compare({"=SUM(A1);@x": audit(), sample.CONTROL: audit(-0.5, points=[])})
    comparison.save("a.csv")
    text = Path("a.csv").read_text(encoding="utf-8")
    assert "\n'=SUM(A1);'@x," in text and ",-0.5," in text
    assert not re.search("[\x00\x1b\x9b\u202e]", text + str(comparison))


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((95.34, 1.234, 100), "95.3 ± 1.2"),
        ((0.5, 0.0996, 1), "0.50 ± 0.10"),
        ((0.9996, 0.02, 1), "0.9996 ± 0.02"),
        ((1234.0, 567.0, None), "1230 ± 570"),
        ((2.347e-6, 1.1e-7, None), "2.35e-6 ± 1.1e-7"),
        ((100.0, 0.0, 100), "100 ± 0"),
    ],
)
def test_a_mean_has_the_digits_that_its_deviation_allows(figures, text):
    assert _with_deviation(*figures) == text


def test_the_page_draws_every_run_and_works_on_a_phone(opened):
    groups = {sample.HOSTILE: [audit(0.7), audit(0.9, "fail")], "b": audit(0.8, synthetic=True)}
    compare(groups).save("a.html", title="Ours <b>")
    text = Path("a.html").read_text(encoding="utf-8")
    figures = re.findall(r'<script type="application/json">(.*?)</script>', text)
    metric = {trace["name"]: trace["x"] for trace in json.loads(figures[0])["data"]}
    assert (metric["pass"], metric["fail"]) == ([0.7, 0.8], [0.9])
    assert metric["mean ± sd"][:2] == pytest.approx([0.8 - 0.02**0.5, 0.8 + 0.02**0.5], abs=1e-5)
    with opened(text) as page:
        assert len(figures) == page.locator(".js-plotly-plot").count() == 6
        assert page.inner_text("h1") == "Ours <b>" and sample.HOSTILE in page.inner_text("table")
        assert "synthetic in b" in page.inner_text("main") and page.locator("img").count() == 0
        assert_usable(page)


def test_a_median_that_flatters_says_so_in_every_format():
    few_settle = sample.point(iterations_needed=[5.0] * 3 + [None] * 45)
    unstable = audit(verdict="fail", points=[few_settle])
    unstable.findings.append(sample.finding("unstable", "fail"))
    comparison = compare({"a": [unstable, audit()], "b": audit()})
    for name in ("a.csv", "a.tex", "a.html"):
        comparison.save(name)
        text = Path(name).read_text(encoding="utf-8")
        assert "never settle or were not measured: 45 of 96 in a." in text
        assert "unstable in 1 of 2 runs of a, though the median radius" in text


def test_a_run_without_a_point_has_no_other_dtype():
    solved, unsolved = audit(), audit(verdict="inconclusive", points=[])
    origin = solved.provenance.model_copy(update={"dtype": "float64"})
    solved = solved.model_copy(update={"provenance": origin})
    assert "dtype" not in str(compare({"a": solved, "b": unsolved}))
    assert "dtype" in str(compare({"a": solved, "b": audit()}))

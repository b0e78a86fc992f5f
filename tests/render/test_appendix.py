"""What the appendix says. `test_latex.py` compiles it."""

import re

import pytest

from silva_audit import AuditError, Report
from silva_audit.render.latex import latex
from tests.cli import running
from tests.render import sample_reports as sample
from tests.render.test_text import crowded


def labels(text):
    return set(re.findall(r"\\label\{(.*?)\}", text))


def changed(report, **provenance):
    return report.model_copy(update={"provenance": report.provenance.model_copy(update=provenance)})


@pytest.mark.parametrize("make", [sample.healthy, sample.failing, sample.looped])
def test_it_has_one_table_and_one_figure_and_tells_the_author_nothing(make):
    text = latex(make())
    assert [text.count(rf"\begin{{{kind}*}}") for kind in ("table", "figure")] == [1, 1]
    assert {label.partition(":")[0] for label in labels(text)} == {"sec", "tab", "fig"}
    for instruction in ("usepackage", "Lower ", "SolverConfig", "Missing", "not given", "Set "):
        assert instruction not in text


def test_every_outcome_is_plain():
    text = latex(sample.failing())
    for part in (
        r"\textbf{Verdict: fail.}",
        r"\textbf{Fail:} unstable at layers.1. The damped radius is 1.08.",
        r"\textbf{Inconclusive:} wrong-jacobian at layers.1. Differences overflowed.",
        r"\textbf{Waived:} random-transition at layers.1 in drop. Reason for the waiver: Inference",
        r"\textbf{Not run:} path-dependent",
        r"\textbf{The inputs were synthetic",
    ):
        assert part in text
    text = latex(sample.empty())
    assert "Verdict: inconclusive.} No equilibrium was found" in text and "mark(f)" not in text


def test_of_many_points_the_worst_are_shown_and_the_rest_counted():
    points = [sample.point(f"p{k}", samples=4, steps=k + 1) for k in range(30)]
    findings = [
        sample.finding("unstable", "fail" if k == 29 else "pass", f"p{k}") for k in range(30)
    ]
    text = latex(sample.report("fail", points, findings))
    assert r"\texttt{p29}: \textbf{fail}" in text and text.count("& Residual &") == 8
    assert "the 8 worst of 30 points" in text and "Not described here: 27 points" in text


def test_no_waiver_is_cut_for_room():
    assert latex(crowded(points=12, words=1)).count("Reason for the waiver") == 12


def test_labels_outlast_a_repeat_and_differ_with_anything_else(tmp_path):
    report = sample.healthy()
    report.save(tmp_path / "a.json")
    own = labels(latex(report))
    assert labels(latex(Report.load(tmp_path / "a.json"))) == own
    assert labels(latex(changed(report, created="later", seconds=9.0))) == own
    for other in (sample.healthy(radius=0.6), changed(report, command="silva-audit b/digits.pt")):
        assert not own & labels(latex(other))


def test_a_title_and_a_label_are_set_in_python(tmp_path):
    report = sample.healthy()
    report.save(tmp_path / "a.tex", title="50% & more", label="ours_1")
    text = (tmp_path / "a.tex").read_text()
    assert r"\section{50\% \& more}" in text
    assert labels(text) == {"sec:ours_1", "tab:ours_1", "fig:ours_1"}
    assert "{bai2019deq-ours_1," in (tmp_path / "a.bib").read_text()
    assert "Stability audit of digits.pt" in latex(report)
    for name, choice in (
        ("b.tex", {"label": "a}b"}),
        ("b.tex", {"title": " "}),
        ("b.md", {"title": "A"}),
    ):
        with pytest.raises(AuditError, match=r"title|label"):
            report.save(tmp_path / name, **choice)


def test_the_terminal_says_how_to_use_it(tmp_path, monkeypatch):
    running.enter(tmp_path, monkeypatch)
    sample.healthy().save("net.json")
    told = running.run("render", "net.json", "--format=tex", "--title=Ours", "--label=x").out
    for step in ("{booktabs,pgfplots}", r"\input{reports/net.tex}", "{sec:x}", "--data-licence"):
        assert step in told
    assert r"\section{Ours}\label{sec:x}" in (tmp_path / "reports/net.tex").read_text()
    assert "paper" not in running.run("render", "net.json", "--format=md").out
    assert running.run("render", "net.json", "--title=Ours").refused("add tex to --format")


def test_rendering_a_namesake_keeps_the_first_appendix(tmp_path, monkeypatch):
    running.enter(tmp_path, monkeypatch)
    sample.healthy().save("ours/seed0.json")
    sample.failing().save("theirs/seed0.json")
    for method in ("ours", "ours", "theirs"):
        assert running.run("render", f"{method}/seed0.json", "--format=tex").code == 0
    (first,) = tmp_path.glob("reports/seed0.*.tex")
    assert "Verdict: pass" in first.read_text() and first.with_suffix(".bib").exists()
    assert "Verdict: fail" in (tmp_path / "reports/seed0.tex").read_text()


def test_the_table_says_what_its_figures_do_not_show():
    assert "Findings were waived at layers.1." in latex(sample.failing())
    assert "another radius at their fixed points" in latex(sample.failing())
    assert "another radius" not in latex(sample.healthy())


def test_nothing_is_drawn_or_said_of_what_was_not_measured():
    broken = {"residual": [None], "finite": [False], "damped_radius": [None], "eigenvalues": []}
    point = sample.point(samples=1, curves=[{"sample": 0, "residual": [None] * 9}], **broken)
    assert "figure" not in latex(sample.report("fail", [point], []))
    assert "unknown" not in latex(changed(sample.empty(), dtype="unknown"))

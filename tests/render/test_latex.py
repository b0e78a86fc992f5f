import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from silva_audit import Report, audit
from silva_audit.render.tex_text import escape
from silva_audit.report.document import Citation
from tests.cli import running
from tests.render import sample_reports as sample

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("pdflatex", "bibtex", "pdftotext"))),
    reason="needs TeX Live and poppler",
)
PDFLATEX = ("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper")


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1500:]
    return done.stdout


def typeset(folder, body, preamble=""):
    packages = rf"\usepackage{{booktabs,pgfplots}}{preamble}"
    paper = rf"\documentclass{{article}}{packages}\begin{{document}}{body}\end{{document}}"
    (folder / "paper.tex").write_text(paper)
    run(folder, *PDFLATEX)


def test_hostile_text_compiles_and_stays_text(tmp_path):
    report = sample.failing(sample.HOSTILE + sample.CONTROL + " Zoë 模 ^^5c")
    report = report.model_copy(update={"points": report.points[1:]})
    planted = r"@misc{a\input%b, title={\input{x} \emph{Kept}}, url={http://a/%7E_\input},"
    planted += "year=1, author={A}}"
    report.citations.append(Citation(key="theirs", group="user", bibtex=planted))
    report.save(tmp_path / "audit.tex")
    (tmp_path / "x.tex").write_text("INCLUDED")
    body = r"\input{audit}\bibliographystyle{plainnat}\bibliography{audit}"
    typeset(
        tmp_path, body, r"\usepackage[T1]{fontenc}\usepackage{lmodern}\usepackage[numbers]{natbib}"
    )
    assert "didn't find" not in run(tmp_path, "bibtex", "paper")
    run(tmp_path, *PDFLATEX)
    text = re.sub(r"\s", "", run(tmp_path, "pdftotext", "-raw", "paper.pdf", "-"))
    assert "INCLUDED" not in text
    for part in (
        sample.HOSTILE,
        "Zoë [U+6A21]",
        r"\input{x} Kept",
        "Deep Equilibrium Models",
        "1.080",
    ):
        assert part.replace(" ", "") in text


def test_a_paper_with_two_appendices_and_a_comparison(tmp_path, monkeypatch):
    running.enter(tmp_path, monkeypatch)
    # Two checkpoints of one name, whose authors give one key to two works.
    for seed, steps, title in (("a", 100, "Apples"), ("b", 2, "Pears")):
        running.save(f"runs/{seed}/model.pt", max_iter=steps)
        Path("own.bib").write_text(f"@misc{{mine, author={{A}}, title={{{title}}}, year=1}}")
        flags = ("--out", seed, "--format", "json,tex", "--bibtex", "own.bib", "--quick")
        titled = ("--title", "The 100% run") if seed == "a" else ()
        told = running.run(f"runs/{seed}/model.pt", *flags, *titled).out
    assert running.run("compare", f"{sample.HOSTILE}=a", "short=b", "short=a").code == 0
    (label,) = re.findall(r"\\ref\{(.*?)\}", told)
    body = rf"See Appendix~\ref{{{label}}}.\input{{reports/compare}}\clearpage\appendix"
    body += r"\input{a/model}\clearpage\input{b/model}\clearpage"
    body += r"\bibliographystyle{plain}\bibliography{a/model,b/model}"
    typeset(tmp_path, body, r"\usepackage[T1]{fontenc}\usepackage{lmodern}")
    assert not re.search("Warning|Repeated|error", run(tmp_path, "bibtex", "paper"))
    run(tmp_path, *PDFLATEX)
    assert not re.search("undefined|multiply|Overfull", run(tmp_path, *PDFLATEX))

    pages = run(tmp_path, "pdftotext", "-raw", "paper.pdf", "-").split("\f")
    table, first, second, works, _ = (re.sub(r"\s", "", page) for page in pages)
    assert "SeeAppendixB." in table and sample.HOSTILE.replace(" ", "") in table
    assert "1pass1fail" in table and "50±71" in table
    assert "The100%run" in first and "Verdict:pass" in first and "runs/a/model.pt" in first
    assert "Verdict:fail" in second and "(Table3,Figure2)" in second
    assert [works.count(title) for title in ("DeepEquilibriumModels", "Apples", "Pears")] == [1] * 3


def test_a_loop_that_fails_fits_a_page_and_its_command_can_be_copied(tmp_path):
    torch.manual_seed(0)
    weight, x = torch.randn(8, 8), torch.randn(16, 8)

    def chaotic(x):
        z = torch.zeros_like(x)
        for _ in range(12):
            z = torch.tanh(z @ weight + x)
        return z

    report = audit(chaotic, x, labels=x.argmax(1))
    command = "silva-audit run_1/epoch_10.pt --data 'my data.pt' --model my_net.py:Net --trust"
    origin = report.provenance.model_copy(update={"command": command})
    report.model_copy(update={"provenance": origin}).save(tmp_path / "audit.tex")
    typeset(tmp_path, r"\input{audit}")
    page, _ = run(tmp_path, "pdftotext", "-raw", "paper.pdf", "-").split("\f")
    assert "Fail: unstable" in page.replace("\n", " ") and "worst first" not in page
    assert command.replace(" ", "") in re.sub(r"\s", "", page)


def test_two_points_that_fail_fit_a_page(tmp_path):
    gallery = Path(__file__).parents[2] / "reports/gallery"
    Report.load(gallery / "unstable.json").save(tmp_path / "audit.tex")
    typeset(tmp_path, r"\input{audit}")
    assert run(tmp_path, "pdftotext", "paper.pdf", "-").count("\f") == 1


def test_a_long_word_breaks_at_its_own_joints():
    assert escape("unreachable-tolerance") == r"unreachable-\allowbreak{}tolerance"
    assert escape("a" * 20) == "a" * 16 + r"\allowbreak{}aaaa"


def test_looped_models_and_extreme_numbers_compile_in_two_columns(tmp_path):
    sample.looped(metric=sample.HOSTILE).save(tmp_path / "looped.tex")
    wild = sample.point(
        samples=2,
        alpha=1e-4,
        residual=[0.0, 1e300],
        damped_radius=[1e30, 0.0],
        damped_radius_error=[0, 1e6],
        curves=[{"sample": 0, "residual": [1e-300, 0.0, None, 1e300]}],
    )
    spectrum = [{"sample": 0, "real": [1e20, 0], "imag": [0, 1e-20]}]
    alone = sample.point(samples=1, alpha=1e-4, steps=1, radius=1, eigenvalues=spectrum)
    for name, points in {"wild": [wild], "alone": [alone], "none": []}.items():
        sample.report("fail", points, []).save(tmp_path / f"{name}.tex")
    typeset(tmp_path, r"\twocolumn\input{looped}\input{wild}\input{alone}\input{none}")
    text = run(tmp_path, "pdftotext", "paper.pdf", "-")
    assert "1e300" in text and "Eigenvalues of J" in text and "Residual along the solve" in text


def test_every_character_compiles_without_further_packages(tmp_path):
    glyphs = {escape(chr(code)) for code in (*range(32, 127), *range(160, 0x3000))}
    known = sorted(glyph for glyph in glyphs if "U+" not in glyph)
    assert len(known) > 300
    typeset(tmp_path, "\n".join(known))

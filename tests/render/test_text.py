import html
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from silva_audit.render import (
    all_formats,
    github_annotations,
    markdown,
    notebook_html,
    print_summary,
)
from silva_audit.render.report import Report
from silva_audit.render.schema import json_schema
from silva_audit.report.point import Point
from silva_audit.report.wording import estimate, number
from tests.render import sample_reports as sample
from tests.render.sample_reports import CONFIG, CONTROL, HOSTILE

FORMATS = all_formats()
ROOT = Path(__file__).parents[2]


def summary(report, stream=None):
    stream = stream or io.StringIO()
    print_summary(report, Console(file=stream, width=80, color_system=None))
    stream.seek(0)
    return stream.read()


TEXTS = {
    "terminal": summary,
    "plain": str,
    "github": github_annotations,
    "notebook": notebook_html,
    **{name: FORMATS[name].render for name in ("html", "md", "tex", "junit")},
}
every_format = pytest.mark.parametrize("render", TEXTS.values(), ids=TEXTS)


def crowded(points=60, words=60):
    names = [f"encoder.stages.{k}.blocks.equilibrium" for k in range(points)]
    advice = sample.failing().points[1].advice
    long = "word " * words
    findings = [
        sample.finding(f"rule-{k}", status, name, long, remedy=long, waiver=f"{name} {long}")
        for name in names
        for k, status in enumerate(["fail", "fail", "warn", "waived", "unmeasured"])
    ]
    made = [sample.point(name, samples=4, advice=advice) for name in names]
    return sample.report("fail", made, findings, synthetic=True)


@every_format
def test_synthetic_inputs_waivers_and_skipped_checks_always_show(render):
    text = render(sample.failing())
    assert "The inputs were synthetic" in text
    assert "Inference only." in text
    assert "1 not run" in text
    assert "The inputs were synthetic" not in render(sample.healthy())


@every_format
def test_no_control_character_gets_through(render):
    text = render(sample.failing(CONTROL)).split("plotly.js v")[0]
    assert not re.search("[\x00\x1b\x9b\u202e]", text)


@pytest.mark.parametrize("name", [name for name in TEXTS if name != "tex"])
def test_a_report_without_points_gives_its_remedy(name):
    assert "mark(f)" in TEXTS[name](sample.empty())


@every_format
def test_a_point_with_nothing_measured_still_renders(render):
    solver = {"name": "accelerated", "alpha": 0}
    bare = Point(
        name="f", source="marked", solver=solver, state_shape=[], residual=[None], finite=[False]
    )
    odd = {"max-radius": "high", "points": 3}
    report = sample.report(
        "fail", [bare], [sample.finding("non-finite", "fail", "f")], settings=odd
    )
    assert "Not every sample reached" in render(report)


def test_only_a_clean_pass_claims_that_every_sample_settled():
    claim = "Every sample reached a stable fixed point"
    assert claim in str(sample.healthy())
    for change in (
        {"affected": 1},
        {"status": "waived"},
        {"status": "unmeasured"},
        {"status": "warn"},
    ):
        report = sample.healthy()
        report.findings[2] = report.findings[2].model_copy(update=change)
        assert claim not in str(report)
    report = sample.healthy()
    report.settings["points"] = {"layers.0": {"max-radius": 1.5}}
    assert claim not in str(report)
    assert "(limit 1.5)" in markdown(report)


def test_unverified_advice_is_not_offered():
    report = sample.failing()
    assert CONFIG in summary(report) and CONFIG in markdown(report)
    unverified = report.points[1].advice.model_copy(update={"verified": False})
    report.points[1] = report.points[1].model_copy(update={"advice": unverified})
    assert not any("SolverConfig" in render(report) for render in TEXTS.values())


def test_the_advised_line_is_printed_once():
    report = sample.failing()
    report.findings[6] = report.findings[6].model_copy(update={"remedy": f"Use {CONFIG}."})
    for render in (summary, markdown, github_annotations):
        assert render(report).count(CONFIG) == 1


def test_an_advised_config_comes_with_its_import():
    for render in (summary, str, markdown, TEXTS["html"]):
        pasted = html.unescape(render(sample.failing()))
        line = r"from silva_networks import SolverConfig(\n *|<br>)"
        assert re.search(line + re.escape(CONFIG), pasted)


def test_rounding_never_crosses_a_limit():
    assert estimate(0.999996, 1e-6, 1.0) == "0.999996 ± 1e-6"
    assert number(1.00002e-3, 1e-3) == "1.00002e-3"
    assert [number(x) for x in (0, 1, 1234.5, 2e-300, None)] == ["0", "1", "1230", "2e-300", "n/a"]


def test_the_summary_of_a_crowded_report_fits_a_screen():
    lines = summary(crowded()).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 80
    for part in ("56 more points", "Fix:", CONFIG, "WAIVED", "58 more waivers", "rule-1"):
        assert part in "\n".join(lines)


def test_text_stays_text_in_a_terminal_and_in_a_runners_log():
    report = sample.failing(" [red] é模" + CONTROL)
    assert "[red]" in summary(report, io.TextIOWrapper(io.BytesIO(), "ascii"))
    for text in (summary(report), str(report)):
        assert "::error" not in text and "##[" not in text


def test_text_stays_text_in_markdown():
    parser = MarkdownIt("commonmark").enable("table")
    plain, hostile = (parser.render(markdown(sample.failing(text))) for text in ("x", HOSTILE))
    assert re.findall(r"<\w+", hostile) == re.findall(r"<\w+", plain)
    assert f"Inference only.{HOSTILE}" in html.unescape(hostile)


def test_markdown_keeps_to_the_limit_of_a_job_summary():
    text = markdown(crowded(words=790))
    assert len(text.encode()) <= 2**20 and "more, in the JSON report" in text


def test_what_could_not_be_filled_is_shown():
    assert "**missing**" not in markdown(sample.healthy())
    assert "| Residual curve | **missing**" in markdown(sample.healthy(curves=[]))
    assert "| Transition terms | yes | none: f is one function" in markdown(
        sample.healthy(terms=[])
    )


def test_findings_with_one_remedy_share_one_fix():
    rules = ("not-converged", "output-drift", "unstable")
    findings = [sample.finding(rule, "fail", "0", remedy="Lower alpha.") for rule in rules]
    report = sample.report("fail", [sample.point("0")], findings)
    for text in (markdown(report), TEXTS["html"](report).split("plotly.js v")[0]):
        assert text.count("Fix") == text.count("Fix for these 3 findings") == 1
        assert text.count("at point 0") == 3


def test_a_doi_is_a_link_that_leads_nowhere_else():
    report = sample.report("pass", [], [], source='See doi:10.1/a(b)"><i>.')
    for text in (notebook_html(report), TEXTS["html"](report)):
        assert re.search(
            r'See <a href="https://doi.org/10.1/a%28b%29%22%3E%3Ci%3E">[^<]*</a>\.', text
        )


def test_the_longest_stages_are_named_with_their_times():
    report = sample.healthy()
    assert "Time by stage" not in markdown(report)
    stages = {"forward_pass": 1.0, "kinks": 0.1, "damped_radius": 6.0, "other": 0.5}
    provenance = report.provenance.model_copy(update={"stages": stages})
    text = markdown(report.model_copy(update={"provenance": provenance}))
    assert "damped radius 6 s, forward pass 1 s, all else 0.6 s" in text


def test_the_report_says_how_many_samples_got_the_costly_checks():
    report = sample.healthy()
    assert "Costly checks" not in markdown(report)
    for subset, seen in ((3, "the worst 3 of 48"), (48, "all 48")):
        provenance = report.provenance.model_copy(update={"subset": subset})
        text = markdown(report.model_copy(update={"provenance": provenance}))
        assert f"Costly checks: {seen} samples" in text


def test_the_evidence_has_padding_training_precision_and_symmetries():
    text = markdown(sample.failing())
    for part in ("12 positions", "0.02 after 5 iterations", "bfloat16 | 0.03", "2 directions"):
        assert part in text


def test_junit_maps_each_outcome_and_counts_them():
    root = ElementTree.fromstring(FORMATS["junit"].render(sample.failing(HOSTILE + CONTROL)))
    model, bad, good = root
    assert {case.get("name").split()[0]: case[0].tag for case in bad} == {
        "unstable": "failure",
        "wrong-jacobian": "error",
        "output-drift": "system-out",
        "random-transition": "skipped",
        "path-dependent": "skipped",
    }
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["10", "2", "1"]
    assert (bad.get("skipped"), good.get("failures"), model[0][0].tag) == ("2", "0", "failure")
    assert HOSTILE in model.get("name")


def test_annotations_are_escaped_and_within_githubs_limit():
    lines = github_annotations(sample.failing(":,%0A" + CONTROL)).splitlines()
    commands = [re.fullmatch(r"::(\w+) title=[^:,]+::.+", line)[1] for line in lines]
    assert commands == ["error", "error", "warning", "notice", "notice"]
    assert "%3A%2C%250A" in lines[0]
    errors = re.findall("^::error.*", github_annotations(crowded()), re.MULTILINE)
    assert len(errors) == 10 and "111 more errors" in errors[-1]


def test_the_published_schema_is_current():
    assert (ROOT / "docs/report.schema.json").read_text() == json_schema(), (
        "run: python -m docs.tools.rules"
    )


def test_reports_round_trip_and_validate(tmp_path):
    validator = jsonschema.Draft202012Validator(json.loads(json_schema()))
    for report in (sample.failing(HOSTILE + CONTROL + "\n 1\n true"), sample.empty()):
        report.save(tmp_path / "a.json")
        assert Report.load(tmp_path / "a.json") == report
        validator.validate(json.loads((tmp_path / "a.json").read_bytes()))
    assert not validator.is_valid(report.to_dict() | {"verdict": "fine"})


def test_a_file_name_that_is_not_utf_8_is_written_in_every_format(tmp_path):
    report = sample.healthy()
    named = report.provenance.model.model_copy(update={"name": "caf\udce9.pt"})
    provenance = report.provenance.model_copy(update={"model": named})
    report = report.model_copy(update={"provenance": provenance})
    for chosen in FORMATS.values():
        report.save(path := tmp_path / f"a{chosen.suffix}")
        assert "caf" in path.read_text(encoding="utf-8")


def test_the_gallery_opens_and_has_its_verdicts():
    found = {p.stem: Report.load(p).verdict for p in (ROOT / "reports/gallery").glob("*.json")}
    passing = dict.fromkeys(("healthy", "graph", "torchdeq", "looped-transformer"), "pass")
    assert found == passing | dict.fromkeys(("unstable", "unsafe-modules"), "fail")


def test_the_summary_cuts_a_long_text_between_words():
    finding = sample.finding("unstable", "fail", remedy="abcdefghijklmnopqrstuvwxy " * 200)
    text = summary(sample.report("fail", [sample.point()], [finding]))
    assert "abcdefghijklmnopqrstuvwxy ..." in text

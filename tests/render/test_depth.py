"""The metric, the three questions, the distributions and their pictures, in every format."""

import html
import math
import re

import numpy as np
import pytest

from silva_audit.render import markdown
from silva_audit.render.depth_plots import depth_charts
from silva_audit.render.digest import Digest
from silva_audit.render.trajectory_plots import residual_map
from silva_audit.report.distribution import converged_share, spread
from silva_audit.report.loops import STEP_CHANGES, ConsideredLoop
from silva_audit.report.wording import metric_change, percent
from tests.render import sample_reports as sample
from tests.render.test_text import TEXTS, every_format, summary

WHOLE_REPORTS = ("terminal", "plain", "html", "md", "tex")
each_whole_report = pytest.mark.parametrize("name", WHOLE_REPORTS)
each_report_with_remedies = pytest.mark.parametrize("name", ["terminal", "plain", "html", "md"])


def words(name, report):
    """Return what a reader of a format sees, on one line."""
    text = TEXTS[name](report).split("plotly.js v")[0]
    if name == "html":
        text = re.sub(r"<(script|style).*?</\1>|<[^>]*>", "", text, flags=re.DOTALL)
    return " ".join(re.sub(r"\\emph|[\\{}*]", "", html.unescape(text)).split())


@pytest.mark.parametrize("name", [*WHOLE_REPORTS, "junit"])
def test_a_looped_model_answers_three_questions_and_claims_no_equilibrium(name):
    text = words(name, sample.looped())
    for part in (
        "No equilibrium is claimed",
        "The accuracy is 95% ",
        "Does it settle? No. Iterated further, 3 samples cycle with period 2, and 45 samples drift",
        "How many loops are enough? 4 of its 8. The accuracy is 94.5% there, and 95% at 8",
        "Do more loops hurt? Yes, first at 16. The accuracy is 95% at 8 loops, and 61% at 32",
    ):
        assert part in text
    assert "stable fixed point" not in text and "equilibrium point" not in text


@each_whole_report
def test_a_loop_whose_step_changes_gets_its_curve_though_it_is_no_point(name):
    report = sample.looped(depth={"own": 32, "worse": []})
    loop = ConsideredLoop(
        place="net.py:7", outcome="undecided", reason=STEP_CHANGES, depth=report.points[0].depth
    )
    text = words(name, report.model_copy(update={"points": [], "loops": [loop]}))
    assert "No equilibrium is claimed" in text and "No equilibrium was found in" not in text
    assert "Its step changes" in text and "How many loops are enough? 4 of its 32." in text


def test_the_questions_lead_a_failing_loops_screen():
    report = sample.looped(expect="fixed-point")
    report.findings[0] = sample.finding("not-converged", "fail", "loop", "word " * 200)
    lines = summary(report.model_copy(update={"verdict": "fail"})).splitlines()
    text = "\n".join(lines)
    assert len(lines) <= 28
    assert text.index("Do more loops hurt?") < text.index("FAIL not-converged")


@pytest.mark.parametrize(
    ("changes", "answer"),
    [
        ({"worse": [], "metric": 8 * [0.95]}, "No, up to 32."),
        ({"worse": []}, "Not beyond sampling error, up to 32."),
        ({"worse": [], "metric": None}, "Unknown without labels. 40% of its answers change"),
        ({"worse": [], "has_stopped": True}, "No. The solver stops by itself"),
        ({"own": 32}, "Unknown. It cannot be run past its own 32 loops."),
        (
            {"metric": 7 * [0.95] + [None]},
            "Yes, first at 16. The accuracy is 95% at 8 loops, and not",
        ),
        ({"agreement": []}, "Not measured."),
    ],
)
def test_more_loops_are_called_harmless_only_if_that_was_shown(changes, answer):
    assert f"Do more loops hurt? {answer}" in words("plain", sample.looped(depth=changes))


@each_whole_report
def test_the_metric_as_run_at_the_fixed_point_and_under_the_advice(name):
    report = sample.failing()
    point = report.points[1]
    report.points[1] = point.model_copy(
        update={
            "drift": point.drift.model_copy(
                update={"metric": 0.9, "own_flips": 7, "predictions": 100}
            ),
            "advice": point.advice.model_copy(update={"metric": 0.925, "agreement": 0.96}),
        }
    )
    assert "93% at the fixed point and 96% under the advice" in words(name, report)
    scored = report.model_copy(update={"quality": sample.looped().quality})
    assert "as run, 90% at the fixed point and 92.5% under the advice" in words(name, scored)


@each_whole_report
def test_the_median_and_the_95th_percentile_are_shown(name):
    radii, residuals = np.linspace(0.2, 0.6, 48), [1e-6] * 36 + [0.1] * 12
    text = words(name, sample.healthy(damped_radius=radii.tolist(), residual=residuals))
    assert re.search(r"0\.4(?!\d)", text) and "0.58" in text and "75%" in text


def test_a_looser_tolerance_says_what_it_saves_and_what_it_costs():
    stopping = {"tolerance": 0.1, "change": {}, "edit": "set `tol=0.1`", "agreement": 1}
    depth = {"stopping": stopping | {"calls": 6, "own_calls": 8}, "stand_in": "anderson"}
    judged, fixed = (words("md", sample.looped(e, depth)) for e in ("fixed-point", "fixed-depth"))
    assert "6 calls of f in place of 8 (25% fewer). But the state may then be no fixed" in judged
    assert "(25% fewer). The model's own solver" in fixed and "anderson stood in" in fixed


def test_a_spread_is_numpys_over_the_finite_values():
    values = np.random.default_rng(0).lognormal(size=37)
    expected = np.quantile(values, [0.5, 0.95, 1])
    assert spread([*values, None, math.nan, math.inf]) == pytest.approx(expected)
    assert (spread([2.0]), spread([None])) == ((2, 2, 2), (None, None, None))
    assert converged_share([1e-4, 1e-2, None, math.nan], 1e-3) == 0.25


def test_only_all_and_none_read_as_100_and_0_percent():
    shares = (0, 1e-5, 0.05, 0.953, 0.99999, 1)
    assert list(map(percent, shares)) == ["0%", "0.001%", "5%", "95.3%", "99.999%", "100%"]


@each_report_with_remedies
def test_each_remedy_is_printed_once(name):
    why = "No solver helps. Retrain with `a. B` as a penalty."
    findings = [
        sample.finding("not-converged", "fail", remedy=f"{why} Or fix the depth."),
        sample.finding("unstable", "fail", remedy=why),
    ]
    text = words(name, sample.report("fail", [sample.point(no_advice=why)], findings))
    assert text.count("No solver helps") == text.count("as a penalty") == 1
    assert "Or fix the depth" in text and "As for" not in text
    assert "also the fix for unstable." in text or "Fix for these 2 findings" in text
    findings[1] = sample.finding("unstable", "fail", remedy=f"{why} Or damp it.")
    text = words(name, sample.report("fail", [sample.point()], findings))
    assert text.count("No solver helps") == 1 and "As for not-converged. Or damp it." in text


@each_report_with_remedies
def test_advice_is_given_once_in_the_solvers_own_names(name):
    edit = {"edit": "pass `steps=80` to `solve`", "cause": "It stops on a mean."}
    advice = sample.failing().points[1].advice.model_copy(update=edit | {"calls": 9, "missed": 2})
    findings = [sample.finding(rule, "fail", remedy=advice.remedy) for rule in sample.CORE[1:3]]
    text = words(name, sample.report("fail", [sample.point(advice=advice)], findings))
    assert text.count("steps=80") == text.count("It stops on a mean.") == 1
    assert "Make the change advised at layers.0." in text and "sample but 2" in text
    assert "SolverConfig" not in text and "on every sample" not in text


def test_the_depth_plot_marks_the_models_own_depth():
    report = sample.looped()
    (chart,) = depth_charts(Digest(report, report.points[0]))
    drawn = {series.name: list(series.x) for series in chart.series}
    assert drawn["own depth, 8"] == [8, 8] and drawn["clearly worse"] == [16, 24, 32]
    assert "| 4 | 94.5% | 99% | enough |" in markdown(report)


def test_images_lie_side_by_side_with_their_first_row_on_top():
    image = {"shape": [2, 3], "steps": [4, 8], "log_residual": [range(6), range(6, 12)]}
    report = sample.looped(worst=image)
    raster = residual_map(Digest(report, report.points[0])).raster
    assert np.nan_to_num(raster.values, nan=-1).tolist() == [
        [3, 4, 5, -1, 9, 10, 11],
        [0, 1, 2, -1, 6, 7, 8],
    ]


@every_format
def test_records_whose_lists_do_not_fit_still_render(render):
    report = sample.looped(depth={"steps": [8]}, worst={"shape": [5, 5]})
    assert "No equilibrium is claimed" in render(report)


def test_a_metric_that_does_not_change_is_said_to_stay():
    assert metric_change("accuracy", 0.9375, 0.9375) == "accuracy stays at 93.8%"
    assert metric_change("accuracy", 0.9582, 0.9554) == "accuracy goes from 95.8% to 95.5%"
    assert metric_change("mse", 0.25, None) == "mse goes from 0.25 to not finite"


@pytest.mark.parametrize("length", [1, 60, 100, 140, 185])
def test_the_answers_give_up_their_evidence_before_a_failure_is_cut(length):
    report = sample.looped(expect="fixed-point")
    message, remedy = "cause " * 20 + "seen.", "cure " * length + "done."
    report.findings[0] = sample.finding("not-converged", "fail", "loop", message, remedy=remedy)
    text = summary(report.model_copy(update={"verdict": "fail"}))
    assert len(text.splitlines()) <= 28 and "Do more loops hurt? Yes, first at 16." in text
    assert message in " ".join(text.split()) and remedy in " ".join(text.split())
    assert "..." not in text
    if length in (1, 140):
        assert ("The accuracy is 94.5% there" in text) == (length == 1)


def test_the_accuracy_of_a_model_that_is_all_nan_is_explained_and_has_no_error_bar():
    report = sample.looped()
    quality = report.quality.model_copy(update={"value": 0.0, "error": 0.027})
    report = report.model_copy(update={"quality": quality})
    assert "0% ± 2.7% as run" in str(report)
    point = report.points[0]
    report.points[0] = point.model_copy(update={"finite": [False] * len(point.finite)})
    assert "is 0% as run. A prediction with NaN counts as wrong." in str(report)

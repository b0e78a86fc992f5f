"""What the page of a sweep or of a training run says."""

import html
import json
import math
import re

import pytest

from silva_audit.batch.sweep.succession import stages
from silva_audit.batch.sweep.table import report_rows, summary_page
from silva_audit.render import timeline_html
from tests.render import sample_reports as sample
from tests.render.sample_reports import solve

GOOD, BAD = 1e-5, 0.02


def words(page):
    body = re.sub(r"<script.*?</script>", "", page[: page.index("</main>")], flags=re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body.split("<main>")[1])).split())


def traces(page):
    scripts = re.findall(r'<script type="application/json">(.*?)</script>', page)
    return [json.loads(script)["data"] for script in scripts]


def training(rows):
    return timeline_html("Training", rows, x="step")


def checkpoint(name, accuracy=0.9, **statuses):
    findings = [sample.finding(rule, statuses.get(rule, "pass")) for rule in sample.CORE]
    findings = [finding.model_copy(update={"deciding": True}) for finding in findings]
    report = sample.report("fail" if statuses else "pass", [sample.point(samples=4)], findings)
    quality = sample.looped().quality.model_copy(update={"value": accuracy})
    return report_rows(name, report.model_copy(update={"quality": quality}), None)


def test_a_run_tells_when_it_stopped_converging_and_became_unstable():
    radii = {0: 0.5, 100: 0.7, 200: 0.95, 300: 1.04, 400: 1.3}
    rows = [solve(k, BAD if k >= 150 or k == 3 else GOOD, radii.get(k)) for k in range(500)]
    rows += [solve(k, training=False) for k in (99, 99, 499)]
    for k, value in ((0, 2.0), (140, 0.25), (160, 0.5), (499, math.nan)):
        rows.append({"step": k, "training": True, "metric_name": "loss", "metric": value})
    page = training(rows)
    before, after = words(page).split(" Validation Did it converge? ")
    for part in (
        "Training: stopped converging at step 150, and became unstable by step 300.",
        "500 steps (351 failed), 1 equilibrium point. First failure: step 3.",
        "From there on it did not converge at 350 of 350 measured steps.",
        "It had recovered from 1 lapse, the first at step 3.",
        "damped radius was 0.95 at step 200, and 1.04 at step 300.",
        "It began at 2 and ended at NaN or Inf. It was lowest at step 140: 0.25.",
        "stopped converging, it went from 0.25 at step 140 to 0.5 at step 160.",
    ):
        assert part in before
    assert after.startswith("Yes. It converged at all 2 measured steps.")
    assert "Did not converge 0 150 to 499 350 of 350 residual 0.02 (limit 1e-3)" in after
    assert "Was unstable 0 300 to 400 2 of 2 damped radius 1.3 (limit 1)" in after
    assert page.count("<tr>") == 1 + 3


@pytest.mark.parametrize(
    ("lapses", "headline"),
    [
        (range(100), "Did not converge from the start."),
        (range(10), "Did not converge from step 0 to step 9."),
        ([40], "Did not converge at step 40."),
        ([99], "Stopped converging at step 99."),
        ([*range(50, 70), *range(71, 99)], "Stopped converging at step 50."),
        (range(19, 100, 4), "Did not converge at times from step 19 to step 99."),
    ],
)
def test_only_a_lasting_lapse_is_called_a_stop(lapses, headline):
    rows = [solve(k, BAD if k in lapses else GOOD) for k in range(100)]
    assert f"fail {headline} 100 steps" in words(training(rows))


def test_a_validation_that_ends_badly_outranks_a_lapse_in_training():
    rows = [solve(k, BAD if k == 0 else GOOD) for k in range(10)]
    rows += [solve(4, training=False), solve(9, BAD, training=False)]
    assert "fail Validation: stopped converging by step 9." in words(training(rows))


def test_the_worst_batch_and_point_of_a_step_decide_it():
    rows = [solve(0), solve(1), solve(1, math.nan, point="1"), solve(1, point="1")]
    text = words(training(rows))
    assert 'First failure: step 1, at the point "1".' in text
    assert "was 1e-5 at step 0, and not finite at step 1" in text


def test_an_accelerated_solver_is_not_called_unstable_for_its_radius():
    rows = [solve(0, radius=0.5), solve(1, radius=1.2, accelerated=True, verdict="inconclusive")]
    text = words(training(rows))
    assert "Inconclusive: step 1." in text and "plain iteration would be unstable" in text
    assert "Was it stable? Yes, where it was judged." in text


def test_a_sweep_tells_what_the_rules_found_and_what_the_metric_did():
    rows = (
        checkpoint("best.pt", 0.95) + checkpoint("epoch1.pt", 0.8) + checkpoint("epoch2.pt", 0.95)
    )
    rows += checkpoint("epoch3.pt", 0.6, **{"not-converged": "fail", "unstable": "unmeasured"})
    page = summary_page(rows)
    for part in (
        "Stopped converging at epoch3.pt.",
        "Was it stable? Yes, where it was judged.",
        "It began at 80% and ended at 60%. It was highest at epoch2.pt: 95%.",
        "no epoch or step of its own: best.pt.",
    ):
        assert part in words(page)
    line, apart, _ = traces(page)[0]
    assert (line["x"], apart["x"], apart["mode"]) == ([1, 2, 3], [0], "markers")


def test_seeds_are_neither_joined_nor_told_as_a_story():
    rows = checkpoint("seed0.pt") + checkpoint("seed1.pt", 0.7, unstable="fail")
    page = summary_page(rows + checkpoint("seed2.pt"))
    text = words(page)
    assert "1 of 3 checkpoints failed." in text and "silva-audit compare" in text
    assert "At 2 of 3 checkpoints. It was unstable at seed1.pt." in text
    assert not re.search("first failure|became|stopped conv|began", text, re.IGNORECASE)
    drawn = [trace for plot in traces(page) for trace in plot if "limit" not in trace["name"]]
    assert {trace["mode"] for trace in drawn} == {"markers"}


@pytest.mark.parametrize(
    ("names", "ordered"),
    [
        ("epoch2.pt epoch10.pt last.pt", 2),
        ("epoch=0-step=50.ckpt epoch=0-step=100.ckpt epoch=1-step=150.ckpt", 3),
        ("checkpoint-500/model.safetensors checkpoint-1000/model.safetensors", 2),
        ("resnet18_seed3_e1.pt resnet18_seed3_e2.pt", 2),
        ("model_500.pt model_1000.pt", 2),
        ("epoch4.pt epoch5_best.pt epoch6.pt last.pt", 3),
        ("epoch4.pt epoch5.pt epoch5_best.pt best_epoch3.pt epoch5-last.pt", 2),
        ("best_epoch3.pt best_epoch8.pt", 2),
        ("epoch7_seed0.pt epoch9_seed1_best.pt", 0),
        ("seed0.pt seed1.pt", 0),
        ("0.pt 1.pt 42.pt", 0),
        ("width100.pt width200.pt", 0),
        ("baseline.pt ours.pt", 0),
        ("a/epoch1.pt a/epoch2.pt b/epoch3.pt", 0),
        ("epoch9_lr1.pt epoch9_lr2.pt", 0),
        ("epoch7_seed0.pt epoch9_seed1.pt", 0),
        ("epoch7_ours.pt epoch9_baseline.pt", 0),
    ],
)
def test_only_names_that_count_the_stages_of_one_run_have_an_order(names, ordered):
    assert stages(names.split()) == set(names.split()[:ordered])


def test_a_sweep_plots_the_metric_once_and_each_points_median():
    figures = {"metric": 0.875, "metric_name": "psnr", "converged": 0.5, "residual_median": 3e-7}
    rows = [solve("a", point=name, **figures) for name in "pq"]
    metric, residual, converged = traces(timeline_html("Run", rows, x="step"))[:3]
    assert [(trace["name"], trace["y"]) for trace in metric] == [("psnr", [0.875])]
    assert [trace["y"] for trace in converged] == [[0.5], [0.5]]
    assert {trace["name"]: trace["y"] for trace in residual}["q, median"] == [3e-7]


def test_a_long_timeline_stays_small_and_keeps_its_spike():
    rows = [solve(step) for step in range(100_000)]
    rows[54_321] = solve(54_321, residual=0.000987)
    page = training(rows)
    assert len(page.encode()) < 5.6e6 and "0.000987" in page and "Nothing failed" in page
    assert "Nothing was judged" in training([])

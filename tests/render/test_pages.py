import json
import re

import numpy as np
import pytest

from silva_audit.render import all_formats, timeline_html
from silva_audit.render.chart import thin
from tests.render import sample_reports as sample
from tests.render.browser import DESKTOP, PHONE

html = all_formats()["html"].render


def row(x, **fields):
    numbers = {"residual": 1e-5, "damped_radius": 0.7, "iterations": 12}
    limits = {"max_residual": 1e-3, "max_radius": 1.0}
    return {"at": x, "point": "deq", "verdict": "pass"} | numbers | limits | fields


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_plots_draw_offline_and_text_stays_text(opened, size):
    with opened(html(sample.failing(sample.HOSTILE)), size) as page:
        plots = page.locator(".plot").all()
        assert len(plots) == 10
        assert all(plot.locator(".js-line, .point").count() for plot in plots)
        assert f"Inference only.{sample.HOSTILE}" in page.inner_text("main")
        assert page.locator("img").count() == 0


def test_a_looped_models_answers_and_curve_are_on_the_first_screen(opened):
    with opened(html(sample.looped(metric=sample.HOSTILE))) as page:
        boxes = [part.bounding_box() for part in page.locator(".depth .card, .depth .plot").all()]
        assert len(boxes) == 4 and all(box["y"] + box["height"] < 720 for box in boxes)
        assert page.locator(".hm image").count() == 1 and page.locator("img").count() == 0
        page.click("tr[data-sample='24']")


def test_samples_sort_link_and_print(opened):
    with opened(html(sample.healthy())) as page:
        page.click("tr[data-sample='24']")
        assert page.locator(".legendtext", has_text=r"sample 24").count() == 5
        page.click("tr[data-sample='24']")
        assert page.locator(".legendtext", has_text=r"sample 24").count() == 1
        page.click(".samples th >> nth=0")
        order = list(map(int, page.locator(".samples td:first-child").all_inner_texts()))
        assert order == sorted(order, reverse=True)
        assert page.pdf().startswith(b"%PDF")


def test_the_stability_disc_is_where_the_damped_radius_is_one(opened):
    with opened(html(sample.healthy(alpha=0.25))) as page:
        x, y = page.locator(".plot").nth(1).evaluate("p => [p.data[0].x, p.data[0].y]")
    assert np.abs(0.75 + 0.25 * (np.array(x) + 1j * np.array(y))) == pytest.approx(1, abs=1e-5)
    assert (min(x), max(x)) == (-7, 1)


def test_100_000_samples_stay_small_and_the_worst_is_shown():
    point = sample.point(samples=100_000, steps=500)
    point.residual[77_777] = 0.5
    points = [point.model_copy(update={"name": f"p{k}"}) for k in range(4)]
    text = html(sample.report("fail", points, []))
    assert len(text.encode()) < 8e6 and 'data-sample="77777"' in text


def test_a_sweep_marks_its_first_failure_and_links_only_nearby(opened):
    name = f'<a href="x">{sample.HOSTILE}'
    rows = [
        row("epoch2", report="epoch 2.html"),
        {"at": "epoch3", "point": None, "verdict": "error", "message": "truncated"},
        row(name, verdict="fail", residual=None, damped_radius=1.2, report="javascript:x"),
        row("epoch11", verdict="fail", residual=0.0),
    ]
    with opened(timeline_html("Run", rows, x="at"), PHONE) as page:
        assert f"First failure: {name}, at deq." in page.inner_text("h1")
        assert page.locator(".legendtext", has_text="first failure").count() == 3
        links = [a.get_attribute("href") for a in page.locator("main a[href]").all()]
        assert links == ["./epoch%202.html", "./javascript%3Ax"]
        assert page.locator("svg a").count() == 0 and "truncated" in page.inner_text("table")


def test_a_sweep_plots_the_metric_once_and_each_points_median():
    figures = {"metric": 0.875, "metric_name": "psnr", "converged": 0.5, "residual_median": 3e-7}
    text = timeline_html("Run", [row("a", point=name, **figures) for name in "pq"], x="at")
    scripts = re.findall(r'<script type="application/json">(.*?)</script>', text)
    metric, converged, residual = (json.loads(script)["data"] for script in scripts[:3])
    assert [(trace["name"], trace["y"]) for trace in metric] == [("psnr", [0.875])]
    assert [trace["y"] for trace in converged] == [[0.5], [0.5]]
    assert {trace["name"]: trace["y"] for trace in residual}["q, median"] == [3e-7]


def test_a_long_timeline_stays_small_and_keeps_its_spike():
    rows = [row(step) for step in range(100_000)]
    rows[54_321] = row(54_321, residual=0.000987)
    text = timeline_html("Training", rows, x="at")
    assert len(text.encode()) < 5.6e6 and "0.000987" in text and "Nothing failed" in text
    assert "Nothing was judged" in timeline_html("Training", [], x="at")


def test_thinning_keeps_ends_spikes_dips_and_gaps():
    values = np.random.default_rng(0).uniform(size=10_001)
    values[[17, 5000, 5001]] = -3, 9, np.nan
    kept = thin(values, 100)
    assert {0, 17, 5000, 5001, 10_000} <= set(kept) and len(kept) < 110

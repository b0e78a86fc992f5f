"""The pages in a browser. Loading one is slow, so each test does much with it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from silva_audit import audit
from silva_audit.batch.sweep.table import CheckpointReport, error_rows, report_rows, summary_page
from silva_audit.render import all_formats, timeline_html
from silva_audit.render.chart import thin
from silva_audit.render.digest import Digest
from silva_audit.render.plots import eigenvalues
from silva_networks import SILVACortexLayer, SolverConfig
from tests.render import sample_reports as sample
from tests.render.browser import DESKTOP, PHONE, assert_usable, cut_numbers, resize

html = all_formats()["html"].render

MARKS = """(point) => [...point.querySelectorAll(".linked figure")].map((figure) => {
    const plot = figure.querySelector(".plot"), last = plot.data.at(-1);
    const shapes = plot.querySelectorAll(".scatterlayer .trace:last-child path").length;
    const note = figure.querySelector(".unmarked").textContent;
    return last.meta === "chosen" && shapes ? { name: last.name, x: last.x, y: last.y } : note;
})"""


def in_view(locator, page):
    """The share of an element's height that is on the screen."""
    box, height = locator.bounding_box(), page.viewport_size["height"]
    return (min(box["y"] + box["height"], height) - max(box["y"], 0)) / box["height"]


def marks_of_each_row(page, point, rows=slice(None)):
    """Select each row from the keyboard, and return what the linked plots then show of it."""
    marks = {}
    for button in point.locator("tr[data-sample] button").all()[rows]:
        button.evaluate("(button) => { button.focus(); button.scrollIntoView(false); }")
        page.keyboard.press("Enter")
        assert button.get_attribute("aria-pressed") == "true" and in_view(button, page) > 0.9
        assert in_view(point.locator(".linked .plot").first, page) > 0.3
        marks[int(button.inner_text())] = point.evaluate(MARKS)
    return marks


def copied(page, button):
    button.click()
    assert button.inner_text() == "Copied"
    page.context.grant_permissions(["clipboard-read"])
    return page.evaluate("navigator.clipboard.readText()")


@pytest.mark.filterwarnings("ignore::silva_networks.solvers.ConvergenceWarning")
def test_every_row_of_a_real_audit_is_found_in_every_plot(opened):
    """More samples than keep a curve, in two batches, and one of them not finite."""
    config = SolverConfig(max_iter=8, alpha=0.5)
    model = SILVACortexLayer(4, 6, state_network=torch.nn.Linear(6, 6), config=config).eval()
    x = torch.randn(600, 4)
    x[7] = math.nan
    report = audit(model, x, batch_size=300, effort="quick")
    (point,) = report.points
    with opened(html(report)) as page:
        assert_usable(page)
        for size in (PHONE, DESKTOP):
            resize(page, size)
            marks = marks_of_each_row(page, page.locator("#point-1"))
            assert set(marks.pop(7)) == {"Sample 7 is not in this plot: its state has NaN or Inf."}
            for field in (point.residual, point.damped_radius):
                assert np.nanargmax(np.array(field, dtype=float)) in marks
            for k, (curve, spectrum, residual, radius) in marks.items():
                assert curve["name"] == f"sample {k}"
                assert curve["y"][-1] == pytest.approx(point.residual[k], rel=0.02)
                assert residual["y"] == [pytest.approx(point.residual[k], rel=1e-5)]
                assert radius["y"] == [pytest.approx(point.damped_radius[k], rel=1e-5)]
                damped = np.abs(
                    0.5 + 0.5 * (np.array(spectrum["x"]) + 1j * np.array(spectrum["y"]))
                )
                assert damped.max() == pytest.approx(point.damped_radius[k], rel=5e-3)
            assert cut_numbers(page) == []


def test_a_report_with_every_outcome_is_usable_and_its_text_stays_text(opened):
    report = sample.failing(sample.HOSTILE)
    report.points[0] = sample.point(samples=1, curves=[], eigenvalues=[])
    with opened(html(report)) as page:
        plots = page.locator(".plot").all()
        assert len(plots) == 6
        assert all(plot.locator(".js-line, .point").count() for plot in plots)
        assert f"Inference only.{sample.HOSTILE}" in page.inner_text("#waived")
        assert page.locator("img").count() == 0
        page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        assert_usable(page)

        button = page.locator("#citations button")
        for size in (PHONE, DESKTOP):
            resize(page, size)
            bibtex = " ".join(work.bibtex for work in report.citations)
            assert copied(page, button).split() == bibtex.split()
            ((k, marks),) = marks_of_each_row(page, page.locator("#point-2"), slice(1)).items()
            assert [mark["name"] for mark in marks] == [f"sample {k}"] * 4
            page.keyboard.press("Space")
            assert page.locator("#point-2").evaluate(MARKS) == [""] * 4
        page.wait_for_function(
            "(button) => button.innerText == 'Copy'", arg=button.element_handle()
        )

        for link in page.locator("nav a").all():
            assert page.locator(link.get_attribute("href")).count() == 1
        doi = page.locator("#citations a", has_text="doi:10.24432/C50P49")
        assert doi.get_attribute("href") == "https://doi.org/10.24432/C50P49"
        page.click("#point-2 .samples th >> nth=0")
        order = list(map(int, page.locator("#point-2 .samples td:first-child").all_inner_texts()))
        assert order == sorted(order, reverse=True)
        assert page.pdf().startswith(b"%PDF")


def test_an_inconclusive_report_with_few_spectra_says_what_it_lacks(opened):
    report = sample.report("inconclusive", [sample.point(eigenvalues=[])], sample.empty().findings)
    report.points[0].eigenvalues.extend(sample.point().eigenvalues[1:3])
    with opened(html(CheckpointReport(**dict(report))), PHONE) as page:
        assert in_view(page.locator("#what-to-do .fix"), page) == 1
        assert page.get_attribute("nav a >> nth=0", "href") == "sweep.html"
        assert "for 2 of 48 samples" in page.inner_text(".linked")
        assert_usable(page)
        (marks,) = marks_of_each_row(page, page.locator("#point-1"), slice(1)).values()
        assert marks[1] == "Sample 24 is not in this plot: the report holds no such values for it."
        assert [marks[k]["name"] for k in (0, 2, 3)] == ["sample 24"] * 3
        keys = "['Tab', 'PageUp', 'f']"
        press = "new KeyboardEvent('keydown', { key, bubbles: true, cancelable: true })"
        assert page.evaluate(
            f"{keys}.every((key) => document.activeElement.dispatchEvent({press}))"
        )


def test_the_first_screen_has_the_advice_on_a_phone_and_a_looped_models_answers(opened):
    report = sample.failing()
    for k, point in enumerate(report.points):
        report.points[k] = sample.point(
            point.name, 1, curves=[], eigenvalues=[], advice=point.advice
        )
    with opened(html(report), PHONE) as page:
        assert in_view(page.locator("#what-to-do .paste"), page) == 1
        lines = copied(page, page.locator("#what-to-do button")).splitlines()
        assert lines == ["from silva_networks import SolverConfig", sample.CONFIG]
    with opened(html(sample.looped(metric=sample.HOSTILE))) as page:
        shares = [in_view(part, page) for part in page.locator(".depth .card, .depth .plot").all()]
        assert shares == pytest.approx([1] * 4)
        assert page.locator(".hm image").count() == 1 and page.locator("img").count() == 0


def test_a_sweep_is_usable_and_links_only_nearby(opened):
    name = f'<a href="x">{sample.HOSTILE} epoch'
    rows = report_rows(f"{name}2", sample.healthy(), "epoch 2.html") + error_rows(
        f"{name}3", "cut off"
    )
    rows += report_rows(f"{name}4", sample.failing(), "javascript:x")[1:]
    rows += [replace(rows[-1], checkpoint=f"{name}11", residual=0.0, report=None)]
    with opened(summary_page(rows)) as page:
        assert f"Became unstable by {name}4." in page.inner_text("h1")
        assert page.locator(".legendtext", has_text="became unstable").count() == 4
        links = [a.get_attribute("href") for a in page.locator("main a[href]").all()]
        assert links == ["./epoch%202.html", "./javascript%3Ax"]
        assert page.locator("svg a").count() == 0 and "cut off" in page.inner_text("table")
        assert_usable(page)


def test_a_training_page_is_usable(opened):
    rows = [sample.solve(k, 1.89e-3 if k > 20 else 1e-5, 0.5 + k / 60) for k in range(40)]
    rows += [sample.solve(k, math.nan, training=False, iterations=None) for k in (19, 39)]
    with opened(timeline_html("Training", rows, x="step"), PHONE) as page:
        assert in_view(page.locator(".story .card").first, page) == 1
        assert_usable(page)


def test_the_stability_disc_is_where_the_damped_radius_is_one():
    report = sample.healthy(alpha=0.25)
    disc = eigenvalues(Digest(report, report.points[0])).series[0]
    assert np.abs(0.75 + 0.25 * (disc.x + 1j * disc.y)) == pytest.approx(1)
    assert (min(disc.x), max(disc.x)) == pytest.approx((-7, 1))


def test_100_000_samples_stay_small_and_the_worst_is_shown():
    point = sample.point(samples=100_000, steps=500)
    point.residual[77_777] = 0.5
    points = [point.model_copy(update={"name": f"p{k}"}) for k in range(4)]
    text = html(sample.report("fail", points, []))
    assert len(text.encode()) < 8e6 and 'data-sample="77777"' in text


def test_thinning_keeps_ends_spikes_dips_and_gaps():
    values = np.random.default_rng(0).uniform(size=10_001)
    values[[17, 5000, 5001]] = -3, 9, np.nan
    kept = thin(values, 100)
    assert {0, 17, 5000, 5001, 10_000} <= set(kept) and len(kept) < 110

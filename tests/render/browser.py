"""Checks that every page must pass in a browser. The fixture `opened` loads a page."""

import os
from pathlib import Path

import pytest

AXE = Path(__file__).parents[2] / ".peers/node_modules/axe-core/axe.min.js"
DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 640}

_PLOTS_FIT = """() => [...document.querySelectorAll(".js-plotly-plot")].every(
    (plot) => Math.abs(plot.querySelector("svg").clientWidth - plot.clientWidth) < 2)"""
_CUT_NUMBERS = r"""() => {
    const cut = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const node = texts.currentNode;
        if (node.parentElement.closest("script, noscript, svg, pre, .paste, .contents")) continue;
        const frame = node.parentElement.closest(".scroll") ?? document.body;
        const edge = frame.getBoundingClientRect();
        for (const figure of node.data.matchAll(/\b\d[\d.,]*(e-?\d+)?\b/g)) {
            const range = new Range();
            range.setStart(node, figure.index);
            range.setEnd(node, figure.index + figure[0].length);
            const boxes = [...range.getClientRects()];
            if (boxes.some((box) => box.top > boxes[0].top || box.right > edge.right + 1)) {
                cut.push(figure[0]);
            }
        }
    }
    return cut;
}"""
_EXPECT_TAB_STOPS = """() => {
    const controls = [...document.querySelectorAll("a[href], button, summary, [tabindex='0']")];
    const stops = controls.filter((control) => control.checkVisibility());
    window.unreached = new Set(stops);
    document.onkeyup = () => {
        const control = document.activeElement, box = control.getBoundingClientRect();
        const isOutlined = getComputedStyle(control).outlineStyle !== "none";
        if (isOutlined && box.bottom > 0 && box.top < innerHeight) unreached.delete(control);
    };
    document.body.tabIndex = -1;
    document.body.focus();
    return stops.length;
}"""
# A plot's drawing is thousands of shapes, which are one picture to a reader and slow to check.
_RUN_AXE = """async () => {
    const options = { resultTypes: ["violations"] };
    const { violations } = await axe.run({ exclude: [".main-svg"] }, options);
    return violations.filter(({ impact }) => ["serious", "critical"].includes(impact))
        .map(({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`);
}"""


def resize(page, size):
    page.set_viewport_size(size)
    page.wait_for_function(_PLOTS_FIT)


def cut_numbers(page):
    """The numbers that are broken over two lines, or that run past the edge of their table."""
    return page.evaluate(_CUT_NUMBERS)


def tab_through(page):
    """Press Tab once for each control. Returns those that never showed a focus ring in view."""
    for _ in range(page.evaluate(_EXPECT_TAB_STOPS)):
        page.keyboard.press("Tab")
    return page.evaluate("[...unreached].map((control) => control.outerHTML)")


def serious_faults(page):
    """What axe-core finds serious or critical in the page as it is now."""
    if not AXE.exists():
        reason = "run `make test`, which installs axe-core"
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    if not page.evaluate("'axe' in window"):
        page.add_script_tag(content=AXE.read_text(encoding="utf-8"))
    return page.evaluate(_RUN_AXE)


def assert_usable(page):
    """Check the page on a desktop in the light theme, and on a phone in the dark one."""
    for size, scheme in ((DESKTOP, "light"), (PHONE, "dark")):
        page.emulate_media(color_scheme=scheme)
        resize(page, size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert cut_numbers(page) == []
        assert tab_through(page) == []
        assert serious_faults(page) == []

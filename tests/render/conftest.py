import contextlib
import shutil

import pytest

from tests.render.browser import DESKTOP

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]


# Playwright runs an event loop until it is closed, which other modules' tests must not meet.
@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a page's text, and checks that it fits, logs no error and asks for nothing else."""

    @contextlib.contextmanager
    def open_page(text, size=DESKTOP):
        (path := tmp_path / "page.html").write_text(text, encoding="utf-8")
        page = browser.new_page(viewport=size, offline=True)
        errors, requests = [], []
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        assert (errors, requests) == ([], [path.as_uri()])
        page.close()

    return open_page

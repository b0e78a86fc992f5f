"""Pictures of HTML pages, taken with Chromium."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from . import DOCS


def take_picture(page: Path, name: str, width: int, height: int) -> None:
    """Save the top of a page, once its plots are drawn, as docs/pictures/NAME.png."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": width, "height": height})
        tab.goto(page.absolute().as_uri(), wait_until="networkidle")
        tab.screenshot(path=DOCS / "pictures" / f"{name}.png")

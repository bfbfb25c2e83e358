"""Draws docs/images/conversion.png. It needs Playwright, and Chromium on PATH."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

import moco_nb as mn
from moco_nb import examples

DESTINATION = Path(__file__).parents[1] / "docs" / "images" / "conversion.png"


def main() -> None:
    result = mn.convert(examples.digits(), to="tflite")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(device_scale_factor=1.5, color_scheme="light")
        page.set_content(result._repr_html_())
        page.locator("img").screenshot(path=DESTINATION, omit_background=True)


if __name__ == "__main__":
    main()

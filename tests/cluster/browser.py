"""Headless Chromium, and what the tests of the pages ask it."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1360, "height": 900}

# Each word that is drawn on two lines although one could hold it, or that leaves the screen.
_BADLY_PLACED_WORDS = """() => {
  const found = [], range = document.createRange();
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  for (let text; (text = walker.nextNode()); ) {
    for (const word of text.data.matchAll(/\\S+/g)) {
      range.setStart(text, word.index);
      range.setEnd(text, word.index + word[0].length);
      const boxes = [...range.getClientRects()].filter((box) => box.width);
      const split = new Set(boxes.map((box) => box.top)).size > 1 && word[0].length < 26;
      if (split || boxes.some((box) => box.right > innerWidth)) found.push(word[0]);
    }
  }
  return found;
}"""


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "run tests/lab/setup"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as it:
        yield it


@contextmanager
def watched_page(browser, *urls):
    """Afterwards: the page asked nothing outside `urls`, and no script or policy failed."""
    requests, errors = [], []
    with browser.new_page(viewport=DESKTOP) as page:
        page.set_default_timeout(60_000)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line))
        yield page
    assert requests
    assert [url for url in requests if not url.startswith(urls)] == []
    assert not errors


def assert_fits(page, name):
    """At both widths no word is broken or cut off. The folder $SCREENSHOTS gets pictures."""
    page.wait_for_load_state()  # After a link, the title is there before the style sheets.
    faults = []
    for size, label, scheme in ((PHONE, "phone", "dark"), (DESKTOP, "desktop", "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("SCREENSHOTS"):
            page.evaluate("scrollTo(0, 0)")
            page.screenshot(path=Path(folder) / f"{name}-{label}.png", full_page=True)
        faults += [f"{label}: {word}" for word in page.evaluate(_BADLY_PLACED_WORDS)]
        if page.evaluate("document.documentElement.scrollWidth") > size["width"]:
            faults.append(f"{label}: the page scrolls sideways")
    assert not faults, (name, faults)

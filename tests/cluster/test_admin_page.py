"""The status page in headless Chromium."""

import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from demo.workspace import Workspace
from tests.admin.specimen import ODD_NAME, Specimen, fleet

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "run tests/lab/setup"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as it,
    ):
        yield it


@pytest.fixture
def daemon():
    with Workspace() as workspace:
        yield Specimen(workspace).start().wait_live()


@pytest.fixture
def page(browser, daemon):
    """Afterwards: the page asked only its daemon for anything, and no script or policy failed."""
    requests, errors = [], []
    with browser.new_page() as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line))
        yield page
    assert requests
    assert all(url.startswith(daemon.url) for url in requests)
    assert not errors


def test_the_page_follows_its_daemon_through_trouble_and_a_restart(page, daemon):
    page.goto(daemon.url)
    verdict = page.locator("#verdict")
    expect(verdict.locator("h1")).to_have_text("Ready")

    daemon.says(
        checks=[["nodes", False, ODD_NAME]],
        tables={"nodes": [{"node": ODD_NAME}]},
        certificates=[["client", ODD_NAME, 0, time.time() + 5.5 * 86400]],
    )
    expect(verdict.locator("h1")).to_have_text("Not ready")
    expect(verdict.get_by_role("img", name="Failing")).to_be_visible()
    expect(page.locator("#certificates")).to_contain_text("5 days left")
    expect(page.locator("td")).to_contain_text("<img src=x onerror=")
    assert page.locator("main img").count() == 0

    daemon.kill()
    expect(page.get_by_role("alert")).to_contain_text("No answer from the tunnel")
    daemon.says().start()
    expect(verdict.locator("h1")).to_have_text("Ready")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_five_thousand_nodes_can_be_paged_sorted_and_searched(page, daemon):
    daemon.says(tables={"nodes": fleet(5000, missing=[4321])})
    page.goto(daemon.url)
    names = page.locator("td:first-child")
    expect(names.first).to_have_text("worker4321")
    page.get_by_role("link", name="Next").click()
    expect(names.first).to_have_text("worker25")
    for first in ("worker1", "worker5000"):
        page.get_by_role("link", name="Round trip").click()
        expect(names.first).to_have_text(first)

    search = page.get_by_role("searchbox")
    search.press_sequentially("r4999")
    expect(names).to_have_text(["worker4999"])
    daemon.says(tables={"nodes": fleet(5000, missing=[4999])})
    expect(page.locator("td .state")).to_have_text("no agent")
    expect(search).to_be_focused()
    expect(search).to_have_value("r4999")


def test_the_page_is_light_or_dark_and_fits_a_phone(page, daemon):
    daemon.says(tables={"nodes": fleet(30)}, warnings=["long" * 50])
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(daemon.url)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(map(int, colour.strip("rgb()").split(","))) / 3

    assert brightness("dark") < 50 < 200 < brightness("light")

"""The status page in headless Chromium."""

import re
import time

import pytest
from playwright.sync_api import expect

from demo.workspace import Workspace
from tests.admin.specimen import ODD_NAME, Specimen, fleet
from tests.cluster.browser import assert_fits, chromium, watched_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as it:
        yield it


@pytest.fixture(scope="module")
def _running():
    with Workspace() as workspace:
        yield Specimen(workspace).start().wait_live()


@pytest.fixture
def daemon(_running):
    return _running.says()


@pytest.fixture
def page(browser, daemon):
    with watched_page(browser, daemon.url) as page:
        yield page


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


def test_an_old_page_shows_its_age_in_the_tab_and_when_scrolled(page, daemon):
    daemon.says(tables={"nodes": fleet(25), "relays": fleet(25)})
    page.clock.install()
    page.goto(daemon.url)
    age = page.locator("#age")
    page.locator("footer").scroll_into_view_if_needed()
    expect(page.locator("#verdict")).not_to_be_in_viewport()
    expect(age).to_contain_text("Live")

    page.get_by_role("button", name="Pause").press("Enter")
    page.clock.fast_forward("10:00")
    expect(age).to_have_text(re.compile(r"Paused, 1\d min old"))
    expect(age).to_be_in_viewport()
    expect(page).to_have_title(re.compile(r"^Paused, 1\d min old · tunnel on "))
    page.get_by_role("button", name="Resume").press("Enter")
    expect(page).to_have_title(re.compile("^Ready"))

    daemon.kill()
    expect(age).to_contain_text("No answer")
    page.clock.fast_forward("03:00:00")
    expect(page).to_have_title(re.compile("^No answer, 3 h old"))
    expect(age).to_be_in_viewport()
    daemon.start().wait_live()


def test_sorting_just_after_typing_keeps_the_filter(page, daemon):
    daemon.says(tables={"nodes": fleet(300)})
    page.goto(daemon.url)
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    # In one turn of the browser's loop, so that no answer can come between the two.
    page.evaluate("""() => {
        document.execCommand("insertText", false, "worker29");
        document.querySelector("th:last-child a").click();
    }""")
    expect(page.locator("th:last-child")).to_have_attribute("aria-sort", "ascending")
    expect(page.locator("td:first-child")).to_have_count(11)
    page.get_by_role("link", name="Round trip").press("Enter")
    expect(page.locator("td:first-child").nth(1)).to_have_text("worker299")
    expect(page.locator("td:first-child").first).to_have_text("worker29")

    daemon.says(tables={"relays": fleet(1), "nodes": fleet(300)})
    expect(page.locator("#table-relays")).to_be_visible()
    expect(page.locator("#table-nodes").get_by_role("link", name="Round trip")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("worker29")


def test_on_a_phone_the_cause_is_on_the_screen_and_no_word_or_port_is_broken(page, daemon):
    cause = (
        "kube-apiserver on ip-10-0-0-11 at 10.200.0.11:10250 is outside --pod-cidr 10.0.0.0/8 " * 3
    )
    daemon.says(
        node="ip-10-0-0-11.eu-central-1.compute.internal",
        checks=[["nodes", False, cause]],
        warnings=[[cause, f"Run `{cause}`."]],
        figures={"listening_on": "127.100.100.100:17443", "mode": "enforce", "links": 1}
        | dict.fromkeys("abcdefgh", "10.77.0.222"),
        tables={
            "nodes": [
                {**row, "id": "fc81de405825c9685eda4223", "detail": cause} for row in fleet(2)
            ]
        },
        timeline=[[0, cause]],
    )
    page.goto(daemon.url)
    assert_fits(page, "specimen")

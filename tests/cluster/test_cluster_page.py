"""`kubegate ui` in headless Chromium, on real daemons around stand-ins."""

import pytest
from playwright.sync_api import expect

from demo.client import ConnectRefusedError
from demo.cluster_page import UiProcess
from demo.stack import Stack
from tests.cluster.browser import assert_fits, chromium, watched_page
from tests.cluster.cluster_page import assert_shows_the_scene
from tests.view.scenes import laptop_kubeconfig


@pytest.fixture(scope="module")
def stack():
    with Stack(control_planes=3, workers=2) as stack:
        stack.wait_linked()
        yield stack


@pytest.fixture(scope="module")
def ui(stack):
    return UiProcess(stack.workspace, laptop_kubeconfig(stack), "--timeout=30s").start()


@pytest.fixture(scope="module")
def browser():
    with chromium() as it:
        yield it


@pytest.fixture
def page(browser, ui):
    with watched_page(browser, ui.wait_url()) as page:
        page.goto(ui.wait_url())
        yield page


def test_each_daemons_own_page_is_one_key_away(page, stack):
    expect(page.locator("#verdict h1")).to_have_text("All is well")
    assert_fits(page, "cluster-well")
    for _ in stack.control_planes * 2:
        with pytest.raises(ConnectRefusedError):
            stack.ticket_client(None).get("/version")
    for node, part in (
        ("cp1", "gate"),
        ("cp1", "tunnel"),
        ("worker1", "agent"),
        ("worker1", "proxy"),
    ):
        page.get_by_role("link", name=f"{part} on {node}").press("Enter")
        expect(page).to_have_title(f"Ready · {part} on {node} · KubeGate")
        assert_fits(page, part)
        page.get_by_role("link", name="The whole cluster").press("Enter")


def test_a_dead_gate_tunnel_and_proxy_and_a_gate_in_audit(page, stack):
    first, second, third = stack.control_planes
    first.gate.command += ["--mode", "audit"]
    first.gate.restart().wait_ready()
    for daemon in (second.gate, third.tunnel, stack.workers[1].proxy):
        daemon.kill()
    assert_shows_the_scene(page, audit="cp1", gate="cp2", tunnel="cp3", proxy="worker2")
    assert_fits(page, "cluster-broken")


def test_it_says_what_it_cannot_see(page, stack, ui):
    first, second, third = stack.control_planes
    third.kill()
    expect(page.locator("#unseen")).to_contain_text("cp3")
    assert_fits(page, "cluster-unseen")
    first.kill()
    second.kill()
    expect(page.locator("#verdict h1")).to_have_text("Cannot see the cluster")
    assert_fits(page, "cluster-blind")

    ui.terminate()
    assert ui.wait() == 0
    expect(page.get_by_role("alert")).to_contain_text("No answer from kubegate ui")

"""`kubegate ui` in Chromium, on an outsider's laptop before a real cluster."""

import re

import pytest
from playwright.sync_api import expect

from tests.cluster.browser import assert_fits, chromium, watched_page
from tests.cluster.cluster_page import assert_shows_the_scene
from tests.lab import deploy, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def lab():
    with deploy(control_planes=3, workers=2, control_plane_nodes=True) as lab:
        lab.wait_linked()
        yield lab


@pytest.fixture(scope="module")
def url(lab):
    laptop = lab.cluster.host("client")
    flags = [f"--kubeconfig={lab.kubeconfig}", "--no-browser", "--timeout=30s"]
    laptop.spawn(["kubegate", "ui", *flags], name="ui")
    [url] = wait_for("the address", lambda: re.findall(r"http://\S+/\n", laptop.read_log("ui")))
    return url.strip()


@pytest.fixture
def page(lab, url):
    with (
        lab.cluster.host("client").network(),
        chromium() as browser,
        watched_page(browser, url) as page,
    ):
        page.goto(url)
        yield page


def test_each_daemons_own_page_is_one_click_away(lab, page):
    expect(page.locator("#verdict h1")).to_have_text("All is well")
    for _ in range(6):
        assert lab.cluster.kubectl("get", "nodes", check=False).returncode
    outsider = lab.cluster.host("client").ip
    for node, part, section, words in (
        ("cp1", "gate", "recent_refusals", outsider),
        ("cp1", "tunnel", "nodes", "w2"),
        ("w1", "agent", "tunnels", "cp3"),
        ("w1", "proxy", "control_planes", "cp3"),
    ):
        page.get_by_role("link", name=f"{part} on {node}").click()
        expect(page).to_have_title(f"Ready · {part} on {node} · KubeGate")
        expect(page.locator(f"#table-{section}")).to_contain_text(words)
        assert_fits(page, f"real-{part}")
        page.go_back()


def test_a_dead_gate_tunnel_and_proxy_and_a_gate_in_audit(lab, page):
    forgotten = lab.daemon("gate", "cp1")
    forgotten.flags.append("--mode=audit")
    forgotten.restart()
    forgotten.wait_ready()
    for part, node in (("gate", "cp2"), ("tunnel", "cp3"), ("proxy", "w2")):
        lab.daemon(part, node).kill()
    assert_shows_the_scene(page, audit="cp1", gate="cp2", tunnel="cp3", proxy="w2")
    assert_fits(page, "real-cluster")

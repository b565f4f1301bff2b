"""What the cluster's page must show of one scene, on stand-ins and on the real cluster alike."""

import re

from playwright.sync_api import expect


def assert_shows_the_scene(page, *, audit, gate, tunnel, proxy):
    """One node's gate is in audit mode. The other three have lost the daemon they are named for."""
    expect(page.locator("#verdict h1")).to_have_text("Something is broken")
    broken = (
        ("clients", "gate", gate),
        ("to-nodes", "tunnel", tunnel),
        ("kubelets", "proxy", proxy),
    )
    for path, part, node in broken:
        hop = page.locator(f'#path-{path} .hop.bad[data-hop="{part}"]')
        expect(hop).to_contain_text(node)
        expect(page.locator(f"#node-{node} .daemons")).to_contain_text(f"{part}: down")
        problem = page.locator("#problems li", has_text=re.compile(f"{part}: down\\s+{node}", re.I))
        expect(problem).to_contain_text("Cure")
    expect(page.locator('#path-clients .hop.unknown[data-hop="API server"]')).to_contain_text(gate)
    expect(page.locator('#path-to-nodes .hop.good[data-hop="agent"]')).to_be_visible()
    expect(
        page.locator(f'#node-{proxy} .reach[data-label="{tunnel}"] .way.bad').first
    ).to_have_text("tunnel")
    expect(page.locator("#problems li", has_text="Drift")).to_contain_text("audit")

    page.get_by_role("link", name=f"gate on {audit}").click()
    expect(page.locator("#verdict")).to_contain_text("the gate is in audit mode")
    page.go_back()
    expect(page.locator("#nodes")).to_be_visible()

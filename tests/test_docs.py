"""The manual's messages, ports and links are real ones."""

import ast
import re

from cli import options
from cli.doctor import CHECKS
from tests.support import REPOSITORY

PAGE = (REPOSITORY / "docs/troubleshooting.md").read_text()


def strings_in_the_source():
    for package in ("admin", "agent", "cli", "gateway", "kubegate", "proxy"):
        for path in (REPOSITORY / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.JoinedStr):
                    yield "".join(p.value if type(p) is ast.Constant else "…" for p in node.values)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value


def test_every_quoted_message_is_in_the_source():
    source = "\n".join(strings_in_the_source())
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", PAGE)
    assert len(quoted) > 30
    assert [message for message in quoted if message not in source] == []


def test_every_check_is_described():
    assert [name for name in CHECKS if f"\n| {name} |" not in PAGE] == []


def test_the_admin_ports_are_the_real_ones():
    page = (REPOSITORY / "docs/ports.md").read_text()
    for daemon, addresses in options.ADMIN_ADDRESSES.items():
        ports = ", ".join(address.rpartition(":")[2] for address in addresses)
        assert f"| {ports} | {daemon} |" in page


def anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to #{anchor}"

"""The troubleshooting page quotes messages that exist, and the ports page has the real ports."""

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

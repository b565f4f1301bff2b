"""The manual's messages, ports, links and source paths are real ones."""

import ast
import re
from functools import cache

import pytest

from cli import options
from cli.doctor import CHECKS
from tests.support import REPOSITORY

PAGE = (REPOSITORY / "docs/troubleshooting.md").read_text()
PAGES = (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"))
BUILT = ("build", "dist")  # What the docs name in these folders exists only after a build.


def strings_in_the_source():
    for package in ("admin", "agent", "cli", "gateway", "kubegate", "proxy"):
        for path in (REPOSITORY / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.JoinedStr):
                    yield "".join(p.value if type(p) is ast.Constant else "…" for p in node.values)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value


@cache
def source_text():
    return "\n".join(strings_in_the_source())


def test_every_quoted_message_is_in_the_source():
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", PAGE)
    assert len(quoted) > 30
    assert [message for message in quoted if message not in source_text()] == []


@pytest.mark.parametrize(
    ("page", "heading", "pattern"),
    [
        ("tickets.md", "Refusals", r"(?m)^\| ([a-z][^|]+) \|"),
        ("tunnel.md", "Errors", r"(?m)^\| `([^`]+)`"),
    ],
)
def test_every_listed_error_is_in_the_source(page, heading, pattern):
    """An ellipsis, a number or a single capital stands for a part that varies."""
    text = (REPOSITORY / "docs" / page).read_text()
    messages = re.findall(pattern, text.split(f"\n## {heading}\n")[1].split("\n## ")[0])
    assert len(messages) > 10
    parts = [part for each in messages for part in re.split(r"…|'?\b[A-Z]\b'?|\d+", each)]
    assert [part for part in parts if part.strip(" ,") not in source_text()] == []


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
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to #{anchor}"


def test_every_source_path_exists():
    folders = "|".join(path.name for path in REPOSITORY.glob("[a-z]*/") if path.name not in BUILT)
    named = {
        (page.name, path.rstrip(".").replace("ARCH", "*"))
        for page in PAGES
        for path in re.findall(rf"[`\s]((?:{folders})/[\w./*-]+)", page.read_text())
        if path.endswith("/") or re.search(r"\.(py|md|json|ya?ml)\b", path)
    }
    assert len(named) > 50
    assert [(page, path) for page, path in named if not any(REPOSITORY.glob(path))] == []

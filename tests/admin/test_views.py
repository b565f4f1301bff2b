"""The pure parts of the page: wording, tables and charts."""

import pickle
import re
from html import unescape
from types import SimpleNamespace
from unittest.mock import Mock

import gevent
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, Gauge

from admin import formatting, page
from admin.history import HEIGHT, LONGEST_SPAN, WIDTH, Chart, History, Series
from admin.layout import LAYOUTS, Count
from admin.markup import words
from admin.report import DaemonView, report
from admin.tables import PAGE_ROWS, arrange
from kubegate.runtime.dial_failures import (
    KUBELET_MEMORY_SECONDS,
    MEMORY_SECONDS,
    MIN_FAILURES,
    FailureRuns,
)
from kubegate.runtime.problem import Problem
from kubegate.runtime.status import Status
from tests.admin.reading import section
from tests.admin.specimen import fleet
from tests.support import eventually

NOW = 1_000_000


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("streams", 12345, "12,345"),
        ("kubelet_port", 10250, "10250"),
        ("round_trip_seconds", 0.00042, "0.42 ms"),
        ("round_trip_seconds", 0.9999, "1 s"),
        ("grace_seconds", 3661, "1 h 1 min"),
        ("since", NOW - 90, "1 min 30 s ago"),
        ("expires_at", NOW + 86400 + 59, "in 1 d"),
        ("sent_bytes", 1_500_000, "1.5 MB"),
        ("bytes", 999_999, "1 MB"),
        ("draining", False, "no"),
        ("since", None, formatting.NOTHING),
        ("node", "né\x1b[0m", r"né\x1b[0m"),
    ],
)
def test_a_key_decides_how_its_value_reads(key, value, text):
    assert formatting.show(key, value, NOW) == text


@given(st.sampled_from(["a_at", "a_seconds", "bytes", "a"]), st.floats() | st.text())
def test_any_value_can_be_shown(key, value):
    assert formatting.show(key, value, NOW).isprintable()


def names(query):
    return [row["node"] for row in arrange("nodes", fleet(60, missing=[50]), query).rows]


def test_tables_are_searched_sorted_and_paged():
    assert names({})[:2] == ["worker50", "worker1"]
    assert names({"nodes.find": "NO agent"}) == ["worker50"]
    assert names({"nodes.sort": "node"})[8:10] == ["worker9", "worker10"]
    assert names({"nodes.sort": "-round_trip_seconds"})[0] == "worker60"
    assert names({"nodes.sort": "round_trip_seconds", "nodes.page": "99"})[-1] == "worker50"
    assert names({"other.find": "nothing", "nodes.page": "2"})[0] == f"worker{PAGE_ROWS}"


@pytest.mark.parametrize("sort", ["", "node", "-node", "-round_trip_seconds"])
def test_an_exact_match_comes_first_in_any_order(sort):
    assert names({"nodes.find": "Worker5", "nodes.sort": sort})[0] == "worker5"


def test_an_address_or_a_port_is_found_and_the_whole_one_first():
    rows = [
        {"node": f"n{n}", "addresses": f"10.0.0.{n} fd00::{n}", "source_port": 4000 + n}
        for n in (12, 100, 1)
    ]
    for find in ("10.0.0.1", "fd00::1", "4001"):
        assert arrange("nodes", rows, {"nodes.find": find}).rows[0]["node"] == "n1"


def test_a_balancer_that_was_not_checked_has_no_tick_and_is_no_control_plane():
    def table(**balancer):
        rows = [{"name": "balancer", "ok": True, "state": "standby", **balancer}]
        daemon = DaemonView("proxy", None, list, lambda: Status(tables={"control_planes": rows}))
        html = page.render(report(daemon, "w1", NOW), LAYOUTS["proxy"], (), {})
        assert section(html, "table-control_planes").startswith("Control planes 0 ")
        return html.partition("<tbody>")[2].partition("</tbody>")[0]

    assert "mark unknown" in table(checked_at=None)
    assert "mark good" in table(checked_at=NOW)


def test_a_badge_counts_events_and_says_when_the_table_holds_only_the_latest():
    rows = [{"connections": 1200}, {"connections": 34}]
    assert Count().of(rows, {}) == "2"
    assert Count("connection", "connections").of(rows, {}) == "1,234 connections"
    assert Count(figure="failed").of(rows, {"failed": 312}) == "latest 2 of 312"


@given(st.text())
def test_wrapping_words_changes_no_text_and_lets_no_markup_in(text):
    html = re.sub('<span class="word">|</span>|<wbr>', "", str(words(text)))
    assert "<" not in html
    assert unescape(html) == formatting.escaped(text)


def test_failed_dials_are_a_problem_only_while_they_keep_failing():
    runs = FailureRuns()

    def fail(route, times):
        for _ in range(times):
            runs.failed("w1", route, "no", NOW)

    fail("kubelet", MIN_FAILURES - 1)
    runs.succeeded("w1", "kubelet")
    fail("kubelet", MIN_FAILURES - 1)
    assert not list(runs.current(NOW))
    fail("kubelet", 1)
    fail("pod", 30)
    runs.succeeded("w2", "pod")
    assert [run.count for run in runs.current(NOW)] == [30, MIN_FAILURES]
    assert [run.route for run in runs.current(NOW + MEMORY_SECONDS)] == ["kubelet"]
    assert not list(runs.current(NOW + KUBELET_MEMORY_SECONDS))


def test_a_problem_travels_to_a_gate_of_any_release_as_a_plain_string():
    assert type(pickle.loads(pickle.dumps(Problem("text", "cure")))) is str


@given(st.dictionaries(st.sampled_from(["nodes.sort", "nodes.page"]), st.text()))
def test_no_order_or_page_number_empties_a_table(query):
    assert names(query)


def test_charts_are_sampled_only_while_somebody_looks(monkeypatch):
    registry = Mock(CollectorRegistry, **{"collect.return_value": []})
    history = History(registry, [Chart("Links", [Series("links", "links")])])
    monkeypatch.setattr("admin.history.SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr("admin.history.time", clock := SimpleNamespace(monotonic=lambda: 0))
    gevent.sleep(0.05)
    assert not registry.collect.called
    history.keep_sampling()
    assert registry.collect.called
    eventually(lambda: registry.collect.call_count > 1, "the next sample")
    clock.monotonic = lambda: LONGEST_SPAN
    registry.collect.reset_mock()
    gevent.sleep(0.05)
    assert not registry.collect.called


def test_charts_show_counters_as_rates_and_gauges_as_they_are():
    registry = CollectorRegistry()
    dials = Counter("dials", "Dials.", ["result"], registry=registry)
    Gauge("links", "Links.", registry=registry).set(3)
    failed = Series("failed", "dials_total", lacking={"result": "ok"})
    history = History(registry, [Chart("Both", [failed, Series("links", "links")])])
    assert [line.latest for line in history.draw(0)[0].lines] == [formatting.NOTHING] * 2

    for second in range(0, 2 * LONGEST_SPAN, 2):
        dials.labels("ok").inc(100)
        dials.labels("timeout").inc(9)
        history.sample(second)
    [drawing] = history.draw(2 * LONGEST_SPAN)
    assert [line.latest for line in drawing.lines] == ["4.5/s", "3"]
    assert (drawing.top, drawing.span) == ("5/s", "5 min")
    assert drawing.lines[0].points[0] == (0, HEIGHT / 10)
    assert drawing.lines[0].points[-1] == (WIDTH, HEIGHT / 10)

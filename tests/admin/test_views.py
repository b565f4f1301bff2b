"""The pure parts of the page: wording, tables and charts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, Gauge

from admin import formatting
from admin.history import HEIGHT, LONGEST_SPAN, WIDTH, Chart, History, Series
from admin.tables import PAGE_ROWS, arrange
from tests.admin.specimen import fleet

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


@given(st.dictionaries(st.sampled_from(["nodes.sort", "nodes.page"]), st.text()))
def test_no_order_or_page_number_empties_a_table(query):
    assert names(query)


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

"""The routes of `kubegate ui`, on views made by hand."""

import re
import time
from dataclasses import replace

import gevent
import pytest
from hypothesis import given
from hypothesis import strategies as st

from admin import page
from admin.layout import LAYOUTS
from admin.ui import feed as feed_module
from admin.ui.app import create_app
from admin.ui.feed import Feed
from admin.ui.remote import MAX_KEYS, MAX_ROWS, MAX_TEXT, checked_report
from kubegate.view.merge import unanswered
from kubegate.view.model import Diagnosis
from tests.admin.reading import section
from tests.admin.specimen import ODD_NAME
from tests.admin.views import ScriptedReader, fleet_view
from tests.support import eventually

SECRET = "0123456789abcdef"
ROUTES = ["/", "/status", "/static/page.js", "/nodes/worker1/agent"]
STATUS = {"ready": True, "daemon": "gate", "node": "cp1", "host": "machine"}


@pytest.fixture
def reader():
    return ScriptedReader(fleet_view(3))


@pytest.fixture
def ui(reader, monkeypatch):
    """Gives a function that asks for a path under the secret."""
    monkeypatch.setattr(feed_module, "PAUSE_SECONDS", (0.01, 0.01))
    feed = Feed(reader, "at example")
    client = create_app(feed, SECRET).test_client()
    assert "Reading the cluster" in client.get(f"/{SECRET}/").text
    task = gevent.spawn(feed.run)

    def get(path, secret=f"/{SECRET}", **options):
        eventually(lambda: feed.latest() and feed.latest().view is reader.current)
        return client.open(secret + path, **options)

    yield get
    task.kill()


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_needs_the_secret_and_its_own_host_and_only_reads(ui, reader, path):
    reader.status = STATUS
    for secret in ("", f"/{SECRET[:-1]}", f"/{SECRET}0", "/é", f"/x/{SECRET}"):
        refused = ui(path, secret)
        assert refused.status_code == 403
        assert "worker" not in refused.text
        assert SECRET not in refused.text
    assert ui(path, headers={"Host": "rebound.example"}).status_code == 403
    assert [ui(path, method=m).status_code for m in ("POST", "PUT", "DELETE")] == [405] * 3
    assert not reader.asked
    answer = ui(path)
    assert answer.status_code == 200
    assert answer.headers["Referrer-Policy"] == "no-referrer"
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]


def test_five_thousand_nodes_make_a_small_page_with_trouble_first(ui, reader):
    reader.current = fleet_view(5000, dead=range(4000, 4500))
    html = ui("/").text
    assert len(html) < 250_000
    assert "Nodes with a problem: 500 of 5,000" in section(html, "verdict")
    assert re.findall(r'<tr id="node-(\w+)', html)[0] == "worker4000"
    for find, first in (("worker4", "worker4"), ("10.1.16.1", "worker4001")):
        assert re.findall(r'<tr id="node-(\w+)', ui(f"/?nodes.find={find}").text)[0] == first
    assert len(ui("/status").json["nodes"]) == 5000


def test_what_a_node_reports_stays_text(ui, reader):
    reader.current = fleet_view(3, dead=[2], text=ODD_NAME)
    odd = dict.fromkeys(("name", "detail", "text", "cure", "subject", "state"), ODD_NAME)
    reader.status = {
        **STATUS,
        **dict.fromkeys(("host", "version"), ODD_NAME),
        **{key: [odd] for key in ("checks", "problems", "certificates", "timeline")},
        "figures": {ODD_NAME: 1, "mode": ODD_NAME},
        "tables": {ODD_NAME: [], "nodes": [{**odd, ODD_NAME: 1}]},
    }
    for path in ("/", "/nodes/worker1/agent"):
        html = ui(path).text
        assert "&lt;img src=x" in html
        assert "<img src=x" not in html
        assert not {"\x1b", "\u202e"} & set(html)


def test_with_no_answer_it_says_so_and_offers_the_last_view_with_its_age(ui, reader):
    reader.current = replace(reader.current, taken_at=time.time() - 600)
    ui("/")
    reader.current = unanswered([Diagnosis("no tunnel answers", "start one")], time.time(), None)
    html = ui("/").text
    assert "worker1" not in html
    assert "Cannot see the cluster" in section(html, "verdict")
    assert "Show the last view, from 10 min" in section(html, "verdict")
    assert "no tunnel answers Cure start one" in section(html, "unseen")
    last = ui("/?last=1").text
    assert "worker1" in last
    assert float(re.search(r'data-age="([\d.]+)"', last)[1]) >= 600


def test_a_daemon_cannot_speak_for_another(ui, reader):
    reader.status = STATUS
    assert "· agent on worker1 ·" in ui("/nodes/worker1/agent").text


@pytest.mark.parametrize(
    ("status", "reason"), [(None, "its agent has no link"), ({}, "is not a daemon's status")]
)
def test_a_daemon_without_a_status_gets_a_page_that_says_why(ui, reader, status, reason):
    reader.status = status
    answer = ui("/nodes/worker1/agent")
    assert answer.status_code == 502
    assert reason in section(answer.text, "notice")


def test_only_the_daemons_of_the_view_are_asked_for(ui, reader):
    for path in ("/nodes/worker9/agent", "/nodes/worker1/kubelet", "/nodes/..%2Fpods/agent"):
        assert ui(path).status_code == 404
    assert not reader.asked


def test_the_cluster_is_left_alone_while_nobody_looks(ui, reader, monkeypatch):
    ui("/")
    monkeypatch.setattr(feed_module, "IDLE_SECONDS", -1)
    gevent.sleep(0.05)
    before = reader.views
    gevent.sleep(0.1)
    assert reader.views <= before + 1
    ui("/")
    eventually(lambda: reader.views > before, "a new view")


def test_a_remote_status_is_cut_to_its_bounds():
    rows = [{f"key{n}": "x" * 2 * MAX_TEXT} for n in range(2 * MAX_ROWS)]
    kept = checked_report({**STATUS, "tables": {"nodes": rows}}, "w1", "agent")["tables"]["nodes"]
    assert len(kept) == MAX_ROWS
    assert len({key for row in kept for key in row}) == MAX_KEYS
    assert len(kept[0]["key0"]) == MAX_TEXT


KEYS = st.sampled_from(
    ["ok", "state", "at", "since", "a_seconds", "bytes", "connections", "not_after"]
)
VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just([{}])
ROWS = st.lists(st.dictionaries(KEYS, VALUES) | VALUES, max_size=3) | VALUES
PARTS = ["checks", "problems", "certificates", "timeline", "started_at", "reported_at", "version"]


@given(st.dictionaries(st.sampled_from(PARTS), ROWS), st.dictionaries(KEYS, VALUES), ROWS)
def test_any_remote_status_can_be_shown(parts, figures, rows):
    document = {**parts, "ready": True, "figures": figures, "tables": {"recent_refusals": rows}}
    report = checked_report(document, "w1", "gate")
    assert "gate on w1" in page.render(report, LAYOUTS["gate"], (), {"recent_refusals.sort": "at"})

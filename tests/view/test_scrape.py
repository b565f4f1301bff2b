"""The bound on the memory of scrapes, with the tunnel's server and agents on real links."""

import json
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.tunnel import view_metrics
from gateway.tunnel.view_server import ViewServer
from kubegate.link.connection import Link
from kubegate.view import streams
from kubegate.wire.ends import join
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import Socket
from tests.support import eventually

NODES = [*(f"w{number}" for number in range(30)), "cp1"]
SERIES = "\n".join(f'kubegate_x{{n="{number:080}"}} 1' for number in range(500))
ROOM = 1 << 20  # For about half of them, and more than the sockets to a reader hold.


def pair():
    return socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


@pytest.fixture
def request_scrape(monkeypatch):
    """Gives a function that returns a response whose body has not been read."""
    monkeypatch.setattr(view_metrics, "MAX_SCRAPE_BYTES", ROOM)
    document = json.dumps({"agent": SERIES}).encode()
    with ExitStack() as cleanup:

        def agent():
            near, far = map(SocketEnd, pair())
            ours = Link(near, opens=True)
            theirs = Link(far, opens=False, on_stream=lambda each: streams.answer(each, document))
            for end in (ours, theirs):
                cleanup.callback(end.close, "done")
            return SimpleNamespace(link=ours, release="0.2.0", is_relay_agent=False)

        links = {name: agent() for name in NODES}
        reports = SimpleNamespace(
            links=lambda: links, control_planes=lambda: ["cp1"], own_name=lambda: "cp1"
        )
        server = ViewServer(reports, SimpleNamespace(nodes=NODES))

        def request():
            near, far = pair()
            join(SocketEnd(far), server.connect())
            http = HTTPConnection("tunnel")
            http.sock = Socket(socket.AF_UNIX, fileno=near.detach())
            http.sock.settimeout(60)
            forwarded = {"X-Forwarded-Uri": "/api/v1/nodes/cp1:0/proxy/metrics"}
            http.request("GET", "/metrics", headers=forwarded)
            return cleanup.enter_context(closing(http.getresponse()))

        yield request


def collected(response):
    """The nodes in a scrape, which must count all others as failed."""
    families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples]
    nodes = {each.labels["node"] for each in samples if each.name == "kubegate_up"}
    [failed] = [each.value for each in samples if each.labels.get("result") == "failed"]
    assert len(nodes) + failed == len(NODES)
    return nodes


def test_scrapes_share_one_bound_and_a_control_plane_always_fits(request_scrape):
    unread = request_scrape()
    assert collected(request_scrape()) == {"cp1"}
    nodes = collected(unread)
    assert "cp1" in nodes
    assert 1 < len(nodes) <= ROOM // len(SERIES) + 2 < len(NODES)
    eventually(lambda: len(collected(request_scrape())) > 1, "the room to be free again")

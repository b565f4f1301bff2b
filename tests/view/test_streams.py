"""An agent's answers to the scrapes of two tunnels, on real links."""

import json
import socket
from types import SimpleNamespace

import pytest

from agent.reporter import Reporter
from agent.tunnel_links import LinkState
from kubegate.link.connection import Link
from kubegate.view import streams
from kubegate.wire.socket_end import SocketEnd


class _TunnelLink:
    def __init__(self, reporter, tunnel):
        self.tunnel, self.state = tunnel, LinkState.LINKED
        self.registration = SimpleNamespace(name="w1")
        near, far = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.ends = (
            Link(SocketEnd(near), opens=True),
            Link(SocketEnd(far), opens=False, on_stream=lambda each: reporter.serve(each, self)),
        )

    def scrape(self, limit=1000):
        return json.loads(streams.fetch(self.ends[0], streams.SHARED_METRICS, limit, 30))


@pytest.fixture
def links(tmp_path):
    """The link that the agent prefers, and another."""
    reporter = Reporter(tmp_path, SimpleNamespace())
    reporter.host = SimpleNamespace(metrics=lambda: {"agent": "kubegate_ready 1"})
    links = [_TunnelLink(reporter, name) for name in ("cp1", "cp2")]
    for link in links:
        link.scrape()
    yield sorted(links, key=lambda link: link.scrape() is None)
    for end in (end for link in links for end in link.ends):
        end.close("done")


def test_the_other_tunnel_takes_over_when_a_link_ends_or_its_scrapes_do(links, monkeypatch):
    preferred, other = links
    assert (bool(preferred.scrape()), other.scrape()) == (True, None)
    preferred.state = LinkState.DRAINING
    assert other.scrape()

    preferred.state = LinkState.LINKED
    assert (bool(preferred.scrape()), other.scrape()) == (True, None)
    monkeypatch.setattr("agent.reporter.SCRAPED_SECONDS", 0)
    assert other.scrape()


def test_scrapes_leave_no_record_on_a_link(links):
    for link in links:
        for _ in range(30):
            link.scrape()
        assert [len(end._h2_state._open) - len(end.streams()) for end in link.ends] == [0, 0]


def test_an_answer_that_is_too_large_fails_alone(links):
    with pytest.raises(ConnectionError, match="larger than"):
        links[0].scrape(limit=5)
    assert links[0].scrape()

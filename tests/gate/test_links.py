from contextlib import suppress

import pytest

from demo import objects
from demo.stack import OUTSIDER
from gateway.gate.limits import MAX_PENDING_PER_OUTSIDER
from kubegate.cluster.identity import Credentials
from kubegate.link.connection import ALPN, CONTROL_AUTHORITY, Link, StreamRefusedError
from kubegate.link.control import ControlStream, RefusedError
from kubegate.link.flow import PREAUTH_BYTES, PREAUTH_FRAMES
from kubegate.link.messages import Draining, Hello, MemberList, Readiness, Role
from kubegate.wire.certificates import client_context
from kubegate.wire.ends import End, join
from kubegate.wire.sockets import dial
from kubegate.wire.tls import TlsSocket
from tests.gate.rig import rig
from tests.gate.wire import client_hello, proxy_v2
from tests.support import eventually

TIMEOUT = 30


@pytest.fixture(scope="module")
def r():
    with rig() as made:
        yield made


@pytest.fixture
def connect(r):
    """Makes a link as a proxy would, through the balancer, and closes it after the test."""
    links = []

    def make(source=OUTSIDER, identity=None):
        pair = (identity.cert, identity.key) if identity else (None, None)
        bundle = Credentials(None, *pair, r.stack.authority.cert).client_bundle()
        sock = dial(r.host.address, TIMEOUT, source=r.stack.plan.balancer.host)
        sock.sendall(proxy_v2(source))
        tls = TlsSocket(sock, client_context(bundle, (ALPN, "http/1.1")), server_side=False)
        tls.handshake()
        links.append(Link(tls.into_end(), opens=True))
        return links[-1]

    yield make
    for link in links:
        link.close("the test is over")
    assert all(link.wait_closed(TIMEOUT) for link in links)


def greet(link, ticket=None, **more):
    control = ControlStream.open(link, TIMEOUT)
    hello = Hello("proxy", Role.PROXY, ticket=ticket, **more)
    assert control.greet(hello, TIMEOUT).role is Role.GATE
    return control


def next_of(control, kind):
    while not isinstance(message := control.receive(TIMEOUT), kind):
        pass
    return message


def await_readiness(control, ready):
    """A late answer to /readyz is pushed too, at any time."""
    eventually(lambda: next_of(control, Readiness).ready == ready, f"ready={ready}", interval=0)


def reaches_api_server(link):
    """Whatever the stream names, a ClientHello on it gets an answer."""
    stream, sink = link.open("elsewhere.invalid:22", TIMEOUT), End()
    join(sink, stream)
    stream.write(client_hello())
    for _ in range(TIMEOUT * 20):
        if stream.received or link.wait_closed(0.05):
            break
    stream.abort("done")
    return stream.received > 0


def test_inside_a_node_or_a_ticket_gets_a_link(r, connect):
    ways = {
        "inside": (connect(r.worker.ip), None),
        "node": (connect(identity=r.worker.identity), "spoilt"),
        "ticket": (connect(), r.ticket()),
    }
    for reason, (link, ticket) in ways.items():
        greet(link, ticket)
        assert reaches_api_server(link)
        assert r.count(path="link", verdict="admitted", reason=reason) == 1
    assert r.gate.metric("kubegate_gate_links") == 3


def test_anyone_else_is_told_why_not(r, connect):
    for identity, ticket, words in (
        (None, None, "a ticket is needed"),
        (r.stack.operator, None, "a ticket is needed"),
        (r.stack.authority.node("unborn"), None, "no Node named unborn"),
        (None, r.ticket(age=7200), "ticket expired"),
    ):
        link = connect(identity=identity)
        with pytest.raises(RefusedError, match=words):
            greet(link, ticket)
        assert link.wait_closed(TIMEOUT)


def test_no_stream_is_carried_before_the_hello(r, connect):
    link = connect()
    ControlStream.open(link, TIMEOUT)
    with pytest.raises(StreamRefusedError, match="not been admitted"):
        link.open("kubernetes:443", TIMEOUT)


@pytest.mark.parametrize("excess", ["streams", "bytes"])
def test_a_peer_may_send_little_before_it_is_admitted(connect, excess):
    link = connect()
    if excess == "streams":
        for _ in range(PREAUTH_FRAMES):
            with suppress(ConnectionError):
                link.open("kubernetes:443", TIMEOUT)
    else:
        link.open(CONTROL_AUTHORITY, TIMEOUT).write(b" " * PREAUTH_BYTES)
    assert link.wait_closed(TIMEOUT)
    assert "more than a greeting" in link.cause


def test_a_link_that_has_not_been_admitted_can_lose_its_slot(r, connect):
    link = connect("198.51.100.66")
    ControlStream.open(link, TIMEOUT)
    crowd = [r.from_balancer(proxy_v2("198.51.100.66")) for _ in range(MAX_PENDING_PER_OUTSIDER)]
    assert link.wait_closed(TIMEOUT)
    assert "too many connections" in link.cause
    for sock in crowd:
        sock.close()


def test_members_and_readiness_are_pushed(r, connect):
    control = greet(connect(r.worker.ip))
    assert [m.address for m in next_of(control, MemberList).members] == [r.host.address]
    await_readiness(control, True)
    r.stack.store.put(objects.node("plain", "10.1.1.1"))
    r.stack.store.put(objects.node("cp9", "10.1.1.9", control_plane=True))
    assert "cp9" in {member.name for member in next_of(control, MemberList).members}
    r.api.ready = False
    await_readiness(control, False)
    r.api.ready = True
    await_readiness(control, True)


def test_a_link_ends_with_its_ticket_or_node_unless_it_has_the_other(r, connect):
    def nodes():
        return r.gate.metric("kubegate_gate_nodes")

    ticket, known = r.ticket("joiner"), nodes()
    holder, joined = connect(), connect(identity=r.stack.authority.node("w9"))
    for link in (holder, joined):
        greet(link, ticket)
    r.stack.store.put(objects.node("w9", "10.1.1.99"))
    eventually(lambda: nodes() == known + 1, "the Node to be known")
    r.revoke("joiner")
    assert holder.wait_closed(TIMEOUT)
    assert "revoked" in holder.cause
    assert reaches_api_server(joined)
    from_its_address = connect("10.1.1.99")
    greet(from_its_address)
    r.stack.store.delete("nodes", "w9")
    assert joined.wait_closed(TIMEOUT)
    assert from_its_address.wait_closed(TIMEOUT)


def test_a_stopping_gate_says_so_and_closes_a_link_once_it_is_idle(r, connect):
    link = connect(r.worker.ip)
    control = greet(link)
    held = link.open("kubernetes:443", TIMEOUT)
    r.gate.terminate()
    next_of(control, Draining)
    assert not link.wait_closed(1.5)
    assert reaches_api_server(link)
    held.abort("moved")
    assert link.wait_closed(TIMEOUT)
    assert "the gate is stopping" in link.cause
    assert r.gate.wait() == 0

"""Peers with a valid certificate that break a real daemon's rules lose their link, and no other."""

import socket
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from demo import objects
from demo.client import TIMEOUT
from demo.serving import hang_up, in_thread
from demo.stack import Stack
from gateway.tunnel.agent_registry import MAX_LINKS_PER_NODE
from gateway.tunnel.agent_server import MAX_AWAITING_HELLO
from kubegate.link.flow import MAX_STREAM_WINDOW
from kubegate.link.frames import DATA, pack, window_update
from kubegate.link.messages import Draining, Hello, MemberList, Readiness, Refusal, Role
from tests.link.abuse import CASES, send_until_cut
from tests.peers.subjects import (
    CARRIED,
    CONTROL,
    NODE,
    AgentSubject,
    GateSubject,
    ProxySubject,
    TunnelSubject,
)
from tests.proxy.scene import scene
from tests.support import assert_no_defect, eventually
from tests.tunnel.helpers import assert_is_kubelet, await_links, refusal
from tests.wire.bench import fill

ABUSE = CASES | {
    # Any more could overrun the stream's window first, and end the link for that.
    "endless line": (pack(DATA, 0, CONTROL, b"x" * 16000) * 5, "a line longer than"),
    "bad line": (pack(DATA, 0, CONTROL, b"not json\n"), "is not JSON"),
    "many lines": (pack(DATA, 0, CONTROL, b'{"type":"x"}\n' * 1000), "flood of control lines"),
}
FLOODS = ("pings", "settings", "empty data", "huge data frame", "endless header block")
LINES = ("endless line", "bad line", "many lines")
# An agent waits up to a second before it dials again, so it gets few.
PICKED = {
    "gate": ("rapid resets", "header bomb", *FLOODS, *LINES),
    "tunnel": ("resets of nothing", *FLOODS, *LINES),
    "agent": ("rapid resets", "many lines"),
}
MOST_GROWTH = 32 << 20


@pytest.fixture(scope="module")
def subjects():
    flags = {
        "tunnel": ["--silence-timeout=10m", "--agent-wait=0"],
        "agent": ["--silence-timeout=10m"],
    }
    stack = Stack(control_planes=1, workers=0, parts=list(PICKED), flags=flags)
    cp = stack.control_planes[0]
    stack.store.put(objects.node(NODE, stack.workspace.address(0, 99)))
    with socket.create_server((cp.spare_ip, 0)) as listener:
        listener.settimeout(TIMEOUT)
        cp.agent.command += ["--server", "{}:{}".format(*listener.getsockname())]
        cp.agent.command += ["--server", str(cp.tunnel_address)]
        with stack:
            await_links(stack)
            eventually(lambda: cp.gate.metric("kubegate_gate_nodes") == 2)
            cp.api.stop()
            gate = GateSubject(stack)
            with gate.upstream:
                yield {
                    "gate": gate,
                    "tunnel": TunnelSubject(stack),
                    "agent": AgentSubject(stack, listener),
                }


@pytest.fixture(scope="module")
def proxy():
    with (
        scene("gate", control_planes=1) as s,
        socket.create_server((s.stack.control_planes[0].spare_ip, 0)) as listener,
    ):
        listener.settimeout(TIMEOUT)
        yield ProxySubject(s, listener)


@pytest.fixture
def tunnel(subjects):
    with watched(subjects["tunnel"]):
        yield subjects["tunnel"]


@contextmanager
def watched(subject):
    """An honest link must outlive whatever happens meanwhile, and be the only one left."""
    with subject.bystander() as check:
        subject.await_links(1)
        yield check
        subject.await_links(1)
        check()
    assert_no_defect(subject.daemon)


@contextmanager
def linked(subject):
    with subject.link() as peer:
        subject.await_links(2)
        yield peer


def assert_loses_the_link(subject, peer, cause, frames, times=1):
    earlier = len(subject.daemon.log())
    sender = in_thread(send_until_cut, peer.sock, frames, times)
    eventually(lambda: cause in subject.daemon.log()[earlier:], f"{cause!r} in the log")
    subject.await_links(1)
    hang_up(peer.sock)
    sender.join()


@contextmanager
def in_bounded_memory(subject):
    process = psutil.Process(subject.daemon.pid)
    before = process.memory_info().rss
    yield
    assert process.memory_info().rss - before < MOST_GROWTH


@pytest.mark.parametrize(("part", "case"), [(p, case) for p in PICKED for case in PICKED[p]])
def test_abuse_ends_that_one_link(subjects, part, case):
    subject, (frames, cause) = subjects[part], ABUSE[case]
    with watched(subject), linked(subject) as peer:
        assert_loses_the_link(subject, peer, cause, frames)


@pytest.mark.parametrize("case", ["pings", "huge data frame", "endless line", "many lines"])
def test_a_gate_that_abuses_a_proxy_loses_its_link_too(proxy, case):
    frames, cause = ABUSE[case]
    with watched(proxy), linked(proxy) as peer:
        assert_loses_the_link(proxy, peer, cause, frames)


@pytest.mark.parametrize("part", PICKED)
def test_sending_beyond_the_window_ends_that_one_link(subjects, part):
    subject = subjects[part]
    frame = pack(DATA, 0, CARRIED, bytes(MAX_STREAM_WINDOW // 64))
    with watched(subject), linked(subject) as peer, subject.carry(peer):
        assert_loses_the_link(subject, peer, "beyond its window", frame, times=1000)


@pytest.mark.parametrize("part", PICKED)
def test_a_peer_that_never_reads_holds_up_only_its_own_streams(subjects, part):
    """It loses the link after a minute, which tests/link shows with a shorter time."""
    subject = subjects[part]
    with watched(subject) as check, linked(subject) as peer, subject.carry(peer) as far_end:
        peer.sock.sendall(window_update(0, 1 << 30) + window_update(CARRIED, 1 << 30))
        with in_bounded_memory(subject):
            assert len(fill(far_end)) > 1 << 16
        check()


@pytest.mark.parametrize("part", PICKED)
def test_a_peer_that_says_no_more_or_speaks_out_of_turn_harms_nothing(subjects, part):
    subject = subjects[part]
    out_of_turn = [Hello(NODE, Role.GATE), Readiness(False), Refusal("no"), MemberList(())]
    with watched(subject) as check, linked(subject) as peer:
        assert subject.daemon.get("/status").status == 200
        for message in (*out_of_turn, Draining(), Draining()):
            peer.say(message)
        check()
        assert subject.daemon.get("/status").status == 200


def test_a_hello_does_not_choose_the_name(tunnel):
    with linked(tunnel):
        assert_is_kubelet(tunnel.stack, tunnel.cp.dial(tunnel.cp.kubelet.address), tunnel.cp)


def test_a_refusal_stays_plain_text(tunnel):
    with linked(tunnel) as peer:
        in_thread(peer.answer, "403", ("kubegate-reason", b"\x1b[2Jgotcha\xff" + b"!" * 3000))
        sentence = refusal(tunnel.cp.dial, f"{NODE}:10250")
    assert sentence.startswith("403 kubegate: node rogue: ?[2Jgotcha?")
    assert len(sentence) < 700


def test_one_node_holds_few_links(tunnel):
    def opened():
        return tunnel.daemon.metric("kubegate_tunnel_links_opened_total")

    before = opened()
    with ExitStack() as peers:
        for _ in range(20):
            peers.enter_context(tunnel.link())
        eventually(lambda: opened() == before + 20)
        tunnel.await_links(1 + MAX_LINKS_PER_NODE)


def test_one_node_cannot_pile_up_links_that_never_say_hello(tunnel):
    with ExitStack() as mutes:
        for _ in range(2 * MAX_AWAITING_HELLO):
            mutes.enter_context(tunnel.handshake())
        eventually(
            lambda: tunnel.daemon.metric("kubegate_tunnel_links_refused_total", reason="too_many")
        )

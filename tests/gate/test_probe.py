import ssl
import time
from datetime import timedelta

import pytest

from demo.client import dial
from demo.serving import ANONYMOUS, RequestHandler, Server
from gateway.gate import upstream
from kubegate.cluster.identity import Credentials
from kubegate.wire.address import HostPort
from tests.gate.rig import BRIEF_SECOND_CONNECTION, PATIENT, rig
from tests.gate.wire import HAPROXY_CHECK, NLB_CHECK, proxy_v1
from tests.noise import make_noise, unscathed
from tests.support import descriptors, eventually


@pytest.fixture(scope="module")
def r():
    with rig(constants=BRIEF_SECOND_CONNECTION) as made:
        yield made


@pytest.fixture(scope="module")
def always_ready():
    with rig(constants=PATIENT) as made:
        yield made


def await_method(r, method):
    eventually(lambda: r.gate.metric("kubegate_gate_probe_method", method=method), method)


@pytest.mark.parametrize(
    "header", [b"", HAPROXY_CHECK, NLB_CHECK, proxy_v1("10.0.0.2")], ids=range(4)
)
@pytest.mark.parametrize("tls", [None, ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize(
    ("line", "body"),
    [
        (b"GET /readyz?verbose HTTP/1.1", b"ok"),
        (b"HEAD /readyz HTTP/1.1", b""),
        (b"OPTIONS / HTTP/1.0", b"ok"),
    ],
)
def test_every_kind_of_probe_is_answered(always_ready, header, tls, line, body):
    r = always_ready
    sock = dial(r.host.probe)
    sock.sendall(header)
    if tls:
        context = r.stack.authority.client_context()
        context.maximum_version = tls
        sock = context.wrap_socket(sock, server_hostname="kubernetes")
    with sock, sock.makefile("rb") as reply:
        sock.sendall(line + b"\r\n\r\n")
        head, _, received = reply.read().partition(b"\r\n\r\n")
    assert (head.split()[1], received) == (b"200", body)


def test_nothing_else_is_served(r):
    assert r.probe(b"GET /version HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 404")
    assert r.probe(b"POST /readyz HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 405")
    assert r.probe(b"\0") == b""


def test_noise_is_summarised_and_leaves_nothing_behind(r):
    with unscathed(r.gate):
        make_noise(lambda: dial(r.host.probe), [b"", b"GET /", b"\x16\x03", b"PROXY ", NLB_CHECK])
        r.await_probe(200)


def test_a_late_answer_leaves_no_connection_behind():
    with rig(constants=BRIEF_SECOND_CONNECTION) as r:
        r.stack.balancer.stop()
        r.await_probe(200)
        # The least of several looks, since a probe may still be open during one.
        before = min(time.sleep(0.05) or descriptors(r.gate.pid) for _ in range(10))
        r.api.readyz_delay = 4
        r.await_probe(503)
        r.api.readyz_delay = 0
        r.await_probe(200)
        eventually(lambda: descriptors(r.gate.pid) <= before, "its descriptors to be as before")


def test_it_follows_readyz_without_its_body_and_inside_traffic_passes_regardless(r):
    r.api.ready = False
    r.await_probe(503)
    assert b"etcd" not in r.probe()
    assert r.gate.get("/readyz").status == 503
    with r.direct() as client:
        assert client.get("/version").status == 200
    r.api.ready = True
    r.await_probe(200)


def test_a_frozen_or_dead_api_server_is_not_ready(r):
    for harm, mend in ((r.api.freeze, r.api.thaw), (r.api.stop, r.api.start)):
        harm()
        r.await_probe(503)
        mend()
        r.await_probe(200)


def test_probes_add_no_load_to_the_api_server(r):
    began, before = time.monotonic(), r.api.requests["/readyz"]
    for _ in range(300):
        r.probe()
    assert (
        r.api.requests["/readyz"] - before <= (time.monotonic() - began) / upstream.POLL_SECONDS + 2
    )


def test_a_refused_credential_falls_back_step_by_step_and_raises_the_alarm(r):
    r.api.unauthorized = {"kubegate"}
    await_method(r, "anonymous")
    assert any("asks anonymously" in warning for warning in r.gate.status()["warnings"])
    r.api.ready = False
    r.await_probe(503)

    r.api.unauthorized = {"kubegate", ANONYMOUS}
    await_method(r, "tcp")
    r.await_probe(200)
    eventually(lambda: r.events("the readiness check fell back", level="error", method="tcp"))
    r.api.freeze()
    r.await_probe(503)
    r.api.thaw()

    r.api.unauthorized, r.api.ready = set(), True
    await_method(r, "credential")
    r.await_probe(200)


def test_an_expired_credential_is_noticed_and_so_is_its_renewal(r):
    r.stack.authority.issue("kubegate-cp1", "kubegate", lifetime=-timedelta(days=1))
    await_method(r, "anonymous")
    r.await_probe(200)
    r.stack.authority.issue("kubegate-cp1", "kubegate")
    await_method(r, "credential")


def test_a_starting_api_server_that_still_says_403_is_not_taken_for_ready(authority, monkeypatch):
    monkeypatch.setattr(upstream, "ANSWER_SECONDS", 30)
    monkeypatch.setattr(upstream, "FORBIDDEN_WHILE_STARTING_SECONDS", 3600)
    context = authority.server_context(authority.api_server("cp1", "127.0.0.1"))
    identity = authority.admin()

    def forbid(connection):
        RequestHandler(connection, lambda request: request.reply(403, b"forbidden"))

    with Server(HostPort("127.0.0.1", 0), forbid, context) as server:
        credentials = Credentials(None, identity.cert, identity.key, authority.cert)
        monitor = upstream.ReadinessMonitor(server.address, credentials, lambda: None)
        monitor.poll()
        assert (monitor.state.ready, monitor.method) == (False, "credential")
        monkeypatch.setattr(upstream, "FORBIDDEN_WHILE_STARTING_SECONDS", 0)
        monitor.poll()
        assert (monitor.state.ready, monitor.method) == (True, "tcp")


def test_an_answer_that_says_nothing_leaves_the_last_result_standing(authority, monkeypatch):
    monkeypatch.setattr(upstream, "ANSWER_SECONDS", 30)
    context = authority.server_context(authority.api_server("cp1", "127.0.0.1"))
    identity, statuses = authority.admin(), []

    def answer(connection):
        RequestHandler(connection, lambda request: request.reply(statuses[-1], b""))

    with Server(HostPort("127.0.0.1", 0), answer, context) as server:
        credentials = Credentials(None, identity.cert, identity.key, authority.cert)
        monitor = upstream.ReadinessMonitor(server.address, credentials, lambda: None)
        for status, ready in [(429, True), (500, False), (429, False), (200, True), (429, True)]:
            statuses.append(status)
            monitor.poll()
            assert (monitor.state.ready, monitor.method) == (ready, "credential")
            assert bool(monitor.inconclusive) == (status == 429)

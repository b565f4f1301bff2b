"""The egress selector's `tcp` transport, and a stopping agent's streams on each transport."""

import threading
import time

import pytest

from cli.main import main
from demo import objects
from demo.authority import Authority
from demo.client import ConnectRefusedError, _connect, dial
from demo.stack import Stack
from kubegate.wire.address import HostPort
from tests.support import assert_echoes, assert_no_defect, echo_server, server
from tests.tunnel.helpers import PARTS, assert_is_kubelet, await_links


@pytest.fixture(scope="module")
def stack():
    stack = Stack(1, 1, parts=PARTS, flags={"agent": ["--drain-timeout", "8s"]})
    (cp,) = stack.control_planes
    stack.egress = HostPort(cp.ip, stack.workspace.free_port())
    cp.tunnel.command += ["--egress-listen", str(stack.egress), "--egress-client", "apiserver"]
    with stack:
        await_links(stack)
        yield stack
        assert_no_defect(*stack.daemons)


def dial_tcp(stack, target, identity=None):
    context = stack.authority.client_context(identity or stack.authority.issue("api", "apiserver"))
    sock = context.wrap_socket(dial(stack.egress), server_hostname=stack.egress.host)
    try:
        _connect(sock, f"CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
    except OSError:
        sock.close()
        raise
    return sock


def test_it_reaches_a_kubelet_and_a_service_by_name(stack):
    (worker,) = stack.workers
    assert_is_kubelet(stack, dial_tcp(stack, worker.kubelet.address), worker)
    with echo_server(stack.plan.service_ip(7)) as target:
        service = objects.service("dex", target.address.host, namespace="auth")
        service["spec"]["ports"] = [{"port": target.address.port}]
        stack.store.put(service)
        with dial_tcp(stack, f"dex.auth.svc:{target.address.port}") as connection:
            assert_echoes(connection)
    with pytest.raises(
        ConnectRefusedError, match=r"403 kubegate: .* there is no Service auth/gone"
    ):
        dial_tcp(stack, "gone.auth.svc:443")


def test_only_the_named_client_may_dial(stack, tmp_path):
    ca, (worker,) = stack.authority, stack.workers
    with echo_server(worker.pod_ip(1)) as target:
        for other in (
            ca.admin(),
            worker.identity,
            ca.issue("n", "apiserver", groups=["system:nodes"]),
        ):
            with pytest.raises(ConnectRefusedError, match="is no --egress-client"):
                dial_tcp(stack, target.address, other)
        with pytest.raises(OSError, match=r"(?i)unknown.ca|reset|EOF|pipe"):
            dial_tcp(stack, target.address, Authority(tmp_path, "other").issue("a", "apiserver"))
        anonymous = ca.client_context().wrap_socket(
            dial(stack.egress), server_hostname="kubernetes"
        )
        with anonymous, pytest.raises(OSError, match="certificate required"):
            anonymous.recv(1)
        assert target.accepted == 0


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ("tunnel --egress-listen 127.0.0.1", "needs --egress-client"),
        ("tunnel --egress-listen localhost --egress-client a", "takes an address"),
        ("tunnel --egress-client a", "need --egress-listen"),
        ("tunnel --agent-audience a", "needs --agent-service-account"),
        ("tunnel --agent-service-account a", "is not NAMESPACE/NAME"),
        ("tunnel --lease-namespace a --announce b", "leave --announce out"),
        ("agent --relay", "need --token-file"),
        ("agent --token-file t --ca-file c", "needs --server"),
        ("agent --token-file t --server s", "needs --ca-file"),
        ("agent --http-proxy https://me:hunter2@proxy", "must begin with http://"),
        ("agent --http-proxy http://me:hunter2@", "is not a URL"),
        ("agent --server-name a.example:443", "is not a DNS name"),
    ],
)
def test_flags_that_do_not_go_together(arguments, sentence, capsys):
    assert main([*arguments.split(), "--node-ip", "127.0.0.1"]) == 2
    error = capsys.readouterr().err
    assert sentence in error
    assert "hunter2" not in error


def test_a_stopping_agents_streams_end_between_two_requests(stack):
    """Last in this file, since it stops the agent. A cut stream over TLS would be reset."""
    (cp,), (worker,), others_ended = stack.control_planes, stack.workers, threading.Event()

    def answer_late(sock):
        sock.recv(99)
        others_ended.wait(60)
        sock.sendall(b"the answer")

    with (
        echo_server(worker.pod_ip(1)) as target,
        cp.dial(target.address) as busy,
        cp.dial(target.address) as idle,
        dial_tcp(stack, target.address) as over_tcp,
        server(answer_late, worker.pod_ip(2)) as slow_target,
        cp.dial(slow_target.address) as slow,
    ):
        slow.sendall(b"a call that is under way when the drain begins")
        for connection in (busy, idle, over_tcp):
            assert_echoes(connection)
        worker.agent.terminate()
        with pytest.raises(BrokenPipeError):  # noqa: PT012
            while True:  # Each request that could be sent is answered.
                assert_echoes(busy)
                time.sleep(0.005)
        over_tcp.suppress_ragged_eofs = False
        assert idle.recv(1) == over_tcp.recv(1) == b""
        others_ended.set()
        assert slow.recv(99) == b"the answer"

"""A real tunnel and real agents, as the API server meets them in each egress mode."""

import copy
import hashlib
import os
import socket
import stat
import threading
from contextlib import suppress
from queue import Queue

import pytest
from h2.settings import SettingCodes

from demo import objects
from demo.client import TIMEOUT, ConnectRefusedError
from demo.stack import Stack
from gateway.tunnel.packets import Packet, PacketType, encode
from tests.noise import CONNECTIONS, make_noise, unscathed
from tests.support import (
    assert_echoes,
    assert_no_defect,
    descriptors,
    echo_server,
    eventually,
    free_port,
    read_exactly,
    read_to_end,
    server,
)
from tests.tunnel.grpc_client import DIAL_ID, GrpcChannel
from tests.tunnel.helpers import PARTS, assert_is_kubelet, await_links, black_hole, dials, refusal

BULK = os.urandom(6 << 20)


@pytest.fixture(scope="module")
def stack():
    flags = {"agent": ["--dial-timeout=1s"], "tunnel": ["--agent-wait=200ms"]}
    with Stack(control_planes=1, workers=1, parts=PARTS, flags=flags) as stack:
        await_links(stack)
        yield stack
        assert_no_defect(*stack.daemons)


@pytest.fixture(scope="module", autouse=True)
def silent(stack):
    """Their time runs out during the other tests."""
    cp = stack.control_planes[0]
    with (
        unix_client(cp) as egress,
        GrpcChannel(cp.socket) as no_call,
        GrpcChannel(cp.socket) as no_dial,
        socket.create_connection(cp.tunnel_address, TIMEOUT) as port,
    ):
        no_call.flush()
        no_dial.call()
        yield [egress, no_call.sock, no_dial.sock, port]


@pytest.fixture
def cp(stack):
    return stack.control_planes[0]


@pytest.fixture
def worker(stack):
    return stack.workers[0]


@pytest.fixture
def grpc(cp):
    return lambda target: GrpcChannel(cp.socket).call().dial(target)


@pytest.fixture(params=["httpconnect", "grpc"])
def dial(request, cp, grpc):
    return grpc if request.param == "grpc" else cp.dial


def unix_client(cp):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(TIMEOUT)
    sock.connect(str(cp.socket))
    return sock


def send_bulk(connection):
    connection.recv(1)
    connection.sendall(BULK)


def is_idle(stack):
    return not any(
        daemon.metric(f"kubegate_{part}_{gauge}")
        for host in stack.hosts
        for part, daemon in host.daemons.items()
        for gauge in ("streams", "pending_dials")
    )


def test_the_socket_is_private(cp):
    assert stat.S_IMODE(cp.socket.stat().st_mode) == 0o600


def test_a_removed_socket_comes_back(cp, worker):
    cp.socket.unlink()
    eventually(lambda: cp.dial(worker.kubelet.address), "the socket").close()


@pytest.mark.parametrize("by", ["name", "ip"])
def test_kubelets(stack, dial, by):
    for host in stack.hosts:
        assert_is_kubelet(stack, dial(f"{getattr(host, by)}:{host.kubelet.address.port}"), host)


def test_a_pod_goes_to_its_own_node_and_a_service_to_a_control_plane(stack, dial, cp, worker):
    for address, route, agent in (
        (worker.pod_ip(1), "pod", worker.agent),
        (stack.plan.service_ip(1), "service", cp.agent),
    ):
        before = dials(agent, route=route, result="ok")
        with echo_server(address) as target, dial(target.address) as connection:
            assert_echoes(connection)
        assert dials(agent, route=route, result="ok") == before + 1


def test_a_download_arrives_whole_before_its_end(dial, worker):
    with server(send_bulk, worker.pod_ip(1)) as target, dial(target.address) as connection:
        connection.sendall(b"?")
        assert hashlib.sha256(read_to_end(connection)).digest() == hashlib.sha256(BULK).digest()


def test_an_upload_arrives_whole_though_the_sender_leaves_at_once(dial, worker):
    digests = Queue()

    def digest(connection):
        digests.put(hashlib.sha256(read_to_end(connection)).digest())

    with server(digest, worker.pod_ip(1)) as target:
        with dial(target.address) as connection:
            connection.sendall(BULK)
            if not isinstance(connection, socket.socket):
                connection.request_close()
                assert connection.recv(1) == b""
        assert digests.get(timeout=TIMEOUT) == hashlib.sha256(BULK).digest()


def test_a_half_close_passes_through(cp, worker):
    def count(connection):
        connection.sendall(b"%d" % len(read_to_end(connection)))

    with server(count, worker.pod_ip(1)) as target, cp.dial(target.address) as connection:
        connection.sendall(b"12345")
        connection.shutdown(socket.SHUT_WR)
        assert read_to_end(connection) == b"5"


def test_a_target_that_speaks_first_is_held_until_the_client_has(dial, cp, worker):
    def greet(connection):
        connection.sendall(b"hello")
        read_to_end(connection)

    def carried():
        return cp.tunnel.metric("kubegate_tunnel_bytes_total", direction="from_target")

    before = carried()
    with server(greet, worker.pod_ip(1)) as target, dial(target.address) as connection:
        eventually(lambda: carried() == before + 5)
        sock = connection if isinstance(connection, socket.socket) else connection.channel.sock
        sock.setblocking(False)
        with pytest.raises(BlockingIOError):
            sock.recv(1)
        sock.settimeout(TIMEOUT)
        connection.sendall(b"?")
        assert read_exactly(connection, 5) == b"hello"


def test_an_unread_stream_delays_no_other_and_resumes_intact(dial, worker):
    finished = threading.Event()

    def flood(connection):
        connection.recv(1)
        for _ in range(8):
            connection.sendall(BULK)
        finished.set()

    with (
        server(flood, worker.pod_ip(1)) as source,
        echo_server(worker.pod_ip(2)) as echo,
        dial(source.address) as unread,
        dial(echo.address) as other,
    ):
        unread.sendall(b"?")
        for _ in range(300):
            assert_echoes(other)
        assert not finished.is_set()
        assert all(read_exactly(unread, len(BULK)) == BULK for _ in range(8))


def test_a_hanging_dial_delays_no_other_and_times_out(cp, dial, worker):
    with black_hole(worker.pod_ip(3)) as hole, echo_server(worker.pod_ip(1)) as echo:
        with unix_client(cp) as hanging, dial(echo.address) as other:
            hanging.sendall(f"CONNECT {hole} HTTP/1.1\r\n\r\n".encode())
            assert_echoes(other)
        assert f"node worker1: connecting to {hole} timed out after 1 s" in refusal(dial, hole)


def test_a_closed_port_is_named(dial, worker):
    target = f"{worker.pod_ip(1)}:{free_port(worker.pod_ip(1))}"
    assert refusal(dial, target).endswith(f"node worker1: nothing is listening on {target}")


def test_a_target_outside_the_table_sees_nothing(stack, dial):
    with echo_server(stack.workspace.address(3, 1)) as target:
        assert "in no pod or Service range" in refusal(dial, target.address)
        assert target.accepted == 0


@pytest.mark.parametrize("target", ["no-port", "w1:99999", "[::1:80", "a/b:80"])
def test_a_malformed_target(dial, target):
    assert "kubegate: the target " in refusal(dial, target)


def test_a_node_port_opens_with_a_host_network_pod(stack, cp, worker):
    with echo_server(worker.ip) as target:
        port = target.address.port
        stack.store.put(objects.pod("plain", worker.name, ports=[port]))
        stack.store.put(objects.pod("elsewhere", cp.name, ports=[port], host_network=True))
        assert f"--node-port {port}" in refusal(cp.dial, target.address)
        assert target.accepted == 0
        stack.store.put(objects.pod("hook", worker.name, ports=[port], host_network=True))
        with cp.dial(f"{worker.name}:{port}") as connection:
            assert_echoes(connection)


def test_routes_follow_the_nodes(stack, cp, worker):
    kubelet = f"alias:{worker.kubelet.address.port}"
    assert "no Node has that name" in refusal(cp.dial, kubelet)
    renamed = copy.deepcopy(worker.node)
    renamed["status"]["addresses"].append({"type": "InternalDNS", "address": "alias"})
    stack.store.put(renamed)
    eventually(lambda: cp.dial(kubelet)).close()
    stack.store.put(worker.node)


def test_a_node_that_claims_anothers_range_does_not_get_its_pods(stack, cp, worker):
    greedy = copy.deepcopy(cp.node)
    greedy["spec"]["podCIDRs"].append(worker.pod_cidr)
    closed = f"{worker.pod_ip(1)}:{free_port(worker.pod_ip(1))}"
    before = dials(cp.agent)
    stack.store.put(greedy)
    eventually(lambda: "claims of cp1, worker1 to it are in conflict" in refusal(cp.dial, closed))
    stack.store.put(cp.node)
    eventually(lambda: "node worker1: nothing is listening" in refusal(cp.dial, closed))
    assert dials(cp.agent) == before


def test_a_node_without_an_agent(stack, cp, dial):
    stack.store.put(objects.node("bare", stack.workspace.address(0, 99)))
    eventually(lambda: "node bare has had no agent since" in refusal(dial, "bare:10250"))
    status = cp.tunnel.status()
    assert "1 of 3 nodes have no agent: bare" in status["warnings"]
    assert status["tables"]["nodes"][0]["node"] == "bare"
    assert status["tables"]["failed_dials"][0]["target"] == "bare:10250"
    assert cp.tunnel.metric("kubegate_tunnel_nodes_without_agent") == 1
    stack.store.delete("nodes", "bare")
    eventually(lambda: cp.tunnel.metric("kubegate_tunnel_nodes") == len(stack.hosts))


def test_silent_connections_are_closed(silent):
    for sock in silent:
        with suppress(ConnectionResetError):
            read_to_end(sock)


def test_abandoned_dials_leave_nothing_behind(stack, cp, worker):
    daemons = (cp.tunnel, worker.agent)
    eventually(lambda: is_idle(stack))
    before = [descriptors(daemon.pid) for daemon in daemons]
    with (
        black_hole(worker.pod_ip(3)) as hole,
        socket.create_server((worker.pod_ip(4), 0), backlog=4096) as deaf,
    ):
        for target in (hole, "{}:{}".format(*deaf.getsockname())) * 500:
            with unix_client(cp) as sock, GrpcChannel(cp.socket) as channel:
                sock.sendall(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
                channel.call().request(target)
        for _ in range(20):
            cp.dial("{}:{}".format(*deaf.getsockname())).close()
        eventually(lambda: is_idle(stack))
        for daemon, count in zip(daemons, before, strict=True):
            eventually(lambda d=daemon, n=count: descriptors(d.pid) <= n, daemon.name)


def test_noise_is_summarised_and_leaves_nothing_behind(cp, worker):
    with unscathed(cp.tunnel, most_log_lines=60):
        make_noise(lambda: unix_client(cp), [b"", b"CONNECT ", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"])
        make_noise(lambda: socket.create_connection(cp.tunnel_address, TIMEOUT), [b"\x16\x03"])
        cp.dial(worker.kubelet.address).close()
        eventually(lambda: cp.tunnel.metric("kubegate_tunnel_links_refused_total") >= CONNECTIONS)


def test_only_connect_is_served(cp):
    with unix_client(cp) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert read_to_end(sock).startswith(b"HTTP/1.1 405 kubegate: ")


def test_a_refusal_has_its_status(cp):
    with pytest.raises(ConnectRefusedError) as refused:
        cp.dial("unknown:80")
    assert refused.value.status == 403


class TestGrpc:
    def test_a_close_is_answered_and_the_call_ends_well(self, grpc, worker):
        with echo_server(worker.pod_ip(1)) as target, grpc(target.address) as call:
            assert_echoes(call)
            call.request_close()
            assert call.next_packet() == Packet(PacketType.CLOSE_RESPONSE, connection_id=call.id)
            assert call.next_packet() is None
            assert call.trailers == {b"grpc-status": b"0"}
            eventually(lambda: target.open_connections == 0)

    def test_many_calls_share_a_channel(self, cp, worker):
        with echo_server(worker.pod_ip(1)) as target, GrpcChannel(cp.socket) as channel:
            calls = [channel.call().dial(target.address) for _ in range(20)]
            for call in calls:
                assert_echoes(call)
            assert len({call.id for call in calls}) == 20

    def test_a_cancelled_dial_gets_no_answer(self, cp, worker):
        with black_hole(worker.pod_ip(3)) as hole, GrpcChannel(cp.socket) as channel:
            call = channel.call()
            request = Packet(PacketType.DIAL_REQUEST, "tcp", str(hole), DIAL_ID)
            call.send_raw(encode(request) + encode(Packet(PacketType.DIAL_CANCEL, dial_id=DIAL_ID)))
            assert call.next_packet() is None

    def test_nothing_is_lost_when_the_answer_waits_for_a_window(self, cp, worker):
        def speak_first(connection):
            connection.sendall(BULK[:200_000])
            read_to_end(connection)

        def carried():
            return cp.tunnel.metric("kubegate_tunnel_bytes_total", direction="from_target")

        before = carried()
        with server(speak_first, worker.pod_ip(1)) as target, GrpcChannel(cp.socket) as channel:
            channel.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
            call = channel.call()
            call.request(target.address)
            eventually(lambda: carried() > before)
            channel.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 65535})
            channel.flush()
            call.id = call.next_packet().connection_id
            call.sendall(b"?")
            assert (read_exactly(call, 200_000) == BULK[:200_000]) is True

    def test_only_tcp_is_carried(self, cp, worker):
        with pytest.raises(ConnectionError, match="only tcp"):
            GrpcChannel(cp.socket).call().dial(worker.kubelet.address, "udp")

    def test_another_method_is_unimplemented(self, cp):
        with GrpcChannel(cp.socket).call("/Other/Method") as call:
            assert call.next_packet() is None
            assert call.trailers == {b"grpc-status": b"12"}

    def test_a_bad_packet_ends_its_call_alone(self, cp, worker):
        with echo_server(worker.pod_ip(1)) as target, GrpcChannel(cp.socket) as channel:
            good, bad = (channel.call().dial(target.address) for _ in range(2))
            bad.send_raw(b"\0\xff\xff\xff\xff")
            assert bad.next_packet() is None
            assert_echoes(good)
            eventually(lambda: target.open_connections == 1)

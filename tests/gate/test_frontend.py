"""The admission steps in one process, where a test can act between two of them."""

import socket

import gevent
import pytest

from gateway.gate.balancer import Balancers, ProxyProtocol
from gateway.gate.connections import ConnectionTable
from gateway.gate.frontend import Frontend
from gateway.gate.rules import AdmissionRules
from gateway.gate.settings import Mode, Settings
from gateway.gate.upstream import Upstream
from gateway.tickets.policy import Policy
from kubegate.cluster.topology import Topology
from kubegate.wire.address import HostPort, parse_ip
from kubegate.wire.sockets import deadline
from tests.gate.test_rules import node, ranges
from tests.gate.wire import client_hello, proxy_v2

WORKER = "10.0.0.21"


def until(condition):
    with deadline(30):
        while not condition():
            gevent.sleep(0.01)


@pytest.mark.parametrize(
    ("deleted", "mode", "expected"),
    [
        (False, Mode.ENFORCE, ("relay", "admitted", "inside")),
        (True, Mode.ENFORCE, ("relay", "refused", "no_ticket")),
        (True, Mode.AUDIT, ("relay", "audited", "no_ticket")),
    ],
)
def test_a_source_must_still_be_inside_when_its_hello_arrives(tmp_path, deleted, mode, expected):
    with (
        socket.create_server(("127.0.0.1", 0)) as api,
        socket.create_server(("127.0.0.1", 0)) as port,
        socket.create_connection(port.getsockname()) as client,
    ):
        settings = Settings(
            node_ips=(parse_ip("10.0.0.11"),),
            api_server=HostPort(*api.getsockname()),
            state_dir=tmp_path,
            balancers=Balancers(ranges("127.0.0.1"), ProxyProtocol.REQUIRED),
            mode=mode,
        )
        topology = Topology(settings.bounds)
        topology.set_node("w1", node("w1", WORKER))
        rules = AdmissionRules(settings, topology, Policy)
        table = ConnectionTable(rules)
        upstream = Upstream(settings.api_server, table)
        frontend = Frontend(settings, None, rules, table, upstream, None)

        client.sendall(proxy_v2(WORKER))
        sock, peer = port.accept()
        sock.recv(1, socket.MSG_PEEK)  # The header is there, so only the hello is waited for.
        frontend.accept(sock, peer)
        until(lambda: frontend.pending)
        if deleted:
            topology.set_node("w1", None)
        client.sendall(client_hello("kubernetes"))
        until(lambda: table.report().totals.connections)
        for connection in list(table.open):
            connection.end("the test is over")
        assert table.report().totals.connections == {expected: 1}

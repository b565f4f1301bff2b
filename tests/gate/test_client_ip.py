"""Which address the API server is to see. tests/cluster/test_client_ip.py has the real path."""

import socket
from contextlib import closing
from ipaddress import ip_address, ip_network
from unittest.mock import Mock

import pytest

from cli.main import main
from gateway.client_ip.addresses import PSEUDO_IPV4, seen_as
from gateway.gate.balancer import Balancers, ProxyProtocol
from gateway.gate.connections import ConnectionEvent
from gateway.gate.upstream import Upstream
from kubegate.wire.address import HostPort
from kubegate.wire.proxy_header import ProxyHeader

BALANCER, CLIENT = ip_address("10.0.0.2"), ip_address("203.0.113.7")


@pytest.mark.parametrize(
    ("peer", "protocol", "named", "wanted"),
    [
        (CLIENT, ProxyProtocol.REQUIRED, None, CLIENT),
        (BALANCER, ProxyProtocol.REQUIRED, CLIENT, CLIENT),
        (BALANCER, ProxyProtocol.OPTIONAL, CLIENT, BALANCER),
        (BALANCER, ProxyProtocol.REQUIRED, ip_address("127.0.0.1"), BALANCER),
        (ip_address("::1"), ProxyProtocol.OFF, None, None),
    ],
)
def test_only_a_proven_address_is_tried_and_loopback_follows(peer, protocol, named, wanted):
    header = Mock(ProxyHeader, source=named) if named else None
    source = Balancers((ip_network(BALANCER),), protocol).source_of(peer, header)
    failing, table = Mock(**{"connect.return_value": None}), Mock()
    with closing(socket.create_server(("127.0.0.1", 0))) as server:
        end = Upstream(HostPort(*server.getsockname()), table, failing).connect(source)
        end.abort("done")
    tried = [call.args[0] for call in failing.connect.call_args_list]
    counted = [call.args[0] for call in table.count.call_args_list]
    assert tried == [wanted] * bool(wanted)
    assert counted == [ConnectionEvent.CLIENT_IP_LOST] * bool(wanted)


def test_a_client_of_the_other_family_is_translated():
    one, other = ip_address("2001:db8:1::1"), ip_address("2001:db8:2::1")
    assert (seen_as(CLIENT, 4), seen_as(one, 6)) == (CLIENT, one)
    assert seen_as(CLIENT, 6) == ip_address("64:ff9b::203.0.113.7")
    assert seen_as(one, 4) in PSEUDO_IPV4
    assert seen_as(one, 4) != seen_as(other, 4)


def test_an_api_server_that_is_not_on_loopback_is_named(capsys):
    flags = ["--node-ip=192.0.2.11", "--mode=audit", "--api-server=192.0.2.12"]
    assert main(["gate", "--preserve-client-ip", *flags]) == 2
    assert "only up to a loopback address" in capsys.readouterr().err

"""What the tests that run real tunnels and agents share."""

import socket
from contextlib import contextmanager

import pytest

from demo.client import NestedTls
from kubegate.wire.address import HostPort
from tests.support import eventually

PARTS = ("tunnel", "agent")


def refusal(dial, target):
    """The sentence with which a dial fails."""
    with pytest.raises(ConnectionError) as refused:
        dial(target)
    return str(refused.value)


def states(control_plane):
    rows = control_plane.tunnel.status()["tables"]["nodes"]
    return {row["node"]: row["state"] for row in rows}


def await_state(control_plane, state, *hosts):
    eventually(
        lambda: all(states(control_plane).get(host.name) == state for host in hosts),
        f"{[host.name for host in hosts]} to be {state} at {control_plane.name}",
    )


def await_links(stack):
    for control_plane in stack.control_planes:
        await_state(control_plane, "linked", *stack.hosts)


def assert_is_kubelet(stack, connection, host):
    """Only that node's kubelet has a certificate with its name."""
    with connection:
        NestedTls(connection, stack.authority.client_context(), host.name)


def dials(daemon, **labels):
    part = "tunnel" if daemon.name.endswith("tunnel") else "agent"
    return daemon.metric(f"kubegate_{part}_dials_total", **labels)


@contextmanager
def black_hole(host):
    """An address that answers no SYN, since its listener's queue is full."""
    with socket.create_server((host, 0), backlog=0) as listener:
        address = HostPort(*listener.getsockname())
        with socket.create_connection(address):
            yield address

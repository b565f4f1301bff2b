"""Addresses that the gate serves whether or not its host holds them."""

import os
import signal
import socket
from functools import partial
from pathlib import Path

import psutil
import pytest

from demo.client import DOOR_NAME, Client, dial, dial_door
from gateway.gate.settings import Settings
from kubegate.wire.address import HostPort, parse_ip
from tests.gate.rig import PATIENT, rig, status
from tests.gate.test_restart import await_workers, steady_traffic
from tests.support import eventually

NOT_HELD = ("198.51.100.200", "2001:db8::200")  # Listened on, and never dialled.


@pytest.mark.parametrize(
    ("bind", "served"),
    [([], ["10.0.0.9", "fd00::9"]), (["0.0.0.0"], ["fd00::9"]), (["::"], [])],
)
def test_an_address_that_is_covered_already_is_skipped(bind, served):
    settings = Settings(
        node_ips=(parse_ip("10.0.0.1"),),
        bind=tuple(map(parse_ip, bind)),
        floating_ips=tuple(map(parse_ip, ["10.0.0.1", "10.0.0.9", "10.0.0.9", "fd00::9"])),
        api_server=HostPort("127.0.0.1", 6444),
        state_dir=Path("unused"),
    )
    assert settings.floating_addresses == [(ip, port) for ip in served for port in (6443, 9443)]


def test_a_floating_address_is_served_grants_nothing_and_follows_a_reload(tmp_path):
    config = tmp_path / "config.yaml"
    with rig("--workers=2", f"--config={config}", autostart=False, constants=PATIENT) as r:
        first, second = (r.stack.workspace.address(0, last) for last in (200, 201))
        port, probe_port = r.host.address.port, r.host.probe.port

        def client(to, source):
            return Client(partial(dial, HostPort(to, port), source=source), r.context)

        config.write_text(f"gate: {{floating-ip: {[first, *NOT_HELD]}}}")
        r.gate.start().wait_ready()
        old = await_workers(r, 2)
        for pid in old:
            listening = {c.laddr for c in psutil.Process(pid).net_connections() if not c.raddr}
            assert {(ip, port) for ip in NOT_HELD} <= listening
        assert status(client(first, r.worker.ip)) == status(client(first, first)) == 200
        assert status(client(r.host.ip, first)) == status(client(first, second)) == 403
        door = partial(dial_door, HostPort(first, port), r.context, r.ticket())
        assert status(Client(door, r.context, DOOR_NAME)) == 200
        with dial(HostPort(first, probe_port)) as sock:
            sock.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
            assert b" 200 " in sock.recv(100)

        config.write_text(f"gate: {{floating-ip: [{second}]}}")
        with steady_traffic(r):
            os.kill(r.gate.pid, signal.SIGHUP)
            await_workers(r, 2, without=old)
            assert r.gate.wait() == 0
        assert status(client(second, second)) == 200
        for closed in (port, probe_port):
            with pytest.raises(ConnectionRefusedError):
                dial(HostPort(first, closed))


def test_a_floating_address_that_cannot_be_bound_is_a_warning_until_it_can():
    with rig("--floating-ip=fe80::1", autostart=False) as r:  # It lacks a zone, so it never binds.
        taken = HostPort(r.stack.workspace.address(0, 200), r.host.address.port)
        r.gate.command.append(f"--floating-ip={taken.host}")

        def warns_of(address):
            return any(f"cannot listen on {address}" in w for w in r.gate.status()["warnings"])

        with socket.create_server(taken):
            r.gate.start().wait_ready()
            assert warns_of(taken)
            assert warns_of("[fe80::1]")
        eventually(lambda: not warns_of(taken), "the address to be bound")
        assert status(Client(partial(dial, taken), r.context)) == 200

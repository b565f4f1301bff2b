import errno
import socket
from contextlib import ExitStack

import pytest

from cli.main import main
from demo.client import Client, ConnectRefusedError, dial
from demo.stack import OUTSIDER
from kubegate.wire.address import HostPort
from tests.gate.rig import rig, status
from tests.gate.wire import client_hello, proxy_v2
from tests.support import eventually, is_closed, stopped

BALANCER = "--load-balancer=127.0.9.2"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "needs --load-balancer"),
        (["--load-balancer=127.0.9.0/24", "--proxy-protocol=required"], "covers --node-ip"),
        ([BALANCER], "--cluster-bypasses-balancer"),
        ([BALANCER, "--proxy-protocol=optional"], "--cluster-bypasses-balancer"),
        ([BALANCER, "--load-balancer=none"], "either `none` or addresses"),
        (["--mode=audit", "--proxy-protocol=required"], "needs --load-balancer"),
        (["--mode=audit", "--api-server=127.0.9.1:6443"], "the gate's own address"),
        (["--mode=audit", "--bind=0.0.0.0"], "the gate's own address"),
        (["--mode=audit", "--probe-port=6443"], "both 6443"),
        (["--mode=audit", "--node-ip=0.0.0.0"], "no host's address"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_starts(
    flags, words, monkeypatch, capsys
):
    monkeypatch.setenv("KUBEGATE_CONFIG", "/dev/null")
    monkeypatch.setattr("gateway.gate.daemon.Gate", None)
    monkeypatch.setattr("kubegate.runtime.log.configure", lambda *_: None)
    assert main(["gate", "--node-ip=127.0.9.1", *flags]) == 2
    assert words in capsys.readouterr().err


def test_it_works_before_the_cluster_does_and_picks_the_files_up():
    with rig(autostart=False) as r:
        files = [r.host.serving.cert, r.stack.authority.cert, r.host.credential.cert]
        for file in files:
            file.rename(f"{file}.later")
        with socket.create_server(r.host.address):
            r.gate.start().wait_live()
            assert b"already in use" in r.gate.get("/readyz?verbose").body
            r.await_probe(503)
        r.gate.wait_ready()
        assert status(r.direct()) == 200
        assert is_closed(r.from_balancer(proxy_v2(OUTSIDER) + client_hello()))
        with r.from_balancer(
            proxy_v2(r.host.ip) + client_hello("kubernetes", ["kubegate.1"])
        ) as sock:
            assert sock.recv(1) == b"\x16"

        for file in files:
            file.with_name(f"{file.name}.later").rename(file)
        eventually(lambda: status(r.holder(r.ticket())) == 200, "the certificate to be read")
        eventually(lambda: status(r.direct(r.worker.ip)) == 200, "the Nodes to be known")
        eventually(lambda: r.gate.status()["warnings"] == [], "the warnings to clear")


def test_it_refuses_connections_until_the_api_server_that_held_its_port_is_back():
    with rig(autostart=False) as r:
        with stopped(r.api):
            with socket.create_server(r.host.address):
                r.gate.start().wait_live()
                eventually(lambda: b"already in use" in r.gate.get("/readyz?verbose").body)
            eventually(lambda: b"already in use" not in r.gate.get("/readyz?verbose").body)
            eventually(lambda: is_refused(r.host.address))
            assert b"[-]listening" in r.gate.get("/readyz?verbose").body
        r.gate.wait_ready()
        assert status(r.direct()) == 200


def is_refused(address):
    with socket.socket() as sock:
        return sock.connect_ex(address) == errno.ECONNREFUSED


def test_who_is_inside_and_what_is_revoked_outlast_a_restart_with_no_access_to_the_api():
    with rig() as r:
        revoked = r.ticket("leaver")
        r.revoke("leaver")
        state = r.host.state_dir("gate")
        eventually(lambda: "leaver" in (state / "policy.json").read_text(), "the saved policy")
        eventually((state / "gate-topology.json").exists, "the saved Nodes")
        r.api.unauthorized = {"kubegate"}
        r.gate.restart().wait_ready()
        assert status(r.direct(r.worker.ip)) == 200
        with pytest.raises(ConnectRefusedError, match="revoked"):
            r.door(revoked)


def test_audit_mode_admits_everyone_and_lists_whom_it_would_refuse():
    with rig("--mode=audit") as r:
        for source in (OUTSIDER, OUTSIDER, r.worker.ip):
            assert status(r.client(source)) == 200
        assert status(r.holder(r.ticket("late", age=7200), "198.51.100.1")) == 200
        with r.holder(r.ticket("leaver"), "198.51.100.2") as client:
            assert client.get("/version").status == 200
            r.revoke("leaver")
            eventually(lambda: len(r.table("audit")) == 3, "the revocation to be listed")
            assert (client.get("/version").status, client.connections) == (200, 1)
        assert [
            (e["source"], e["connections"], e["reason"], e["subject"]) for e in r.table("audit")
        ] == [
            (OUTSIDER, 2, "no_ticket", None),
            ("198.51.100.1", 1, "expired", "late"),
            ("198.51.100.2", 1, "revoked", "leaver"),
        ]
        assert (r.count(verdict="audited"), r.count(verdict="refused")) == (3, 0)


def test_an_optional_header_is_taken_and_grants_nothing():
    with rig("--proxy-protocol=optional", "--cluster-bypasses-balancer") as r:
        assert status(r.client(r.worker.ip)) == 403
        assert status(r.client(None, lambda _: b"")) == 403
        assert status(r.holder(r.ticket())) == 200
        eventually(lambda: r.events("connection refused", source=f"{r.worker.ip} (unverified)"))


def test_it_listens_on_both_families():
    with rig(autostart=False) as r:
        r.gate.command += ["--bind=::1", f"--bind={r.host.ip}"]
        r.gate.start().wait_ready()
        assert status(Client(lambda: dial(HostPort("::1", r.host.address.port)), r.context)) == 200
        assert status(r.direct(r.worker.ip)) == 200


def test_a_wide_flood_under_a_low_descriptor_limit_keeps_nobody_out():
    with rig(autostart=False) as r, ExitStack() as stack:
        r.gate.command[:0] = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
        r.gate.start().wait_ready()
        for number in range(400):
            stack.enter_context(r.from_balancer(proxy_v2(f"2001:db8:{number:x}::1")))
        assert status(r.client(r.worker.ip)) == 200
        assert status(r.holder(r.ticket())) == 200
        assert r.gate.metric("kubegate_gate_evictions_total")
        assert not r.events("cannot accept a connection")

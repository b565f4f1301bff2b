"""The table of peers, and the check that the balancer is not being turned away."""

import os
import signal
from ipaddress import ip_network

import pytest

from demo.client import dial
from demo.stack import OUTSIDER
from gateway.gate.balancer import (
    MAX_PEERS_PER_KIND,
    RECENT_SECONDS,
    Balancers,
    PeerTable,
    ProxyProtocol,
    header_problems,
    merge_peers,
)
from kubegate.wire.address import parse_ip
from tests.gate.rig import PATIENT, rig, status
from tests.gate.test_restart import await_workers
from tests.gate.wire import client_hello, proxy_v2
from tests.support import eventually, is_closed

NOW = 1_800_000_000
NAMED, OTHER, PUBLIC = "10.0.0.2", "10.0.0.3", "8.8.8.8"
SENT = {
    "good": {"header": True, "hello": True, "turned_away": False},
    "plain": {"header": False, "hello": True, "turned_away": False},
    "refused-header": {"header": True, "hello": False, "turned_away": True},
    "refused-plain": {"header": False, "hello": False, "turned_away": True},
}


def balancers(network, protocol="required"):
    return Balancers((ip_network(network),) if network else (), ProxyProtocol(protocol))


def problems(named, history, later=0):
    table, connected = PeerTable(named), set()
    for text, events in history.items():
        for event in events.split():
            if event == "probe":
                table.count_probe(parse_ip(text), NOW)
            elif event == "open":
                connected.add(parse_ip(text))
            else:
                table.count_connection(parse_ip(text), NOW, **SENT[event])
    return header_problems(table.rows, connected, named, NOW + later)


@pytest.mark.parametrize(
    ("named", "history", "words"),
    [
        (balancers(NAMED), {NAMED: "refused-plain open"}, "--proxy-protocol optional"),
        (balancers("10.0.0.0/24"), {NAMED: "refused-plain"}, "--proxy-protocol optional"),
        (balancers("10.0.0.0/24"), {OTHER: "good", NAMED: "probe refused-plain"}, "no PROXY"),
        (balancers(NAMED, "off"), {NAMED: "refused-header"}, "set --proxy-protocol required"),
        (balancers(NAMED), {NAMED: "refused-header"}, "malformed or comes twice"),
        (balancers(OTHER), {NAMED: "refused-header"}, f"add --load-balancer {NAMED}"),
        (balancers(None, "off"), {NAMED: "probe refused-header"}, "and --proxy-protocol required"),
    ],
)
def test_a_balancer_that_is_turned_away_is_named_with_the_cure(named, history, words):
    (problem,) = problems(named, history)
    assert problem.certain
    assert f"from {NAMED} " in problem.explanation
    assert words in problem.explanation
    assert problems(named, history, later=RECENT_SECONDS) == []


@pytest.mark.parametrize(
    ("named", "history", "warnings"),
    [
        (balancers(NAMED), {NAMED: "good refused-header refused-plain"}, 0),
        (balancers(NAMED), {NAMED: "good", OTHER: "refused-header"}, 0),
        (balancers(NAMED), {NAMED: "probe", OTHER: "probe refused-header"}, 1),
        (balancers(NAMED, "off"), {NAMED: "open refused-header"}, 1),
        (balancers("10.0.0.0/24"), {NAMED: "good", OTHER: "refused-plain"}, 1),
        (balancers(None, "off"), {OTHER: "refused-header"}, 0),
        (balancers(None, "off"), {OTHER: "probe plain refused-header"}, 0),
        (balancers(None, "off"), {PUBLIC: "probe refused-header"}, 1),
    ],
)
def test_a_stranger_cannot_fail_a_gate_that_works(named, history, warnings):
    assert [problem.certain for problem in problems(named, history)] == [False] * warnings


def test_strangers_displace_no_balancer_and_no_prober_and_the_table_is_bounded():
    tables = [PeerTable(balancers(NAMED)) for _ in range(2)]
    tables[0].count_connection(parse_ip(NAMED), NOW - 3600, **SENT["good"])
    tables[0].count_probe(parse_ip(OTHER), NOW)
    for process, table in enumerate(tables):
        for number in range(3 * MAX_PEERS_PER_KIND):
            stranger = parse_ip(f"2001:db8:{process}::{number:x}")
            table.count_connection(stranger, NOW + 1, **SENT["refused-header"])
            if table is tables[0]:
                table.count_probe(stranger, NOW + 1)
    for rows in (tables[0].rows, merge_peers(table.rows for table in tables)):
        assert rows.keys() >= {parse_ip(NAMED), parse_ip(OTHER)}
        assert len(rows) == 1 + 2 * MAX_PEERS_PER_KIND
    tables[0].count_probe(parse_ip(PUBLIC), NOW + 2 * RECENT_SECONDS)
    assert parse_ip(PUBLIC) in tables[0].rows


def row(r, address):
    return next((row for row in r.table("peers") if row["address"] == address), None)


def balancer_check(r):
    return next(check for check in r.gate.status()["checks"] if check["name"] == "balancer")


def test_the_gate_is_not_ready_while_it_turns_its_balancer_away():
    with rig("--workers=2", "--mode=audit", constants=PATIENT) as r:
        main, _ = await_workers(r, 2)
        balancer, prober = r.stack.plan.balancer.host, r.stack.workspace.address(0, 200)
        with dial(r.host.probe, source=prober) as sock:
            sock.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
            assert b" 200 " in sock.recv(100)
        assert row(r, prober)["probes"] == 1

        os.kill(main, signal.SIGSTOP)  # So that the other worker sees these.
        assert is_closed(r.from_balancer(client_hello()))
        assert status(r.direct(prober)) == 200
        os.kill(main, signal.SIGCONT)
        eventually(lambda: not balancer_check(r)["ok"], "the check to fail")
        assert f"from {balancer} " in balancer_check(r)["detail"]
        assert r.gate.get("/readyz").status == 503
        r.await_probe(200)

        assert status(r.client(OUTSIDER)) == status(r.client(r.worker.ip)) == 200
        eventually(lambda: balancer_check(r)["ok"], "the check to clear")
        counts = ("balancer", "with_header", "without_header", "turned_away")
        eventually(
            lambda: [row(r, balancer)[key] for key in counts] == [True, 2, 1, 1],
            "the worker's report of both",
        )
        assert [row(r, prober)[key] for key in counts] == [False, 0, 1, 0]
        assert row(r, prober)["last_header_at"] is None
        audited = {(entry["address"], entry["peer"]) for entry in r.table("audit")}
        assert audited == {(OUTSIDER, balancer), (prober, prober)}
        figures = r.gate.status()["figures"]
        assert (figures["load_balancer"], figures["proxy_protocol"]) == (balancer, "required")

        sock = dial(r.host.address, source=prober)
        sock.sendall(proxy_v2(OUTSIDER) + client_hello())
        assert is_closed(sock)
        eventually(lambda: row(r, prober)["turned_away"] == 1, "the count")
        assert balancer_check(r)["ok"]


def test_a_balancer_range_that_covers_the_node_is_a_warning_in_audit_mode():
    with rig("--mode=audit", autostart=False) as r:
        r.gate.command.append(f"--load-balancer={r.host.ip}")
        r.gate.start().wait_ready()
        assert any(f"covers --node-ip {r.host.ip}" in w for w in r.gate.status()["warnings"])

from ipaddress import ip_network
from pathlib import Path

import pytest

from gateway.gate.balancer import Balancers, ClientSource, ProxyProtocol
from gateway.gate.connections import Connection
from gateway.gate.door import ticket_in
from gateway.gate.report import MAX_AUDITED_SOURCES, AuditEntry, ProcessReport, Totals, combine
from gateway.gate.rules import AdmissionRules, GateRoute, choose_route
from gateway.gate.settings import Mode, Settings
from gateway.gate.status import expires_soon
from gateway.gate.upstream import readiness_of
from gateway.tickets.keys import SigningKey
from gateway.tickets.policy import Admission, Policy
from gateway.tickets.ticket import UnverifiedToken, issue
from kubegate.cluster.http import Response
from kubegate.cluster.topology import Bounds, Topology
from kubegate.cluster.topology_sync import project_node
from kubegate.wire.address import HostPort, parse_ip
from kubegate.wire.client_hello import ClientHello
from kubegate.wire.http_connect import Head
from kubegate.wire.proxy_header import ProxyHeader

NOW, DAY = 1_800_000_000, 86400
KEY = SigningKey.generate()
TICKET = issue(KEY, "operator", "kubernetes", 60, NOW)
BALANCER, OUTSIDER = "10.0.0.2", "203.0.113.7"
LINK = ClientHello(b"kubernetes", (b"kubegate.1", b"http/1.1"))


def ranges(*texts):
    return tuple(map(ip_network, texts))


def source(text):
    return ClientSource(parse_ip(BALANCER), text and parse_ip(text))


def node(name, *addresses, pods=()):
    listed = [{"type": "InternalIP", "address": address} for address in addresses]
    spec = {"podCIDRs": list(pods)}
    return project_node({"metadata": {"name": name}, "spec": spec, "status": {"addresses": listed}})


def rules_with(topology=None, **changes):
    settings = Settings(
        node_ips=(parse_ip("10.0.0.11"),),
        api_server=HostPort("127.0.0.1", 6443),
        state_dir=Path("unused"),
        balancers=Balancers(ranges(BALANCER), ProxyProtocol.REQUIRED),
        inside=ranges("192.0.2.0/24"),
        **changes,
    )
    topology = topology or Topology(settings.bounds)
    topology.set_node("w1", node("w1", "10.0.0.21", "fd00::21", BALANCER, pods=["10.244.1.0/24"]))
    topology.set_node("greedy", node("greedy", "10.0.0.22", pods=["8.0.0.0/8"]))
    policy = Policy().with_own_keys([KEY.public]).admit(parse_ip("10.0.0.14"), Admission(NOW + 5))
    return AdmissionRules(settings, topology, lambda: policy)


def words(decision):
    return f"{decision.verdict} {decision.reason}"


@pytest.mark.parametrize(
    ("hello", "inside", "outside", "outside_in_audit"),
    [
        (LINK, "link", "link", "link"),
        (ClientHello(b"KUBERNETES", (b"kubegate.1",)), "link", "link", "link"),
        (ClientHello(b"KUBERNETES", (b"h2",)), "door", "door", "door"),
        (ClientHello(b"kubernetes", (b"h2",)), "relay", "door", "relay"),
        (ClientHello(b"Kubernetes"), "relay", "door", "relay"),
        (ClientHello(), "relay", "door", "relay"),
    ],
)
def test_the_verdict_table(hello, inside, outside, outside_in_audit):
    assert choose_route(hello, inside=True, mode=Mode.ENFORCE) == inside
    assert choose_route(hello, inside=False, mode=Mode.ENFORCE) == outside
    assert choose_route(hello, inside=False, mode=Mode.AUDIT) == outside_in_audit


@pytest.mark.parametrize(
    ("protocol", "peer", "named", "expected"),
    [
        ("required", BALANCER, OUTSIDER, OUTSIDER),
        ("required", BALANCER, None, f"unknown (behind {BALANCER})"),
        ("required", BALANCER, "127.0.0.1", "127.0.0.1 (unverified)"),
        ("required", OUTSIDER, "10.0.0.21", OUTSIDER),
        ("optional", BALANCER, "10.0.0.21", "10.0.0.21 (unverified)"),
        ("off", BALANCER, None, f"unknown (behind {BALANCER})"),
    ],
)
def test_only_a_required_header_from_the_balancer_names_the_source(protocol, peer, named, expected):
    balancers = Balancers(ranges(BALANCER), ProxyProtocol(protocol))
    found = balancers.source_of(parse_ip(peer), ProxyHeader(0, named and parse_ip(named)))
    assert str(found) == expected
    assert (found.address is None) == ("(" in expected)


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "::1",
        "10.0.0.11",
        "10.0.0.21",
        "::ffff:10.0.0.21",
        "fd00::21",
        "10.244.1.9",
        "192.0.2.5",
    ],
)
def test_inside(address):
    assert words(rules_with().relay(source(address), NOW)) == "admitted inside"


@pytest.mark.parametrize("address", [None, BALANCER, OUTSIDER, "fd00::22", "10.244.2.9", "8.8.8.8"])
def test_outside(address):
    assert words(rules_with().relay(source(address), NOW)) == "refused no_ticket"
    assert words(rules_with(mode=Mode.AUDIT).relay(source(address), NOW)) == "audited no_ticket"


def test_an_admitted_address_is_inside_for_a_while():
    rules = rules_with()
    assert words(rules.relay(source("10.0.0.14"), NOW)) == "admitted admission"
    assert words(rules.relay(source("10.0.0.14"), NOW + 5)) == "refused no_ticket"


@pytest.mark.parametrize(
    ("address", "name", "token", "expected"),
    [
        ("10.0.0.21", None, "", "admitted inside"),
        ("10.0.0.21", "w1", "spoilt", "admitted inside"),
        (OUTSIDER, "w1", "spoilt", "admitted node"),
        (OUTSIDER, "gone", TICKET, "admitted ticket"),
        (OUTSIDER, "gone", "", "refused unknown_node"),
        (OUTSIDER, None, "", "refused no_ticket"),
        ("198.51.100.1", "w1", "", "refused source_not_allowed"),
        ("198.51.100.1", None, TICKET, "refused source_not_allowed"),
        (None, "w1", TICKET, "refused source_not_allowed"),
    ],
    ids=range(9),
)
def test_who_may_link(address, name, token, expected):
    rules = rules_with(source_cidrs=ranges("203.0.113.0/24"))
    assert words(rules.link(source(address), name, token, NOW)) == expected


def test_source_ranges_bind_outsiders_only_and_are_explained_to_ticket_holders_only():
    rules = rules_with(source_cidrs=ranges("198.51.100.0/24"))
    assert rules.door(source("10.0.0.21"), TICKET, NOW).lets_in
    assert "--source-cidr" in rules.door(source(OUTSIDER), TICKET, NOW).explanation
    assert "--source-cidr" not in rules.door(source(OUTSIDER), "spoilt", NOW).explanation


def test_a_link_outlives_its_ticket_only_while_its_node_exists():
    topology = Topology(Bounds())
    rules, connection = rules_with(topology), Connection(source(OUTSIDER))
    connection.route, connection.node = GateRoute.LINK, "new"
    connection.decision = rules.link(connection.source, "new", TICKET, NOW)
    assert words(rules.review(connection, NOW)) == "admitted ticket"
    topology.set_node("new", node("new", "10.9.9.9"))
    assert words(rules.review(connection, NOW + 61)) == "admitted node"
    topology.set_node("new", None)
    assert words(rules.review(connection, NOW + 61)) == "refused expired"


@pytest.mark.parametrize(
    ("value", "ticket"),
    [
        ("Basic dGlja2V0OmFiYw==", "abc"),
        ("bAsIc  OmFiYw==", "abc"),
        ("Bearer abc", "abc"),
        ("Basic YWJj", ""),
        ("Basic !", ""),
        ("Basic \xe9", ""),
        ("Digest abc", ""),
    ],
)
def test_the_ticket_is_a_password_or_a_bearer_token(value, ticket):
    assert ticket_in(Head("CONNECT", "x:1", {"proxy-authorization": value})) == ticket


@pytest.mark.parametrize(
    ("days", "days_left", "soon"),
    [(0.5, 0.01, False), (10, 3, False), (10, 1, True), (365, 8, False), (365, 6, True)],
)
def test_only_long_lived_tickets_give_notice(days, days_left, soon):
    ticket = UnverifiedToken.parse(issue(KEY, "operator", "kubernetes", days * DAY, NOW)).ticket()
    assert expires_soon(ticket, ticket.expires_at - days_left * DAY) == soon


def test_an_announced_shutdown_is_told_from_other_failures():
    assert readiness_of(Response(500, "", {}, b"[+]etcd ok\n[-]shutdown failed")).stopping
    assert not readiness_of(Response(500, "", {}, b"[-]etcd failed\n[+]shutdown ok")).stopping


def test_the_audit_lists_of_workers_add_up_within_a_bound():
    one = Totals(audit={"a": AuditEntry(2, 10, 20, "expired", "ci-deploy")})
    other = Totals(audit={"a": AuditEntry(1, 5, 15, "no_ticket", None)})
    whole = combine([ProcessReport(one), ProcessReport(other)]).totals
    assert whole.audit == {"a": AuditEntry(3, 5, 20, "expired", "ci-deploy")}
    for number in range(MAX_AUDITED_SOURCES):
        whole.add_audited(str(number), AuditEntry(1, 30, 30, "no_ticket", None))
    assert len(whole.audit) == MAX_AUDITED_SOURCES
    assert "a" not in whole.audit

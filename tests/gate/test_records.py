"""What the gate records of ticket holders and refusals, in its log and across its processes."""

import time
from ipaddress import ip_address

import pytest

from demo.stack import OUTSIDER
from gateway.gate.balancer import ClientSource
from gateway.gate.connections import Connection, ConnectionTable
from gateway.gate.refusals import MAX_RECENT_REFUSALS
from gateway.gate.report import combine
from gateway.gate.rules import AdmissionRules, GateRoute
from gateway.gate.settings import Settings
from gateway.tickets.keys import SigningKey
from gateway.tickets.policy import Policy, TrustedKey
from gateway.tickets.ticket import issue
from kubegate.cluster.topology import Topology
from kubegate.wire.address import HostPort
from tests.gate.rig import rig, ticket_id
from tests.gate.wire import proxy_v1, proxy_v2
from tests.support import eventually
from tests.tickets.test_issued import POLICY, URL, token

KEY = SigningKey.generate()


class Process:
    """One process's table, with no sockets."""

    def __init__(self, folder):
        policy = Policy({KEY.public.id: TrustedKey(KEY.public)}, issuers=POLICY.issuers)
        own, api = ip_address("192.0.2.1"), HostPort("127.0.0.1", 6443)
        settings = Settings(node_ips=(own,), api_server=api, state_dir=folder)
        self.rules = AdmissionRules(settings, Topology(), lambda: policy)
        self.table = ConnectionTable(self.rules)

    def show(self, ticket, source=OUTSIDER, port=50000):
        connection = Connection(ClientSource(*[ip_address(source)] * 2), GateRoute.DOOR)
        connection.source_port = port
        decision = self.rules.door(connection.source, ticket, time.time())
        (self.table.admit if decision.lets_in else self.table.refuse)(connection, decision)
        return connection


@pytest.fixture
def processes(tmp_path):
    return Process(tmp_path), Process(tmp_path)


def ticket(subject="ada", lifetime=600, age=0):
    return issue(KEY, subject, "kubernetes", lifetime, time.time() - age)


def test_refusals_add_up_across_processes_and_scanners_push_out_no_signed_one(processes):
    expired = ticket(age=700)
    for port, process in enumerate(processes):
        process.show(expired, port=port)
        for number in range(MAX_RECENT_REFUSALS + 1):
            process.show("junk", f"198.51.{port}.{number}")
    *scanners, signed = combine(each.table.report() for each in processes).recent_refusals()
    assert len(scanners) == MAX_RECENT_REFUSALS
    assert (scanners[0]["source"], scanners[0]["subject"]) == ("198.51.1.100", None)
    wanted = {"source": OUTSIDER, "source_port": 1, "reason": "expired", "count": 2}
    assert signed.items() >= {**wanted, "subject": "ada", "ticket_id": ticket_id(expired)}.items()


def test_open_connections_are_listed_with_their_tickets_and_their_ends(processes):
    one, other = processes
    own, issued = ticket(), token()
    one.table.close(one.show(ticket("gone")), None)
    one.show(own, port=1)
    one.show(issued, port=2)
    other.show(issued, port=3)
    whole = combine(each.table.report() for each in processes)
    listed = [(row["source_port"], row["subject"]) for row in whole.ticket_connections]
    assert listed == [(3, f"{URL}#alice"), (2, f"{URL}#alice"), (1, "ada")]
    assert whole.ticket_connections[-1]["ticket_id"] == ticket_id(own)
    session_end = whole.ticket_connections[0]["ends_at"]
    assert session_end > time.time() + 11 * 3600
    assert [it.expires_at for it in whole.tickets if it.issuer] == [session_end]


def test_a_renewed_connection_ends_with_its_latest_ticket_and_none_shortens_it(processes):
    process, now = processes[0], time.time()
    connection = process.show(ticket(lifetime=600))
    for lifetime in (1800, 900):
        shown = process.rules.check_ticket(connection.source, ticket(lifetime=lifetime), now)
        process.table.renew(connection, shown)
    assert process.rules.review(connection, now + 1700).lets_in
    assert process.rules.review(connection, now + 1900).reason == "expired"


def test_a_tickets_connection_is_logged_when_it_opens():
    with rig() as r:
        for header in (proxy_v1, proxy_v2):
            held = r.ticket("holder")
            sock = r.from_balancer(header(OUTSIDER))
            with r.context.wrap_socket(sock, server_hostname="KUBERNETES") as door:
                head = f"CONNECT api:1 HTTP/1.1\r\nProxy-Authorization: Bearer {held}\r\n\r\n"
                door.sendall(head.encode())
                wanted = {"source": OUTSIDER, "source_port": 50000, "ticket_id": ticket_id(held)}
                (line,) = eventually(lambda w=wanted: r.events("connection opened", **w), "a line")
                assert (line["subject"], r.events("connection", **wanted)) == ("holder", [])

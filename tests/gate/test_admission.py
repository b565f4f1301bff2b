import base64
import json
import time
from contextlib import ExitStack
from ipaddress import ip_network

import pytest

from demo import objects
from demo.client import DOOR_NAME, Client, ConnectRefusedError, dial
from demo.stack import OUTSIDER
from gateway.gate.door import MAX_DOOR_HEAD_BYTES
from gateway.gate.limits import MAX_PENDING_PER_OUTSIDER
from gateway.tickets.policy import Admission
from kubegate.wire.address import parse_ip
from tests.gate.rig import BRIEF_SECOND_CONNECTION, rig, status, ticket_id
from tests.gate.wire import (
    HAPROXY_CHECK,
    NLB_CHECK,
    client_hello,
    in_records,
    proxy_nlb,
    proxy_v1,
    proxy_v2,
)
from tests.noise import CONNECTIONS, MOST_LOG_LINES, make_noise, unscathed
from tests.support import eventually, is_closed, stopped

NODE6 = "fd00::21"


@pytest.fixture(scope="module")
def r():
    # The door waits for a refused client to finish its request, however slowly that is sent.
    constants = BRIEF_SECOND_CONNECTION | {"gateway.gate.door:LINGER_SECONDS": 30}
    with rig("--inside=192.0.2.0/24", "--pod-cidr=10.244.0.0/16", constants=constants) as made:
        made.stack.store.put(objects.node("six", NODE6))
        eventually(lambda: made.gate.metric("kubegate_gate_nodes") == 3, "the Node to be known")
        yield made


@pytest.fixture(scope="module", autouse=True)
def silent(r):
    """Their time runs out during the other tests."""
    announced = r.from_balancer(proxy_v2("198.51.100.77"))
    return [announced, r.from_balancer(), dial(r.host.address), dial(r.host.probe)]


def send_to_door(r, request):
    sock = r.context.wrap_socket(r.from_balancer(proxy_v2(OUTSIDER)), server_hostname=DOOR_NAME)
    sock.sendall(request)
    return sock


@pytest.mark.parametrize("header", [proxy_v1, proxy_v2, proxy_nlb])
def test_the_header_says_who_is_inside(r, header):
    for source in (r.worker.ip, f"::ffff:{r.worker.ip}", NODE6, "10.244.3.4", "192.0.2.9"):
        assert status(r.client(source, header)) == 200, source
    for source in (OUTSIDER, f"::ffff:{OUTSIDER}", "2001:db8::7", r.stack.plan.balancer.host):
        assert status(r.client(source, header)) == 403, source


def test_without_the_balancer_the_peer_is_the_source(r):
    assert status(r.direct()) == 200
    assert status(r.direct(r.worker.ip)) == 200
    assert status(r.direct(r.stack.workspace.address(0, 200))) == 403


@pytest.mark.parametrize("check", [HAPROXY_CHECK, NLB_CHECK])
def test_the_balancer_itself_is_outside(r, check):
    assert status(r.client(None, lambda _: check)) == 403


def test_an_outsider_is_told_what_to_do(r):
    with r.client(OUTSIDER) as client:
        reply = client.request("POST", "/api/v1/secret-path", {"filler": "x" * 500_000})
    assert (reply.status, reply.json()["kind"]) == (403, "Status")
    assert reply.json()["message"].startswith("kubegate: a ticket is needed")
    with r.client(OUTSIDER) as client:
        assert client.get("/api?timeout=32s").body.startswith(b"kubegate: a ticket is needed")
    with pytest.raises(ConnectRefusedError, match="407 kubegate: a ticket is needed"):
        r.door(None)
    assert "secret-path" not in r.gate.log()


def test_no_outsider_reaches_the_api_server(r):
    accepted, rounds = r.api.accepted, 25
    for _ in range(rounds):
        assert status(r.client(OUTSIDER)) == 403
        with pytest.raises(ConnectRefusedError):
            r.door("spoilt")
        assert is_closed(r.from_balancer(proxy_v2(OUTSIDER) + proxy_v2(r.host.ip) + client_hello()))
    assert r.api.accepted < accepted + rounds  # The gate's own watches may reconnect meanwhile.


def test_a_ticket_opens_the_door_and_the_connection_is_logged_once(r):
    ticket = r.ticket("logged")
    with r.holder(ticket) as client:
        assert client.get("/version").json()["server"] == "cp1"
        row = {"subject": "logged", "reason": "ticket", "open_connections": 1}
        assert row in r.table("subjects")
    (line,) = eventually(lambda: r.events("connection", subject="logged"), "the access log")
    expected = {"source": OUTSIDER, "ticket_id": ticket_id(ticket), "verdict": "admitted"}
    assert expected.items() <= line.items()
    assert min(line["bytes_in"], line["bytes_out"], line["duration_seconds"]) > 0


def test_the_door_leads_to_the_api_server_whatever_the_request_names(r):
    head = (
        f"CONNECT elsewhere.invalid:22 HTTP/1.0\r\nProxy-Authorization: Bearer {r.ticket()}\r\n\r\n"
    )
    sock = send_to_door(r, head.encode())
    assert sock.recv(100) == b"HTTP/1.1 200 OK\r\n\r\n"
    assert status(Client(lambda: sock, r.context)) == 200


def test_the_door_never_agrees_to_http2(r):
    context = r.stack.authority.client_context(r.stack.operator, ["h2", "http/1.1"])
    with context.wrap_socket(dial(r.host.address), server_hostname=DOOR_NAME) as sock:
        assert sock.selected_alpn_protocol() == "http/1.1"


def test_the_capitals_lead_to_the_door_from_inside_too(r):
    assert status(r.holder(r.ticket(), r.worker.ip)) == 200
    with pytest.raises(ConnectRefusedError, match="a ticket is needed"):
        r.door(None, r.worker.ip)


def test_refusals_give_detail_only_for_a_good_signature_and_quote_no_ticket(r):
    expired, bound = r.ticket(age=7200), r.ticket(cidrs=[ip_network("198.51.100.0/24")])
    altered = expired[:-8] + "AAAAAAAA"
    cases = {expired: "ticket expired on", bound: OUTSIDER, altered: "not valid for this cluster"}
    for ticket, words in cases.items():
        with pytest.raises(ConnectRefusedError, match=f"403 kubegate: .*{words}"):
            r.door(ticket)
    assert status(r.holder(bound, "198.51.100.3")) == 200
    shown = r.gate.log() + "".join(
        r.gate.get(p).body.decode() for p in ("/", "/status", "/metrics")
    )
    for ticket in cases:
        assert ticket.rpartition(".")[2] not in shown
        assert base64.b64encode(f"ticket:{ticket}".encode()).decode()[-40:] not in shown


def test_a_hello_may_trickle_in(r):
    with r.from_balancer() as sock:
        data = proxy_v1(r.worker.ip) + in_records(client_hello("kubernetes"), 50)
        for at in range(0, len(data), 11):
            sock.sendall(data[at : at + 11])
            time.sleep(0.001)
        assert sock.recv(1) == b"\x16"


def test_a_header_from_anyone_else_or_a_second_one_grants_nothing(r):
    before = r.count(reason="unexpected_proxy_header")
    claim = proxy_v2(r.worker.ip) + client_hello()
    assert is_closed(r.from_balancer(proxy_v2(OUTSIDER) + claim))
    for source in (r.stack.workspace.address(0, 200), r.worker.ip):
        sock = dial(r.host.address, source=source)
        sock.sendall(claim)
        assert is_closed(sock)
    assert r.count(reason="unexpected_proxy_header") == before + 3


def test_what_is_not_tls_or_lacks_its_header_is_closed(r):
    assert is_closed(r.from_balancer(proxy_v2(r.worker.ip) + b"GET / HTTP/1.0\r\n\r\n"))
    assert is_closed(r.from_balancer(client_hello()))
    assert r.count(reason="bad_proxy_header") == 1


@pytest.mark.parametrize(
    ("header", "size"), [(b"X", 20000), (b"Proxy-Authorization", MAX_DOOR_HEAD_BYTES)]
)
def test_an_endless_request_head_is_refused(r, header, size):
    with send_to_door(r, b"CONNECT x:1 HTTP/1.1\r\n%b: %b" % (header, b"y" * size)) as sock:
        assert sock.recv(1000).startswith(b"HTTP/1.1 400 kubegate: request head longer")


def test_revocation_and_expiry_end_open_connections_and_no_others(r):
    with r.holder(r.ticket()) as bystander:
        assert bystander.get("/version").status == 200
        revoked = r.door(r.ticket("leaver"))
        expiring = eventually(lambda: r.door(r.ticket("brief", lifetime=3)), "a use in time")
        r.revoke("leaver")
        assert is_closed(revoked)
        assert is_closed(expiring)
        assert (bystander.get("/version").status, bystander.connections) == (200, 1)
    assert "revoked" in eventually(lambda: r.events("connection", subject="leaver"))[0]["cause"]
    assert "expired" in eventually(lambda: r.events("connection", subject="brief"))[0]["cause"]


def test_an_admission_lets_an_address_in_until_it_is_withdrawn(r):
    joining = parse_ip("198.51.100.14")
    r.change_policy(lambda policy: policy.admit(joining, Admission(time.time() + 600)))
    eventually(lambda: status(r.client(str(joining))) == 200, "the admission")
    sock = r.context.wrap_socket(
        r.from_balancer(proxy_v2(str(joining))), server_hostname="kubernetes"
    )
    r.change_policy(lambda policy: policy.end_admission(joining))
    assert is_closed(sock)
    assert status(r.client(str(joining))) == 403


def test_a_long_lived_ticket_in_use_gives_notice_of_its_end(r):
    assert r.gate.metric("kubegate_gate_tickets_expiring") == 0
    assert status(r.holder(r.ticket("argo", lifetime=90 * 86400, age=89 * 86400))) == 200
    assert r.gate.metric("kubegate_gate_tickets_expiring") == 1
    assert "the ticket of argo expires" in json.dumps(r.gate.status()["warnings"])


def test_silent_connections_are_closed(silent):
    assert all(map(is_closed, silent))


def test_noise_is_counted_exactly_summarised_and_leaves_nothing(r):
    def refused():
        return r.count(reason="not_tls") + r.count(reason="throttled")

    before = refused()
    with unscathed(r.gate):
        for _ in range(2 * MOST_LOG_LINES):
            r.from_balancer(HAPROXY_CHECK).close()
        make_noise(r.from_balancer, [proxy_v2("198.51.100.66") + b"\0"])
        eventually(lambda: refused() == before + CONNECTIONS, "the count")
        assert status(r.direct()) == 200


def test_a_flood_displaces_only_itself(r):
    with ExitStack() as stack:
        waiting = r.context.wrap_socket(
            r.from_balancer(proxy_v2("198.51.100.9")), server_hostname=DOOR_NAME
        )
        flood = [
            stack.enter_context(r.from_balancer(proxy_v2(f"2001:db8::{number:x}")))
            for number in range(MAX_PENDING_PER_OUTSIDER + 100)
        ]
        with waiting:
            waiting.sendall(
                f"CONNECT x:1 HTTP/1.1\r\nProxy-Authorization: Bearer {r.ticket()}\r\n\r\n".encode()
            )
            assert waiting.recv(100).startswith(b"HTTP/1.1 200")
        assert status(r.client(r.worker.ip)) == 200
        assert status(r.holder(r.ticket())) == 200
        assert is_closed(flood[0])
    assert 0 < r.gate.metric("kubegate_gate_evictions_total") <= 100
    eventually(
        lambda: r.gate.metric("kubegate_gate_pending_connections") == 0, "no pending connection"
    )


def test_a_dead_api_server_is_explained_at_the_door(r):
    with stopped(r.api):
        with pytest.raises(ConnectRefusedError, match="503 kubegate: the API server"):
            r.door(r.ticket())
        assert is_closed(r.from_balancer(proxy_v2(r.worker.ip) + client_hello()))
    assert status(r.direct()) == 200

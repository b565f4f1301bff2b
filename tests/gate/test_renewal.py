"""Bound tickets and renewals, on two gates with two processes each.

The first tickets come from a key of their own. Withdrawing it stands for their expiry, so that no
test races the clock.
"""

import os
import signal
import time
from contextlib import ExitStack
from functools import partial

import pytest

from demo import objects
from demo.client import DOOR_NAME, Client, ConnectRefusedError, dial
from demo.stack import OUTSIDER
from gateway.tickets.client_key import generate_client_key, pem_thumbprint
from gateway.tickets.keys import SigningKey
from gateway.tickets.policy import TrustedKey
from gateway.tickets.renewal import RenewalRefusedError, send_renewal
from gateway.tickets.ticket import issue
from tests.gate.rig import rig, status, ticket_id
from tests.gate.test_restart import await_workers
from tests.gate.wire import proxy_v2
from tests.support import assert_no_defect, eventually, is_closed

RENEWED = "kubegate_gate_renewed_connections_total"
KEY, OTHER_KEY = generate_client_key(), generate_client_key()


@pytest.fixture(scope="module")
def r():
    with rig("--workers=2", control_planes=2) as made:
        # A worker that starts after a key is trusted reads it from disk, and logs no change.
        for host in made.stack.control_planes:
            await_workers(made, 2, gate=host.gate)
        yield made
        assert_no_defect(*made.stack.daemons)


class FirstKey:
    def __init__(self, r):
        self._r, self._key = r, SigningKey.generate()
        r.change_policy(lambda policy: policy.trust(TrustedKey(self._key.public)))
        for host in r.stack.control_planes:
            eventually(lambda h=host: h.gate.log().count(self._key.public.id) >= 2, "the key")

    def ticket(self, subject="ada", **options):
        return issue(self._key, subject, "kubernetes", 600, time.time(), **options)

    def withdraw(self):
        self._r.change_policy(lambda policy: policy.untrust(self._key.public.id, force=True))


@pytest.fixture
def first(r):
    return FirstKey(r)


def knock(r, host, context, request=b"CONNECT api:6443 HTTP/1.1\r\n\r\n", source=OUTSIDER):
    """Send a request to one gate's door, and return the socket and the answer's status."""
    sock = dial(host.address, source=r.stack.plan.balancer.host)
    sock.sendall(proxy_v2(source))
    sock = context.wrap_socket(sock, server_hostname=DOOR_NAME)
    sock.sendall(request)
    return sock, int(sock.recv(1000).split()[1])


def watcher(r, host, context, source=OUTSIDER):
    """A client that has one connection to this gate, and will never make another."""
    sock, answer = knock(r, host, context, source=source)
    assert answer == 200
    client = Client([sock].pop, r.context, DOOR_NAME)
    assert client.get("/version").status == 200
    return client


def lives(client):
    try:
        return client.get("/version").status == 200
    except OSError:
        return False


def renew(r, token, key=KEY, source=OUTSIDER):
    ca = r.stack.authority.cert.read_bytes()
    send_renewal(*r.stack.balancer.address_for(source), ca, token, pem_thumbprint(key))


def renewed(r):
    return sum(host.gate.metric(RENEWED) for host in r.stack.control_planes)


def test_a_bound_ticket_opens_the_door_only_with_its_key(r):
    bound = r.ticket(client_key=pem_thumbprint(KEY))
    assert status(r.holder(None, shows=r.carrying(bound, KEY))) == 200
    own = r.ticket(client_key=pem_thumbprint(r.stack.operator.cert.read_bytes()))
    assert status(r.holder(own)) == status(r.holder(None, shows=r.carrying(own))) == 200
    for shows in (r.carrying(bound, OTHER_KEY), r.stack.authority.client_context()):
        with pytest.raises(ConnectRefusedError, match="bound to a client key"):
            r.door(bound, shows=shows)


def test_one_renewal_reaches_every_gate_and_worker_and_nobody_elses_connection(r, first):
    old, before = first.ticket(), renewed(r)
    shows = r.carrying(old, KEY)
    with ExitStack() as stack:
        own = [watcher(r, r.stack.control_planes[1], shows)]
        for pid in await_workers(r, 2):
            os.kill(pid, signal.SIGSTOP)
            try:
                own.append(watcher(r, r.host, shows))
            finally:
                os.kill(pid, signal.SIGCONT)
        others = [
            watcher(r, r.host, r.carrying(old, OTHER_KEY)),
            watcher(r, r.host, shows, source="198.51.100.9"),
            watcher(r, r.host, r.carrying(first.ticket("bob"), KEY)),
        ]
        for client in own + others:
            stack.enter_context(client)
        new = r.ticket("ada")
        eventually(lambda: renew(r, new) or renewed(r) == before + 3, "three renewals")
        first.withdraw()
        for client in others:
            eventually(lambda client=client: not lives(client), "a connection that was not renewed")
        assert all(map(lives, own))
        assert renewed(r) == before + 3
        logged = partial(r.events, "connection renewed", ticket_id=ticket_id(new))
        eventually(lambda: len(logged()) >= 2, "the line of each process")
        assert [line["earlier_ticket_id"] for line in logged()] == [ticket_id(old)] * 2


@pytest.mark.parametrize("which", [0, 1])
def test_revoking_the_first_or_the_latest_ticket_ends_a_renewed_connection(r, which):
    tickets, before = (r.ticket(lifetime=600), r.ticket()), renewed(r)
    sock = r.door(None, shows=r.carrying(tickets[0], KEY))
    eventually(lambda: renew(r, tickets[1]) or renewed(r) > before, "the renewal")
    r.change_policy(lambda policy: policy.revoke_ticket(ticket_id(tickets[which]), 2**33))
    assert is_closed(sock)


def test_a_renewal_is_checked_like_any_ticket(r):
    for token, cause in [
        (r.ticket(lifetime=5, age=60), "ticket expired"),
        (r.ticket()[:-4], "not valid for this cluster"),
        (r.ticket(client_key=pem_thumbprint(OTHER_KEY)), "bound to a client key"),
    ]:
        with pytest.raises(RenewalRefusedError, match=cause):
            renew(r, token)


def test_only_a_member_or_an_inside_source_may_name_the_holders_address(r):
    request = (
        f"POST /kubegate/renewal HTTP/1.1\r\nProxy-Authorization: Bearer {r.ticket()}\r\n"
        f"Kubegate-Client-Key: {pem_thumbprint(KEY)}\r\nKubegate-Source: 198.51.100.9\r\n\r\n"
    ).encode()

    def answer(source):
        sock, code = knock(r, r.host, r.context, request, source)
        sock.close()
        return code

    no_node = r.stack.workspace.address(0, 200)
    assert [answer(source) for source in (OUTSIDER, no_node, r.worker.ip)] == [403, 403, 202]
    addresses = [*(host.ip for host in r.stack.control_planes), no_node]
    r.stack.store.put(objects.endpoints(addresses, r.stack.plan.api_port))
    try:
        eventually(lambda: answer(no_node) == 202, "a control plane that is no Node to count")
    finally:
        r.stack.publish_endpoints(r.stack.control_planes)

"""How fast the gates act on a revocation, and tell the balancer of a frozen API server."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection

from demo.client import TIMEOUT, dial_door
from demo.hosts import ControlPlane
from demo.stack import Stack
from demo.waiting import eventually
from gateway.tickets import configmap
from gateway.tickets.ticket import UnverifiedToken
from kubegate.cluster.api import Api
from loadtest.bench.report import Row, Settings, Table, spread, time_until

WORKERS = 2
# Enough that every worker is likely to hold some.
CONNECTIONS_PER_GATE = 50


def gate(settings: Settings) -> Iterator[Table]:
    """A revocation at three gates; the balancer's probe with the API server frozen."""
    rounds = range(settings.rounds)
    with Stack(3, 0, parts=["gate"], flags={"gate": ["--workers", WORKERS]}) as stack:
        eventually(lambda: _total(stack, "workers") == 3 * WORKERS, "every worker to serve")
        revoked = [_revoke(stack) for _ in rounds]
        frozen = [_freeze(stack.control_planes[0]) for _ in rounds]
    rows: list[Row] = [
        ["a revocation, to the end of its last connection", *spread(revoked)],
        ["a frozen API server, to 503 on the probe port", *spread(frozen)],
    ]
    yield Table("The gate", ["seconds from", "median", "worst"], rows)


def _total(stack: Stack, metric: str) -> float:
    return sum(host.gate.metric(f"kubegate_gate_{metric}") for host in stack.control_planes)


def _revoke(stack: Stack) -> float:
    token, api = stack.ticket(), Api.from_kubeconfig(stack.kubeconfig)
    ticket, context = UnverifiedToken.parse(token).ticket(), stack.authority.client_context()
    cut_before = _total(stack, "cut_connections_total")
    with ExitStack() as cleanup:
        held = [
            cleanup.enter_context(dial_door(host.address, context, token))
            for host in stack.control_planes
            for _ in range(CONNECTIONS_PER_GATE)
        ]
        began = time.monotonic()
        configmap.update(api, lambda policy: policy.revoke_ticket(ticket.id, ticket.expires_at))
        for sock in held:
            with suppress(ConnectionError):
                sock.recv(1)  # The API server waits for a ClientHello, so only the end can come.
        taken = time.monotonic() - began
    eventually(
        lambda: _total(stack, "cut_connections_total") - cut_before == len(held),
        "every connection to be counted as cut by the revocation",
    )
    return taken


def _freeze(host: ControlPlane) -> float:
    """Just after the gate has had a good answer, which is the worst moment."""
    host.api.ready = False
    eventually(lambda: _probe(host) == HTTPStatus.SERVICE_UNAVAILABLE, "the probe to fail")
    host.api.ready = True
    time_until(lambda: _probe(host) == HTTPStatus.OK)
    host.api.freeze()
    taken = time_until(lambda: _probe(host) == HTTPStatus.SERVICE_UNAVAILABLE)
    host.api.thaw()
    return taken


def _probe(host: ControlPlane) -> int:
    with closing(HTTPConnection(*host.probe, timeout=TIMEOUT)) as http:
        http.request("GET", "/readyz")
        return http.getresponse().status

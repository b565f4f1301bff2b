"""Takes a renewal at the door to the connections that it is meant for, wherever they are.

The gate that is asked passes it to the other gates, and each gate to its other processes. None
trusts the one before: a process checks the new ticket as if each connection had shown it.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Self

from gateway.gate.balancer import ClientSource
from gateway.gate.connections import ConnectionTable
from gateway.gate.rules import AdmissionRules, NotAdmittedError, RefusalReason, not_admitted
from gateway.gate.siblings import Siblings
from gateway.tickets.kubeconfig import DOOR_NAME
from gateway.tickets.renewal import (
    CLIENT_KEY_HEADER,
    RENEWAL_PATH,
    SOURCE_HEADER,
    renewal_headers,
)
from gateway.tickets.ticket import is_thumbprint
from kubegate.cluster.connect import connect_named, require_bundle
from kubegate.cluster.http import HttpConnection, HttpError
from kubegate.cluster.identity import Credentials
from kubegate.cluster.member_watcher import MemberWatcher
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.problem import Problem
from kubegate.runtime.tasks import Tasks, spawn_job
from kubegate.wire.address import HostPort, IPAddress, parse_ip
from kubegate.wire.http_connect import Head, printable
from kubegate.wire.sockets import deadline

FORWARD_SECONDS = 5.0
# Renewals on their way to one gate. Beyond this it misses some, and their holders repeat them.
MAX_FORWARDS = 64

_UNKNOWN = "unknown"


@dataclass(frozen=True)
class DoorRenewal:
    """A newer ticket for the connections that proved one key from one address."""

    token: str = field(repr=False)
    client_key: str
    address: IPAddress | None

    @classmethod
    def parse(cls, token: str, client_key: str, address: str) -> Self:
        """Raises ValueError."""
        if not is_thumbprint(client_key):
            raise ValueError(f"{CLIENT_KEY_HEADER} is not a key's thumbprint")
        try:
            return cls(token, client_key, None if address == _UNKNOWN else parse_ip(address))
        except ValueError:
            raise ValueError(f"{SOURCE_HEADER} is not an IP address") from None

    @property
    def address_text(self) -> str:
        return str(self.address or _UNKNOWN)


def is_renewal(head: Head) -> bool:
    return (head.method, head.target) == ("POST", RENEWAL_PATH)


class Renewals:
    """One process's part in renewals. `await_key` waits for an issuer's new key, if need be."""

    def __init__(
        self,
        rules: AdmissionRules,
        table: ConnectionTable,
        await_key: Callable[[str], None],
        siblings: Siblings,
        members: MemberWatcher,
        credentials: Credentials,
    ) -> None:
        self._rules, self._table, self._await_key = rules, table, await_key
        self._siblings, self._members, self._credentials = siblings, members, credentials
        self._forwards: Counter[HostPort] = Counter()
        self._failures = log.RateLimited("a renewal was not passed on")

    def start(self, tasks: Tasks) -> None:
        tasks.spawn("receive renewals", self._siblings.receive, self._on_sibling_message)

    def warnings(self) -> list[str]:
        if self._siblings.problem is None:
            return []
        text = f"renewed tickets cannot reach every process: {self._siblings.problem}"
        return [Problem(text, "Let the gate write to its `--state-dir`.")]

    def take(self, source: ClientSource, head: Head, token: str) -> None:
        """Check a request to renew, apply it, and pass it on. Raises NotAdmittedError."""
        forwarded_for = head.headers.get(SOURCE_HEADER)
        if forwarded_for is not None and not self._may_forward(source):
            explanation = "only another control plane may pass a renewal on"
            raise not_admitted(RefusalReason.BAD_REQUEST, explanation)
        address = str(source.address or _UNKNOWN) if forwarded_for is None else forwarded_for
        try:
            renewal = DoorRenewal.parse(token, head.headers.get(CLIENT_KEY_HEADER, ""), address)
        except ValueError as error:
            raise not_admitted(RefusalReason.BAD_REQUEST, str(error)) from None
        if forwarded_for is not None:
            source = ClientSource(source.peer, renewal.address)
        decision = self._rules.check_ticket(source, token, time.time(), renewal.client_key)
        if not decision.lets_in:
            raise NotAdmittedError(decision)
        self._apply(renewal)
        if forwarded_for is None:
            self._forward_to_gates(renewal)
        self._send_to_siblings(renewal)

    def _may_forward(self, source: ClientSource) -> bool:
        """A control plane need not be a Node, and one that is may dial from another address."""
        is_member = any(member.address.ip == source.address for member in self._members.members)
        return bool((source.address and is_member) or self._rules.inside(source, time.time()))

    def _apply(self, renewal: DoorRenewal) -> None:
        if connections := self._table.proved(renewal.client_key, renewal.address):
            self._await_key(renewal.token)
            now, source = time.time(), connections[0].source
            shown = self._rules.check_ticket(source, renewal.token, now, renewal.client_key)
            for connection in connections:
                self._table.renew(connection, shown)

    def _send_to_siblings(self, renewal: DoorRenewal) -> None:
        message = json.dumps([renewal.token, renewal.client_key, renewal.address_text])
        try:
            self._siblings.send(message.encode())
        except OSError as error:
            self._failures.add("process", cause=describe(error))

    def _on_sibling_message(self, message: bytes) -> None:
        token, client_key, address, *_ = json.loads(message)  # A later release may add more.
        spawn_job("renewal", self._apply, DoorRenewal.parse(token, client_key, address))

    def _forward_to_gates(self, renewal: DoorRenewal) -> None:
        own = self._members.own_addresses()
        for gate in {member.address for member in self._members.members}.difference(own):
            if self._forwards[gate] < MAX_FORWARDS:
                self._forwards[gate] += 1
                spawn_job("pass a renewal on", self._forward, gate, renewal)
            else:
                self._failures.add("gate", gate=gate, cause="too many are on their way there")

    def _forward(self, gate: HostPort, renewal: DoorRenewal) -> None:
        headers = renewal_headers(renewal.token, renewal.client_key)
        headers[SOURCE_HEADER] = renewal.address_text
        try:
            with deadline(FORWARD_SECONDS, "the renewal"):
                bundle = require_bundle(self._credentials, anonymous=True)
                tls = connect_named(gate, DOOR_NAME, bundle, FORWARD_SECONDS)
                with closing(HttpConnection(tls)) as http:
                    answer = http.start("POST", RENEWAL_PATH, headers=headers)
            if answer.status != HTTPStatus.ACCEPTED:
                raise HttpError(f"it answered {answer.status} {printable(answer.reason)}")
        except OSError as error:
            self._failures.add("gate", gate=gate, cause=describe(error))
        finally:
            self._forwards -= Counter([gate])

"""The ticket door: an HTTPS CONNECT proxy, whose one destination is the local API server."""

import base64
import json
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from cryptography import x509

from gateway.gate.connections import Connection
from gateway.gate.renewals import Renewals, is_renewal
from gateway.gate.rules import (
    AdmissionRules,
    GateDecision,
    NotAdmittedError,
    RefusalReason,
    not_admitted,
)
from gateway.tickets.carrier import MAX_CHAIN_LENGTH, carried_ticket
from gateway.tickets.client_key import certificate_thumbprint
from gateway.tickets.verify import Reason
from kubegate.wire.certificates import TlsBundle, server_context
from kubegate.wire.http_connect import MAX_HEAD_BYTES, Head, HeadError, parse_head, reply
from kubegate.wire.sockets import Reader, Socket, deadline
from kubegate.wire.tls import TlsError, TlsSocket

# Go offers h2 to a proxy, and then writes HTTP/1.1 whatever was agreed.
_PROTOCOLS = ("http/1.1",)
_CHALLENGE = ('Proxy-Authenticate: Basic realm="kubegate"',)
_TICKET_HEADER = re.compile(rb"\r\nproxy-authorization:", re.IGNORECASE)
# The first requests of kubectl and Helm. For these, client-go shows a plain text as it is, but
# a Status object as "unknown".
_DISCOVERY = re.compile(r"/(apis?|version|openapi/[^?]*)(\?.*)?")
_CLIENT_GO_ACCEPTS = "application/json, */*"

# The longest token, in the base64 of Basic authentication, and 5 KiB of other headers.
MAX_DOOR_HEAD_BYTES = 48 * 1024

# Closing on an unread request body would reset the connection, and the refusal with it.
LINGER_SECONDS = 1.0
MAX_LINGER_READS = 64


class AnsweredError(Exception):
    """The request was a renewal, and has had its answer. There is nothing to carry."""


def parse_door_head(data: bytes) -> tuple[Head, int] | None:
    """As `parse_head`. Only a request that shows a ticket gets room for the longest token."""
    has_ticket = _TICKET_HEADER.search(data, 0, MAX_HEAD_BYTES)
    return parse_head(data, MAX_DOOR_HEAD_BYTES if has_ticket else MAX_HEAD_BYTES)


def ticket_in(head: Head) -> str:
    """The ticket in Proxy-Authorization, or an empty string."""
    scheme, _, credentials = head.headers.get("proxy-authorization", "").partition(" ")
    match scheme.lower():
        case "bearer":
            return credentials.strip()
        case "basic":
            with suppress(ValueError):
                pair = base64.b64decode(credentials.strip(), validate=True)
                return pair.partition(b":")[2].decode("latin-1").strip()
    return ""


def refuse_connect(decision: GateDecision) -> bytes:
    """Make the response that refuses a CONNECT: 407 without a ticket, otherwise 403."""
    reason = f"kubegate: {decision.explanation}"
    if decision.reason is Reason.MISSING:
        return reply(407, reason, headers=_CHALLENGE)
    return reply(403, reason)


def refuse_request(head: Head, decision: GateDecision) -> bytes:
    """Make the 403 for any other request, in the form whose message this client shows."""
    message = f"kubegate: {decision.explanation}"
    if _is_go_discovery(head):
        return reply(403, "Forbidden", f"{message}\n".encode(), ("Content-Type: text/plain",))
    status = {
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": "Forbidden",
        "code": 403,
    }
    body = json.dumps(status).encode() + b"\n"
    return reply(403, "Forbidden", body, ("Content-Type: application/json",))


def _is_go_discovery(head: Head) -> bool:
    from_go = "timeout=" in head.target or head.headers.get("accept") == _CLIENT_GO_ACCEPTS
    return from_go and _DISCOVERY.fullmatch(head.target) is not None


def handle_connect(
    connection: Connection,
    sock: Socket,
    early: bytes,
    bundle: TlsBundle,
    rules: AdmissionRules,
    await_key: Callable[[str], None] = lambda _: None,
    renewals: Renewals | None = None,
) -> tuple[GateDecision, TlsSocket, bytes]:
    """Terminate the TLS, read one request, and decide on its ticket.

    Returns the decision, the TLS socket and any bytes that followed the request. Raises
    NotAdmittedError after sending the refusal, AnsweredError, or an OSError. The caller sets the
    deadline. `await_key` waits for an issuer's new key, if the ticket needs one.
    """
    context = server_context(bundle, _PROTOCOLS, client_certificate="any", allow_tls12=True)
    tls = TlsSocket(sock, context, server_side=True, early=early)
    tls.handshake()
    reader = Reader(tls.recv)
    try:
        head = reader.take(parse_door_head)
    except HeadError as error:
        send_and_linger(tls, reply(400, f"kubegate: {error}"))
        raise not_admitted(RefusalReason.BAD_REQUEST, str(error)) from None
    if renewals is not None and is_renewal(head):
        await_key(token := ticket_in(head))
        try:
            renewals.take(connection.source, head, token)
        except NotAdmittedError as refusal:
            send_and_linger(tls, refuse_connect(refusal.decision))
            raise
        send_and_linger(tls, reply(202, "Accepted"))
        raise AnsweredError
    if head.method != "CONNECT":
        decision = rules.without_connect(connection.source, time.time())
        send_and_linger(tls, refuse_request(head, decision))
        raise NotAdmittedError(decision)
    chain = _client_chain(tls)
    connection.client_key = certificate_thumbprint(chain[0]) if chain else None
    await_key(token := ticket_in(head) or carried_ticket(chain))
    decision = rules.door(connection.source, token, time.time(), connection.client_key)
    if not decision.lets_in:
        send_and_linger(tls, refuse_connect(decision))
        raise NotAdmittedError(decision)
    return decision, tls, reader.buffered


def _client_chain(tls: TlsSocket) -> list[x509.Certificate]:
    """The certificates that a client showed, its own first. Malformed ones count as not shown."""
    chain: list[x509.Certificate] = []
    with suppress(TlsError):
        if (own := tls.peer_certificate) is not None:
            chain.append(own)
            chain += tls.peer_chain
    return chain[:MAX_CHAIN_LENGTH]


def send_and_linger(tls: TlsSocket, response: bytes) -> None:
    """Send a last response, and wait briefly for the client to close first."""
    with suppress(OSError), deadline(LINGER_SECONDS):
        tls.sendall(response)
        tls.sock.shutdown(socket.SHUT_WR)
        for _ in range(MAX_LINGER_READS):
            if not tls.sock.recv(65536):
                break

"""The egress selector's `tcp` transport: HTTPConnect over mutual TLS."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from cryptography import x509

from gateway.tunnel.connect_mode import MODE
from gateway.tunnel.dialer import Dialer
from gateway.tunnel.failures import DialError
from gateway.tunnel.settings import TcpEgress
from kubegate.cluster.identity import NODES_GROUP, RELAYS_GROUP, Credentials, common_name, groups
from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.status import CertificateInfo
from kubegate.wire import http_connect
from kubegate.wire.address import parse_ip
from kubegate.wire.binding import Binder
from kubegate.wire.certificates import server_context
from kubegate.wire.http_connect import Head, HeadError
from kubegate.wire.pending import PendingLimiter, source_key
from kubegate.wire.sockets import Listener, Reader, Socket
from kubegate.wire.tls import TlsError, TlsSocket
from kubegate.wire.traffic import Traffic

MAX_HANDSHAKES = 1024  # An API server handles 600 requests at a time by default.
HANDSHAKE_SECONDS = 8.0  # For TLS and the request together.


def may_dial(certificate: x509.Certificate | None, names: Collection[str]) -> bool:
    """Whether a verified certificate is the API server's. Its CA may sign every kubelet's too."""
    if certificate is None or {NODES_GROUP, RELAYS_GROUP}.intersection(groups(certificate)):
        return False
    return common_name(certificate) in names


class EgressPort:
    """Listens on --egress-listen, and dials for the clients that --egress-client names."""

    def __init__(
        self, settings: TcpEgress, kubeconfig: Path, dialer: Dialer, traffic: Traffic
    ) -> None:
        cluster = None if settings.ca else kubeconfig
        self._credentials = Credentials(cluster, settings.cert, settings.key, settings.ca)
        self._clients, self._dialer, self._traffic = settings.clients, dialer, traffic
        self._binder = Binder(settings.listen, self._on_blocked, wait_for=None)
        self._listener: Listener | None = None
        self._pending = PendingLimiter(MAX_HANDSHAKES, HANDSHAKE_SECONDS)
        self._refusals = log.RateLimited("egress client refused")

    @property
    def problem(self) -> str | None:
        if self._listener is None:
            return f"cannot listen on {self._binder.address}: {self._binder.cause or 'not yet'}"
        bundle = self._credentials.bundle()
        if not (bundle and bundle.chain and bundle.authorities):
            return self._credentials.problem or "no CA"
        return None

    def certificates(self) -> list[CertificateInfo]:
        return self._credentials.certificates("egress", with_ca=False)

    def keep_listening(self) -> None:
        if self._listener is None and (sock := self._binder.attempt()):
            self._listener = Listener(sock, self._serve)
            log.info("listening for the API server", address=str(self._binder.address))

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _on_blocked(self, cause: str) -> None:
        log.warning("waiting for the port", error=self.problem)

    def _serve(self, sock: Socket, address: Any) -> None:
        bundle, source = self._credentials.bundle(), parse_ip(address[0])
        if bundle is None or self.problem:
            self._refusals.add("no_certificate", source=source, error=self.problem)
            return
        context = server_context(bundle, client_certificate="required")
        with TlsSocket(sock, context, server_side=True) as tls:
            reader = Reader(tls.recv)
            try:
                with self._pending.slot(source_key(source), sock):
                    tls.handshake()
                    head = reader.take(http_connect.parse_head)
                    self._check(tls, head)
            except (OSError, HeadError) as error:
                self._refusals.add("request", source=source, error=describe(error))
                return
            try:
                stream = self._dialer.dial(head.target, MODE)
            except DialError as error:
                tls.sendall(http_connect.reply(error.status, str(error)))
                return
            # The reply is a TLS record of its own, and the API server reads one record at a time.
            # So unlike on the Unix socket, the target's first bytes need not be held back.
            client = tls.into_end(reader.buffered)
            client.write(http_connect.ESTABLISHED)
            self._traffic.carry(client, stream)

    def _check(self, tls: TlsSocket, head: Head) -> None:
        """Answer and raise unless this is a CONNECT from the API server."""
        if not may_dial(tls.peer_certificate, self._clients):
            name = common_name(tls.peer_certificate) if tls.peer_certificate else ""
            sentence = f"the client certificate of {name!r} is no --egress-client of the tunnel"
            tls.sendall(http_connect.reply(403, f"kubegate: {sentence}"))
            raise TlsError(sentence)
        if head.method != "CONNECT":
            tls.sendall(http_connect.reply(405, "kubegate: this port takes only CONNECT"))
            raise HeadError("the request is not a CONNECT")

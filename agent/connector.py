"""How the agent reaches a tunnel, and proves who it is: by a certificate, or by a pod's token."""

import time
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from cryptography import x509

from kubegate.cluster import objects
from kubegate.cluster.connect import connect_control_plane
from kubegate.cluster.http import HttpConnection
from kubegate.cluster.identity import Credentials, common_name, is_current, node_name, relay_name
from kubegate.cluster.kubeconfig import url_address
from kubegate.link import login
from kubegate.link.connection import ALPN
from kubegate.wire.address import HostPort
from kubegate.wire.http_connect import printable
from kubegate.wire.sockets import deadline
from kubegate.wire.tls import TlsError, TlsSocket

CONNECT_SECONDS = 2.0
CONNECT_BY_NAME_SECONDS = 10.0  # Room for a resolver's second try, ours or a proxy's.
HANDSHAKE_SECONDS = 20.0  # After a restart a tunnel has thousands in its queue.


class TokenRefusedError(ConnectionError):
    """The tunnel has judged the token and refused it, so trying again at once is of no use."""


def credential_problem(credentials: Credentials) -> str | None:
    """Why no tunnel would admit an agent with this certificate now, or None."""
    bundle = credentials.bundle()
    if bundle is None or bundle.certificate is None or not bundle.authorities:
        return credentials.problem or "the kubeconfig names no client certificate and CA"
    if not is_current(bundle.certificate, time.time()):
        return "the client certificate has expired, or is not valid yet"
    return None


@dataclass(frozen=True)
class Registration:
    """Who this agent is, and in which cluster. Renewing its credential changes neither."""

    name: str
    authorities: frozenset[x509.Certificate]

    def replaces(self, earlier: "Registration") -> bool:
        """Whether the host has since joined under another name, or joined another cluster."""
        return self.name != earlier.name or self.authorities.isdisjoint(earlier.authorities)


class Connector:
    """Dials tunnels with the kubeconfig's client certificate."""

    proof, waiting = "certificate", "waiting for a certificate"

    def __init__(
        self, credentials: Credentials, server_name: str | None = None, proxy_url: str | None = None
    ) -> None:
        self._credentials = credentials
        self._server_name, self._proxy_url = server_name, proxy_url
        self.proxy = url_address(proxy_url, "--http-proxy") if proxy_url else None

    def problem(self) -> str | None:
        """Why no tunnel would admit this agent now, or None."""
        return credential_problem(self._credentials)

    def node(self) -> str | None:
        return node_name(self._credentials.certificate())

    def relay(self) -> str | None:
        """Its name, if this is a relay agent."""
        return relay_name(self._credentials.certificate())

    def registration(self) -> Registration:
        bundle = self._credentials.bundle()
        return Registration(self._name(), frozenset(bundle.authorities if bundle else ()))

    def connect(self, address: HostPort) -> TlsSocket:
        """A connection on which the tunnel's hello comes next. Raises OSError."""
        return self._handshake(address, anonymous=False)

    def _name(self) -> str:
        certificate = self._credentials.certificate()
        return common_name(certificate) if certificate else ""

    def _handshake(self, address: HostPort, *, anonymous: bool) -> TlsSocket:
        name = None if address.ip else address.host.removesuffix(".")
        tls = connect_control_plane(
            address,
            self._credentials,
            [ALPN],
            timeout=CONNECT_BY_NAME_SECONDS if name or self.proxy else CONNECT_SECONDS,
            handshake_timeout=HANDSHAKE_SECONDS,
            anonymous=anonymous,
            server_name=self._server_name or name,
            proxy_url=self._proxy_url,
        )
        if tls.alpn != ALPN:
            tls.close()
            raise ConnectionError("what answers there is not a tunnel")
        return tls


class TokenConnector(Connector):
    """Dials tunnels with a ServiceAccount token, which it sends only to a verified tunnel."""

    proof, waiting = "token", "waiting for a token"

    def __init__(
        self,
        credentials: Credentials,
        server_name: str | None,
        proxy_url: str | None,
        *,
        token_file: Path,
        is_relay_agent: bool,
    ) -> None:
        super().__init__(credentials, server_name, proxy_url)
        self._token_file, self._is_relay_agent = token_file, is_relay_agent
        self._token = Credentials(None, token=token_file)

    def problem(self) -> str | None:
        if self._credentials.client_bundle(anonymous=True) is None:
            return self._credentials.problem or "there is no CA; give --ca-file"
        if self._token.token() is None:
            return self._token.problem
        if not self._claim("pod"):
            return f"{self._token_file} holds no ServiceAccount token that is bound to a pod"
        return None

    def node(self) -> str | None:
        return None if self._is_relay_agent else self._claim("node")

    def relay(self) -> str | None:
        return self._claim("pod") if self._is_relay_agent else None

    def connect(self, address: HostPort) -> TlsSocket:
        tls = self._handshake(address, anonymous=True)
        kind = {login.KIND_HEADER: login.RELAY if self._is_relay_agent else login.NODE}
        try:
            with deadline(HANDSHAKE_SECONDS, "the login"):  # A failure in here closes `tls`.
                answer = HttpConnection(tls).start(
                    "CONNECT", login.AUTHORITY, token=self._token.token(), headers=kind
                )
        except TlsError as error:
            if "certificate required" not in str(error):
                raise
            raise TokenRefusedError(
                "the tunnel takes no tokens; start it with --agent-service-account"
            ) from None
        if answer.status == HTTPStatus.OK:
            return tls
        tls.close()
        not_yet = answer.status == HTTPStatus.SERVICE_UNAVAILABLE
        raise (ConnectionError if not_yet else TokenRefusedError)(printable(answer.reason))

    def _name(self) -> str:
        return self._claim("pod")

    def _claim(self, kind: str) -> str:
        """The name of the token's pod or node, unverified: the agent only describes itself."""
        import jwt  # Here, since an agent with a certificate has no use for it.

        with suppress(jwt.PyJWTError):
            claims = jwt.decode(self._token.token() or "", options={"verify_signature": False})
            return objects.text(claims, "kubernetes.io", kind, "name")
        return ""

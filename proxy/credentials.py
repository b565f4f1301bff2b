"""What the proxy shows a control plane: the node's credentials, and a ticket if it has one."""

import base64
import json
import socket
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from kubegate.cluster.identity import Credentials, node_name
from kubegate.link.messages import Hello, Role
from kubegate.link.proof import make_proof, signing_algorithm
from kubegate.runtime.documents import read_text
from kubegate.runtime.files import Reloading
from kubegate.wire.tls import TlsSocket
from proxy.settings import ProxySettings


class ProxyCredentials:
    """The node's certificate or token, and the ticket, as their files last gave them."""

    def __init__(self, settings: ProxySettings) -> None:
        self.node = Credentials(settings.kubeconfig, ca_file=settings.ca_file)
        file = settings.ticket_file
        self._ticket = Reloading(
            [file] if file else [], lambda: _read_ticket(file) if file else None
        )
        key = settings.ticket_client_key
        self._client_key = Reloading([key] if key else [], lambda: _read_key(key) if key else None)
        self._seen = self._current()

    @property
    def ticket_problem(self) -> str | None:
        return self._ticket.problem or self._client_key.problem

    def ticket(self) -> str | None:
        """The ticket to show now. It is asked for often, and must not wait."""
        return self._ticket.get()

    def client_key(self) -> object:
        """The private key that a bound ticket must name, or None."""
        bundle = self.node.bundle()
        return self._client_key.get() or (bundle and bundle.key)

    def hello(self, tls: TlsSocket | None = None) -> Hello:
        """The first message of a link to a gate. A bound ticket needs the link's `tls`."""
        name = node_name(self.node.certificate()) or socket.gethostname()
        ticket = self.ticket()
        proof = make_proof(tls, self.client_key()) if tls and ticket and _is_bound(ticket) else None
        return Hello(name, Role.PROXY, ticket=ticket, proof=proof)

    def changed(self) -> bool:
        """Whether a new connection would show something else than at the last call."""
        before, self._seen = self._seen, self._current()
        return self._seen != before

    def _current(self) -> object:
        return self.node.client_bundle(), self.ticket(), self._client_key.get()


def _read_ticket(path: Path) -> str:
    words = read_text(path).split()
    if len(words) != 1 or words[0].count(".") != 2:
        raise ValueError(f"{path} does not hold a ticket from `kubegate ticket issue`")
    return words[0]


def _read_key(path: Path) -> object:
    try:
        key = load_pem_private_key(read_text(path).encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if signing_algorithm(key) is None:
        raise ValueError(f"{path} does not hold an unencrypted ECDSA, Ed25519 or RSA private key")
    return key


def _is_bound(ticket: str) -> bool:
    try:
        return "cnf" in json.loads(base64.urlsafe_b64decode(ticket.split(".")[1] + "=="))
    except (ValueError, TypeError, IndexError, RecursionError):
        return False

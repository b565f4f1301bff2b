"""What `kubegate run` shows a gate: a ticket, and no certificate."""

from kubegate.cluster.identity import Credentials
from proxy.credentials import ProxyCredentials


class UserCredentials(ProxyCredentials):
    """Credentials that are handed in, where a node's are read from files.

    `trust` holds the cluster's CA alone. A gate would turn a person's certificate away if another
    CA had signed it, and it travels inside the client's own TLS anyway.
    """

    def __init__(self, trust: Credentials) -> None:
        self.node = trust
        self._given: tuple[str | None, object] = (None, None)
        self._seen = self._current()

    def set_ticket(self, ticket: str, client_key: object) -> None:
        """`client_key` is the private key that the ticket is bound to, or None."""
        self._given = ticket, client_key

    @property
    def ticket_problem(self) -> None:
        return None

    def ticket(self) -> str | None:
        return self._given[0]

    def client_key(self) -> object:
        return self._given[1]

    def _current(self) -> object:
        return self.node.client_bundle(), self.ticket()

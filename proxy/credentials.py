"""What the proxy shows a control plane: the node's credentials, and a ticket if it has one."""

import socket
from pathlib import Path

from kubegate.cluster.identity import Credentials, node_name
from kubegate.link.messages import Hello, Role
from kubegate.runtime.documents import read_text
from kubegate.runtime.files import Reloading
from proxy.settings import ProxySettings


class ProxyCredentials:
    """The node's certificate or token, and the ticket, as their files last gave them."""

    def __init__(self, settings: ProxySettings) -> None:
        self.node = Credentials(settings.kubeconfig, ca_file=settings.ca_file)
        file = settings.ticket_file
        self._ticket = Reloading(
            [file] if file else [], lambda: _read_ticket(file) if file else None
        )
        self._seen = self._current()

    @property
    def ticket_problem(self) -> str | None:
        return self._ticket.problem

    def hello(self) -> Hello:
        """The first message of a link to a gate."""
        name = node_name(self.node.certificate()) or socket.gethostname()
        return Hello(name, Role.PROXY, ticket=self._ticket.get())

    def changed(self) -> bool:
        """Whether a new connection would show something else than at the last call."""
        before, self._seen = self._seen, self._current()
        return self._seen != before

    def _current(self) -> object:
        return self.node.client_bundle(), self._ticket.get()


def _read_ticket(path: Path) -> str:
    words = read_text(path).split()
    if len(words) != 1 or words[0].count(".") != 2:
        raise ValueError(f"{path} does not hold a ticket from `kubegate ticket issue`")
    return words[0]

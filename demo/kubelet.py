"""A stand-in for a kubelet's server: health and container logs, for clients with a certificate."""

from __future__ import annotations

import socket

from demo.authority import Authority
from demo.serving import ANONYMOUS, RequestHandler, Server
from kubegate.wire.address import HostPort

LOG_LINES = 3


class Kubelet(Server):
    def __init__(self, address: HostPort, authority: Authority, name: str) -> None:
        context = authority.server_context(authority.kubelet(name, address.host))
        super().__init__(address, self._serve_http, context)
        self.name = name

    def logs(self, pod: str) -> bytes:
        """What this kubelet answers for a pod. It names the node, so a wrong route shows."""
        lines = (f"line {number} from {pod} on {self.name}\n" for number in range(1, LOG_LINES + 1))
        return "".join(lines).encode()

    def _serve_http(self, connection: socket.socket) -> None:
        RequestHandler(connection, self._respond)

    def _respond(self, request: RequestHandler) -> None:
        self.wait_awake()
        match request.path.split("/")[1:]:
            case _ if request.user == ANONYMOUS:
                request.reply(401, b"Unauthorized")
            case ["healthz"]:
                request.reply(200, b"ok")
            case ["containerLogs", _, pod, _]:
                request.reply(200, self.logs(pod))
            case _:
                request.reply(404, b"404 page not found\n")

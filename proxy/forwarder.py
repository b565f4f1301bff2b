"""The proxy as `kubegate run` uses it: one person's, on a free loopback port, with no daemon."""

import socket
import time
from collections.abc import Sequence
from pathlib import Path

import gevent

from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.status import Timeline
from kubegate.runtime.tasks import Tasks, spawn_job, wait_until
from kubegate.wire.address import HostPort
from kubegate.wire.local_peer import is_own_connection
from kubegate.wire.sockets import Acceptor, listen_tcp
from proxy.backend import BackendPath
from proxy.clients import ClientTable
from proxy.health import ANSWERING, FIRST_PROBATION, UNKNOWN, BackendState
from proxy.pool import BackendPool
from proxy.settings import ForwarderSettings
from proxy.user_credentials import UserCredentials

# How long to wait for a first answer. kubectl allows a TLS handshake as long.
CONNECT_SECONDS = 10.0
# After one gate's refusal, the others get this long to say otherwise.
AFTER_REFUSAL_SECONDS = 1.0
# Gates are redialled at every reload, so only an outage that lasts this long is reported.
REPORT_AFTER_SECONDS = 2.0
# Connections whose user is being looked up. A flood by another user must not fill the memory.
MAX_UNCHECKED = 256
# Wi-Fi stalls for longer than a data centre's network, and a move ends a person's `exec`.
PROBE_INTERVAL, SILENCE_TIMEOUT, MOVE_WITHIN = 1.0, 3.0, 5.0


class Forwarder:
    """Relays this user's TLS connections to the control planes, from `start` until `close`.

    `balancer` is the address in the kubeconfig. `state_dir` remembers the control planes that the
    gates name. `proxy_url` is a proxy to dial them all through.
    """

    def __init__(
        self,
        credentials: UserCredentials,
        balancer: HostPort,
        state_dir: Path,
        *,
        servers: Sequence[HostPort] = (),
        proxy_url: str | None = None,
        allow_other_users: bool = False,
    ) -> None:
        self._sock = listen_tcp(HostPort("127.0.0.1", 0))
        self.address = HostPort(*self._sock.getsockname())
        settings = ForwarderSettings(
            kubeconfig=Path(),  # These three are for a node's credentials, and are not read.
            ca_file=None,
            ticket_file=None,
            state_dir=state_dir,
            listen=self.address,
            servers=tuple(servers),
            balancer=balancer,
            probe_interval=PROBE_INTERVAL,
            silence_timeout=SILENCE_TIMEOUT,
            probation=FIRST_PROBATION,
            move_within=MOVE_WITHIN,
            drain_timeout=0.0,
            proxy_url=proxy_url,
            plain_relay=False,
        )
        self.pool = BackendPool(settings, credentials, self._on_change)
        # A firewall often hides the control planes from a person, so no client waits for them.
        self._clients = ClientTable(self.pool, MOVE_WITHIN, Timeline(), boot_wait=0.0)
        self._allow_other_users = allow_other_users
        self._acceptor: Acceptor | None = None
        self._unchecked = 0
        self._refusals = log.RateLimited("connection refused", burst=1)

    def start(self, tasks: Tasks) -> None:
        """Return once a control plane answers. Raises ConnectionError if none does."""
        self.pool.start(tasks)
        tasks.spawn("sweep", self._clients.keep_sweeping)
        wait_until(lambda: self._answers or self.is_refused or self._all_failed, CONNECT_SECONDS)
        wait_until(lambda: self._answers or self._all_failed, AFTER_REFUSAL_SECONDS)
        if not self._answers:
            raise ConnectionError(self._why_not())
        self._acceptor = Acceptor(self._sock, self._accept)
        tasks.spawn("report outages", self._keep_reporting)

    def close(self) -> None:
        (self._acceptor or self._sock).close()
        self._clients.drain(0.0)
        for backend in self.pool.backends:
            if backend.path and backend.path.link:
                backend.path.link.close("the command has ended")

    # The control planes

    @property
    def is_refused(self) -> bool:
        """Whether a gate does not take the ticket."""
        return BackendState.REFUSED in self._states

    @property
    def _states(self) -> set[BackendState]:
        return {backend.health.state for backend in self.pool.backends}

    @property
    def _answers(self) -> bool:
        return bool(self._states & ANSWERING)

    @property
    def _all_failed(self) -> bool:
        return bool(self._states) and not self._states & (UNKNOWN | {BackendState.SILENT})

    def _why_not(self) -> str:
        """A gate's refusal if there is one, since that is what the user can act on."""
        backends = sorted(self.pool.backends, key=lambda backend: not backend.is_balancer)
        for backend in backends:
            if backend.health.state is BackendState.REFUSED:
                return f"the gate refuses: {backend.health.detail}"
        return "; ".join(f"{b.address}: {b.health.detail or 'no answer'}" for b in backends)

    def _on_change(self, path: BackendPath) -> None:
        self._clients.sweep_soon()
        if not path.detached:
            state, detail = path.health.state, path.health.detail or None
            log.info(
                "control plane changed", control_plane=path.backend, state=state, detail=detail
            )

    def _keep_reporting(self) -> None:
        """Say once why nothing gets through. The client itself sees only a closed connection."""
        answered_at, reported = time.monotonic(), None
        while True:
            gevent.sleep(REPORT_AFTER_SECONDS / 4)
            if self._answers:
                answered_at, reported = time.monotonic(), None
            elif reported != self.is_refused and (
                self.is_refused or time.monotonic() > answered_at + REPORT_AFTER_SECONDS
            ):
                reported = self.is_refused
                log.warning("cannot reach the cluster", cause=self._why_not())

    # Clients

    def _accept(self, sock: socket.socket, peer: tuple[str, int]) -> None:
        if self._allow_other_users:
            self._clients.accept(sock, peer)
        elif self._unchecked < MAX_UNCHECKED:
            self._unchecked += 1
            spawn_job("connection", self._accept_if_own, sock, HostPort(*peer))
        else:
            sock.close()

    def _accept_if_own(self, sock: socket.socket, peer: HostPort) -> None:
        with sock:  # Nothing is left to close once the client table has taken it.
            try:
                if is_own_connection(peer, self.address):
                    self._clients.accept(sock, peer)
                elif _is_in_use(sock):
                    self._refusals.add("it is not this user's; see --allow-other-users")
            except OSError as error:
                self._refusals.add(f"its user is unknown: {describe(error)}")
            finally:
                self._unchecked -= 1


def _is_in_use(sock: socket.socket) -> bool:
    """False for a connection that was closed unused, which is not worth a warning."""
    sock.setblocking(False)
    try:
        return bool(sock.recv(1))
    except OSError as error:
        return isinstance(error, BlockingIOError)

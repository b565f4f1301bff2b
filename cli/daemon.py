"""Runs a daemon with the admin app beside it, alone or with others in one process."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

from prometheus_client import CollectorRegistry

from admin.app import create_app
from admin.host_answers import serve_on_host
from admin.probes import create_probe_app
from admin.report import DaemonView
from admin.server import AdminServer
from kubegate.runtime import log
from kubegate.runtime.daemon import Daemon, run
from kubegate.runtime.errors import SettingError
from kubegate.runtime.status import Check, Status
from kubegate.runtime.tasks import Tasks
from kubegate.view.host import HostDaemons
from kubegate.wire.address import HostPort


def serve(
    daemon: Daemon,
    admin: Sequence[HostPort] | AdminServer,
    *,
    host: HostDaemons | None = None,
    probe: HostPort | None = None,
) -> NoReturn:
    """Run until a signal comes, then exit. Each admin address serves every route.

    A daemon that must give its admin addresses up before it exits passes a server that it closes.
    With a `host`, it also answers the other daemons there, for the cluster view.
    `probe` is where it answers a kubelet's probes.
    """
    sys.exit(run(ServedDaemon(daemon, admin, host=host, probe=probe)))


class ServedDaemon:
    """Wraps a daemon: it adds the admin ports, and a failing check while the daemon drains."""

    def __init__(
        self,
        daemon: Daemon,
        admin: Sequence[HostPort] | AdminServer,
        *,
        host: HostDaemons | None = None,
        probe: HostPort | None = None,
    ) -> None:
        self._daemon, self._host, self._probe = daemon, host, probe
        self._server = admin if isinstance(admin, AdminServer) else AdminServer(admin)
        self._draining = False

    @property
    def name(self) -> str:
        return self._daemon.name

    @property
    def registry(self) -> CollectorRegistry:
        return self._daemon.registry

    def start(self, tasks: Tasks) -> None:
        self._daemon.start(tasks)
        source = DaemonView(self.name, self.registry, self.checks, self.status)
        names = {address.host.lower() for address in self._server.addresses}
        self._server.start(create_app(source, names), tasks)
        if self._host is not None:
            serve_on_host(source, self._host, tasks)
        if self._probe is not None:
            AdminServer([self._probe], "--probe-ip").start(create_probe_app(self.checks), tasks)

    def drain(self) -> None:
        self._draining = True
        self._daemon.drain()

    def checks(self) -> Sequence[Check]:
        stopping = [Check("shutdown", False, "the daemon is draining")] if self._draining else []
        return [*self._daemon.checks(), *stopping]

    def status(self) -> Status:
        return self._daemon.status()


class DaemonGroup:
    """Daemons that share a process. Each drains while those before it still serve.

    A slip in the settings of one of `others` leaves that one out, and never stops `main`.
    """

    def __init__(self, name: str, main: Daemon, others: Mapping[str, Callable[[], Daemon]]) -> None:
        self.name, self._main = name, main
        self.registry = CollectorRegistry()
        self._made: list[Daemon] = []  # Now, so that `run` loads their files before they start.
        self._daemons = [main]
        for other, make in others.items():
            with _left_out_on_error(other):
                self._made.append(make())

    def start(self, tasks: Tasks) -> None:
        self._main.start(tasks)
        for daemon in self._made:
            with _left_out_on_error(daemon.name):
                daemon.start(tasks)
                self._daemons.append(daemon)

    def drain(self) -> None:
        for daemon in reversed(self._daemons):
            daemon.drain()

    def checks(self) -> Sequence[Check]:
        return [check for daemon in self._daemons for check in daemon.checks()]

    def status(self) -> Status:
        return Status()


@contextmanager
def _left_out_on_error(name: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        log.error("cannot start", daemon=name, cause=error)

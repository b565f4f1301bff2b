"""The fleet simulator: thousands of nodes in one process, each with its own certificate and link.

    python -m loadtest.bench.fleet tunnel|gate HOST:PORT FOLDER COUNT

FOLDER holds a kubeconfig for each node, from sim-0.kubeconfig up. Each node runs the agent's or the
proxy's own code for keeping a link, with its default timings. A line of JSON with the counts is
printed whenever they change.
"""

import gc
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from ipaddress import IPv4Address
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import gevent
from gevent.lock import Semaphore

import cli.agent
import cli.proxy
from agent.reporter import Reporter
from agent.tunnel_links import TunnelLinks
from kubegate.cluster import connect
from kubegate.cluster.identity import Credentials
from kubegate.cluster.members import Members
from kubegate.link.connection import ALPN
from kubegate.link.dials import agent_keepalive
from kubegate.link.messages import Member
from kubegate.runtime import files, log
from kubegate.runtime.daemon import raise_descriptor_limit
from kubegate.runtime.tasks import Tasks
from kubegate.view.host import HostDaemons
from kubegate.view.model import PartName
from kubegate.view.reports import HostReport, parse_report
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import client_context
from kubegate.wire.sockets import Socket, dial
from proxy.backend import Backend, BackendPath
from proxy.credentials import ProxyCredentials
from proxy.health import BackendState
from proxy.monitor import BackendMonitor
from proxy.settings import ProxySettings

# Loopback ranges that no workspace uses. Nothing listens in either.
FIRST_ADDRESS = IPv4Address("127.0.128.1")
POD_CIDR = "127.255.0.0/16"
REPORT_SECONDS = 0.25
HOST_FILE = "host.json"  # If FOLDER has it, each agent reports what it holds.

# Gives the link that a node holds now, or None.
LinkOf = Callable[[], object]
_context_for = cache(client_context)


@dataclass(frozen=True)
class SimulatedNode:
    number: int

    @property
    def name(self) -> str:
        return f"sim-{self.number}"

    @property
    def address(self) -> str:
        return str(FIRST_ADDRESS + self.number)

    @property
    def pod_cidr(self) -> str:
        return f"{IPv4Address(POD_CIDR.partition('/')[0]) + 8 * self.number}/29"


@dataclass
class Tally:
    linked: int = 0
    lost: int = 0
    messages: int = 0
    silences: int = 0

    def count_members(self, members: Iterable[Member]) -> None:
        self.messages += 1

    def count_silence(self, path: BackendPath) -> None:
        """A proxy moves its clients off a silent gate long before it gives up the link."""
        self.silences += path.health.state is BackendState.SILENT


class _OneServer(Members):
    """Counts each pushed list, and neither dials nor saves what is on it."""

    def __init__(self, server: HostPort, folder: Path, tally: Tally) -> None:
        super().__init__(folder / "never-written", [server])
        self._tally = tally

    def learn(self, source: HostPort, members: Iterable[Member]) -> None:
        self._tally.count_members(members)


class _RecordedHost(HostDaemons):
    """Gives the report and the metrics that a real worker once gave."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent, PartName.AGENT)
        recorded = json.loads(path.read_text())
        self._report = parse_report(recorded["report"])
        self._metrics: dict[str, str | None] = recorded["metrics"]

    def report(self) -> HostReport:
        return self._report

    def metrics(self) -> dict[str, str | None]:
        return self._metrics


class _Dialler:
    """Dials from the nodes' many addresses, whenever the simulator has nothing else to do.

    Real nodes have a processor each. With all their handshakes begun at once, one turn of this
    process's loop would outlast the daemon's deadlines, and no link would ever come up. A daemon
    that is slower than the simulator still finds the whole fleet in its queue.
    """

    def __init__(self, nodes: list[SimulatedNode]) -> None:
        self._sources = cycle(node.address for node in nodes)
        self._turn = Semaphore()

    def __call__(self, address: HostPort, timeout: float) -> Socket:
        with self._turn:
            gevent.idle()
        return dial(address, timeout, source=next(self._sources))


def _defaults(command: click.Command) -> dict[str, Any]:
    return command.make_context(command.name, []).params


def _agents(server: HostPort, kubeconfigs: list[Path], tasks: Tasks, tally: Tally) -> list[LinkOf]:
    members = _OneServer(server, kubeconfigs[0].parent, tally)
    keepalive = agent_keepalive(_defaults(cli.agent.command)["silence_timeout"])

    host_file = kubeconfigs[0].with_name(HOST_FILE)
    recorded = _RecordedHost(host_file) if host_file.exists() else None

    def start(credentials: Credentials) -> LinkOf:
        links = TunnelLinks(
            credentials,
            members,
            keepalive,
            serve=lambda stream, host: stream.refuse(503, "this node is simulated"),
            declares_port=lambda port: False,
        )
        if recorded is not None:
            reporter = Reporter(kubeconfigs[0].parent, links)
            reporter.host = recorded
            tasks.spawn("report", reporter.run)
        links.start(tasks)
        return lambda: next(iter(links.open), None)

    everyones = [Credentials(kubeconfig) for kubeconfig in kubeconfigs]
    _load(everyones, ALPN)
    return [start(credentials) for credentials in everyones]


def _proxies(server: HostPort, kubeconfigs: list[Path], tasks: Tasks, tally: Tally) -> list[LinkOf]:
    defaults = _defaults(cli.proxy.command)
    shared = ProxySettings(**{field.name: defaults[field.name] for field in fields(ProxySettings)})

    def start(credentials: ProxyCredentials) -> LinkOf:
        backend = Backend(server, shared, tally.count_silence)
        monitor = BackendMonitor(backend, credentials, tally.count_members, lambda: True)
        tasks.spawn("monitor", monitor.run)
        return lambda: backend.path and backend.path.link

    everyones = [ProxyCredentials(replace(shared, kubeconfig=path)) for path in kubeconfigs]
    _load([credentials.node for credentials in everyones], ALPN, "http/1.1")
    return [start(credentials) for credentials in everyones]


def _load(everyones: list[Credentials], *alpn: str) -> None:
    """Read the files and build the TLS contexts before the clock starts."""
    for credentials in everyones:
        if credentials.problem:
            sys.exit(credentials.problem)
        _context_for(connect.require_bundle(credentials), alpn)
    files.poll_files()  # From here on they are read from memory, as in a daemon.


def _report(nodes: list[LinkOf], tally: Tally) -> None:
    links: list[object] = [None] * len(nodes)
    printed = None
    while True:
        before, links = links, [link_of() for link_of in nodes]
        tally.lost += sum(
            old is not None and old is not new for old, new in zip(before, links, strict=True)
        )
        tally.linked = len(links) - links.count(None)
        if tally != printed:
            printed = replace(tally)
            print(json.dumps(asdict(tally)), flush=True)
        gevent.sleep(REPORT_SECONDS)


def main(part: str, server: HostPort, folder: Path, count: int) -> None:
    log.configure(level="error")
    raise_descriptor_limit()
    gevent.config.track_greenlet_tree = False  # As in a daemon.
    nodes, tally = [SimulatedNode(number) for number in range(count)], Tally()
    # One node a process needs neither this way of dialling nor room for thousands of TLS contexts.
    with patch.multiple(
        connect,
        dial=_Dialler(nodes),
        client_context=_context_for,
        check_control_plane=cache(connect.check_control_plane),
    ):
        kubeconfigs = [folder / f"{node.name}.kubeconfig" for node in nodes]
        links = {"tunnel": _agents, "gate": _proxies}[part](server, kubeconfigs, Tasks(), tally)
        gc.disable()  # A node has one link to look after. Here each pass would visit thousands.
        _report(links, tally)


if __name__ == "__main__":
    main(sys.argv[1], HostPort.parse(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))

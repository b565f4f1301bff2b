"""`kubegate agent`: wires its parts together, and reports their state."""

import time
from collections.abc import Iterator, Sequence

import gevent
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agent import report
from agent.connector import Connector, TokenConnector
from agent.node_ports import NodePorts, in_cluster_api, unknown_without_api
from agent.reporter import Reporter
from agent.settings import Settings
from agent.target_dialer import PREFIX, TargetDialer
from agent.tunnel_links import DialState, LinkState, TunnelLink, TunnelLinks
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials
from kubegate.cluster.members import ENDPOINTS_PATH, Members, members_of_endpoints
from kubegate.link.connection import close_links
from kubegate.link.dials import agent_keepalive
from kubegate.link.messages import Member
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.status import Check, Row, Status
from kubegate.runtime.tasks import Tasks, wait_until
from kubegate.wire.sockets import keep_resolved

MEMBERS_FILE = "agent-members.json"
MAINTAIN_SECONDS = 2.0
# The API server is asked only while no tunnel answers: often if none is known, else ever less so.
FIRST_DISCOVERY_SECONDS = (0.25, 2.0)
DISCOVERY_SECONDS = (2.0, 30.0)
# A new pod is unready until it holds every replica, so that the old one stays. It waits this long.
AWAIT_REPLICAS_SECONDS = 120.0


class Agent(Collector):
    """The daemon that links this node to every tunnel, and dials what they ask for."""

    name = "agent"

    def __init__(self, settings: Settings) -> None:
        self.registry = CollectorRegistry()
        self._settings = settings
        self._credentials = Credentials(settings.kubeconfig, ca_file=settings.ca_file)
        self._connector = _connector(settings, self._credentials)
        self._api = in_cluster_api() if settings.in_cluster else Api(self._credentials)
        self._dialer = TargetDialer(settings, self.registry)
        node_ports = NodePorts(self._api, self._connector.node)
        has_api = settings.kubeconfig or settings.in_cluster
        members = Members(
            settings.state_dir / MEMBERS_FILE,
            settings.servers,
            on_change=lambda: self._links.follow_members(),
        )
        self._links: TunnelLinks = TunnelLinks(
            self._credentials,
            members,
            agent_keepalive(settings.silence_timeout),
            serve=self._dialer.serve,
            declares_port=node_ports.declares if has_api else unknown_without_api,
            connector=self._connector,
        )
        self._reporter = Reporter(settings.state_dir, self._links)
        self.host = self._reporter.host
        self._discovery_problem: str | None = None
        self._awaits_replicas_until = time.monotonic() + AWAIT_REPLICAS_SECONDS
        self.registry.register(self)

    def start(self, tasks: Tasks) -> None:
        proxy = self._connector.proxy  # It looks the tunnels' names up itself.
        for server in [proxy] if proxy else self._settings.servers:
            keep_resolved(tasks, server)
        self._links.start(tasks)
        tasks.spawn_for_peer("report", self._reporter.run)
        if self._settings.token_file is None:
            tasks.spawn("discovery", self._discover)
        tasks.every("maintain links", MAINTAIN_SECONDS, self._links.maintain)

    def drain(self) -> None:
        dialer = self._dialer
        dialer.stop()
        self._links.drain(self._settings.drain_timeout)
        wait_until(
            lambda: not (len(dialer.traffic) or dialer.pending), self._settings.drain_timeout
        )
        close_links((each.peer.link for each in self._links.open), "the agent stopped")

    def checks(self) -> Sequence[Check]:
        problem, linked = self._connector.problem(), bool(self._links.linked())
        return [
            Check(self._connector.proof, problem is None, problem or ""),
            Check("link", linked, "" if linked else self._why_no_link()),
            *([self._replicas_check()] if self._settings.token_file and linked else []),
        ]

    def _replicas_check(self) -> Check:
        """Once it has passed, it passes for good."""
        if self._links.holds_every_replica():
            self._awaits_replicas_until = 0.0
        waiting = time.monotonic() < self._awaits_replicas_until
        return Check("replicas", not waiting, "not yet linked to every replica" * waiting)

    def status(self) -> Status:
        links = self._links
        missing = [self._missing_row(member) for member in self._missing()]
        retired = [
            self._retired_row(m) for m in self._unlinked() if links.members.is_retired(m.address)
        ]
        node = self._connector.node()
        warnings = report.warnings(node, links, missing, self._dialer.failure_runs)
        linked = [_link_row(each, links.control_plane_of(each)) for each in links.open]
        linked.sort(key=lambda row: str(row["tunnel"]))
        problems = (self._credentials.problem, links.members.problem)
        relay = self._connector.relay()
        return Status(
            node=node,
            warnings=[*warnings, *filter(None, problems)],
            figures={
                **({"relay": relay} if relay else {"node": node}),
                "links": len(links.linked()),
                "tunnels_missing": len(missing),
                "streams": len(self._dialer.traffic),
                "pending_dials": self._dialer.pending,
            },
            tables={"tunnels": [*missing, *linked, *retired]},
            certificates=self._credentials.certificates("client"),
            timeline=list(links.timeline),
        )

    def collect(self) -> Iterator[Metric]:
        linked, missing = len(self._links.linked()), len(self._missing())
        yield GaugeMetricFamily(f"{PREFIX}_links", "Tunnels that it holds a link to.", linked)
        yield GaugeMetricFamily(f"{PREFIX}_tunnels_missing", "Known tunnels with no link.", missing)
        dials = CounterMetricFamily(
            f"{PREFIX}_link_attempts", "Dials to tunnels.", labels=["result"]
        )
        for result, count in self._links.results.items():
            dials.add_metric([result], count)
        yield dials

    def _discover(self) -> None:
        """While the agent has no link, learn the control planes from the API server."""
        eager, patient = Backoff(*FIRST_DISCOVERY_SECONDS), Backoff(*DISCOVERY_SECONDS)
        while True:
            if self._links.linked():
                patient.reset()
                gevent.sleep(DISCOVERY_SECONDS[0])
            else:
                self._ask_for_members()
                gevent.sleep((patient if self._links.dial_states else eager).next())

    def _ask_for_members(self) -> None:
        kubeconfig = self._credentials.kubeconfig()
        if kubeconfig is None or self._connector.problem():
            return
        try:
            endpoints = self._api.get_object(ENDPOINTS_PATH)
        except ApiError as error:
            if str(error) != self._discovery_problem:
                log.warning("cannot read the control planes' addresses", error=str(error))
            self._discovery_problem = str(error)
            return
        self._discovery_problem = None
        members = members_of_endpoints(endpoints, self._settings.tunnel_port)
        self._links.members.learn(kubeconfig.address, members)

    def _unlinked(self) -> list[Member]:
        coverage, dialled = self._links.coverage(), self._links.dial_states
        members = (member for member in self._links.members.all() if member.address in dialled)
        return [member for member in members if coverage.tunnel_at(member.address) is None]

    def _missing(self) -> list[Member]:
        """The members that should have a link and have none."""
        direct = (m for m in self._unlinked() if not self._links.members.is_retired(m.address))
        return [*direct, *self._links.missing_replicas()]

    def _why_no_link(self) -> str:
        if self._links.dial_states:
            return "no tunnel answers"
        cause = f" ({self._discovery_problem})" if self._discovery_problem else ""
        return f"no control plane is known yet{cause}; --server names one"

    def _missing_row(self, member: Member) -> Row:
        via = self._links.missing_replicas().get(member, member.address)
        dial = self._links.dial_states.get(via) or DialState()
        return {
            "control_plane": member.name or None,
            "tunnel": str(member.address),
            "ok": False,
            "state": "unreachable" if dial.problem else "dialling",
            "since": dial.since,
            "round_trip_seconds": None,
            "streams": 0,
            "detail": dial.problem or "not answered yet",
        }

    def _retired_row(self, member: Member) -> Row:
        detail = "no control plane lists it any more"
        return {**self._missing_row(member), "ok": True, "state": "retired", "detail": detail}


def _connector(settings: Settings, credentials: Credentials) -> Connector:
    way = (credentials, settings.server_name, settings.http_proxy)
    if settings.token_file is None:
        return Connector(*way)
    return TokenConnector(*way, token_file=settings.token_file, is_relay_agent=settings.relay)


def _link_row(link: TunnelLink, control_plane: str) -> Row:
    peer = link.peer
    return {
        "control_plane": control_plane,
        "tunnel": str(link),
        "ok": link.state is LinkState.LINKED,
        "state": link.state.value,
        "since": link.since,
        "round_trip_seconds": peer.link.round_trip,
        "streams": peer.link.stream_count,
        "detail": f"{peer.hello.name}, release {peer.hello.release}",
    }

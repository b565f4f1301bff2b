"""`kubegate agent`: the parts put together."""

from collections.abc import Iterator, Sequence

import gevent
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agent.carrier import PREFIX, Carrier
from agent.node_ports import NodePorts
from agent.settings import Settings
from agent.uplink import Uplink
from agent.uplinks import Uplinks, credential_problem
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials, node_name, relay_name
from kubegate.cluster.members import ENDPOINTS_PATH, Members, members_of_endpoints
from kubegate.link.connection import close_links
from kubegate.link.dials import agent_keepalive
from kubegate.link.messages import Member
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.status import Check, Row, Status
from kubegate.runtime.tasks import Tasks, wait_until

MEMBERS_FILE = "agent-members.json"
AGE_SECONDS = 10.0
# The API server is asked only while no tunnel answers: often if none is known, else ever less so.
FIRST_DISCOVERY_SECONDS = (0.25, 2.0)
DISCOVERY_SECONDS = (2.0, 30.0)


class Agent(Collector):
    name = "agent"

    def __init__(self, settings: Settings) -> None:
        self.registry = CollectorRegistry()
        self._settings = settings
        self._credentials = Credentials(settings.kubeconfig)
        self._api = Api(self._credentials)
        self._carrier = Carrier(settings, self.registry)
        node_ports = NodePorts(self._api, lambda: node_name(self._credentials.certificate()))
        members = Members(
            settings.state_dir / MEMBERS_FILE,
            settings.servers,
            on_change=lambda: self._uplinks.follow_members(),
        )
        self._uplinks: Uplinks = Uplinks(
            self._credentials,
            members,
            agent_keepalive(settings.silence),
            serve=self._carrier.serve,
            declares_port=node_ports.declares,
        )
        self._discovery_problem: str | None = None
        self.registry.register(self)

    def start(self, tasks: Tasks) -> None:
        self._uplinks.start(tasks)
        tasks.spawn("discovery", self._discover)
        tasks.every("forget members", AGE_SECONDS, self._uplinks.age_members)

    def drain(self) -> None:
        carrier = self._carrier
        carrier.stopping = True
        self._uplinks.drain()
        wait_until(lambda: not (len(carrier.traffic) or carrier.pending), self._settings.grace)
        close_links((uplink.link for uplink in self._uplinks.open), "the agent stopped")

    def checks(self) -> Sequence[Check]:
        problem, linked = credential_problem(self._credentials), bool(self._uplinks.held())
        return [
            Check("certificate", problem is None, problem or ""),
            Check("link", linked, "" if linked else self._why_no_link()),
        ]

    def status(self) -> Status:
        uplinks, certificate = self._uplinks, self._credentials.certificate()
        missing = [self._missing_row(member) for member in self._missing()]
        warnings = [f"no link to {row['tunnel']}: {row['detail']}" for row in missing]
        problems = (self._credentials.problem, uplinks.members.problem)
        relay = relay_name(certificate)
        return Status(
            warnings=[*warnings, *filter(None, problems)],
            figures={
                **({"relay": relay} if relay else {"node": node_name(certificate)}),
                "links": len(uplinks.held()),
                "tunnels_missing": len(missing),
                "streams": len(self._carrier.traffic),
                "pending_dials": self._carrier.pending,
            },
            tables={"tunnels": [*missing, *map(_link_row, sorted(uplinks.open, key=str))]},
            certificates=self._credentials.certificates("client"),
            timeline=list(uplinks.timeline),
        )

    def collect(self) -> Iterator[Metric]:
        held, missing = len(self._uplinks.held()), len(self._missing())
        yield GaugeMetricFamily(f"{PREFIX}_links", "Tunnels that it holds a link to.", held)
        yield GaugeMetricFamily(f"{PREFIX}_tunnels_missing", "Known tunnels with no link.", missing)
        dials = CounterMetricFamily(
            f"{PREFIX}_link_attempts", "Dials to tunnels.", labels=["result"]
        )
        for result, count in self._uplinks.results.items():
            dials.add_metric([result], count)
        yield dials

    def _discover(self) -> None:
        eager, patient = Backoff(*FIRST_DISCOVERY_SECONDS), Backoff(*DISCOVERY_SECONDS)
        while True:
            if self._uplinks.held():
                patient.reset()
                gevent.sleep(DISCOVERY_SECONDS[0])
            else:
                self._ask_for_members()
                gevent.sleep((patient if self._uplinks.attempts else eager).next())

    def _ask_for_members(self) -> None:
        kubeconfig = self._credentials.kubeconfig()
        if kubeconfig is None or credential_problem(self._credentials):
            return
        try:
            endpoints = self._api.get(ENDPOINTS_PATH)
        except ApiError as error:
            if str(error) != self._discovery_problem:
                log.warning("cannot read the control planes' addresses", error=str(error))
            self._discovery_problem = str(error)
            return
        self._discovery_problem = None
        members = members_of_endpoints(endpoints, self._settings.tunnel_port)
        self._uplinks.members.learn(kubeconfig.address, members)

    def _missing(self) -> list[Member]:
        coverage, attempts = self._uplinks.coverage(), self._uplinks.attempts
        members = (member for member in self._uplinks.members.all() if member.address in attempts)
        return [member for member in members if coverage.holder(member.address) is None]

    def _why_no_link(self) -> str:
        if self._uplinks.attempts:
            return "no tunnel answers"
        cause = f" ({self._discovery_problem})" if self._discovery_problem else ""
        return f"no control plane is known yet{cause}; --server names one"

    def _missing_row(self, member: Member) -> Row:
        attempts = self._uplinks.attempts[member.address]
        return {
            "tunnel": str(member.address),
            "ok": False,
            "state": "unreachable" if attempts.problem else "dialling",
            "since": attempts.since,
            "round_trip_seconds": None,
            "streams": 0,
            "detail": attempts.problem or "not answered yet",
        }


def _link_row(uplink: Uplink) -> Row:
    return {
        "tunnel": str(uplink),
        "ok": not uplink.draining,
        "state": "draining" if uplink.draining else "linked",
        "since": uplink.since,
        "round_trip_seconds": uplink.link.round_trip,
        "streams": uplink.link.stream_count,
        "detail": f"{uplink.hello.name}, release {uplink.hello.release}",
    }

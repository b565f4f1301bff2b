"""`kubegate tunnel`: wires its parts together, and reports their state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gateway.tunnel import report
from gateway.tunnel.agent_port import AgentPort
from gateway.tunnel.agent_registry import AgentRegistry
from gateway.tunnel.agent_server import AgentServer
from gateway.tunnel.dialer import Dialer
from gateway.tunnel.egress import EgressSocket
from gateway.tunnel.egress_port import EgressPort
from gateway.tunnel.metrics import PREFIX, Metrics
from gateway.tunnel.node_events import PUBLISH_SECONDS, NodeEvents
from gateway.tunnel.replicas import Replicas
from gateway.tunnel.service_names import ServiceNames
from gateway.tunnel.settings import Settings
from gateway.tunnel.view_reports import Reports
from gateway.tunnel.view_server import ViewServer
from gateway.tunnel.warm_up import WarmUp
from kubegate.cluster.api import Api
from kubegate.cluster.identity import Credentials
from kubegate.cluster.member_watcher import MemberWatcher, own_name
from kubegate.cluster.topology import Topology
from kubegate.cluster.topology_sync import TopologySync
from kubegate.link.connection import close_links
from kubegate.link.messages import Member
from kubegate.runtime.problem import with_cure
from kubegate.runtime.status import Check, Status, Timeline
from kubegate.runtime.tasks import Tasks, wait_until
from kubegate.wire.sockets import keep_resolved
from kubegate.wire.traffic import Traffic

if TYPE_CHECKING:
    from gateway.tunnel.token_login import TokenLogin

TOPOLOGY_FILE = "tunnel-topology.json"
SWEEP_SECONDS = 0.5
REVOCATION_SECONDS = 1.0  # How long a link can outlast the news that its pod is deleted.


class Tunnel:
    """The daemon that carries one API server's dials over the links of the agents."""

    name = "tunnel"

    def __init__(self, settings: Settings, port: AgentPort) -> None:
        self._settings, self._port = settings, port
        self._metrics = Metrics()
        self.registry = self._metrics.registry
        self._client = Credentials(settings.kubeconfig)
        self._serving = Credentials(settings.kubeconfig, settings.cert, settings.key)
        api = Api(self._client, settings.api_server)
        self._topology = Topology(settings.bounds)
        self._sync = TopologySync(api, self._topology, settings.state_dir / TOPOLOGY_FILE)
        self._member_watcher = self._find_members(api)
        self._tokens = _token_login(api, settings)
        self._agents = AgentRegistry(self._topology, self._sync)
        self._agent_server = AgentServer(
            settings, self._serving, self._agents, self._member_watcher, self._metrics, self._tokens
        )
        self._dialer = Dialer(
            self._topology, self._sync, self._agents, self._metrics, settings.agent_wait
        )
        reports = Reports(settings, self._topology, self._agents, self._agent_server.members)
        self.host, self._agent_server.on_report = reports.host, reports.receive
        self._dialer.connect_to_view = ViewServer(reports, self._topology).connect
        self._traffic = Traffic(PREFIX)
        self._dialer.resolve = ServiceNames(api, settings.cluster_domain).resolve
        self._egress = EgressSocket(settings.socket, self._dialer, self._traffic)
        tcp = settings.tcp_egress
        self._egress_port = tcp and EgressPort(
            tcp, settings.kubeconfig, self._dialer, self._traffic
        )
        self._warm_up = WarmUp(
            settings.await_agents,
            self._sync,
            lambda: report.unserved_nodes(self._topology, self._agents),
            self._agents,
        )
        self._timeline = Timeline()
        self._events = NodeEvents(self._topology, self._sync, self._agents, self._timeline)
        self._register_gauges()

    def start(self, tasks: Tasks) -> None:
        keep_resolved(tasks, self._settings.api_server)
        self._sync.start(tasks)
        self._member_watcher.start(tasks)
        self._egress.take_over()
        self._keep_listening()
        tasks.every("listeners", SWEEP_SECONDS, self._keep_listening)
        tasks.every("egress sweep", SWEEP_SECONDS, self._egress.sweep)
        tasks.every("node events", PUBLISH_SECONDS, self._events.publish)
        if self._tokens:
            self._tokens.start(tasks)
            tasks.every("revoke tokens", REVOCATION_SECONDS, self._agent_server.close_revoked)
        if self._settings.await_agents:
            tasks.spawn("await agents", self._warm_up.run)

    def drain(self) -> None:
        """Stop taking work, and let open streams finish. The port goes first, for a successor."""
        self._dialer.stop()
        self._port.close()
        self._agent_server.drain()
        self._egress.hand_over()
        if self._egress_port:
            self._egress_port.close()
        if isinstance(self._member_watcher, Replicas):
            self._member_watcher.leave()
        self._sync.save()
        wait_until(lambda: not self._busy(), self._settings.drain_timeout)
        self._egress.close()
        close_links((agent.link for agent in self._agents), "the tunnel stopped")

    def checks(self) -> Sequence[Check]:
        bundle = self._serving.bundle()
        can_serve = bool(bundle and bundle.chain and bundle.authorities)
        known = self._sync.known
        egress = self._egress.problem or (self._egress_port and self._egress_port.problem)
        return [
            Check("port", self._port.problem is None, self._port.problem or ""),
            Check("socket", not egress, egress or ""),
            Check("certificate", can_serve, "" if can_serve else self._serving.problem or "no CA"),
            Check("nodes", known, "" if known else "the API server has not listed them yet"),
            *([self._warm_up.check()] if self._settings.await_agents else []),
        ]

    def status(self) -> Status:
        topology, agents = self._topology, self._agents
        problems = (
            self._serving.problem,
            self._client.problem,
            self._tokens.problem if self._tokens else None,
            self._member_watcher.problem if self._settings.lease_namespace else None,
        )
        runs, account = self._dialer.failure_runs, self._settings.agent_service_account
        return Status(
            node=own_name(topology, self._member_watcher.members, self._settings.address),
            warnings=[
                *dict.fromkeys(
                    with_cure(problems, "Check the API server, and the RBAC of --kubeconfig.")
                ),
                *self._sync.warnings(),
                *report.warnings(
                    topology,
                    agents,
                    runs,
                    nodes_known=self._sync.known,
                    namespace=account.namespace if account else None,
                ),
            ],
            figures={
                "nodes": len(topology.nodes),
                "nodes_without_agent": len(report.unserved_nodes(topology, agents)),
                "links": len(agents),
                "streams": len(self._traffic),
                "pending_dials": self._dialer.pending,
                "failed_dials": self._dialer.failed,
                "pod_ranges": len(topology.pod_ranges()),
                "service_ranges": len(topology.service_ranges()),
            },
            tables={
                "nodes": report.node_rows(topology, agents, runs),
                **(
                    {"relays": report.relay_agent_rows(agents)}
                    if self._settings.accept_relays
                    else {}
                ),
                "failed_dials": list(self._dialer.recent_failures),
            },
            certificates=[
                *self._serving.certificates("serving"),
                *self._client.certificates("client", with_ca=False),
                *(self._egress_port.certificates() if self._egress_port else ()),
            ],
            timeline=list(self._timeline),
        )

    def _find_members(self, api: Api) -> MemberWatcher | Replicas:
        own, namespace = self._settings.address, self._settings.lease_namespace
        if namespace:
            return Replicas(api, namespace, own, self._members_changed)
        return MemberWatcher(api, self._topology, own, own.port, self._members_changed)

    def _register_gauges(self) -> None:
        gauge, topology, agents = self._metrics.gauge, self._topology, self._agents
        self.registry.register(self._traffic)
        gauge("links", "Links to agents and relays.", lambda: len(agents))
        gauge("pending_dials", "Dials that have no answer yet.", lambda: self._dialer.pending)
        gauge("nodes", "Nodes in the cluster.", lambda: len(topology.nodes))
        gauge(
            "nodes_without_agent",
            "Nodes whose kubelet no agent or relay reaches.",
            lambda: len(report.unserved_nodes(topology, agents)),
        )

    def _busy(self) -> bool:
        return bool(len(self._traffic) or self._dialer.pending or self._egress.busy())

    def _keep_listening(self) -> None:
        """Take the agents' port, and only then the socket, which a running tunnel must not lose."""
        if self._dialer.stopping:
            return
        self._port.keep_serving(self._agent_server.serve)
        if self._port.problem is None:
            self._egress.keep_listening()
            if self._egress_port and not self._dialer.stopping:
                self._egress_port.keep_listening()

    def _members_changed(self, members: tuple[Member, ...]) -> None:
        listed = ", ".join(f"{m.name} ({m.address})" if m.name else str(m.address) for m in members)
        self._timeline.add(f"The tunnels are now {listed}")
        self._agent_server.push_members()


def _token_login(api: Api, settings: Settings) -> "TokenLogin | None":
    if settings.agent_service_account is None:
        return None
    from gateway.tunnel.token_login import TokenLogin  # Here, since it brings a JWT library.

    return TokenLogin(api, settings.agent_service_account, settings.agent_audience)

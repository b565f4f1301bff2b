"""Puts together all that one process needs to serve port 6443, and drains it at the end."""

import socket
from dataclasses import dataclass

import gevent

from gateway.client_ip.dialer import CHECK_SECONDS, ClientIpDialer
from gateway.gate.balancer import PeerTable, merge_peers
from gateway.gate.connections import ConnectionTable
from gateway.gate.frontend import Frontend
from gateway.gate.links import LinkServer
from gateway.gate.renewals import Renewals
from gateway.gate.report import ProcessReport
from gateway.gate.rules import AdmissionRules
from gateway.gate.settings import Settings
from gateway.gate.siblings import Siblings
from gateway.gate.upstream import POLL_SECONDS, ReadinessMethod, ReadinessMonitor, Upstream
from gateway.tickets.issuer_keys import IssuerKeys
from gateway.tickets.store import PolicyStore
from kubegate.cluster.api import Api
from kubegate.cluster.identity import Credentials
from kubegate.cluster.member_watcher import MemberWatcher, own_name
from kubegate.cluster.topology import Topology
from kubegate.cluster.topology_sync import TopologySync
from kubegate.runtime import log
from kubegate.runtime.problem import with_cure
from kubegate.runtime.status import Timeline, process_warnings
from kubegate.runtime.tasks import Tasks, running_greenlets, wait_until
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Acceptor, keep_resolved

SAVED_TOPOLOGY = "gate-topology.json"
REVIEW_SECONDS = 1.0  # How long a connection can outlast its ticket.
WARM_UP_SECONDS = 3.0
# With no saved copy, the largest cluster's Nodes take longer, and meanwhile count as outside.
FIRST_LIST_SECONDS = 20.0
LAST_ARRIVALS_SECONDS = 2.0  # For connections accepted during a drain.
# A replaced gate warns its proxies this long before it exits, so that their clients leave one by
# one. It is twice the default --move-within.
MOVE_NOTICE_SECONDS = 10.0
_SETTLE_SECONDS = 0.02  # For the connections accepted last to be counted as pending.


@dataclass(frozen=True)
class DrainPlan:
    """How the processes of a stopping gate should drain."""

    replaced: bool = False
    """Whether a successor accepts on the port from now on."""
    delay: float = 0.0
    """How long to wait first, so that a balancer notices the failing probes."""


class GateServer:
    """Serves port 6443 in one process. The main process and each worker run their own."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.timeline = Timeline()
        self.credential = Credentials(settings.kubeconfig, ca_file=settings.ca_file)
        self.serving = Credentials(
            settings.kubeconfig, settings.cert, settings.key, settings.ca_file
        )
        self._api = Api(self.credential, settings.api_server)
        self.topology = Topology(settings.bounds)
        saved = settings.state_dir / SAVED_TOPOLOGY
        self._topology_sync = TopologySync(self._api, self.topology, saved, services=False)
        self.policies = PolicyStore(settings.ticket_keys, settings.state_dir, self._policy_changed)
        self.monitor = ReadinessMonitor(settings.api_server, self.credential, self._health_changed)
        own = self._own = HostPort(str(settings.node_ips[0]), settings.port)
        self._members = MemberWatcher(
            self._api, self.topology, own, on_change=lambda _: self._links.push_members()
        )

        issuers = self._issuer_keys = IssuerKeys(settings.state_dir)
        rules = AdmissionRules(settings, self.topology, lambda: self.policies.policy, issuers.keys)
        self._table = ConnectionTable(rules)
        self._preserving = (
            ClientIpDialer(settings.api_server, settings.state_dir)
            if settings.preserve_client_ip
            else None
        )
        upstream = Upstream(settings.api_server, self._table, self._preserving)
        self._links: LinkServer = LinkServer(
            own,
            self._members,
            self.monitor,
            rules,
            self._table,
            upstream,
            issuers.await_key,
            offers_relays=settings.workers == 1,
        )
        siblings = Siblings(settings.state_dir)
        self._renewals = Renewals(
            rules, self._table, issuers.await_key, siblings, self._members, self.serving
        )
        self.peers = PeerTable(settings.balancers)
        self._frontend = Frontend(
            settings,
            self.serving,
            rules,
            self._table,
            upstream,
            self._links,
            self.peers,
            issuers.await_key,
            self._renewals,
        )
        self._listeners: list[Acceptor] = []

    def start(self, tasks: Tasks) -> None:
        """Start the watches and polls. No connection is accepted until `accept_from`."""
        keep_resolved(tasks, self._settings.api_server)
        self._topology_sync.start(tasks)
        self._members.start(tasks)
        self._issuer_keys.start(tasks, self.policies.policy)
        self.policies.start(tasks, self._api)
        self._renewals.start(tasks)
        tasks.every("poll readiness", POLL_SECONDS, self.monitor.poll)
        tasks.every("review connections", REVIEW_SECONDS, self._table.review)
        if self._preserving:
            tasks.every("check the client IP path", CHECK_SECONDS, self._preserving.check)

    def warm_up(self) -> None:
        """Wait briefly for the Nodes and the ticket policy, if the API server can give them."""
        wait_until(self._is_synced, WARM_UP_SECONDS)
        wait_until(lambda: not self._is_listing_nodes(), FIRST_LIST_SECONDS)

    def accept_from(self, sock: socket.socket) -> None:
        """Take a listening socket over, and accept on it."""
        # The client speaks first. Its bytes are then there at the accept, unless a second passes.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        self._listeners.append(Acceptor(sock, self._frontend.accept))

    def stop_accepting(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def drain(self, plan: DrainPlan) -> None:
        """Let the open connections finish, and end those that outlast their time.

        Without a successor it accepts until the end, because nothing tells pods to go elsewhere.
        """
        table = self._table
        self._links.drain(replaced=plan.replaced)
        if plan.replaced:
            time_left = self._settings.handover_timeout
            notice = min(MOVE_NOTICE_SECONDS, time_left / 2)
            gevent.spawn_later(time_left - notice, self._links.drain)
        else:
            gevent.sleep(plan.delay)
            earlier = set(table.open)
            wait_until(lambda: earlier.isdisjoint(table.open), self._settings.drain_timeout)
            for connection in earlier & table.open:
                connection.end("the gate stopped")
            time_left = LAST_ARRIVALS_SECONDS
        self.stop_accepting()
        gevent.sleep(_SETTLE_SECONDS)
        wait_until(lambda: not table.open and not self._frontend.pending, time_left)
        for connection in list(table.open):
            connection.end("the gate stopped")
        wait_until(lambda: not table.open, LAST_ARRIVALS_SECONDS)
        table.flush()
        self._topology_sync.save()

    @property
    def node(self) -> str | None:
        return own_name(self.topology, self._members.members, self._own)

    def report(self) -> ProcessReport:
        """Gather this process's counts and warnings."""
        report = self._table.report()
        report.pending, report.greenlets = self._frontend.pending, running_greenlets()
        report.totals.peers, report.follows_probers = merge_peers([self.peers.rows]), True
        report.connected = self.peers.rows.keys() & {c.source.peer for c in self._table.open}
        report.proxies = tuple(self._links.proxies.values())
        report.issuers = self._issuer_keys.rows()
        report.dropped_log_lines = log.dropped_lines()
        renew = "`kubegate setup control-plane` shows how to issue it again."
        found = [*with_cure([self.monitor.alarm], renew), self.serving.problem]
        found += [self.credential.problem]
        found += [
            *with_cure([self.monitor.inconclusive], "Check the API server's load, and etcd."),
            self._preserving.problem if self._preserving else None,
            *self._topology_sync.warnings(),
            *with_cure(self.policies.warnings(), "See `kubegate ticket list`, and --ticket-key."),
            *self._issuer_keys.warnings(),
            *self._renewals.warnings(),
            *process_warnings(),
        ]
        report.warnings = list(dict.fromkeys(filter(None, found)))
        return report

    def _can_sync(self) -> bool:
        return self.monitor.state.ready and self.monitor.method is ReadinessMethod.CREDENTIAL

    def _is_synced(self) -> bool:
        synced = self._topology_sync.known and self.policies.synced
        return self.monitor.polled and (synced or not self._can_sync())

    def _is_listing_nodes(self) -> bool:
        return (
            self._can_sync()
            and not self._topology_sync.known
            and not self._topology_sync.warnings()
        )

    def _policy_changed(self) -> None:
        self.timeline.add("The ticket keys, revocations or admitted addresses changed")
        self._issuer_keys.follow(self.policies.policy)
        self._table.review()

    def _health_changed(self) -> None:
        state = self.monitor.state
        text = "The API server is ready" if state.ready else f"Not ready: {state.detail}"
        if state.ready and state.overdue:
            text = f"The API server is {state.overdue}"
        self.timeline.add(f"{text} (check: {self.monitor.method})")
        self._links.push_readiness()

"""All that one process needs to serve port 6443. With --workers, each process runs one."""

import socket
from dataclasses import dataclass

import gevent

from gateway.gate.entrance import Entrance
from gateway.gate.ledger import Ledger
from gateway.gate.links import Links
from gateway.gate.peers import PeerTable, merge_peers
from gateway.gate.readiness import POLL_SECONDS, Method, ReadinessMonitor
from gateway.gate.report import Report
from gateway.gate.rules import Rules
from gateway.gate.settings import Settings
from gateway.gate.upstream import Upstream
from gateway.tickets.store import PolicyStore
from kubegate.cluster.api import Api
from kubegate.cluster.identity import Credentials
from kubegate.cluster.member_watcher import MemberWatcher
from kubegate.cluster.topology import Topology
from kubegate.cluster.topology_sync import TopologySync
from kubegate.runtime import log
from kubegate.runtime.status import Timeline, process_warnings
from kubegate.runtime.tasks import Tasks, running_greenlets, wait_until
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import Acceptor

SAVED_TOPOLOGY = "gate-topology.json"
REVIEW_SECONDS = 1.0  # How long a connection can outlast its ticket.
WARM_UP_SECONDS = 3.0
# With no saved copy, the largest cluster's Nodes take longer, and meanwhile count as outside.
FIRST_LIST_SECONDS = 20.0
LAST_ARRIVALS_SECONDS = 2.0  # For connections accepted during a drain.
# A replaced gate warns its proxies this long before it exits, so that their clients leave one by
# one. It is twice the default --move-within.
MOVE_NOTICE_SECONDS = 10.0
_SEATING_SECONDS = 0.02  # For those accepted last to take their seats.


@dataclass(frozen=True)
class Departure:
    """How to stop."""

    replaced: bool = False
    """Somebody else accepts on the port from now on."""
    delay: float = 0.0
    """How long a balancer may need to notice."""


class Engine:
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
        self._survey = TopologySync(self._api, self.topology, saved, services=False)
        self.policies = PolicyStore(settings.ticket_keys, settings.state_dir, self._policy_changed)
        self.monitor = ReadinessMonitor(settings.api_server, self.credential, self._health_changed)
        own = HostPort(str(settings.node_ips[0]), settings.port)
        self._roster = MemberWatcher(
            self._api, self.topology, own, on_change=lambda _: self._links.push_members()
        )

        rules = Rules(settings, self.topology, lambda: self.policies.policy)
        self._ledger = Ledger(rules)
        upstream = Upstream(settings.api_server, self._ledger)
        self._links: Links = Links(own, self._roster, self.monitor, rules, self._ledger, upstream)
        self.peers = PeerTable(settings.balancers)
        self._entrance = Entrance(
            settings, self.serving, rules, self._ledger, upstream, self._links, self.peers
        )
        self._listeners: list[Acceptor] = []

    def start(self, tasks: Tasks) -> None:
        self._survey.start(tasks)
        self._roster.start(tasks)
        self.policies.start(tasks, self._api)
        tasks.every("poll readiness", POLL_SECONDS, self.monitor.poll)
        tasks.every("review connections", REVIEW_SECONDS, self._ledger.review)

    def warm_up(self) -> None:
        """Let the API server, if it can, say who is inside and what was revoked meanwhile."""
        wait_until(self._is_warm, WARM_UP_SECONDS)
        wait_until(lambda: not self._is_listing_nodes(), FIRST_LIST_SECONDS)

    def accept_from(self, sock: socket.socket) -> None:
        """Takes the listening socket over."""
        # The client speaks first. Its bytes are then there at the accept, unless a second passes.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        self._listeners.append(Acceptor(sock, self._entrance.take))

    def stop_accepting(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def drain(self, departure: Departure) -> None:
        """With no successor it accepts to the end, since pods have nobody to warn them."""
        ledger = self._ledger
        self._links.drain(replaced=departure.replaced)
        if departure.replaced:
            patience = self._settings.handover_timeout
            notice = min(MOVE_NOTICE_SECONDS, patience / 2)
            gevent.spawn_later(patience - notice, self._links.drain)
        else:
            gevent.sleep(departure.delay)
            earlier = set(ledger.open)
            wait_until(lambda: earlier.isdisjoint(ledger.open), self._settings.drain_timeout)
            for visit in earlier & ledger.open:
                visit.end("the gate stopped")
            patience = LAST_ARRIVALS_SECONDS
        self.stop_accepting()
        gevent.sleep(_SEATING_SECONDS)
        wait_until(lambda: not ledger.open and not self._entrance.pending, patience)
        for visit in list(ledger.open):
            visit.end("the gate stopped")
        wait_until(lambda: not ledger.open, LAST_ARRIVALS_SECONDS)
        ledger.flush()
        self.policies.save()
        self._survey.save()

    def report(self) -> Report:
        report = self._ledger.report()
        report.pending, report.greenlets = self._entrance.pending, running_greenlets()
        report.totals.peers, report.follows_probers = merge_peers([self.peers.rows]), True
        report.connected = self.peers.rows.keys() & {v.source.peer for v in self._ledger.open}
        report.dropped_log_lines = log.dropped_lines()
        found = [self.monitor.alarm, self.serving.problem, self.credential.problem]
        found += [
            self.monitor.inconclusive,
            *self._survey.warnings(),
            *self.policies.warnings(),
            *process_warnings(),
        ]
        report.warnings = list(dict.fromkeys(filter(None, found)))
        return report

    def _can_learn(self) -> bool:
        return self.monitor.state.ready and self.monitor.method is Method.CREDENTIAL

    def _is_warm(self) -> bool:
        learned = self._survey.known and self.policies.synced
        return self.monitor.polled and (learned or not self._can_learn())

    def _is_listing_nodes(self) -> bool:
        return self._can_learn() and not self._survey.known and not self._survey.warnings()

    def _policy_changed(self) -> None:
        self.timeline.add("The ticket keys, revocations or admitted addresses changed")
        self._ledger.review()

    def _health_changed(self) -> None:
        state = self.monitor.state
        words = "The API server is ready" if state.ready else f"Not ready: {state.detail}"
        if state.ready and state.overdue:
            words = f"The API server is {state.overdue}"
        self.timeline.add(f"{words} (check: {self.monitor.method})")
        self._links.push_readiness()

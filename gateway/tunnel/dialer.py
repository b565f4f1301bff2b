"""One dial from target to open stream: route it, wait for an agent, and try another if need be."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from time import monotonic

import gevent

from gateway.tunnel import failures
from gateway.tunnel.agent_registry import AgentLink, AgentRegistry
from gateway.tunnel.failures import DialError, DialFailure
from gateway.tunnel.metrics import Metrics
from gateway.tunnel.routing import DialPlan, plan_by_links, plan_dial
from kubegate.cluster.topology import Topology
from kubegate.cluster.topology_sync import TopologySync
from kubegate.link.connection import LinkClosedError, StreamRefusedError
from kubegate.link.dials import ROUTE_HEADER, DialRoute
from kubegate.link.stream import Stream
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.dial_failures import UNROUTED, FailureRuns
from kubegate.runtime.status import Row
from kubegate.view.snapshot import VIEW_PORT
from kubegate.wire.address import HostPort
from kubegate.wire.ends import End
from kubegate.wire.http_connect import printable

# A GRPC dial is given up after 30 s, and the user should get our sentence rather than that.
DIAL_SECONDS = 25.0
RESTART_WAIT_SECONDS = 20.0  # The longest wait for an agent to restart. The rest is to dial.
MAX_ATTEMPTS = 4
MAX_PENDING_DIALS = 4096  # An API server handles 600 requests at a time by default.
RECENT_FAILURES = 50
POLL_SECONDS = (0.02, 0.2)
POLLS_PER_SECOND = 2000  # By all waiting dials together, or they would starve the new links.

# Failures that a new link may cure, so a dial waits for one.
_TRANSIENT = (DialFailure.NO_AGENT, DialFailure.DISPUTED, DialFailure.UNAVAILABLE)
_HEADERS = {route: {ROUTE_HEADER: route.value} for route in DialRoute}


@dataclass(slots=True)
class _Dial:
    """The progress of one dial."""

    began: float
    restart_wait: float = 0.0
    """Time spent waiting for an agent to restart, which does not count against --agent-wait."""
    plan: DialPlan | None = None
    tried: dict[AgentLink, DialError] = field(default_factory=dict)


class Dialer:
    """Makes the API server's dials for both egress modes, and counts them."""

    def __init__(
        self,
        topology: Topology,
        sync: TopologySync,
        agents: AgentRegistry,
        metrics: Metrics,
        agent_wait: float,
    ) -> None:
        self.pending = 0
        self.stopping = False
        self.connect_to_view: Callable[[], End] | None = None
        """Answers a dial to VIEW_PORT, of whichever host, in place of an agent."""
        self.resolve: Callable[[HostPort], HostPort] = lambda target: target
        """Turns an in-cluster name into an address. Raises DialError."""
        self.recent_failures: deque[Row] = deque(maxlen=RECENT_FAILURES)
        self.failed, self.failure_runs = 0, FailureRuns()
        self._topology, self._sync, self._agents = topology, sync, agents
        self._metrics, self._agent_wait = metrics, agent_wait
        self._dials = cache(metrics.dials.labels)
        self._failures = log.RateLimited("dial failed")

    def stop(self) -> None:
        """Fail every dial from now on, those that wait for an agent too."""
        self.stopping = True

    def dial(self, authority: str, mode: str) -> End:
        """A stream to the target, or DialError. Killing the caller cancels the dial."""
        if self.connect_to_view and authority.endswith(f":{VIEW_PORT}"):
            return self.connect_to_view()
        dial, result = _Dial(monotonic()), "abandoned"
        self.pending += 1
        try:
            stream = self._connect(_parse_target(authority), dial)
        except DialError as error:
            result = error.cause
            self._record(authority, error)
            self._count_failure(authority, dial, error)
            raise
        else:
            result = "ok"
            if dial.plan:
                self.failure_runs.succeeded(dial.plan.node, dial.plan.route)
            self.failure_runs.succeeded(authority, UNROUTED)
            self._metrics.dial_seconds.observe(monotonic() - dial.began)
            return stream
        finally:
            self.pending -= 1
            self._dials(mode, dial.plan.route if dial.plan else "none", result).inc()

    def _connect(self, target: HostPort, dial: _Dial) -> Stream:
        if self.pending > MAX_PENDING_DIALS:
            raise failures.overloaded(MAX_PENDING_DIALS)
        if target.ip is None:
            target = self.resolve(target)
        while True:
            plan, agent = self._await_agent(target, dial)
            try:
                return _open(agent, plan, dial.began + DIAL_SECONDS - monotonic())
            except DialError as error:
                dial.tried[agent] = error
                if len(dial.tried) >= MAX_ATTEMPTS or not self._should_retry(plan, agent, error):
                    raise

    def _await_agent(self, target: HostPort, dial: _Dial) -> tuple[DialPlan, AgentLink]:
        # This polls, because a wake-up for each new link would run every dial 5,000 times.
        pauses = Backoff(*POLL_SECONDS)
        while not self.stopping:
            try:
                dial.plan = self._plan(target)
                return dial.plan, self._agents.choose(dial.plan, dial.tried)
            except DialError as error:
                # An agent's own refusal tells the user more than "no agent is left".
                answers = (answer for agent, answer in dial.tried.items() if agent.usable)
                failure = next(answers, error)
                if failure.cause not in _TRANSIENT or not self._may_wait(dial):
                    raise failure from None
            gevent.sleep(max(pauses.next(), self.pending / POLLS_PER_SECOND))
        raise failures.stopping()

    def _may_wait(self, dial: _Dial) -> bool:
        waited = monotonic() - dial.began
        if dial.plan and self._agents.expects_successor(dial.plan):
            dial.restart_wait = min(waited, RESTART_WAIT_SECONDS - self._agent_wait)
        return waited < max(dial.restart_wait, 0) + self._agent_wait

    def _plan(self, target: HostPort) -> DialPlan:
        try:
            return plan_dial(target, self._topology, self._agents.sources)
        except DialError as error:
            if self._sync.complete or error.cause is not DialFailure.NOT_ROUTED:
                raise
        if self._sync.synced:
            raise failures.cluster_not_listed(target)
        return plan_by_links(target, self._agents.sources)

    def _should_retry(self, plan: DialPlan, agent: AgentLink, error: DialError) -> bool:
        """Whether another agent might succeed. An answer from the target itself is final."""
        is_fallback = agent.is_relay_agent or agent.name != plan.node
        if error.cause is DialFailure.TIMED_OUT:
            return is_fallback and plan.node is not None and bool(self._agents.agent_of(plan.node))
        return error.cause is DialFailure.UNAVAILABLE or (
            error.cause is DialFailure.NO_ROUTE and is_fallback
        )

    def _count_failure(self, authority: str, dial: _Dial, error: DialError) -> None:
        """Add to a run of failures. A node without an agent has a warning of its own."""
        why = str(error).removeprefix("kubegate: ")
        if dial.plan and dial.tried:
            self.failure_runs.failed(dial.plan.node, dial.plan.route, why, monotonic())
        elif error.cause in (DialFailure.NOT_ROUTED, DialFailure.DISPUTED):
            self.failure_runs.failed(printable(authority), UNROUTED, why, monotonic())

    def _record(self, authority: str, error: DialError) -> None:
        target = printable(authority)
        self.failed += 1
        self._failures.add(error.cause, target=target, error=str(error))
        self.recent_failures.appendleft(
            {"target": target, "node": error.node, "failed_at": time.time(), "error": str(error)}
        )


def _parse_target(authority: str) -> HostPort:
    try:
        return HostPort.parse(authority)
    except ValueError as error:
        raise failures.malformed(f"the target {error}") from None


def _open(agent: AgentLink, plan: DialPlan, timeout: float) -> Stream:
    try:
        return agent.link.open(str(plan.target), max(timeout, 0), _HEADERS[plan.route])
    except StreamRefusedError as refusal:
        raise failures.denied(str(agent), plan.node, refusal.status, refusal.reason) from None
    except LinkClosedError as error:
        raise failures.link_failed(str(agent), plan.node, plan.target, str(error)) from None
    except TimeoutError:
        raise failures.unanswered(str(agent), plan.node, plan.target) from None

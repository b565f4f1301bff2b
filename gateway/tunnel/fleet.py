"""The agents that are linked to this tunnel, and the choice among them."""

import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from gateway.tunnel import failures
from gateway.tunnel.routing import Plan
from kubegate.cluster.survey import Survey
from kubegate.cluster.topology import Topology
from kubegate.link.connection import Link
from kubegate.link.control import ControlStream
from kubegate.wire.address import IPAddress

# Beside its newest link a node may have a draining one, or dead ones that are not yet noticed.
MAX_LINKS_PER_NODE = 4
MAX_LINKS_PER_RELAY = 64  # The replicas of a relay may share one certificate.
CANDIDATES = 8  # Of thousands of equal agents, so many are compared.
SUSPECT_SECONDS = 1.0  # A link with a ping unanswered for this long is chosen last.


@dataclass(eq=False, slots=True)
class Agent:
    """One link, and who is at its other end."""

    name: str
    is_relay: bool
    source: IPAddress
    link: Link
    control: ControlStream
    release: str
    since: float = field(default_factory=time.time)
    draining: bool = False

    def __str__(self) -> str:
        return f"{'relay' if self.is_relay else 'node'} {self.name}"

    @property
    def usable(self) -> bool:
        return not (self.draining or self.link.closed)


@dataclass(frozen=True, slots=True)
class Absence:
    since: float
    cause: str | None = None
    """None if the node has had no link since this tunnel started."""


class Fleet:
    def __init__(self, topology: Topology, survey: Survey) -> None:
        self.sources: dict[str, IPAddress] = {}
        """Where each node's link comes from, or came from while it is away."""
        self._topology, self._survey = topology, survey
        self._nodes: dict[str, list[Agent]] = {}
        self._relays: dict[str, list[Agent]] = {}
        self._count = 0
        self._stopping: set[Agent] = set()
        self._absences: dict[str, Absence] = {}
        self._never = Absence(time.time())
        topology.subscribe(self._forget_if_gone)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Agent]:
        held = (*self._nodes.values(), *self._relays.values())
        return iter([agent for agents in held for agent in agents])

    def names(self) -> Collection[str]:
        """The nodes that have a link, whether or not their Nodes exist."""
        return self._nodes.keys()

    def relays(self) -> list[Agent]:
        return [agent for agents in self._relays.values() for agent in agents]

    def links_of(self, node: str) -> list[Agent]:
        return self._nodes.get(node, [])

    def agent_of(self, node: str) -> Agent | None:
        return next((agent for agent in reversed(self.links_of(node)) if agent.usable), None)

    def absence_of(self, node: str) -> Absence:
        return self._absences.get(node, self._never)

    def add(self, agent: Agent) -> None:
        agents = self._group(agent).setdefault(agent.name, [])
        agents.append(agent)
        self._count += 1
        limit = MAX_LINKS_PER_RELAY if agent.is_relay else MAX_LINKS_PER_NODE
        for oldest in agents[:-limit]:
            oldest.link.close(f"{agent} has more than {limit} links")
        if not agent.is_relay:
            self._note_source(agent)

    def withdraw(self, agent: Agent, cause: str) -> None:
        """Give the agent no more dials. Its open streams carry on."""
        if not (agent.draining or agent.is_relay):
            self._absences[agent.name] = Absence(time.time(), cause)
        agent.draining = True
        self._stopping.add(agent)

    def remove(self, agent: Agent, cause: str) -> None:
        self.withdraw(agent, cause)
        self._stopping.remove(agent)
        group = self._group(agent)
        group[agent.name].remove(agent)
        self._count -= 1
        if not group[agent.name]:
            del group[agent.name]
            self._forget_if_gone(agent.name)

    def choose(self, plan: Plan, tried: Collection[Agent]) -> Agent:
        """The best agent for a dial that it has not failed yet. Raises DialError."""
        own = self.agent_of(plan.node) if plan.node else None
        if own is not None and own not in tried:
            return own
        last_resort = None
        for tier in self._stand_ins(plan):
            fit = (agent for agent in tier if agent.usable and agent not in tried)
            best = min(islice(fit, CANDIDATES), key=_burden, default=None)
            if best is not None and best.link.silence() < SUSPECT_SECONDS:
                return best
            last_resort = last_resort or best
        if last_resort is None:
            raise self._nobody(plan)
        return last_resort

    def expects_successor(self, plan: Plan) -> bool:
        """Whether an agent that could carry the dial is stopping. A restart must wait for that."""
        if plan.any_agent:
            return bool(self._stopping)
        return any(agent.draining for agent in (*self.links_of(plan.node or ""), *self.relays()))

    def _stand_ins(self, plan: Plan) -> Iterator[Iterable[Agent]]:
        """Who may carry a dial besides the target's own node, the most trusted first."""
        if plan.any_agent:
            yield self._agents_of(self._topology.control_planes, plan)
        yield self.relays()
        if plan.any_agent:
            yield self._agents_of(self._nodes, plan)

    def _agents_of(self, nodes: Iterable[str], plan: Plan) -> Iterator[Agent]:
        for name in nodes:
            # A deleted Node's certificate stays valid, but must carry nothing.
            exists = name in self._topology.nodes or not self._survey.known
            if exists and name not in plan.shunned and (agent := self.agent_of(name)):
                yield agent

    def _nobody(self, plan: Plan) -> failures.DialError:
        if plan.node is not None:
            absence = self.absence_of(plan.node)
            return failures.no_agent(plan.node, absence.since, absence.cause, time.time())
        if any(name in self._nodes for name in plan.shunned):
            return failures.no_impartial_agent(plan.target, plan.shunned)
        return failures.no_agent_at_all(plan.target)

    def _group(self, agent: Agent) -> dict[str, list[Agent]]:
        return self._relays if agent.is_relay else self._nodes

    def _note_source(self, agent: Agent) -> None:
        # Clouds reuse addresses: a live link outweighs the memory of a node that is away.
        for rival in self._topology.claimants(agent.source):
            if rival not in self._nodes and self.sources.get(rival) == agent.source:
                del self.sources[rival]
        self.sources[agent.name] = agent.source

    def _forget_if_gone(self, node: str | None) -> None:
        if node is not None and node not in self._nodes and node not in self._topology.nodes:
            self.sources.pop(node, None)
            self._absences.pop(node, None)


def _burden(agent: Agent) -> tuple[bool, int, float]:
    link = agent.link
    return link.silence() >= SUSPECT_SECONDS, link.stream_count, link.round_trip or 0.0

"""The reports that agents have sent, and the snapshot that the tunnel makes of them."""

import sys
from collections.abc import Callable, Iterator, Sequence

from gateway.tunnel.agent_registry import AgentLink, AgentRegistry
from gateway.tunnel.settings import Settings
from kubegate.cluster.topology import Topology
from kubegate.link.messages import Member, Report
from kubegate.view.host import HostDaemons, NotAnsweringError, Question, load_json
from kubegate.view.model import PartName
from kubegate.view.reports import (
    Observations,
    encode_report,
    list_setting,
    parse_report,
    report_to_json,
)
from kubegate.view.snapshot import RELAY_PREFIX, NodeRow, encode_snapshot

MAX_ADDRESSES = 4  # Of each Node, to find it by.


def observe(settings: Settings) -> Observations:
    """The settings on which all tunnels should agree."""
    bounds = settings.bounds
    ranges = {
        "pod-cidr": bounds.pod_cidrs,
        "service-cidr": bounds.service_cidrs,
        "node-cidr": bounds.node_cidrs,
    }
    listed = {flag: list_setting(each) for flag, each in ranges.items()}
    return Observations(listed | {"accept-relays": "yes" if settings.accept_relays else "no"})


class Reports:
    """Each link's latest report. It is filed under the name that the link's certificate proves."""

    def __init__(
        self,
        settings: Settings,
        topology: Topology,
        agents: AgentRegistry,
        members: Callable[[], Sequence[Member]],
    ) -> None:
        self.host = HostDaemons(settings.state_dir, PartName.TUNNEL, lambda: observe(settings))
        self._own, self._members = settings.address, members
        self._topology, self._agents = topology, agents
        self._last: dict[str, str] = {}  # By Node, for when its agent is gone.
        topology.subscribe(self._forget_if_gone)

    def receive(self, agent: AgentLink, report: Report) -> None:
        # Interned, since most nodes say the same.
        agent.report = sys.intern(encode_report(parse_report(report.parts)))
        if not agent.is_relay_agent and agent.name in self._topology.nodes:
            self._last[agent.name] = agent.report

    def control_planes(self) -> dict[str, list[str]]:
        """The addresses of each control plane, by its Node's name, or by address if it has none.

        A Node counts by a label that no kubelet may set, or by where its link comes from.
        """
        found: dict[str, list[str]] = {}
        for member in (Member(self._own), *self._members()):
            name = self._name_of(member)
            found[name] = list(dict.fromkeys((*found.get(name, ()), member.address.host)))
        return found

    def own_name(self) -> str:
        return self._name_of(Member(self._own))

    def links(self) -> dict[str, AgentLink]:
        """The link that speaks for each node and relay agent."""
        agents = self._agents
        relays = {RELAY_PREFIX + each.name: each for each in agents.relay_agents() if each.usable}
        return {name: link for name in agents.names() if (link := agents.agent_of(name))} | relays

    def snapshot(self) -> bytes:
        """The document that `parse_snapshot` reads."""
        host = self.host.report()
        fields = {
            "host": report_to_json(host),
            "proxies": self._proxies() if PartName.GATE in host else None,
            "control_plane": self.own_name(),
            "control_planes": self.control_planes(),
            "has_relay": any(relay.usable for relay in self._agents.relay_agents()),
        }
        places: dict[str, int] = {}
        rows = list(self._rows(places))
        return encode_snapshot(fields, places, rows)

    def _rows(self, places: dict[str, int]) -> Iterator[NodeRow]:
        links, nodes = self.links(), self._topology.nodes
        for name in links.keys() | nodes.keys():
            link, node = links.get(name), nodes.get(name)
            report = link.report if link else self._last.get(name)
            absence = self._agents.absence_of(name)
            yield NodeRow(
                name,
                tuple(map(str, node.addresses[:MAX_ADDRESSES])) if node else (),
                node is not None or name.startswith(RELAY_PREFIX),
                link.release if link else None,
                None if report is None else places.setdefault(report, len(places)),
                "" if link else absence.cause or "",
                0.0 if link else absence.since,
            )

    def _proxies(self) -> object:
        try:
            return load_json(self.host.ask(PartName.GATE, Question.PROXIES))
        except NotAnsweringError:
            return None

    def _name_of(self, member: Member) -> str:
        host, address = member.address.host, member.address.ip
        named = (each.name for each in self._members() if each.address.host == host and each.name)
        claimants = self._topology.claimants(address) if address else ()
        proven = (name for name in claimants if self._agents.sources.get(name) == address)
        return next(named, None) or next(proven, host)

    def _forget_if_gone(self, node: str | None) -> None:
        if node is not None and node not in self._topology.nodes:
            self._last.pop(node, None)

"""The list of control planes that a gate or tunnel pushes to its nodes."""

from collections.abc import Callable, Iterable

from kubegate.cluster.api import Api
from kubegate.cluster.informer import Informer
from kubegate.cluster.members import members_of_endpoints
from kubegate.cluster.topology import Node, Topology
from kubegate.link.messages import MAX_MEMBERS, Member
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import HostPort

_ENDPOINTS = "/api/v1/namespaces/default/endpoints"


def list_members(
    own: HostPort, advertised: Iterable[HostPort], control_planes: Iterable[Node]
) -> tuple[Member, ...]:
    """This host, the Endpoints, and each control-plane Node that is none of those yet."""
    names = dict.fromkeys((own, *advertised), "")
    for node in sorted(control_planes, key=lambda node: node.name):
        hosts = [str(address) for address in node.addresses]
        listed = [address for address in names if address.host in hosts]
        for address in listed or [HostPort(host, own.port) for host in hosts[:1]]:
            names[address] = names.get(address) or node.name
    members = [Member(address, name) for address, name in names.items()][:MAX_MEMBERS]
    return tuple(sorted(members, key=lambda member: str(member.address)))


def own_name(topology: Topology, members: Iterable[Member], own: HostPort) -> str | None:
    """The name of the Node at this control plane's address, if there is one."""
    named = (member.name for member in members if member.address == own)
    claimants = topology.claimants(ip) if (ip := own.ip) else ()
    return next(filter(None, named), None) or min(claimants, default=None)


class MemberWatcher:
    """Builds the member list from the Endpoints and the control-plane Nodes, and keeps it current.

    It calls `on_change` only when the list differs, so a worker's change costs no message. Members
    are listed on `port`, or without one on the port in the Endpoints.
    """

    def __init__(
        self,
        api: Api,
        topology: Topology,
        own: HostPort,
        port: int | None = None,
        on_change: Callable[[tuple[Member, ...]], None] = lambda members: None,
    ) -> None:
        self._topology = topology
        self._own = own
        self._on_change = on_change
        self._endpoints = Informer(
            api,
            _ENDPOINTS,
            lambda endpoints: members_of_endpoints(endpoints, port),
            lambda key, old, new: self._refresh(),
            {"fieldSelector": "metadata.name=kubernetes"},
        )
        self._counted: set[str] = set()
        self.members = self._list()
        topology.subscribe(self._node_changed)

    @property
    def problem(self) -> str | None:
        return self._endpoints.problem

    def own_addresses(self) -> tuple[HostPort, ...]:
        """Every address under which any control plane's list may name this host."""
        nodes = (self._topology.nodes[name] for name in self._topology.control_planes)
        hosts = [[str(address) for address in node.addresses] for node in nodes]
        mine = [listed for listed in hosts if self._own.host in listed]
        others = {host for listed in hosts if listed not in mine for host in listed}
        aliases = (
            HostPort(h, self._own.port) for listed in mine for h in listed if h not in others
        )
        return tuple(dict.fromkeys((self._own, *aliases)))[:MAX_MEMBERS]

    def start(self, tasks: Tasks) -> None:
        tasks.spawn("watch endpoints", self._endpoints.run)

    def _node_changed(self, name: str | None) -> None:
        if name in self._counted or name in self._topology.control_planes:
            self._refresh()

    def _refresh(self) -> None:
        members = self._list()
        if members != self.members:
            self.members = members
            self._on_change(members)

    def _list(self) -> tuple[Member, ...]:
        self._counted = set(self._topology.control_planes)
        advertised = (m.address for listed in self._endpoints.items.values() for m in listed)
        nodes = (self._topology.nodes[name] for name in self._counted)
        return list_members(self._own, advertised, nodes)

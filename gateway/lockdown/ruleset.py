"""A plan as nftables text. Only numbers and our own words reach it, never text from the cluster."""

import math
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network

from gateway.lockdown import plan
from gateway.lockdown.plan import Group, Membership, Opening, Peers, Port, Settings
from kubegate.wire.address import IPAddress, IPNetwork

TABLE = "inet kubegate"

REMOVAL = f"add table {TABLE}\ndelete table {TABLE}\n"
"""Leaves no table, whether or not there was one. One file is one transaction to the kernel."""

_FAMILIES = {4: "ip", 6: "ip6"}
_PROTOCOL_NUMBERS = {"ipip": 4, "esp": 50}

# Without these a host loses its neighbours, its routes, its path MTU or its lease.
_HOST_NEEDS = (
    "ct state established,related accept",
    "icmp type { echo-request, destination-unreachable, time-exceeded, parameter-problem } accept",
    "icmpv6 type { echo-request, destination-unreachable, packet-too-big, time-exceeded,"
    " parameter-problem, nd-router-advert, nd-neighbor-solicit, nd-neighbor-advert,"
    " mld-listener-query } accept",
    "meta nfproto ipv4 udp sport 67 udp dport 68 accept",
    "ip6 saddr fe80::/10 udp dport 546 accept",
)


def render(settings: Settings, peers: Peers, now: float) -> str:
    """A script for `nft -f` that replaces our table in one step and names no other."""
    sets = _Sets(plan.memberships(settings, peers), now)
    rules = ['iif "lo" accept']
    for opening in plan.openings(settings):
        rules += _accept(opening, sets)
    # These come before any rule about established connections, so that an address that loses
    # its standing loses its open connections too.
    rules += [f"{_match(port)} counter drop" for port in plan.guarded(settings)]
    if settings.default_deny:
        rules += [*_HOST_NEEDS, "counter drop"]
    chain = _block(
        "chain input", ["type filter hook input priority filter; policy accept;", *rules]
    )
    return REMOVAL + "\n".join(_block(f"table {TABLE}", [*sets.declarations(), *chain])) + "\n"


class _Sets:
    """The named sets that rules ask for. The kernel itself ends an admission, on its timeout."""

    def __init__(self, memberships: dict[Group, Membership], now: float) -> None:
        self._memberships, self._now = memberships, now
        self._declared: dict[str, list[str]] = {}
        self._names: dict[tuple[Group, int], list[str]] = {}

    def names(self, group: Group, version: int) -> list[str]:
        """The sets, none of them empty, that hold the group's addresses of one IP version."""
        if (group, version) not in self._names:
            members, name = self._memberships[group], f"{group.replace('-', '_')}_v{version}"
            admitted = [
                f"{_network(address).network_address} timeout {_timeout(end - self._now)}"
                for address, end in members.until.items()
                if address.version == version and end > self._now
            ]
            self._names[group, version] = [
                *self._declare(name, version, "interval", _merged(members.lasting, version)),
                *self._declare(f"admitted_{name}", version, "timeout", sorted(admitted)),
            ]
        return self._names[group, version]

    def declarations(self) -> list[str]:
        return [line for lines in self._declared.values() for line in lines]

    def _declare(self, name: str, version: int, flag: str, elements: list[str]) -> list[str]:
        if not elements:
            return []
        listed = _block("elements =", [f"{element}," for element in elements])
        body = [f"type ipv{version}_addr", f"flags {flag}", *listed]
        self._declared[name] = _block(f"set {name}", body)
        return [name]


def _accept(opening: Opening, sets: _Sets) -> Iterator[str]:
    port, source = _match(opening.port), opening.source
    if source is None:
        yield f"{port} accept"
    elif isinstance(source, Group):
        for version, family in _FAMILIES.items():
            # A wide range may take in the balancer, whose address stands for every outsider.
            barred = sets.names(Group.BALANCER, version) if source is Group.INSIDE else []
            unless = "".join(f" {family} saddr != @{name}" for name in barred)
            for name in sets.names(source, version):
                yield f"{port} {family} saddr @{name}{unless} accept"
    else:
        yield f"{port} {_FAMILIES[source.version]} saddr {_network(source)} accept"


def _match(port: Port) -> str:
    if port.numbers is None:
        return f"meta l4proto {_PROTOCOL_NUMBERS[port.protocol]}"
    first, last = port.numbers
    return f"{port.protocol} dport {first}" + (f"-{last}" if last != first else "")


def _network(member: IPAddress | IPNetwork) -> IPNetwork:
    """Rebuilt from its numbers: Python lets an IPv6 address carry any text as its scope."""
    network = ip_network(member)
    kind = IPv4Network if network.version == 4 else IPv6Network
    return kind((int(network.network_address), network.prefixlen))


def _merged(members: Iterable[IPAddress | IPNetwork], version: int) -> list[str]:
    """nftables refuses a set whose ranges overlap."""
    networks = [_network(member) for member in members if member.version == version]
    merged = collapse_addresses(networks)  # type: ignore[type-var]
    return [str(net.network_address if net.num_addresses == 1 else net) for net in merged]


def _timeout(seconds: float) -> str:
    """In days and seconds, because nft 1.0 takes no more than eight digits for a unit."""
    days, rest = divmod(math.ceil(min(seconds, 3650 * 86400)), 86400)
    return f"{days}d{rest}s" if days else f"{rest}s"


def _block(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}"]

"""Writes a plan as an nftables script. No text from the cluster reaches it, only numbers."""

import math
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network

from gateway.lockdown import plan
from gateway.lockdown.plan import AllowRule, Group, LockdownSettings, Membership, Peers, PortRange
from kubegate.wire.address import IPAddress, IPNetwork

TABLE = "inet kubegate"

REMOVAL = f"add table {TABLE}\ndelete table {TABLE}\n"
"""Removes the table, and does not fail if there is none. nft runs a script as one transaction."""

_FAMILIES = {4: "ip", 6: "ip6"}

# Under kube-proxy's IPVS mode, Service addresses are local to every node, so their packets pass
# the input hook. IPVS takes them away at priority 99. A chain that runs later sees only what is
# really for this host, and needs no list of Services.
PRIORITY = 110

# Cilium marks the pods' packets that it diverts to its DNS and L7 proxies on the host.
_TO_CILIUM_PROXY = "meta mark & 0xf00 == 0x200"

# What any host needs: replies, ICMP errors, neighbour and multicast discovery, and DHCP.
_HOST_NEEDS = (
    "ct state established,related accept",
    "icmp type { echo-request, destination-unreachable, time-exceeded, parameter-problem } accept",
    "icmpv6 type { echo-request, destination-unreachable, packet-too-big, time-exceeded,"
    " parameter-problem, nd-router-advert, nd-neighbor-solicit, nd-neighbor-advert,"
    " mld-listener-query } accept",
    "igmp type membership-query accept",
    "meta nfproto ipv4 udp sport 67 udp dport 68 accept",
    "ip6 saddr fe80::/10 udp dport 546 accept",
)


def render(settings: LockdownSettings, peers: Peers, now: float) -> str:
    """A script for `nft -f` that replaces our table in one step and names no other."""
    sets = _Sets(plan.memberships(settings, peers), now)
    # A diverted packet keeps its destination, which may be another pod's port 9443 or 2379.
    rules = ['iif "lo" accept', f"{_TO_CILIUM_PROXY} fib daddr type != local accept"]
    for rule in plan.allow_rules(settings):
        rules += _accept(rule, sets)
    # These come before any rule about established connections, so that an address that leaves
    # a group loses its open connections too.
    rules += [f"{_match(port)} counter drop" for port in plan.guarded_ports(settings)]
    if settings.default_deny:
        rules += [*_HOST_NEEDS, f"{_TO_CILIUM_PROXY} accept", "counter drop"]
    chain = _block(
        "chain input", [f"type filter hook input priority {PRIORITY}; policy accept;", *rules]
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
                *self._declare(name, version, "interval", _elements(members.lasting, version)),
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


def _accept(rule: AllowRule, sets: _Sets) -> Iterator[str]:
    port, source = _match(rule.port), rule.source
    if to := rule.destination:
        port += f" {_FAMILIES[to.version]} daddr {_network(to).network_address}"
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


def _match(port: PortRange) -> str:
    if port.numbers is None:
        return f"meta l4proto {plan.IP_PROTOCOLS.get(port.protocol) or int(port.protocol)}"
    first, last = port.numbers
    return f"{port.protocol} dport {first}" + (f"-{last}" if last != first else "")


def _network(member: IPAddress | IPNetwork) -> IPNetwork:
    """The member as a network with no IPv6 scope, in which Python allows any text."""
    network = ip_network(member)
    kind = IPv4Network if network.version == 4 else IPv6Network
    return kind((int(network.network_address), network.prefixlen))


def merged(members: Iterable[IPAddress | IPNetwork]) -> list[IPNetwork]:
    """The fewest networks that hold exactly these members, IPv4 first."""
    networks = list(map(_network, members))
    return [
        *collapse_addresses(net for net in networks if isinstance(net, IPv4Network)),
        *collapse_addresses(net for net in networks if isinstance(net, IPv6Network)),
    ]


def _elements(members: Iterable[IPAddress | IPNetwork], version: int) -> list[str]:
    """The members of one IP version, merged: nftables refuses a set whose ranges overlap."""
    networks = merged(member for member in members if member.version == version)
    return [str(net.network_address if net.num_addresses == 1 else net) for net in networks]


def _timeout(seconds: float) -> str:
    """A timeout in days and seconds, because nft 1.0 takes no more than eight digits for a unit."""
    days, rest = divmod(math.ceil(min(seconds, 3650 * 86400)), 86400)
    return f"{days}d{rest}s" if days else f"{rest}s"


def _block(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in body), "}"]

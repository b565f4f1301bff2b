"""Where a connection comes from, as far as the gate may believe it."""

from dataclasses import dataclass
from enum import StrEnum

from kubegate.wire.address import IPAddress, IPNetwork
from kubegate.wire.proxy_header import ProxyHeader


class ProxyProtocol(StrEnum):
    OFF = "off"
    OPTIONAL = "optional"
    REQUIRED = "required"


@dataclass(frozen=True, slots=True)
class Source:
    peer: IPAddress
    """The other end of the TCP connection."""
    address: IPAddress | None
    """The client. None behind a balancer that does not vouch for it: that matches no range."""
    claimed: IPAddress | None = None
    """What an optional PROXY header said. A client could have written it, so it is only shown."""
    local: bool = False
    """This host, connecting to a floating address from that same address."""

    def __str__(self) -> str:
        if self.address is not None:
            return str(self.address)
        if self.claimed is not None:
            return f"{self.claimed} (unverified)"
        return f"unknown (behind {self.peer})"


def within(address: IPAddress | None, networks: tuple[IPNetwork, ...]) -> bool:
    return address is not None and any(address in network for network in networks)


@dataclass(frozen=True, slots=True)
class Balancers:
    networks: tuple[IPNetwork, ...] = ()
    proxy_protocol: ProxyProtocol = ProxyProtocol.OFF

    def __contains__(self, address: IPAddress) -> bool:
        return bool(self.networks) and within(address, self.networks)

    def __str__(self) -> str:
        named = (net.network_address if net.num_addresses == 1 else net for net in self.networks)
        return ", ".join(map(str, named)) or "none"

    def names_exactly(self, peer: IPAddress) -> bool:
        """Whether the peer is named by its own address, and not only as part of a range."""
        return any(net.num_addresses == 1 and peer in net for net in self.networks)

    def header_from(self, peer: IPAddress) -> ProxyProtocol:
        """Whether this peer must, may or must not open with a PROXY header."""
        return self.proxy_protocol if peer in self else ProxyProtocol.OFF

    def source_of(
        self, peer: IPAddress, header: ProxyHeader | None, *, local: bool = False
    ) -> Source:
        if peer not in self:
            return Source(peer, peer, local=local)
        named = header.source if header else None
        if self.proxy_protocol is not ProxyProtocol.REQUIRED:
            return Source(peer, None, claimed=named)
        # A client on the balancer's own loopback is not this host.
        if named is not None and named.is_loopback and not peer.is_loopback:
            return Source(peer, None, claimed=named)
        return Source(peer, named)

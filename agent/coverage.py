"""Decides which addresses to dial, given the tunnels that the agent is linked to. No I/O.

An address need not lead to the tunnel that it names: it may be a balancer before all of them, or
another name for one. So a tunnel says who it is, and the agent remembers where each address led.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from kubegate.wire.address import HostPort


@dataclass(frozen=True, slots=True)
class TunnelId:
    """A tunnel as its hello describes it."""

    name: str
    address: HostPort | None


@dataclass(frozen=True)
class Coverage:
    """Which addresses the agent's links cover at one moment."""

    linked: Mapping[TunnelId, Collection[HostPort]]
    """The tunnels with a link that takes streams, and the addresses that each calls its own."""
    last_reached: Mapping[HostPort, TunnelId]
    """Which tunnel last answered at each address."""

    def tunnel_at(self, address: HostPort) -> TunnelId | None:
        """The linked tunnel that owns this address, or else the one that it last led to."""
        owners = (tunnel for tunnel, own in self.linked.items() if address in own)
        reached = self.last_reached.get(address)
        return next(owners, reached if reached in self.linked else None)

    def should_dial(self, address: HostPort, members: Iterable[HostPort]) -> bool:
        """Whether dialling `address` could link us to one of `members` that we lack."""
        tunnel = self.tunnel_at(address)
        if tunnel is None:
            return True
        may_be_a_balancer = address not in self.linked[tunnel]
        return may_be_a_balancer and any(self.tunnel_at(member) is None for member in members)

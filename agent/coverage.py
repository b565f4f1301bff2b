"""Which addresses are worth dialling, given the tunnels already held. No I/O.

An address need not lead to the tunnel that it names: it may be a balancer before all of them, or
another name for one. So a tunnel says who it is, and the agent remembers where each address led.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from kubegate.wire.address import HostPort


@dataclass(frozen=True, slots=True)
class Identity:
    """A tunnel as its hello describes it."""

    name: str
    address: HostPort | None


@dataclass(frozen=True)
class Coverage:
    held: Mapping[Identity, Collection[HostPort]]
    """The tunnels with a link that takes streams, and the addresses that each calls its own."""
    led_to: Mapping[HostPort, Identity]
    """Who last answered at each address."""

    def holder(self, address: HostPort) -> Identity | None:
        """The held tunnel that this address stands for."""
        owners = (tunnel for tunnel, own in self.held.items() if address in own)
        reached = self.led_to.get(address)
        return next(owners, reached if reached in self.held else None)

    def wants(self, address: HostPort, members: Iterable[HostPort]) -> bool:
        holder = self.holder(address)
        if holder is None:
            return True
        may_be_a_balancer = address not in self.held[holder]
        return may_be_a_balancer and any(self.holder(member) is None for member in members)

"""One connection to the gate, from accept to close."""

import time

from gateway.gate.source import Source
from gateway.gate.verdict import Decision, Fault, Route, Verdict
from kubegate.link.connection import Link
from kubegate.wire.ends import Relay


class TurnedAwayError(Exception):
    """Ends a connection that has not been admitted. Whatever it had to be told has been sent."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.explanation)
        self.decision = decision


def turned_away(fault: Fault, explanation: str) -> TurnedAwayError:
    return TurnedAwayError(Decision(Verdict.REFUSED, fault, explanation))


class Visit:
    __slots__ = (
        "_bytes_in",
        "_bytes_out",
        "decision",
        "link",
        "node",
        "relays",
        "route",
        "sent_header",
        "source",
        "started",
    )

    decision: Decision
    """As it was let in. Set by the ledger."""

    def __init__(self, source: Source, route: Route = Route.NONE) -> None:
        self.source = source
        self.started = time.monotonic()
        self.route = route
        self.sent_header: bool | None = None
        """Whether its first bytes were a PROXY header. None until it has sent any."""
        self.link: Link | None = None
        self.node: str | None = None
        """The name in a link's verified certificate."""
        self.relays: set[Relay] = set()
        """Open ones: at most one, unless this is a link."""
        self._bytes_in = self._bytes_out = 0

    @property
    def bytes_in(self) -> int:
        return self._bytes_in + sum(relay.bytes_up for relay in self.relays)

    @property
    def bytes_out(self) -> int:
        return self._bytes_out + sum(relay.bytes_down for relay in self.relays)

    def end(self, cause: str) -> None:
        for relay in list(self.relays):
            relay.abort(cause)
        if self.link is not None:
            self.link.close(cause)

    def keep(self, relay: Relay) -> None:
        if not relay.closed:
            self.relays.add(relay)

    def settle(self, relay: Relay) -> None:
        """Take a closed relay's totals over."""
        self.relays.discard(relay)
        self._bytes_in += relay.bytes_up
        self._bytes_out += relay.bytes_down

"""Counting the connections that a daemon relays, and their bytes."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubegate.wire.ends import End, Relay, join


class RelaySet:
    """The open relays of one owner, and the bytes of all that it has ever had.

    Call `add` with what `join` returns, and `remove` from that join's `on_close`.
    """

    __slots__ = ("_closed_down", "_closed_up", "open")

    def __init__(self) -> None:
        self.open: set[Relay] = set()
        self._closed_up = self._closed_down = 0

    def __len__(self) -> int:
        return len(self.open)

    @property
    def bytes_up(self) -> int:
        """The bytes carried from clients to servers."""
        return self._closed_up + sum(relay.bytes_up for relay in self.open)

    @property
    def bytes_down(self) -> int:
        return self._closed_down + sum(relay.bytes_down for relay in self.open)

    def add(self, relay: Relay) -> None:
        if not relay.closed:  # Otherwise `on_close` has run already.
            self.open.add(relay)

    def remove(self, relay: Relay) -> None:
        """Forget a closed relay, and keep its byte counts."""
        self.open.discard(relay)
        self._closed_up += relay.bytes_up
        self._closed_down += relay.bytes_down

    def abort(self, cause: str) -> None:
        for relay in list(self.open):
            relay.abort(cause)


class Traffic(Collector):
    """Relays streams, and reports them as `PREFIX_streams` and `PREFIX_bytes_total`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._relays = RelaySet()

    def __len__(self) -> int:
        return len(self._relays)

    def carry(self, client: End, server: End) -> None:
        self._relays.add(join(client, server, self._relays.remove))

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(f"{self._prefix}_streams", "Connections being carried.", len(self))
        carried = CounterMetricFamily(
            f"{self._prefix}_bytes", "Bytes carried, open streams included.", labels=["direction"]
        )
        carried.add_metric(["to_target"], self._relays.bytes_up)
        carried.add_metric(["from_target"], self._relays.bytes_down)
        yield carried

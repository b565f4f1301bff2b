"""The connections that a daemon carries, counted for its metrics and awaited when it drains."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubegate.wire.ends import End, Relay, join


class Traffic(Collector):
    """Its metrics are named `PREFIX_streams` and `PREFIX_bytes_total`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._open: set[Relay] = set()
        self._finished_up = self._finished_down = 0

    def __len__(self) -> int:
        return len(self._open)

    def carry(self, client: End, server: End) -> None:
        relay = join(client, server, self._finished)
        if not relay.closed:
            self._open.add(relay)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(f"{self._prefix}_streams", "Connections being carried.", len(self))
        carried = CounterMetricFamily(
            f"{self._prefix}_bytes", "Bytes carried, open streams included.", labels=["direction"]
        )
        carried.add_metric(["to_target"], self._finished_up + sum(r.bytes_up for r in self._open))
        down = self._finished_down + sum(relay.bytes_down for relay in self._open)
        carried.add_metric(["from_target"], down)
        yield carried

    def _finished(self, relay: Relay) -> None:
        self._open.discard(relay)
        self._finished_up += relay.bytes_up
        self._finished_down += relay.bytes_down

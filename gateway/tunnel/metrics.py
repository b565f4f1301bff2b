"""The tunnel's metrics. No label names a node or a target, so their number is fixed."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

PREFIX = "kubegate_tunnel"


class Metrics:
    """The tunnel's Prometheus registry, and the metrics in it."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.dials = self._counter("dials", "Dials of the API server.", "mode", "route", "result")
        self.dial_seconds = Histogram(
            f"{PREFIX}_dial_duration_seconds",
            "Time that successful dials took, any wait for an agent included.",
            buckets=(0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 5, 10),
            registry=self.registry,
        )
        self.links_opened = self._counter("links_opened", "Links that agents completed.")
        self.links_refused = self._counter(
            "links_refused", "Connections to the agents' port that became no link.", "reason"
        )

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"{PREFIX}_{name}", meaning, registry=self.registry).set_function(read)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"{PREFIX}_{name}_total", meaning, labels, registry=self.registry)

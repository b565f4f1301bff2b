"""The proxy's metrics, read from its own counts at each scrape so that no client pays for them."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy.clients import FAILURES, ClientTable
from proxy.health import SERVING, SUSPECT, BackendState

_PREFIX = "kubegate_proxy_"
# Members are bounded, so their addresses make a bounded label.
_BACKEND = ["backend"]


class ProxyCollector(Collector):
    """Gives the `kubegate_proxy_` metrics."""

    def __init__(self, clients: ClientTable, changes: Mapping[BackendState, int]) -> None:
        self._clients, self._changes = clients, changes

    def collect(self) -> Iterator[Metric]:
        yield from self._backends()
        clients = self._clients
        yield GaugeMetricFamily(f"{_PREFIX}connections", "Open client connections.", len(clients))
        yield _counter(
            "clients",
            "Client connections, by how their start ended.",
            "outcome",
            {outcome: clients.outcomes[outcome] for outcome in ("served", *FAILURES)},
        )
        yield _counter(
            "retries",
            "Starts that a control plane failed, or that another one answered sooner.",
            "reason",
            {reason: clients.retries[reason] for reason in ("failed", "slow")},
        )
        yield _counter(
            "moved_clients",
            "Connections that the proxy closed, by the state of their control plane.",
            "state",
            {state: clients.moved[state] for state in BackendState if state in SUSPECT},
        )
        yield _counter(
            "state_changes",
            "Changes of a backend's state, by the new state.",
            "state",
            {state: self._changes[state] for state in BackendState},
        )
        yield _counter(
            "relayed_bytes",
            "Bytes relayed to (up) and from (down) the API servers.",
            "direction",
            {"up": clients.bytes_up, "down": clients.bytes_down},
        )

    def _backends(self) -> Iterator[Metric]:
        backends = [backend for backend in self._clients.backends if not backend.retired]
        direct = [backend for backend in backends if not backend.is_balancer]
        serving = sum(backend.health.state in SERVING for backend in direct)
        yield GaugeMetricFamily(f"{_PREFIX}control_planes", "Known control planes.", len(direct))
        yield GaugeMetricFamily(
            f"{_PREFIX}control_planes_serving", "Control planes that take clients.", serving
        )
        states = GaugeMetricFamily(
            f"{_PREFIX}backend_state", "1 for a backend's state.", labels=[*_BACKEND, "state"]
        )
        held = GaugeMetricFamily(
            f"{_PREFIX}backend_connections", "Clients on a backend.", labels=_BACKEND
        )
        slowness = GaugeMetricFamily(
            f"{_PREFIX}backend_probe_seconds", "A backend's slowest recent probe.", labels=_BACKEND
        )
        for backend in backends:
            label = f"balancer {backend.address}" if backend.is_balancer else str(backend.address)
            for state in BackendState:
                states.add_metric([label, state], backend.health.state is state)
            held.add_metric([label], backend.clients)
            slowness.add_metric([label], backend.health.round_trip)
        yield from (states, held, slowness)


def _counter(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, text, labels=[label])
    for value, count in values.items():
        family.add_metric([value], count)
    return family

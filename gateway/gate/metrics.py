"""The gate's metrics: the sum over its workers, gathered at each scrape."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.gate.ledger import Event
from gateway.gate.overview import Overview, expiring_tickets
from gateway.gate.readiness import Method
from gateway.gate.report import Report
from gateway.gate.verdict import Ground, Mode, Route, Verdict
from gateway.tickets.verify import Reason

_PREFIX = "kubegate_gate_"

# Shown from the start, so that a rate sees the first of each.
_USUAL_VERDICTS = (
    (Route.RELAY, Verdict.ADMITTED, Ground.INSIDE),
    (Route.LINK, Verdict.ADMITTED, Ground.INSIDE),
    (Route.DOOR, Verdict.ADMITTED, Ground.TICKET),
    *((Route.DOOR, Verdict.REFUSED, reason) for reason in Reason),
)
_EVENT_COUNTERS = (
    (Event.CUT, "cut_connections", "Open connections ended because their ticket or Node was gone."),
    (Event.DIAL_FAILED, "dial_failures", "Failed dials to the local API server."),
    (
        Event.EMPTY,
        "empty_connections",
        "Connections that ended without a byte, such as TCP checks.",
    ),
    (Event.EVICTED, "evictions", "Connections not yet admitted that had to make room for others."),
)


class GateCollector(Collector):
    def __init__(self, overview: Callable[[], Overview]) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        overview = self._overview()
        yield from _traffic(overview.report)
        yield from _tickets(overview)
        yield from _health(overview)


def _traffic(report: Report) -> Iterator[Metric]:
    events = report.totals.events
    verdicts: dict[tuple[str, ...], int] = dict.fromkeys(_USUAL_VERDICTS, 0)
    verdicts.update(report.totals.connections.items())
    labels = ("path", "verdict", "reason")
    yield _counters("connections", "Connections, by what the gate decided.", labels, verdicts)
    carried = {("in",): events[Event.BYTES_IN], ("out",): events[Event.BYTES_OUT]}
    yield _counters("bytes", "Bytes carried from and to clients.", ("direction",), carried)
    for event, name, words in _EVENT_COUNTERS:
        yield CounterMetricFamily(_PREFIX + name, words, events[event])
    routes = {route: report.open_by_route[route] for route in Route if route is not Route.NONE}
    yield _gauges("open_connections", "Admitted connections that are open.", "path", routes)
    yield _gauge("pending_connections", "Connections not yet admitted or refused.", report.pending)
    yield _gauge("links", "Open links from proxies.", report.open_by_route[Route.LINK])
    yield _gauge("link_streams", "Connections that those links carry.", report.streams)
    sources = len(report.totals.audit)
    yield _gauge("audited_sources", "Sources that enforce mode would have refused.", sources)


def _tickets(overview: Overview) -> Iterator[Metric]:
    yield _gauge("ticket_keys", "Trusted ticket keys.", overview.ticket_keys)
    expiring = len(expiring_tickets(overview.report, time.time()))
    yield _gauge("tickets_expiring", "Long-lived tickets in use that expire soon.", expiring)
    if tickets := overview.report.tickets:
        soonest = min(ticket.expires_at for ticket in tickets)
        words = "When the first of the tickets in use expires."
        yield _gauge("ticket_expiry_timestamp_seconds", words, soonest)


def _health(overview: Overview) -> Iterator[Metric]:
    yield _gauge("enforcing", "1 in enforce mode, 0 in audit.", overview.mode is Mode.ENFORCE)
    ready = overview.api_server_ready
    yield _gauge("api_server_ready", "Whether the local API server is ready.", ready)
    methods = {method: method is overview.method for method in Method}
    yield _gauges("probe_method", "1 for the way in which it is asked.", "method", methods)
    probes = {(result,): count for result, count in overview.probes.items()}
    yield _counters("probes", "Balancers' probes, by their answer.", ("result",), probes)
    yield _gauge("nodes", "Nodes that the gate knows.", overview.nodes)
    yield _gauge(
        "workers", "Processes that serve.", sum(bool(row["ok"]) for row in overview.workers)
    )
    words = "Worker processes that had to be replaced."
    yield CounterMetricFamily(_PREFIX + "worker_restarts", words, overview.worker_restarts)


def _gauge(name: str, words: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, words, value)


def _gauges(name: str, words: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, words, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family


def _counters(name: str, words: str, labels: Sequence[str], values: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, words, labels=labels)
    for keys, value in values.items():
        family.add_metric([str(key) for key in keys], value)
    return family

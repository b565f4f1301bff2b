"""The metrics that every daemon has, beside its own."""

import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from admin.report import DaemonView
from kubegate import __version__
from kubegate.runtime.status import CertificateInfo
from kubegate.runtime.threads import DISK, LOOKUPS


def with_common_metrics(daemon: DaemonView) -> CollectorRegistry:
    """A registry of the daemon's own metrics and the common ones."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(_Common(daemon))
    return registry


class _Common:
    def __init__(self, daemon: DaemonView) -> None:
        self._daemon = daemon

    def collect(self) -> Iterator[Metric]:
        yield self._build()
        yield from self._readiness()
        status = self._daemon.status()
        yield from self._certificates(status.certificates)
        yield from _processes({"main": os.getpid(), **status.workers})
        yield self._greenlets(status.greenlets)
        yield from self._stalls(status.dropped_log_lines)
        yield from self._daemon.registry.collect()

    def _gauge(self, name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"kubegate_{name}", meaning, labels=["daemon", *labels])

    def _build(self) -> Metric:
        build = self._gauge("build_info", "Always 1.", "version", "python")
        build.add_metric([self._daemon.name, __version__, platform.python_version()], 1)
        return build

    def _greenlets(self, count: int) -> Metric:
        greenlets = self._gauge("greenlets", "Running tasks and jobs, this scrape included.")
        greenlets.add_metric([self._daemon.name], count)
        return greenlets

    def _stalls(self, dropped_log_lines: int) -> Iterator[Metric]:
        dropped = CounterMetricFamily(
            "kubegate_log_lines_dropped",
            "Lines that standard error did not take.",
            labels=["daemon"],
        )
        dropped.add_metric([self._daemon.name], dropped_log_lines)
        stalled = self._gauge("stalled_calls", "Calls that have had no answer for 5 s.", "kind")
        for kind, threads in (("disk", DISK), ("lookup", LOOKUPS)):
            stalled.add_metric([self._daemon.name, kind], len(threads.stalled()))
        yield from (dropped, stalled)

    def _readiness(self) -> Iterator[Metric]:
        checks = self._daemon.checks()
        ready = self._gauge("ready", "1 while /readyz passes.")
        ready.add_metric([self._daemon.name], all(check.ok for check in checks))
        yield ready
        each = self._gauge("check_ok", "1 while this condition of readiness holds.", "check")
        for check in checks:
            each.add_metric([self._daemon.name, check.name], check.ok)
        yield each

    def _certificates(self, certificates: Sequence[CertificateInfo]) -> Iterator[Metric]:
        expiry = self._gauge(
            "certificate_expiry_timestamp_seconds",
            "When a certificate in use expires, in Unix time.",
            "certificate",
        )
        lifetime = self._gauge(
            "certificate_lifetime_seconds", "For how long it was issued.", "certificate"
        )
        for certificate in certificates:
            labels = [self._daemon.name, certificate.name]
            expiry.add_metric(labels, certificate.not_after)
            lifetime.add_metric(labels, certificate.not_after - certificate.not_before)
        yield from (expiry, lifetime)


def _processes(pids: Mapping[str, int]) -> Iterable[Metric]:
    """The process metrics, with a series for each process, since a sum would hide a full one."""
    families: dict[str, Metric] = {}
    for name, pid in pids.items():
        for family in ProcessCollector("kubegate", partial(int, pid), registry=None).collect():
            samples = [sample._replace(labels={"process": name}) for sample in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += samples
    return families.values()

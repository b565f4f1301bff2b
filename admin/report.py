"""The /status document: a daemon's checks and status under one verdict."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry

from admin import formatting
from admin.cures import cure_of_check, general_cure
from kubegate import __version__
from kubegate.runtime.durations import DAY
from kubegate.runtime.problem import Problem, Severity
from kubegate.runtime.status import CertificateInfo, Check, Status, process_warnings

# A kubelet renews its certificate by 90% of its life, however short that is. The alert rules in
# deploy/ have the same two figures.
CERTIFICATE_WARNING_DAYS = 14
CERTIFICATE_WARNING_SHARE = 0.08


@dataclass(frozen=True)
class DaemonView:
    """What the admin app reads from a daemon."""

    name: str
    registry: CollectorRegistry
    checks: Callable[[], Sequence[Check]]
    status: Callable[[], Status]
    started_at: float = field(default_factory=time.time)


def report(daemon: DaemonView, host: str, now: float) -> dict[str, Any]:
    """Build the /status document."""
    checks, status = daemon.checks(), daemon.status()
    expiring = certificate_warnings(status.certificates, now)
    warnings = list(dict.fromkeys([*status.warnings, *process_warnings(), *expiring]))
    ready = all(check.ok for check in checks)
    return {
        "daemon": daemon.name,
        "version": __version__,
        "host": host,
        "node": status.node,
        "started_at": daemon.started_at,
        "reported_at": now,
        "ready": ready,
        "verdict": "not ready" if not ready else "needs attention" if warnings else "ready",
        "checks": [vars(check) for check in checks],
        "warnings": warnings,
        "problems": problems(daemon.name, checks, warnings),
        "figures": status.figures,
        "tables": status.tables,
        "certificates": [vars(certificate) for certificate in status.certificates],
        "timeline": [vars(change) for change in status.timeline],
    }


def problems(daemon: str, checks: Sequence[Check], warnings: Sequence[str]) -> list[dict[str, str]]:
    """Every failing check and every warning, each with its cure, worst first."""
    found = [
        Problem(
            f"{check.name}: {check.detail or 'failed'}",
            cure_of_check(daemon, check.name),
            Severity.CRITICAL,
        )
        for check in checks
        if not check.ok
    ]
    found += [w if isinstance(w, Problem) else Problem(w, general_cure(daemon)) for w in warnings]
    found.sort(key=lambda problem: list(Severity).index(problem.severity))
    return [{"text": str(each), "cure": each.cure, "severity": each.severity} for each in found]


def expires_soon(not_before: float, not_after: float, now: float) -> bool:
    """Whether a certificate is close enough to its end for a warning."""
    last_share = (not_after - not_before) * CERTIFICATE_WARNING_SHARE
    return not_after - now < min(CERTIFICATE_WARNING_DAYS * DAY, last_share)


def certificate_warnings(certificates: Sequence[CertificateInfo], now: float) -> list[str]:
    return [
        Problem(
            f"The {certificate.name} certificate ({certificate.subject}) "
            f"{'expires' if certificate.not_after > now else 'expired'} "
            f"{formatting.relative(certificate.not_after, now)}.",
            "`kubegate doctor` on that host says how to renew it. No restart is needed.",
        )
        for certificate in certificates
        if expires_soon(certificate.not_before, certificate.not_after, now)
    ]


def readiness_text(checks: Sequence[Check]) -> str:
    """The checks in the form of kube-apiserver's /readyz?verbose."""
    lines = [
        f"[+]{check.name} ok"
        if check.ok
        else f"[-]{check.name} failed: {formatting.escaped(check.detail) or 'no reason given'}"
        for check in checks
    ]
    outcome = "passed" if all(check.ok for check in checks) else "failed"
    return "\n".join([*lines, f"readyz check {outcome}", ""])

"""The /status document: a daemon's checks and status under one verdict."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry

from admin import words
from kubegate import __version__
from kubegate.runtime.status import Certificate, Check, Status, process_warnings

# A kubelet renews its certificate by 90% of its life, however short that is. The alert rules in
# deploy/ have the same two figures.
CERTIFICATE_WARNING_DAYS = 14
CERTIFICATE_WARNING_SHARE = 0.08


@dataclass(frozen=True)
class Source:
    """All that the admin app knows of a daemon."""

    name: str
    registry: CollectorRegistry
    checks: Callable[[], Sequence[Check]]
    status: Callable[[], Status]
    started_at: float = field(default_factory=time.time)


def report(source: Source, host: str, now: float) -> dict[str, Any]:
    checks, status = source.checks(), source.status()
    expiring = certificate_warnings(status.certificates, now)
    warnings = list(dict.fromkeys([*status.warnings, *process_warnings(), *expiring]))
    ready = all(check.ok for check in checks)
    return {
        "daemon": source.name,
        "version": __version__,
        "host": host,
        "started_at": source.started_at,
        "reported_at": now,
        "ready": ready,
        "verdict": "not ready" if not ready else "needs attention" if warnings else "ready",
        "checks": [vars(check) for check in checks],
        "warnings": warnings,
        "figures": status.figures,
        "tables": status.tables,
        "certificates": [vars(certificate) for certificate in status.certificates],
        "timeline": [vars(change) for change in status.timeline],
    }


def expires_soon(not_before: float, not_after: float, now: float) -> bool:
    last_share = (not_after - not_before) * CERTIFICATE_WARNING_SHARE
    return not_after - now < min(CERTIFICATE_WARNING_DAYS * words.DAY, last_share)


def certificate_warnings(certificates: Sequence[Certificate], now: float) -> list[str]:
    return [
        f"The {certificate.name} certificate ({certificate.subject}) "
        f"{'expires' if certificate.not_after > now else 'expired'} "
        f"{words.relative(certificate.not_after, now)}."
        for certificate in certificates
        if expires_soon(certificate.not_before, certificate.not_after, now)
    ]


def readiness_text(checks: Sequence[Check]) -> str:
    """The checks in the form of kube-apiserver's /readyz?verbose."""
    lines = [
        f"[+]{check.name} ok"
        if check.ok
        else f"[-]{check.name} failed: {words.escaped(check.detail) or 'no reason given'}"
        for check in checks
    ]
    outcome = "passed" if all(check.ok for check in checks) else "failed"
    return "\n".join([*lines, f"readyz check {outcome}", ""])

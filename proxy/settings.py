"""What the operator can tell the proxy."""

from dataclasses import dataclass
from pathlib import Path

from kubegate.wire.address import HostPort


@dataclass(frozen=True, kw_only=True)
class Settings:
    kubeconfig: Path
    state_dir: Path
    listen: HostPort
    servers: tuple[HostPort, ...]
    balancer: HostPort | None
    ca_file: Path | None
    ticket_file: Path | None
    probe_interval: float
    silence_timeout: float
    probation: float
    move_within: float
    drain_timeout: float

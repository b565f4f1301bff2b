"""The proxy's settings."""

from dataclasses import dataclass
from pathlib import Path

from kubegate.wire.address import HostPort


@dataclass(frozen=True, kw_only=True)
class ProxySettings:
    """One field for each flag of `kubegate proxy`, whose help describes it."""

    kubeconfig: Path
    state_dir: Path
    listen: HostPort
    servers: tuple[HostPort, ...]
    balancer: HostPort | None
    ca_file: Path | None
    ticket_file: Path | None
    ticket_client_key: Path | None = None
    probe_interval: float
    silence_timeout: float
    probation: float
    move_within: float
    drain_timeout: float
    proxy_url: str | None = None
    """A web or SOCKS5 proxy to dial through. It has no flag, and only `kubegate run` sets it."""
    plain_relay: bool = True

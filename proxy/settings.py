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
    plain_relay: bool = True

    @property
    def proxy_url(self) -> str | None:
        """A web or SOCKS5 proxy to dial through. A node has none."""
        return None


@dataclass(frozen=True, kw_only=True)
class ForwarderSettings(ProxySettings):
    """Those of the proxy inside `kubegate run`, which may have to dial through another."""

    proxy_url: str | None = None

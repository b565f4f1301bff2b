"""The flags of `kubegate agent`."""

from dataclasses import dataclass, field
from pathlib import Path

from agent.guard import DialRules
from kubegate.wire.address import HostPort


@dataclass(frozen=True, kw_only=True)
class Settings:
    kubeconfig: Path | None
    state_dir: Path
    servers: tuple[HostPort, ...]
    tunnel_port: int
    rules: DialRules
    dial_timeout: float
    silence_timeout: float
    drain_timeout: float
    token_file: Path | None = None
    ca_file: Path | None = None
    relay: bool = False
    in_cluster: bool = False
    server_name: str | None = None
    http_proxy: str | None = field(default=None, repr=False)

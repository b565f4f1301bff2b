"""The flags of `kubegate agent`."""

from dataclasses import dataclass
from pathlib import Path

from agent.guard import DialRules
from kubegate.wire.address import HostPort


@dataclass(frozen=True, kw_only=True)
class Settings:
    kubeconfig: Path
    state_dir: Path
    servers: tuple[HostPort, ...]
    tunnel_port: int
    rules: DialRules
    dial_timeout: float
    silence_timeout: float
    drain_timeout: float

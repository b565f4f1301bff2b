"""The flags of `kubegate tunnel`."""

from dataclasses import dataclass
from pathlib import Path

from kubegate.cluster.topology import Bounds
from kubegate.wire.address import HostPort


@dataclass(frozen=True, kw_only=True)
class Settings:
    address: HostPort
    """Where agents are told to find this tunnel."""
    also_announce: tuple[HostPort, ...]
    socket: Path
    kubeconfig: Path
    cert: Path
    key: Path
    state_dir: Path
    api_server: HostPort
    bounds: Bounds
    accept_relays: bool
    agent_wait: float
    silence_timeout: float
    drain_timeout: float

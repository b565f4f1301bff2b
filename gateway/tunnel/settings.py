"""The flags of `kubegate tunnel`."""

from dataclasses import dataclass
from pathlib import Path

from gateway.tunnel.token_rules import Account
from kubegate.cluster.topology import Bounds
from kubegate.wire.address import HostPort


@dataclass(frozen=True, kw_only=True)
class TcpEgress:
    """The egress selector's `tcp` transport. Without a `ca`, the cluster's signs the clients."""

    listen: HostPort
    clients: frozenset[str]
    ca: Path | None
    cert: Path
    key: Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    address: HostPort
    """Where agents are told to find this tunnel."""
    also_announce: tuple[HostPort, ...]
    socket: Path | None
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
    tcp_egress: TcpEgress | None = None
    cluster_domain: str = "cluster.local"
    agent_service_account: Account | None = None
    agent_audience: str = "kubegate"
    lease_namespace: str | None = None
    await_agents: float = 0.0

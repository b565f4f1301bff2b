"""The gate's settings, and the checks for combinations that would lock the cluster out."""

from dataclasses import dataclass, field
from enum import StrEnum
from ipaddress import IPv6Address
from pathlib import Path

from gateway.gate.balancer import Balancers, ProxyProtocol
from kubegate.cluster.topology import Bounds
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort, IPAddress, IPNetwork

MAX_FLOATING_IPS = 64  # Each has two sockets, and one message hands at most 253 to a successor.


class Mode(StrEnum):
    """What the gate does with a connection that its rules refuse."""

    ENFORCE = "enforce"
    AUDIT = "audit"  # Let it in, and list its source.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `kubegate gate`, parsed."""

    node_ips: tuple[IPAddress, ...]
    bind: tuple[IPAddress, ...] = ()
    floating_ips: tuple[IPAddress, ...] = ()
    port: int = 6443
    probe_port: int = 9443
    api_server: HostPort

    kubeconfig: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    ca_file: Path | None = None
    state_dir: Path

    mode: Mode = Mode.ENFORCE
    balancers: Balancers = field(default_factory=Balancers)
    inside: tuple[IPNetwork, ...] = ()
    source_cidrs: tuple[IPNetwork, ...] = ()
    bounds: Bounds = field(default_factory=Bounds)
    ticket_keys: tuple[Path, ...] = ()
    cluster_name: str = "kubernetes"
    preserve_client_ip: bool = False

    workers: int = 1
    shutdown_delay: float = 0.0
    drain_timeout: float = 0.0
    handover_timeout: float = 0.0
    log_format: str = "text"
    log_level: str = "info"

    @property
    def addresses(self) -> list[HostPort]:
        """Where the gate must listen for clients."""
        return self._on_port(self.port)

    @property
    def probe_addresses(self) -> list[HostPort]:
        """Where the gate must listen for health probes."""
        return self._on_port(self.probe_port)

    @property
    def floating_addresses(self) -> list[HostPort]:
        """The floating addresses on both ports, except those that the others already cover."""
        bound = self.bind or self.node_ips
        return [
            HostPort(str(ip), port)
            for ip in dict.fromkeys(self.floating_ips)
            if not any(_covers(other, ip) for other in bound)
            for port in (self.port, self.probe_port)
        ]

    def _on_port(self, port: int) -> list[HostPort]:
        return [HostPort(str(ip), port) for ip in dict.fromkeys(self.bind or self.node_ips)]


def check(settings: Settings, *, balancer_named: bool, cluster_bypasses_balancer: bool) -> None:
    """Raise SettingError for settings that cannot work, or that would shut the cluster out."""
    _check_addresses(settings)
    if settings.preserve_client_ip:
        check_loopback(settings.api_server)
    balancers = settings.balancers
    if balancers.proxy_protocol is not ProxyProtocol.OFF and not balancers.networks:
        raise SettingError(
            f"--proxy-protocol {balancers.proxy_protocol} needs --load-balancer to name the "
            "addresses that may send a PROXY header"
        )
    if settings.mode is Mode.AUDIT:
        return
    if not balancer_named:
        raise SettingError(
            "--mode enforce needs --load-balancer: the addresses from which the balancer "
            "connects, or `none`"
        )
    for ip in settings.node_ips:
        if ip in balancers:
            raise SettingError(
                f"--load-balancer covers --node-ip {ip}, so this control plane would count as "
                "outside; name the balancer's own addresses only"
            )
    sees_sources = not balancers.networks or balancers.proxy_protocol is ProxyProtocol.REQUIRED
    if not sees_sources and not cluster_bypasses_balancer:
        raise SettingError(
            f"--mode enforce with --proxy-protocol {balancers.proxy_protocol} would refuse the "
            "cluster's own connections through the balancer; use --proxy-protocol required, or "
            "--cluster-bypasses-balancer if it makes none"
        )


def check_loopback(api_server: HostPort) -> None:
    """Raise SettingError unless clients' addresses can be preserved up to this API server."""
    if api_server.ip is None or not api_server.ip.is_loopback:
        raise SettingError(
            f"clients' addresses can be preserved only up to a loopback address, and --api-server "
            f"is {api_server}"
        )


def warnings(settings: Settings) -> list[str]:
    """List what is wrong with settings that `check` lets pass."""
    required = settings.balancers.proxy_protocol is ProxyProtocol.REQUIRED
    effect = (
        "are turned away for lack of a PROXY header"
        if required
        else "count as outside, and --proxy-protocol required would cut them off"
    )
    return [
        f"--load-balancer covers --node-ip {ip}, so the connections of this control plane's own "
        f"kubelet and scheduler {effect}; have the balancer connect from an address of its own, "
        "and name only that"
        for ip in settings.node_ips
        if ip in settings.balancers
    ]


def _check_addresses(settings: Settings) -> None:
    if len(settings.floating_ips) > MAX_FLOATING_IPS:
        raise SettingError(f"--floating-ip may be given at most {MAX_FLOATING_IPS} times")
    for ip in settings.floating_ips:
        if ip.is_unspecified or ip.is_multicast:
            raise SettingError(f"--floating-ip {ip} is no host's address")
    for ip in settings.node_ips:
        if ip.is_unspecified:
            raise SettingError(f"--node-ip {ip} is no host's address; listen on it with --bind")
    if settings.port == settings.probe_port:
        raise SettingError(f"--port and --probe-port are both {settings.port}")
    for address in (*settings.addresses, *settings.floating_addresses):
        if _reaches(settings.api_server, address):
            raise SettingError(
                f"--api-server {settings.api_server} is the gate's own address; bind the API "
                "server to 127.0.0.1 and the gate to the node's address"
            )


def _reaches(target: HostPort, listening: HostPort) -> bool:
    """Whether a dial to `target` would arrive at a socket that listens there."""
    ip, bound = target.ip, listening.ip
    if target.port != listening.port or ip is None or bound is None:
        return False
    return ip == bound or (ip.is_loopback and _covers(bound, ip))


def _covers(bound: IPAddress, ip: IPAddress) -> bool:
    """Whether a socket bound to one address takes connections to the other."""
    takes_its_family = isinstance(bound, IPv6Address) or ip.version == bound.version
    return ip == bound or (bound.is_unspecified and takes_its_family)

"""The flags that describe a table: their definitions, defaults and checks."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from cli import options
from gateway.lockdown import peers, ruleset
from gateway.lockdown.plan import (
    CNI_PORTS,
    AllowRule,
    DefaultDeny,
    Group,
    LockdownSettings,
    NodeRole,
    Peers,
    PortRange,
)
from kubegate.cluster import identity
from kubegate.cluster.api import Api
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.cluster.topology import PRIVATE_RANGES, Bounds
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import IPNetwork

_API_SERVER_CERTIFICATE = "/etc/kubernetes/pki/apiserver.crt"
_DEFAULTS = LockdownSettings(NodeRole.CONTROL_PLANE)


def _parse_allow_rule(text: str) -> AllowRule:
    port, at, source = text.partition("@")
    if not at:
        return AllowRule(PortRange.parse(port), None)
    if source in list(Group):
        return AllowRule(PortRange.parse(port), Group(source))
    try:
        network = options.parse_cidr(source)
    except ValueError as error:
        raise ValueError(f"{error}; the named sources are {', '.join(Group)}") from None
    return AllowRule(PortRange.parse(port), network)


def _port(flag: str, default: int, owner: str) -> Callable[[Any], Any]:
    return click.option(flag, type=options.PORT, default=default, help=f"{owner} port.")


plan_options = options.together(
    click.option(
        "--role",
        type=click.Choice([role.value for role in NodeRole]),
        show_default=f"control-plane if {_API_SERVER_CERTIFICATE} exists",
        help="What this host is.",
    ),
    click.option(
        "--kubeconfig",
        type=options.FILE,
        show_default=f"{options.CONTROL_PLANE_KUBECONFIG}, or on a worker the kubelet's",
        help="The cluster's CA and this command's credentials.",
    ),
    click.option(
        "--load-balancer",
        "balancers",
        type=options.BALANCER,
        multiple=True,
        help="The balancer's own addresses, or `none`. A control plane needs it. Repeatable.",
    ),
    options.cidrs(
        "--health-check-source",
        "health_check_sources",
        "Where the balancer's health checks come from, if not from --load-balancer.",
    ),
    click.option(
        "--floating-ip",
        "floating_ips",
        type=options.IP,
        multiple=True,
        help="An address of the endpoint that moves between the control planes. Repeatable.",
    ),
    options.cidrs("--link-source", "link_sources", "Open the gate and tunnel to nodes behind NAT."),
    options.cidrs("--inside", "inside", "Count this range as inside, as at the gate."),
    options.cidrs("--pod-cidr", "pod_cidrs", "The cluster's pod range, as at the gate."),
    options.cidrs("--node-cidr", "node_cidrs", "Believe Nodes' addresses only within this range."),
    options.cidrs("--node-range", "node_ranges", "Count this whole range as nodes."),
    options.cidrs(
        "--control-plane-range", "control_plane_ranges", "Count this range as control planes."
    ),
    click.option(
        "--allow",
        "allowed",
        type=options.Parsed("port[/udp][@source]", _parse_allow_rule),
        multiple=True,
        help="Open a port, or an IP protocol such as vrrp or 112/ip, to anyone, a range, or one of"
        f" {', '.join(Group)}. Repeatable.",
    ),
    click.option("--default-deny", is_flag=True, help="Close every other port of the host too."),
    click.option(
        "--ssh-port",
        "ssh_ports",
        type=options.PORT,
        multiple=True,
        default=[22],
        help="With --default-deny, where SSH listens. Repeatable.",
    ),
    options.cidrs("--ssh-source", "ssh_sources", "With --default-deny, take SSH only from here."),
    click.option(
        "--cni",
        "cnis",
        type=click.Choice(list(CNI_PORTS)),
        multiple=True,
        default=[name for name, ports in CNI_PORTS.items() if ports],
        help="With --default-deny, whose ports to open between nodes. Repeatable.",
    ),
    _port("--gate-port", _DEFAULTS.gate_port, "The gate's, or a bare API server's,"),
    _port("--probe-port", _DEFAULTS.probe_port, "The balancer's health check"),
    _port("--tunnel-port", _DEFAULTS.tunnel_port, "The tunnel's"),
    _port("--kubelet-port", _DEFAULTS.kubelet_port, "The kubelet's"),
    click.option(
        "--etcd-port",
        "etcd_ports",
        type=options.PORT,
        multiple=True,
        default=_DEFAULTS.etcd_ports,
        help="etcd's ports. Repeatable.",
    ),
)


@dataclass(frozen=True)
class LockdownRequest:
    """The parsed flags: what to open, and the API server that knows the cluster's machines."""

    settings: LockdownSettings
    bounds: Bounds
    api: Api
    node_name: str | None
    """Set when the credential is a kubelet's, which may not list the other Nodes."""

    def script(self) -> str:
        """The nftables script for the cluster as it is now."""
        if self.node_name:
            bounds = peers.with_pod_subnet(self.api, self.bounds)
            found = peers.read_as_node(self.api, bounds, self.node_name)
        else:
            found = peers.read_cluster(self.api, self.bounds)
        return ruleset.render(self.settings, found, time.time())

    def view(self, saved: Peers | None) -> peers.ClusterView | peers.NodeView:
        """What follows the cluster for `watch`, starting from the saved peers."""
        if self.node_name:
            return peers.NodeView(self.api, self.bounds, saved, self.node_name)
        return peers.ClusterView(self.api, self.bounds, saved)


def _settings(
    role: NodeRole,
    balancers: tuple[tuple[IPNetwork, ...], ...],
    default_deny: bool,
    ssh_ports: tuple[int, ...],
    ssh_sources: tuple[IPNetwork, ...],
    cnis: tuple[str, ...],
    **plain: Any,
) -> LockdownSettings:
    ranges = options.balancer_ranges(balancers)
    if role is NodeRole.CONTROL_PLANE and not balancers:
        raise SettingError(
            "a control plane needs --load-balancer, or its balancer would be shut out; give the"
            " balancer's addresses, or `none`"
        )
    if ssh_sources and not default_deny:
        raise SettingError("--ssh-source limits nothing without --default-deny")
    host = DefaultDeny(ssh_ports, ssh_sources, cnis) if default_deny else None
    settings = LockdownSettings(role, ranges, default_deny=host, **plain)
    ports = [settings.gate_port, settings.probe_port, settings.tunnel_port, settings.kubelet_port]
    ports += settings.etcd_ports
    if repeated := [port for port in ports if ports.count(port) > 1]:
        raise SettingError(f"port {repeated[0]} is given to two of the --*-port flags")
    return settings


def _for_control_plane(settings: LockdownSettings) -> LockdownSettings:
    """Add what this host's other files say of the cluster's endpoint."""
    try:
        endpoint = Kubeconfig.load(Path(options.ADMIN_KUBECONFIG)).address
    except SettingError:
        endpoint = None
    return replace(settings, endpoint=endpoint)


def _for_kubelet_credential(settings: LockdownSettings, bounds: Bounds) -> LockdownSettings:
    """Make up for a credential that cannot list Nodes, or refuse where a guess is not safe."""
    if settings.role is NodeRole.CONTROL_PLANE:
        raise SettingError(
            "a kubelet's credential cannot list Nodes, which a control plane must; give"
            f" --kubeconfig {options.CONTROL_PLANE_KUBECONFIG}"
        )
    if settings.node_ranges:
        return settings
    cure = "give --node-range, or a --kubeconfig that can"
    if settings.default_deny and any(CNI_PORTS[cni] for cni in settings.default_deny.cnis):
        raise SettingError(
            "a kubelet's credential cannot list Nodes, so --default-deny would cut the CNI off"
            f" from the other workers; {cure}"
        )
    if not bounds.node_cidrs:
        click.echo(
            "kubegate: warning: a kubelet's credential cannot list Nodes, so every private address"
            f" may reach this kubelet, and no other worker with a public one; {cure}",
            err=True,
        )
    return replace(settings, assumed_nodes=bounds.node_cidrs or PRIVATE_RANGES)


def request_from_flags(
    role: str | None,
    kubeconfig: Path | None,
    pod_cidrs: tuple[IPNetwork, ...],
    node_cidrs: tuple[IPNetwork, ...],
    **rest: Any,
) -> LockdownRequest:
    """Check the flags against each other and against the credential. Raises SettingError."""
    seen = NodeRole.CONTROL_PLANE if os.path.exists(_API_SERVER_CERTIFICATE) else NodeRole.WORKER
    settings = _settings(NodeRole(role or seen), **rest)
    usual = {
        NodeRole.CONTROL_PLANE: options.CONTROL_PLANE_KUBECONFIG,
        NodeRole.WORKER: options.KUBELET_KUBECONFIG,
    }
    api = Api.from_kubeconfig(kubeconfig or Path(usual[settings.role]))
    node_name = identity.node_name(api.credentials.certificate())
    bounds = Bounds(pod_cidrs, node_cidrs)
    if node_name:
        settings = _for_kubelet_credential(settings, bounds)
    elif settings.role is NodeRole.CONTROL_PLANE:
        settings = _for_control_plane(settings)
    return LockdownRequest(settings, bounds, api, node_name)

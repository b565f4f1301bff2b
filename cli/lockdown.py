"""`kubegate lockdown`: close this host's Kubernetes ports with nftables."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from cli import options
from gateway.lockdown import nft, peers, ruleset
from gateway.lockdown.keeper import Keeper
from gateway.lockdown.nft import Control, FirewallError
from gateway.lockdown.plan import CNI_PORTS, Group, HostPolicy, Opening, Peers, Port, Role, Settings
from gateway.tickets.fields import show_duration
from gateway.tickets.policy import PolicyError
from kubegate.cluster import identity
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.topology import Bounds
from kubegate.runtime import daemon
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import IPNetwork

_API_SERVER_CERTIFICATE = "/etc/kubernetes/pki/apiserver.crt"
_DEFAULTS = Settings(Role.CONTROL_PLANE)


def _parse_opening(text: str) -> Opening:
    port, at, source = text.partition("@")
    if not at:
        return Opening(Port.parse(port), None)
    if source in list(Group):
        return Opening(Port.parse(port), Group(source))
    try:
        network = options.parse_cidr(source)
    except ValueError as error:
        raise ValueError(f"{error}; the named sources are {', '.join(Group)}") from None
    return Opening(Port.parse(port), network)


def _port(flag: str, default: int, owner: str) -> Callable[[Any], Any]:
    return click.option(flag, type=options.PORT, default=default, help=f"{owner} port.")


_plan_options = options.together(
    click.option(
        "--role",
        type=click.Choice([role.value for role in Role]),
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
        type=options.Parsed("port[/udp][@source]", _parse_opening),
        multiple=True,
        help=f"Open a port to anyone, a range, or one of {', '.join(Group)}. Repeatable.",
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
class Order:
    """The flags, checked against each other."""

    settings: Settings
    bounds: Bounds
    api: Api
    node_name: str | None
    """Set when the credential is a kubelet's, which may not list the other Nodes."""

    def script(self) -> str:
        if self.node_name:
            found = peers.read_as_node(self.api, self.bounds, self.node_name)
        else:
            found = peers.read_cluster(self.api, self.bounds)
        return ruleset.render(self.settings, found, time.time())

    def view(self, saved: Peers | None) -> peers.ClusterView | peers.NodeView:
        if self.node_name:
            return peers.NodeView(self.api, self.bounds, saved, self.node_name)
        return peers.ClusterView(self.api, self.bounds, saved)


def _settings(
    role: Role,
    balancers: tuple[tuple[IPNetwork, ...], ...],
    default_deny: bool,
    ssh_ports: tuple[int, ...],
    ssh_sources: tuple[IPNetwork, ...],
    cnis: tuple[str, ...],
    **plain: Any,
) -> Settings:
    ranges = options.balancer_ranges(balancers)
    if role is Role.CONTROL_PLANE and not balancers:
        raise SettingError(
            "a control plane needs --load-balancer, or its balancer would be shut out; give the"
            " balancer's addresses, or `none`"
        )
    if ssh_sources and not default_deny:
        raise SettingError("--ssh-source limits nothing without --default-deny")
    host = HostPolicy(ssh_ports, ssh_sources, cnis) if default_deny else None
    settings = Settings(role, ranges, default_deny=host, **plain)
    ports = [settings.gate_port, settings.probe_port, settings.tunnel_port, settings.kubelet_port]
    ports += settings.etcd_ports
    if repeated := [port for port in ports if ports.count(port) > 1]:
        raise SettingError(f"port {repeated[0]} is given to two of the --*-port flags")
    return settings


def _check_node_view(settings: Settings) -> None:
    if settings.role is Role.CONTROL_PLANE:
        raise SettingError(
            "a kubelet's credential cannot list Nodes, which a control plane must; give"
            f" --kubeconfig {options.CONTROL_PLANE_KUBECONFIG}"
        )
    if settings.node_ranges:
        return
    cure = "give --node-range, or a --kubeconfig that can"
    if settings.default_deny and any(CNI_PORTS[cni] for cni in settings.default_deny.cnis):
        raise SettingError(
            "a kubelet's credential cannot list Nodes, so --default-deny would cut the CNI off"
            f" from the other workers; {cure}"
        )
    click.echo(
        "kubegate: warning: a kubelet's credential cannot list Nodes, so the other workers will"
        f" not reach this kubelet; if they must, {cure}",
        err=True,
    )


def _order(
    role: str | None,
    kubeconfig: Path | None,
    pod_cidrs: tuple[IPNetwork, ...],
    node_cidrs: tuple[IPNetwork, ...],
    **rest: Any,
) -> Order:
    seen = Role.CONTROL_PLANE if os.path.exists(_API_SERVER_CERTIFICATE) else Role.WORKER
    settings = _settings(Role(role or seen), **rest)
    usual = {
        Role.CONTROL_PLANE: options.CONTROL_PLANE_KUBECONFIG,
        Role.WORKER: options.KUBELET_KUBECONFIG,
    }
    api = Api.from_kubeconfig(kubeconfig or Path(usual[settings.role]))
    node_name = identity.node_name(api.credentials.certificate())
    if node_name:
        _check_node_view(settings)
    return Order(settings, Bounds(pod_cidrs, node_cidrs), api, node_name)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except FirewallError as error:
        raise click.ClickException(str(error)) from None
    except (ApiError, PolicyError) as error:
        raise click.ClickException(f"nothing was changed, because {error}") from None


def _refuse_during_trial(control: Control) -> None:
    if control.on_trial():
        raise FirewallError(
            "the last change is still on trial; run `kubegate lockdown confirm`, or wait until it"
            " has been undone"
        )


@click.group("lockdown")
def command() -> None:
    """Close this host's Kubernetes ports with an nftables table of its own.

    The gate's port stays open to the balancer and the inside, its health check to the balancer,
    the tunnel to nodes, etcd to control planes, and the kubelet to the inside. Everyone else's
    packets to these ports are dropped.

    \b
    Examples:
      kubegate lockdown print --load-balancer 192.0.2.2
      kubegate lockdown apply --load-balancer 192.0.2.2 --confirm-within 2m
      kubegate lockdown watch --load-balancer 192.0.2.2
    """


@command.command("print")
@_plan_options
def print_table(**flags: Any) -> None:
    """Print the table as `apply` would load it now. Needs no root, and changes nothing.

    \b
    Examples:
      kubegate lockdown print --load-balancer 192.0.2.2 --default-deny --cni cilium
    """
    with _reported():
        click.echo(_order(**flags).script(), nl=False)


@command.command()
@_plan_options
@click.option(
    "--confirm-within",
    type=options.DURATION,
    help="Undo the change after this long, unless `kubegate lockdown confirm` is run.",
)
@options.state_dir
def apply(confirm_within: float | None, state_dir: Path, **flags: Any) -> None:
    """Load the table once, for the cluster as it is now. `watch` keeps it current.

    \b
    Examples:
      kubegate lockdown apply --load-balancer 192.0.2.2
      kubegate lockdown apply --load-balancer 192.0.2.2 --default-deny \\
          --ssh-source 198.51.100.0/24 --allow 9100@inside --confirm-within 2m
    """
    order, control = _order(**flags), Control(state_dir)
    with _reported(), control.exclusively():
        _refuse_during_trial(control)
        if confirm_within:
            control.load_on_trial(order.script(), confirm_within)
        else:
            nft.load(order.script())
    click.echo(f"Applied table {ruleset.TABLE} for a {order.settings.role} node.")
    if confirm_within:
        click.echo(
            f"It is undone in {show_duration(confirm_within)} unless you open a new connection to"
            " this host and run `kubegate lockdown confirm`."
        )


@command.command()
@options.state_dir
def confirm(state_dir: Path) -> None:
    """Keep the change that `apply --confirm-within` made.

    \b
    Examples:
      ssh cp1 kubegate lockdown confirm
    """
    with _reported():
        if not Control(state_dir).end_trial():
            raise FirewallError("no change is on trial; if there was one, it has been undone")
    click.echo("Confirmed; the table stays.")


@command.command()
@_plan_options
@options.state_dir
def watch(state_dir: Path, **flags: Any) -> int:
    """Load the table and keep it current, as a service. Stopping it leaves the table in place.

    \b
    Examples:
      kubegate lockdown watch --load-balancer 192.0.2.2 --pod-cidr 10.244.0.0/16
    """
    order, control = _order(**flags), Control(state_dir)
    with _reported(), control.exclusively():
        _refuse_during_trial(control)
        nft.exists()  # Without nft or the right to use it, fail now.
        return daemon.run(Keeper(order.settings, state_dir, order.view))


@command.command()
@options.state_dir
def remove(state_dir: Path) -> None:
    """Remove the table, and no other. Needs no cluster.

    \b
    Examples:
      kubegate lockdown remove
    """
    control = Control(state_dir)
    with _reported(), control.exclusively():
        existed = nft.exists()
        control.end_trial()
        nft.load(ruleset.REMOVAL)
    click.echo(f"Removed table {ruleset.TABLE}." if existed else "There was no table to remove.")

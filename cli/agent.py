"""`kubegate agent`."""

from typing import Any

import click

from cli import options
from cli.config import RenamedOption
from kubegate.wire.address import HostPort, IPAddress, IPNetwork


@click.command("agent")
@options.kubeconfig(options.KUBELET_KUBECONFIG)
@options.state_dir
@click.option(
    "--server",
    "servers",
    type=options.host_port(8180),
    multiple=True,
    help="A tunnel, or a balancer before all of them, besides those that it learns. Repeatable.",
)
@click.option(
    "--tunnel-port",
    type=options.PORT,
    default=8180,
    help="The tunnels' port, for control planes that it learns from the API server.",
)
@click.option(
    "--node-ip",
    type=options.IP,
    help="Where to dial this node when the tunnel asks for none of the host's own addresses."
    " Default: where the link comes from.",
)
@click.option(
    "--kubelet",
    type=options.host_port(10250),
    help="Where the kubelet listens, if not on the node's address, such as 127.0.0.1.",
)
@click.option(
    "--node-port",
    "node_ports",
    type=options.PORT,
    multiple=True,
    help="A port of the node that may be dialled though no hostNetwork pod declares it."
    " Repeatable.",
)
@options.cidrs("--pod-cidr", "pod_cidrs", "Dial pods only in this range.")
@options.cidrs("--service-cidr", "service_cidrs", "Dial Services only in this range.")
@options.cidrs("--node-cidr", "node_cidrs", "As a relay, dial nodes only in this range.")
@click.option(
    "--dial-timeout",
    type=options.DURATION,
    default="5s",
    help="How long a target may take to accept a connection.",
)
@click.option(
    "--silence-timeout",
    cls=RenamedOption,
    formerly="--silence",
    type=options.DURATION,
    default="10s",
    help="Give up a silent tunnel's link within this time.",
)
@click.option(
    "--drain-timeout",
    cls=RenamedOption,
    formerly="--grace",
    type=options.DURATION_OR_ZERO,
    default="10s",
    help="How long open streams may go on after SIGTERM.",
)
@options.admin("agent")
def command(
    *,
    node_ip: IPAddress | None,
    kubelet: HostPort | None,
    node_ports: tuple[int, ...],
    pod_cidrs: tuple[IPNetwork, ...],
    service_cidrs: tuple[IPNetwork, ...],
    node_cidrs: tuple[IPNetwork, ...],
    admin: tuple[HostPort, ...],
    **rest: Any,
) -> None:
    """Hold this node's end of the tunnel.

    It runs on every node, dials the tunnel of every control plane with the kubelet's certificate,
    and connects their streams to the kubelet, to pods and to Services.

    \b
    Examples:
      kubegate agent
      kubegate agent --server tunnels.example.com:8180 --node-port 9100
    """
    from agent.daemon import Agent
    from agent.guard import DialRules
    from agent.settings import Settings
    from cli.daemon import serve

    rules = DialRules(
        node_ip=node_ip,
        kubelet=kubelet,
        node_ports=frozenset(node_ports),
        pod_cidrs=pod_cidrs,
        service_cidrs=service_cidrs,
        node_cidrs=node_cidrs,
    )
    agent = Agent(Settings(rules=rules, **rest))
    serve(agent, admin, host=agent.host)

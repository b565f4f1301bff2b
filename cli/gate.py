"""`kubegate gate`."""

from typing import Any

import click

from cli import options
from gateway.gate.balancer import Balancers, ProxyProtocol
from kubegate.wire.address import HostPort, IPNetwork

MAX_WORKERS = 64


@click.command("gate")
@options.node_ip(multiple=True)
@click.option(
    "--bind",
    type=options.IP,
    multiple=True,
    help="Listen on this address instead of --node-ip. Repeatable.",
)
@click.option(
    "--floating-ip",
    "floating_ips",
    type=options.IP,
    multiple=True,
    help="Also listen on this address, whether or not this host holds it now. Repeatable.",
)
@click.option("--port", type=options.PORT, default=6443, help="Where clients connect.")
@click.option(
    "--probe-port", type=options.PORT, default=9443, help="Where the balancer checks health."
)
@options.api_server
@options.kubeconfig(options.CONTROL_PLANE_KUBECONFIG)
@options.cert
@options.key
@click.option("--ca-file", type=options.FILE, help="A CA bundle to trust beside the kubeconfig's.")
@options.state_dir
@click.option(
    "--mode",
    type=click.Choice(["enforce", "audit"]),
    default="enforce",
    help="With audit, let everyone in and list whom enforce would refuse.",
)
@click.option(
    "--load-balancer",
    type=options.BALANCER,
    multiple=True,
    help="Where the balancer connects from, or `none`. Repeatable.",
)
@click.option(
    "--proxy-protocol",
    type=click.Choice(["off", "required", "optional"]),
    default="off",
    help="Whether the balancer sends a PROXY header. An optional one grants nothing.",
)
@click.option(
    "--cluster-bypasses-balancer",
    is_flag=True,
    help="No cluster component goes through the balancer, so enforce without knowing its clients.",
)
@options.cidrs("--inside", "inside", "A further range that needs no ticket.")
@options.cidrs("--source-cidr", "source_cidrs", "Admit outsiders from these ranges only.")
@options.cidrs("--pod-cidr", "pod_cidrs", "The pod network. Pod ranges beyond it do not count.")
@options.cidrs("--node-cidr", "node_cidrs", "Nodes' addresses count only within this range.")
@click.option(
    "--ticket-key",
    "ticket_keys",
    type=options.FILE,
    multiple=True,
    help="A public key that signs tickets, beside those that the cluster trusts. Repeatable.",
)
@click.option("--cluster-name", default="kubernetes", help="The cluster that tickets must name.")
@click.option(
    "--preserve-client-ip",
    is_flag=True,
    help="Dial the API server from each client's address. It needs `kubegate client-ip apply`.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, MAX_WORKERS),
    default=1,
    help="How many processes serve --port.",
)
@click.option(
    "--shutdown-delay",
    type=options.DURATION_OR_ZERO,
    default="5s",
    help="On SIGTERM, how long to fail the balancer's probes before draining.",
)
@click.option(
    "--drain-timeout",
    type=options.DURATION_OR_ZERO,
    default="20s",
    help="How long open connections may last after that.",
)
@click.option(
    "--handover-timeout",
    type=options.DURATION_OR_ZERO,
    default="10m",
    help="How long open connections may last once a successor has the ports.",
)
@options.admin("gate")
def command(
    *,
    node_ip: tuple[Any, ...],
    mode: str,
    load_balancer: tuple[tuple[IPNetwork, ...], ...],
    proxy_protocol: str,
    cluster_bypasses_balancer: bool,
    pod_cidrs: tuple[IPNetwork, ...],
    node_cidrs: tuple[IPNetwork, ...],
    admin: tuple[HostPort, ...],
    **plain: Any,
) -> None:
    """Let only ticket holders and the cluster itself reach this control plane's API server.

    SIGHUP starts a successor from the installed code and hands it the ports, so that no connection
    is refused.

    \b
    Examples:
      kubegate gate --mode audit --load-balancer 10.0.0.2 --proxy-protocol optional
      kubegate gate --load-balancer 10.0.0.2 --proxy-protocol required
      kubegate gate --load-balancer none --ticket-key signing.key.pub --workers 2
    """
    from admin.server import AdminServer
    from cli.daemon import serve
    from gateway.gate.daemon import Gate
    from gateway.gate.settings import Mode, Settings, check
    from kubegate.cluster.topology import Bounds

    given = click.get_current_context().params
    settings = Settings(
        node_ips=node_ip,
        mode=Mode(mode),
        balancers=Balancers(options.balancer_ranges(load_balancer), ProxyProtocol(proxy_protocol)),
        bounds=Bounds(pod_cidrs=pod_cidrs, node_cidrs=node_cidrs),
        log_format=given["log_format"],
        log_level=given["log_level"],
        **plain,
    )
    check(
        settings,
        balancer_named=bool(load_balancer),
        cluster_bypasses_balancer=cluster_bypasses_balancer,
    )
    server = AdminServer(admin)
    gate = Gate(settings, on_replaced=server.close)
    serve(gate, server, host=gate.host)

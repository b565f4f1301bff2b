"""`kubegate tunnel`."""

from pathlib import Path
from typing import Any

import click

from cli import options
from cli.config import RenamedOption
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort, IPAddress, IPNetwork

SOCKET = "/etc/kubernetes/konnectivity-server/konnectivity-server.socket"
MAX_SOCKET_PATH_BYTES = 107  # sun_path in unix(7).


@click.command("tunnel")
@options.node_ip()
@click.option("--port", type=options.PORT, default=8180, help="The port of every tunnel.")
@click.option("--bind", type=options.IP, help="Listen for agents here instead of on --node-ip.")
@click.option(
    "--announce",
    type=options.host_port(8180),
    multiple=True,
    help="A further tunnel for agents to hold, where the cluster does not list it. Repeatable.",
)
@click.option(
    "--socket",
    type=options.FILE,
    default=SOCKET,
    help="The Unix socket in the API server's egress selector file.",
)
@options.kubeconfig(options.CONTROL_PLANE_KUBECONFIG)
@options.cert
@options.key
@options.state_dir
@options.api_server
@options.cidrs("--pod-cidr", "pod_cidrs", "Pods are here, and no node's range counts elsewhere.")
@options.cidrs("--service-cidr", "service_cidrs", "Services are here, and nowhere else.")
@options.cidrs("--node-cidr", "node_cidrs", "A Node's address counts only in this range.")
@click.option(
    "--accept-relays",
    is_flag=True,
    help="Let agents with an O=kubegate:relays certificate stand in for nodes that run none.",
)
@click.option(
    "--agent-wait",
    type=options.DURATION_OR_ZERO,
    default="5s",
    help="How long a dial waits for an agent that is not linked.",
)
@click.option(
    "--silence-timeout",
    cls=RenamedOption,
    formerly="--silence",
    type=options.DURATION,
    default="10s",
    help="End a silent agent's streams within this time.",
)
@click.option(
    "--drain-timeout",
    cls=RenamedOption,
    formerly="--grace",
    type=options.DURATION_OR_ZERO,
    default="10s",
    help="How long open streams may go on after SIGTERM.",
)
@options.admin("tunnel")
def command(
    *,
    node_ip: IPAddress,
    port: int,
    bind: IPAddress | None,
    announce: tuple[HostPort, ...],
    socket: Path,
    pod_cidrs: tuple[IPNetwork, ...],
    service_cidrs: tuple[IPNetwork, ...],
    node_cidrs: tuple[IPNetwork, ...],
    admin: tuple[HostPort, ...],
    **rest: Any,
) -> None:
    """Carry the API server's connections to nodes, pods and Services.

    It runs on every control plane, on the socket that konnectivity would have, and serves the
    egress selector in either mode. The nodes' agents dial it.

    \b
    Examples:
      kubegate tunnel
      kubegate tunnel --node-ip 203.0.113.10 --pod-cidr 10.244.0.0/16
    """
    from gateway.tunnel.agent_port import AgentPort

    if node_ip.is_unspecified:
        raise SettingError(f"--node-ip is what agents dial, so give {node_ip} as --bind instead")
    if len(bytes(socket)) > MAX_SOCKET_PATH_BYTES:
        raise SettingError(f"--socket {socket} is longer than {MAX_SOCKET_PATH_BYTES} bytes")
    agents_port = AgentPort(HostPort(str(bind or node_ip), port))  # Before the slow imports.

    from cli.daemon import serve
    from gateway.tunnel.daemon import Tunnel
    from gateway.tunnel.settings import Settings
    from kubegate.cluster.topology import Bounds

    settings = Settings(
        address=HostPort(str(node_ip), port),
        also_announce=announce,
        socket=socket,
        bounds=Bounds(pod_cidrs, node_cidrs, service_cidrs),
        **rest,
    )
    tunnel = Tunnel(settings, agents_port)
    serve(tunnel, admin, host=tunnel.host)

"""`kubegate tunnel`."""

import re
from pathlib import Path
from typing import Any

import click

from cli import options
from cli.config import RenamedOption
from gateway.tunnel.token_rules import Account
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort, IPAddress, IPNetwork

SOCKET = "/etc/kubernetes/konnectivity-server/konnectivity-server.socket"
MAX_SOCKET_PATH_BYTES = 107  # sun_path in unix(7).


def _parse_namespace(text: str) -> str:
    if not re.fullmatch("[a-z0-9][a-z0-9-]{0,62}", text):
        raise ValueError(f"{text!r} is not the name of a namespace")
    return text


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
    "--lease-namespace",
    type=options.Parsed("namespace", _parse_namespace),
    help="For replicas behind one address: find the others by Leases in this namespace.",
)
@click.option(
    "--socket",
    type=options.FILE,
    default=SOCKET,
    help="The Unix socket in the API server's egress selector file. With --egress-listen, only if"
    " given.",
)
@click.option(
    "--egress-listen",
    type=options.host_port(8131),
    help="Serve the egress selector's `tcp` transport on this address, with mutual TLS.",
)
@click.option(
    "--egress-client",
    metavar="NAME",
    multiple=True,
    help="The common name of a client certificate that may dial there. Repeatable.",
)
@click.option(
    "--egress-ca", type=options.FILE, help="The CA of those clients.  [default: the cluster's]"
)
@click.option(
    "--egress-cert", type=options.FILE, help="The serving certificate there.  [default: --cert]"
)
@click.option("--egress-key", type=options.FILE, help="The key of --egress-cert.")
@click.option(
    "--cluster-domain",
    type=options.DNS_NAME,
    default="cluster.local",
    help="What may follow SERVICE.NAMESPACE.svc in a name.",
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
    help="Let relay agents stand in for nodes that run none: those with an O=kubegate:relays"
    " certificate, or with the token of a pod that is no DaemonSet's.",
)
@click.option(
    "--agent-service-account",
    type=options.Parsed("namespace/name", Account.parse),
    help="Also admit agents by the token of a pod that runs under this ServiceAccount.",
)
@click.option(
    "--agent-audience", metavar="NAME", default="kubegate", help="The audience of those tokens."
)
@click.option(
    "--await-agents",
    type=options.DURATION_OR_ZERO,
    default="0s",
    help="After a start, stay unready for up to this long, until every node has an agent.",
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
@options.probe(8183)
def command(
    *,
    node_ip: IPAddress,
    port: int,
    bind: IPAddress | None,
    announce: tuple[HostPort, ...],
    socket: Path,
    egress_listen: HostPort | None,
    egress_client: tuple[str, ...],
    egress_ca: Path | None,
    egress_cert: Path | None,
    egress_key: Path | None,
    pod_cidrs: tuple[IPNetwork, ...],
    service_cidrs: tuple[IPNetwork, ...],
    node_cidrs: tuple[IPNetwork, ...],
    admin: tuple[HostPort, ...],
    probe_ip: IPAddress | None,
    probe_port: int,
    **rest: Any,
) -> None:
    """Carry the API server's connections to nodes, pods and Services.

    It runs on every control plane, on the socket that konnectivity would have, and serves the
    egress selector in either mode. The nodes' agents dial it.

    \b
    Examples:
      kubegate tunnel
      kubegate tunnel --node-ip 203.0.113.10 --pod-cidr 10.244.0.0/16
      kubegate tunnel --agent-service-account kubegate/kubegate-agent --lease-namespace kubegate
    """
    from gateway.tunnel.agent_port import AgentPort

    if node_ip.is_unspecified:
        raise SettingError(f"--node-ip is what agents dial, so give {node_ip} as --bind instead")
    if len(bytes(socket)) > MAX_SOCKET_PATH_BYTES:
        raise SettingError(f"--socket {socket} is longer than {MAX_SOCKET_PATH_BYTES} bytes")
    if announce and rest["lease_namespace"]:
        raise SettingError("--lease-namespace finds the other tunnels, so leave --announce out")
    if not (rest["agent_service_account"] or options.is_default("agent_audience")):
        raise SettingError("--agent-audience needs --agent-service-account")
    _check_egress(egress_listen, egress_client, egress_ca, egress_cert, egress_key)
    agents_port = AgentPort(HostPort(str(bind or node_ip), port))  # Before the slow imports.

    from cli.daemon import serve
    from gateway.tunnel.daemon import Tunnel
    from gateway.tunnel.settings import Settings, TcpEgress
    from kubegate.cluster.topology import Bounds

    tcp_egress = None
    if egress_listen:
        tcp_egress = TcpEgress(
            listen=egress_listen,
            clients=frozenset(egress_client),
            ca=egress_ca,
            cert=egress_cert or rest["cert"],
            key=egress_key or egress_cert or rest["key"],
        )
    settings = Settings(
        address=HostPort(str(node_ip), port),
        also_announce=announce,
        socket=None if tcp_egress and options.is_default("socket") else socket,
        tcp_egress=tcp_egress,
        bounds=Bounds(pod_cidrs, node_cidrs, service_cidrs),
        **rest,
    )
    tunnel = Tunnel(settings, agents_port)
    probe = HostPort(str(probe_ip), probe_port) if probe_ip else None
    serve(tunnel, admin, host=tunnel.host, probe=probe)


def _check_egress(
    listen: HostPort | None,
    clients: tuple[str, ...],
    ca: Path | None,
    cert: Path | None,
    key: Path | None,
) -> None:
    if listen is None:
        if clients or ca or cert or key:
            raise SettingError("the --egress-… options need --egress-listen")
    elif listen.ip is None:
        raise SettingError(f"--egress-listen takes an address, such as 127.0.0.1:{listen.port}")
    elif not clients:
        raise SettingError(
            "--egress-listen needs --egress-client: the common name in the egress selector's"
            " clientCert, since its CA may sign other clients too"
        )
    elif key and not cert:
        raise SettingError("--egress-key needs --egress-cert")

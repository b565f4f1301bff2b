"""`kubegate agent`."""

import sys
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from cli import options
from cli.config import RenamedOption
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort, IPAddress, IPNetwork


def _parse_proxy_url(text: str) -> str:
    """The URL may hold a password, so no error quotes it."""
    from kubegate.cluster.kubeconfig import url_address

    url = text if "://" in text else f"http://{text}"
    url_address(url, "it")
    if urlsplit(url).scheme != "http":
        raise ValueError("it must begin with http://; the link inside has its own TLS")
    return url


if TYPE_CHECKING:
    from kubegate.runtime.daemon import Daemon


@click.command("agent")
@options.kubeconfig(options.KUBELET_KUBECONFIG)
@click.option(
    "--token-file",
    type=options.FILE,
    help="Log in with this projected ServiceAccount token. It needs no --kubeconfig.",
)
@click.option("--ca-file", type=options.FILE, help="The cluster's CA, besides the kubeconfig's.")
@click.option(
    "--relay", is_flag=True, help="With --token-file: dial for all nodes, as a Deployment's pod."
)
@click.option(
    "--in-cluster",
    is_flag=True,
    help="With --token-file: list the node's pods with the pod's own access to the API.",
)
@options.state_dir
@click.option(
    "--server",
    "servers",
    type=options.host_port(8180),
    multiple=True,
    help="A tunnel, or a balancer before all of them, besides those that it learns. Repeatable.",
)
@click.option(
    "--server-name",
    type=options.DNS_NAME,
    help="The TLS server name for an ingress to route by.  [default: the name that is dialled]",
)
@click.option(
    "--http-proxy",
    type=options.Parsed("url", _parse_proxy_url),
    help="Reach the tunnels through this CONNECT proxy: http://[USER:PASSWORD@]HOST:PORT.",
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
@options.probe(8184)
def command(**given: Any) -> None:
    """Hold this node's end of the tunnel.

    It runs on every node, dials the tunnel of every control plane with the kubelet's certificate,
    and connects their streams to the kubelet, to pods and to Services.

    \b
    Examples:
      kubegate agent
      kubegate agent --server tunnels.example.com:8180 --node-port 9100
      kubegate agent --server tenant.example.com:443 --token-file token --ca-file ca.crt
    """
    from kubegate.runtime.daemon import run

    sys.exit(run(make_daemon(**given)))


def make_daemon(
    *,
    node_ip: IPAddress | None,
    kubelet: HostPort | None,
    node_ports: tuple[int, ...],
    pod_cidrs: tuple[IPNetwork, ...],
    service_cidrs: tuple[IPNetwork, ...],
    node_cidrs: tuple[IPNetwork, ...],
    admin: tuple[HostPort, ...],
    probe_ip: IPAddress | None,
    probe_port: int,
    **rest: Any,
) -> "Daemon":
    """The agent with the command's options. Call it within the command's context."""
    from agent.daemon import Agent
    from agent.guard import DialRules
    from agent.settings import Settings
    from cli.daemon import ServedDaemon

    _check_login(rest)
    if rest["token_file"] and options.is_default("kubeconfig"):
        rest["kubeconfig"] = None
    rules = DialRules(
        node_ip=node_ip,
        kubelet=kubelet,
        node_ports=frozenset(node_ports),
        pod_cidrs=pod_cidrs,
        service_cidrs=service_cidrs,
        node_cidrs=node_cidrs,
    )
    agent = Agent(Settings(rules=rules, **rest))
    probe = HostPort(str(probe_ip), probe_port) if probe_ip else None
    return ServedDaemon(agent, admin, host=agent.host, probe=probe)


def _check_login(given: dict[str, Any]) -> None:
    if given["token_file"] is None:
        if given["relay"] or given["in_cluster"]:
            raise SettingError("--relay and --in-cluster need --token-file")
    elif not given["servers"]:
        raise SettingError("--token-file needs --server, the address of the tunnels")
    elif given["ca_file"] is None and options.is_default("kubeconfig"):
        raise SettingError("--token-file needs --ca-file, to verify the tunnels with")

"""`kubegate proxy`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from cli import options
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort
from proxy.balancer import is_proxy
from proxy.health import FIRST_PROBATION
from proxy.settings import ProxySettings

if TYPE_CHECKING:
    from kubegate.runtime.daemon import Daemon


@click.command("proxy")
@options.kubeconfig(options.KUBELET_KUBECONFIG)
@options.state_dir
@click.option(
    "--listen",
    type=options.host_port(7443),
    default="127.0.0.1:7443",
    help="Where clients connect. It must be a loopback address.",
)
@click.option(
    "--server",
    "servers",
    type=options.host_port(6443),
    multiple=True,
    help="A control plane, besides those that are learned. Repeatable.",
)
@click.option(
    "--balancer",
    type=options.host_port(6443),
    help="The load balancer, in place of the kubeconfig's server.",
)
@click.option("--ca-file", type=options.FILE, help="The cluster CA, until there is a kubeconfig.")
@click.option(
    "--ticket-file",
    type=options.FILE,
    help="A ticket to show to gates. It is read again when it changes.",
)
@click.option(
    "--ticket-client-key",
    type=options.FILE,
    help="The private key that the ticket is bound to, if it is not the kubeconfig's.",
)
@click.option(
    "--probe-interval",
    type=options.DURATION,
    default="500ms",
    help="The time between probes of a control plane that has clients.",
)
@click.option(
    "--silence-timeout",
    type=options.DURATION,
    default="1s",
    help="How long a probe may go unanswered before its control plane counts as failing.",
)
@click.option(
    "--probation",
    type=options.DURATION_OR_ZERO,
    default=f"{FIRST_PROBATION:g}s",
    help="How long a control plane is avoided after a failure. It doubles with each further one.",
)
@click.option(
    "--move-within",
    type=options.DURATION_OR_ZERO,
    default="5s",
    help="The time over which clients leave a control plane that announces its shutdown.",
)
@click.option(
    "--drain-timeout",
    type=options.DURATION_OR_ZERO,
    default="2s",
    help="How long a stopping proxy waits for its clients.",
)
@click.option(
    "--plain-relay/--no-plain-relay",
    default=True,
    help="From inside the cluster, carry clients to a gate beside the link, and not on it.",
)
@options.admin("proxy")
def command(**given: Any) -> None:
    """Keep this node connected to a healthy control plane.

    Relays clients' TLS from a loopback port to every control plane directly, be it a gate or a
    bare API server. On a kubeadm node it needs no flags; `kubegate repoint` moves the kubelet.

    \b
    Examples:
      kubegate proxy
      kubegate proxy --balancer lb.example.com:6443 --ca-file ca.crt --ticket-file ticket
    """
    from kubegate.runtime.daemon import run

    sys.exit(run(make_daemon(**given)))


def make_daemon(admin: tuple[HostPort, ...], **given: Any) -> "Daemon":
    """The proxy with the command's options."""
    from cli.daemon import ServedDaemon
    from proxy.daemon import ProxyDaemon

    settings = ProxySettings(**given)
    _check(settings)
    proxy = ProxyDaemon(settings)
    return ServedDaemon(proxy, admin, host=proxy.host)


def _check(settings: ProxySettings) -> None:
    listen = settings.listen
    if listen.ip is None or not listen.ip.is_loopback:
        raise SettingError(
            f"--listen {listen} is not a loopback address such as 127.0.0.1, and whoever reaches "
            "the proxy passes the gates as this node"
        )
    targets = [("--server", server) for server in settings.servers]
    for flag, address in [*targets, ("--balancer", settings.balancer)]:
        if address is not None and is_proxy(address, listen):
            raise SettingError(f"{flag} {address} is the proxy's own address")

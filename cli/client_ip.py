"""`kubegate client-ip`: the host's rules for the gate's --preserve-client-ip."""

import click

from cli import options
from gateway.client_ip.addresses import seen_as
from gateway.client_ip.host_rules import HostRules
from gateway.gate.settings import check_loopback
from gateway.lockdown.nft import FirewallError
from kubegate.wire.address import HostPort, IPAddress


@click.group("client-ip")
def command() -> None:
    """Load or remove the rules with which the API server sees clients' own addresses.

    `kubegate setup` installs a unit that loads them, at boot and whenever the gate misses them.

    \b
    Examples:
      kubegate client-ip apply
      kubegate client-ip translate 2001:db8::7
    """


@command.command()
@options.api_server
def apply(api_server: HostPort) -> None:
    """Load the routing rule and the nftables table. It is safe to run again.

    \b
    Examples:
      kubegate client-ip apply
      kubegate client-ip apply --api-server '[::1]:6443'
    """
    check_loopback(api_server)
    try:
        HostRules().apply(api_server)
    except FirewallError as error:
        raise click.ClickException(str(error)) from None


@command.command()
def remove() -> None:
    """Remove them. Restart the gate without --preserve-client-ip first.

    \b
    Examples:
      kubegate client-ip remove
    """
    try:
        HostRules().remove()
    except FirewallError as error:
        raise click.ClickException(str(error)) from None


@command.command()
@click.argument("address", type=options.IP)
def translate(address: IPAddress) -> None:
    """Print how an API server on the other address family's loopback sees this client.

    \b
    Examples:
      kubegate client-ip translate 2001:db8::7
    """
    click.echo(seen_as(address, 4 if address.version == 6 else 6))

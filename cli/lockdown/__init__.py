"""`kubegate lockdown`: close this host's Kubernetes ports with nftables."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from admin.host_answers import serve_on_host
from admin.report import DaemonView
from cli import options
from cli.lockdown.request import plan_options, request_from_flags
from gateway.lockdown import nft, ruleset
from gateway.lockdown.daemon import LockdownDaemon
from gateway.lockdown.nft import FirewallError, TableControl
from gateway.tickets.policy import PolicyError
from kubegate.cluster.api import ApiError
from kubegate.runtime import daemon
from kubegate.runtime.durations import flag_duration
from kubegate.view.host import socket_path
from kubegate.view.model import PartName


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except FirewallError as error:
        raise click.ClickException(str(error)) from None
    except (ApiError, PolicyError) as error:
        raise click.ClickException(f"nothing was changed, because {error}") from None


def _refuse_during_trial(control: TableControl) -> None:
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
@plan_options
def print_table(**flags: Any) -> None:
    """Print the table as `apply` would load it now. Needs no root, and changes nothing.

    \b
    Examples:
      kubegate lockdown print --load-balancer 192.0.2.2 --default-deny --cni cilium
    """
    with _reported():
        click.echo(request_from_flags(**flags).script(), nl=False)


@command.command()
@plan_options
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
    request, control = request_from_flags(**flags), TableControl(state_dir)
    with _reported(), control.exclusively():
        _refuse_during_trial(control)
        if confirm_within:
            control.load_on_trial(request.script(), confirm_within)
        else:
            nft.load(request.script())
    click.echo(f"Applied table {ruleset.TABLE} for a {request.settings.role} node.")
    if confirm_within:
        click.echo(
            f"It is undone in {flag_duration(confirm_within)} unless you open a new connection to"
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
        if not TableControl(state_dir).end_trial():
            raise FirewallError("no change is on trial; if there was one, it has been undone")
    click.echo("Confirmed; the table stays.")


@command.command()
@plan_options
@options.state_dir
def watch(state_dir: Path, **flags: Any) -> int:
    """Load the table and keep it current, as a service. Stopping it leaves the table in place.

    \b
    Examples:
      kubegate lockdown watch --load-balancer 192.0.2.2 --pod-cidr 10.244.0.0/16
    """
    request, control = request_from_flags(**flags), TableControl(state_dir)
    with _reported(), control.exclusively():
        _refuse_during_trial(control)
        nft.exists()  # Without nft or the right to use it, fail now.
        watcher = LockdownDaemon(request.settings, state_dir, request.view)
        shown = DaemonView(watcher.name, watcher.registry, watcher.checks, watcher.status)
        return daemon.run(watcher, partial(serve_on_host, shown, watcher.host))


@command.command()
@options.state_dir
def remove(state_dir: Path) -> None:
    """Remove the table, and no other. Needs no cluster.

    \b
    Examples:
      kubegate lockdown remove
    """
    control = TableControl(state_dir)
    with _reported(), control.exclusively():
        existed = nft.exists()
        control.end_trial()
        nft.load(ruleset.REMOVAL)
    with suppress(OSError):  # Or the cluster view would go on showing it as down.
        socket_path(state_dir, PartName.LOCKDOWN).unlink()
    click.echo(f"Removed table {ruleset.TABLE}." if existed else "There was no table to remove.")

"""`kubegate repoint`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from cli import options
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort
from proxy.repoint.repointer import CONFIRM_WITHIN, Repointer, RepointError, RepointSettings

if TYPE_CHECKING:
    from kubegate.runtime.daemon import Daemon


@click.command("repoint")
@options.kubeconfig(options.KUBELET_KUBECONFIG)
@options.state_dir
@click.option(
    "--proxy",
    type=options.host_port(7443),
    default="127.0.0.1:7443",
    help="Where `kubegate proxy` listens.",
)
@click.option(
    "--restart-command",
    metavar="COMMAND",
    default="systemctl restart kubelet",
    help="The shell command that restarts the kubelet after a change.",
)
@click.option("--interval", type=options.DURATION, default="15s", help="The time between checks.")
@click.option(
    "--confirm-within",
    type=options.DURATION_OR_ZERO,
    default=f"{CONFIRM_WITHIN:g}s",
    help="Undo a move to the proxy unless the kubelet renews its Lease this soon. 0 does not wait.",
)
@click.option("--once", is_flag=True, help="Check once and exit, with 1 if no path works.")
@click.option("--undo", is_flag=True, help="Restore the original server and exit.")
@click.option(
    "--admin",
    type=options.HOST_PORT,
    multiple=True,
    help="Where to serve health, metrics and the status page; nowhere by default. Repeatable.",
)
def command(once: bool, undo: bool, admin: tuple[HostPort, ...], **given: Any) -> None:
    """Keep the kubelet on the proxy while that works.

    Tests each path with an authenticated request, changes `server`, `tls-server-name` and
    `proxy-url` in the kubelet's kubeconfig, and restarts the kubelet. While only the original
    server works, the kubelet goes back to it. Control-plane nodes are left alone.

    \b
    Examples:
      kubegate repoint
      kubegate repoint --once
      kubegate repoint --undo
    """
    try:
        if undo:
            _undo(_repointer(given))
        elif once:
            _once(_repointer(given))
        else:
            from kubegate.runtime.daemon import run

            sys.exit(run(make_daemon(admin, **given)))
    except RepointError as error:
        raise click.ClickException(str(error)) from error


def make_daemon(
    admin: tuple[HostPort, ...], once: bool = False, undo: bool = False, **given: Any
) -> "Daemon":
    """The repoint daemon with the command's options."""
    from cli.daemon import ServedDaemon
    from kubegate.view.host import HostDaemons
    from kubegate.view.model import PartName
    from proxy.repoint.daemon import RepointDaemon

    if once or undo:
        raise SettingError("repoint's settings say `once` or `undo`, so it cannot keep running")
    host = HostDaemons(given["state_dir"], PartName.REPOINT)
    return ServedDaemon(RepointDaemon(_repointer(given)), admin, host=host)


def _repointer(given: dict[str, Any]) -> Repointer:
    settings = RepointSettings(**given)
    if not settings.restart_command.strip():
        raise SettingError(
            "--restart-command is empty, and a kubelet reads its kubeconfig only once"
        )
    return Repointer(settings)


def _undo(repointer: Repointer) -> None:
    original = repointer.undo()
    what = f"back on {original.server}" if original else "already on its original server"
    click.echo(f"The kubelet is {what}.")


def _once(repointer: Repointer) -> None:
    result = repointer.reconcile()
    click.echo("\n  ".join([f"The kubelet is {result.outcome}.", *result.failures]))
    if not result.outcome.ok:
        raise SystemExit(1)

"""`kubegate repoint`."""

from pathlib import Path

import click

from cli import options
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort
from proxy.repoint.repointer import CONFIRM_WITHIN, Repointer, RepointError, RepointSettings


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
def command(
    kubeconfig: Path,
    state_dir: Path,
    proxy: HostPort,
    restart_command: str,
    interval: float,
    confirm_within: float,
    once: bool,
    undo: bool,
    admin: tuple[HostPort, ...],
) -> None:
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
    if not restart_command.strip():
        raise SettingError(
            "--restart-command is empty, and a kubelet reads its kubeconfig only once"
        )
    repointer = Repointer(
        RepointSettings(
            kubeconfig=kubeconfig,
            state_dir=state_dir,
            proxy=proxy,
            restart_command=restart_command,
            interval=interval,
            confirm_within=confirm_within,
        )
    )
    try:
        if undo:
            _undo(repointer)
        elif once:
            _once(repointer)
        else:
            from cli.daemon import serve
            from kubegate.view.host import HostDaemons
            from kubegate.view.model import PartName
            from proxy.repoint.daemon import RepointDaemon

            serve(RepointDaemon(repointer), admin, host=HostDaemons(state_dir, PartName.REPOINT))
    except RepointError as error:
        raise click.ClickException(str(error)) from error


def _undo(repointer: Repointer) -> None:
    original = repointer.undo()
    what = f"back on {original.server}" if original else "already on its original server"
    click.echo(f"The kubelet is {what}.")


def _once(repointer: Repointer) -> None:
    result = repointer.reconcile()
    click.echo("\n  ".join([f"The kubelet is {result.outcome}.", *result.failures]))
    if not result.outcome.ok:
        raise SystemExit(1)

"""`kubegate run`: gets any Kubernetes client through the gate, by a port on this machine."""

import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cli import options
from cli.plugin import options as sources
from cli.ticket import inputs
from kubegate.runtime import log
from kubegate.wire.address import HostPort


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="[-- COMMAND [ARGUMENT]...]", nargs=-1, type=click.UNPROCESSED)
@inputs.kubeconfig
@inputs.context
@click.option(
    "--server",
    "servers",
    type=options.host_port(6443),
    multiple=True,
    help="A control plane, besides those that are remembered. Repeatable.",
)
@click.option(
    "--allow-other-users",
    is_flag=True,
    help="Let this machine's other users, and so its containers, through the gate on your ticket.",
)
@sources.ticket_file
@sources.ticket_client_key
@sources.sources_but_file
def command(
    words: tuple[str, ...],
    kubeconfig: Path | None,
    context: str | None,
    servers: tuple[HostPort, ...],
    allow_other_users: bool,
    **ticket_flags: Any,
) -> None:
    """Run COMMAND with a KUBECONFIG that needs no proxy, for clients that cannot use one.

    The ticket is the kubeconfig's, unless a flag names another. The exit code is the command's.
    With no command, this prints the kubeconfig's path and stays until it is interrupted.

    \b
    Examples:
      kubegate run -- ansible-playbook site.yml
      kubegate run --kubeconfig admin.conf --ticket-file operator.ticket -- python report.py
      kubegate run --context prod
    """
    # Here, since --help and the check of a config file need none of it.
    from cli.run import child
    from cli.run.forwarding import forwarding
    from cli.run.local_kubeconfig import private_kubeconfig

    ctx = click.get_current_context()
    if ctx.get_parameter_source("log_level") is ParameterSource.DEFAULT:
        log.configure(ctx.params["log_format"], "warning")  # Standard error is the command's.
    settings = sources.settings_of(ticket_flags)
    with (
        forwarding(kubeconfig, context, settings, servers, allow_other_users) as (config, address),
        private_kubeconfig(config, address) as (path, cleaner),
    ):
        if not words:
            child.wait_for_interruption(lambda: _announce(path))
            return
        status = child.run(words, child.environment(os.environ, path), cleaner.also_end)
    child.exit_like(status)


def _announce(path: Path) -> None:
    click.echo(path)
    click.echo("kubegate: set KUBECONFIG to that file; Ctrl-C stops and removes it", err=True)

"""`kubegate ticket kubeconfig`: puts a ticket into a kubeconfig, or takes it out."""

import os
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cli.plugin import kubeconfig as plugin_kubeconfig
from cli.plugin import options as plugin_options
from cli.ticket import inputs
from gateway.tickets.fields import show_time
from gateway.tickets.kubeconfig import cluster_with_door, cluster_without_door, uses_door
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.cluster.kubeconfig_files import ADMIN_KUBECONFIG, KubeconfigFiles
from kubegate.runtime.errors import SettingError


@click.command("kubeconfig")
@click.option("--ticket-file", type=inputs.INPUT, help="The ticket; - is stdin.")
@click.option("--plugin", is_flag=True, help="Have an exec plugin supply each next ticket.")
@plugin_options.sources_but_file
@plugin_options.ticket_client_key
@click.option("--remove", is_flag=True, help="Take the ticket out again.")
@click.option("--output", "-o", type=inputs.INPUT, help="Write to this file, with mode 0600.")
@click.option("--in-place", is_flag=True, help="Change the kubeconfig itself, and set mode 0600.")
@inputs.kubeconfig
@inputs.context
def command(
    ticket_file: Path | None,
    kubeconfig: Path | None,
    context: str | None,
    remove: bool = False,
    output: Path | None = None,
    in_place: bool = False,
    plugin: bool = False,
    **plugin_flags: Any,
) -> None:
    """Put a ticket into a kubeconfig, or take it out.

    It replaces any older ticket. Without --output or --in-place, the result is printed. With
    --plugin the kubeconfig holds no ticket, only where to get one.

    \b
    Examples:
      kubegate ticket kubeconfig --ticket-file operator.ticket --in-place
      kubegate ticket kubeconfig --ticket-file operator.ticket --kubeconfig admin.conf -o gated.conf
      kubegate ticket kubeconfig --plugin --ticket-file operator.ticket --in-place
      kubegate ticket kubeconfig --remove --in-place
    """
    if output and in_place:
        raise SettingError("give --output or --in-place, not both")
    # A ticket-file in the environment or the config file is no request to put it in.
    source = click.get_current_context().get_parameter_source("ticket_file")
    if remove and source is ParameterSource.COMMANDLINE:
        raise SettingError("give --ticket-file or --remove, not both")
    if remove and plugin:
        raise SettingError("give --plugin or --remove, not both")
    files = KubeconfigFiles.find(kubeconfig)
    if remove:
        _take_out(files, files.select(context))
    elif plugin:
        settings = plugin_options.settings_of({"ticket_file": ticket_file, **plugin_flags})
        for warning in plugin_kubeconfig.put_in(files, files.select(context), settings):
            inputs.warn(warning)
    elif given := [name for name, value in plugin_flags.items() if value is not None]:
        raise SettingError(f"--{given[0].replace('_', '-')} needs --plugin")
    elif ticket_file:
        _put_in(files, context, ticket_file)
    else:
        raise SettingError("give --ticket-file, or --remove to take a ticket out")
    if not remove and (output or in_place):
        _refuse_admin_conf(output or files.select(context).path)
    _write(files, output, in_place)


def _refuse_admin_conf(target: Path) -> None:
    if os.path.realpath(target) == os.path.realpath(ADMIN_KUBECONFIG):
        raise SettingError(
            f"kubeadm copies the cluster in {ADMIN_KUBECONFIG}, proxy-url included, into the "
            "public ConfigMap cluster-info; write another file with --output"
        )


def _put_in(files: KubeconfigFiles, context: str | None, ticket_file: Path) -> None:
    unverified, ticket = inputs.read_ticket(ticket_file)
    config = files.select(context)
    files.put("cluster", config.cluster_name, cluster_with_door(config, unverified.token))
    plugin_kubeconfig.take_out(files, config)
    if ticket.expires_at <= time.time():
        inputs.warn(f"this ticket expired on {show_time(ticket.expires_at)}")
    if config.cluster.get("insecure-skip-tls-verify"):
        inputs.warn("with insecure-skip-tls-verify, whoever answers for the server gets the ticket")


def _take_out(files: KubeconfigFiles, config: Kubeconfig) -> None:
    if not uses_door(config):
        inputs.warn(f"cluster {config.cluster_name!r} in {config.path} holds no ticket")
    files.put("cluster", config.cluster_name, cluster_without_door(config))
    plugin_kubeconfig.take_out(files, config)


def _write(files: KubeconfigFiles, output: Path | None, in_place: bool) -> None:
    if in_place:
        changed = " and ".join(map(str, files.save()))
        click.echo(f"Changed {changed}." if changed else "Nothing had to change.")
    elif output and str(output) != "-":
        files.save_as(output)
        click.echo(f"Wrote {output}.")
    else:
        click.echo(files.dump(), nl=False)
        if _others_can_read_stdout():
            inputs.warn(
                "other users may read the file that this went to; --output keeps it private"
            )


def _others_can_read_stdout() -> bool:
    with suppress(OSError):
        mode = os.fstat(sys.stdout.fileno()).st_mode
        return stat.S_ISREG(mode) and bool(mode & (stat.S_IRGRP | stat.S_IROTH))
    return False

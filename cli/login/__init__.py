"""`kubegate login`: logs a person in at their provider, and gives them a kubeconfig."""

from pathlib import Path

import click

from cli import options, pinning
from cli.login import context as contexts
from cli.login import invitation
from cli.login.check import user_name
from cli.plugin import cache, claims, entry
from cli.plugin.options import login_settings
from cli.plugin.sources import LoginSource, Settings, source_of
from cli.ticket import inputs
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.cluster.kubeconfig_files import KubeconfigFiles
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort


@click.command("login")
@click.argument("server", type=options.Parsed("server", contexts.parse_server), required=False)
@click.option(
    "--ca-cert-hash",
    "pins",
    type=options.Parsed("sha256:hex", pinning.parse_pin),
    multiple=True,
    help="The hash of the cluster CA's key, as kubeadm writes it. Repeatable.",
)
@click.option("--ca-file", type=options.FILE, help="The cluster's CA, in place of its hash.")
@login_settings
@click.option("--name", type=inputs.NAME, help="Of the new context.  [default: SERVER's host]")
@click.option("--force", is_flag=True, help="Have the provider ask who you are, even if it knows.")
@click.option("--print-command", is_flag=True, help="Print the line to hand to developers.")
@inputs.kubeconfig
@inputs.context
def command(
    server: HostPort | None,
    pins: tuple[str, ...],
    ca_file: Path | None,
    settings: dict[str, str],
    name: str | None,
    force: bool,
    print_command: bool,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Log in at your identity provider, so that kubectl gets through the gate.

    With SERVER, as in the line that an operator prints, it adds the cluster to your kubeconfig and
    makes it the current one. Without, it logs in again for the current context.

    \b
    Examples:
      kubegate login --print-command
      kubegate login api.example.com:6443 --ca-cert-hash sha256:HEX --issuer URL --client-id ID
      kubegate login
    """
    if print_command:
        click.echo(invitation.line(kubeconfig, context, server, settings, name))
        return
    if server is None:
        _log_in_again(KubeconfigFiles.find(kubeconfig), context, settings, force)
        return
    if source_of(settings) is None:
        raise SettingError("SERVER needs --issuer and --client-id; copy the operator's whole line")
    files, name = contexts.own_files(kubeconfig), name or context or server.host
    contexts.add(files, name, server, contexts.cluster_ca(server, pins, ca_file), settings)
    _log_in(files.select(name), {}, force)
    files.use_context(name)
    for path in files.save():
        click.echo(f"Wrote the context {name} to {path}.")
    click.echo(f"The current context is {name}. Try: kubectl get pods")


def _log_in_again(
    files: KubeconfigFiles, context: str | None, settings: Settings, force: bool
) -> None:
    if stray := settings.keys() - {"flow"}:
        raise SettingError(
            f"--{min(stray)} needs SERVER; to add a login to a kubeconfig that you have, "
            "use `kubegate ticket kubeconfig --plugin`"
        )
    if not files.merged().get("clusters"):
        raise SettingError(f"there is no cluster in {files}; {invitation.ASK}")
    _log_in(files.select(context), settings, force)


def _log_in(config: Kubeconfig, overrides: Settings, force: bool) -> None:
    """Get a new ID token, and see that the cluster takes it."""
    from cli.plugin.login import Login  # Here, so that --help works without the extra.

    plugin = entry.plugin_in(config.user)
    if plugin is None or not isinstance(source := plugin.source, LoginSource):
        raise SettingError(f"cluster {config.cluster_name!r} uses no login; {invitation.ASK}")
    login = Login(source.id, {**source.settings, **overrides}, reauthenticate=force)
    click.echo(f"Logging in at {source.settings['issuer']}, for {config.address}.", err=True)
    with cache.locked(source.id):
        token = None if force else login.refresh()
        token = source.keep(token or login.ask(may_open=contexts.has_terminal()))
    if not login.can_refresh:
        inputs.warn(
            "the provider gave no refresh token, so you must log in again whenever the ID token "
            "expires; the client needs the scope offline_access and the grant refresh_token"
        )
    click.echo(f"Logged in as {user_name(config, plugin) or claims.claims_of(token).get('sub')!r}.")

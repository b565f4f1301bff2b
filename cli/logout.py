"""`kubegate logout`: forgets a login, and has the provider withdraw it."""

from pathlib import Path

import click

from cli.plugin import cache, entry
from cli.plugin.sources import LOGIN_SUFFIX
from cli.ticket import inputs
from kubegate.cluster.kubeconfig_files import load_kubeconfig
from kubegate.runtime.errors import SettingError


@click.command("logout")
@click.option("--all", "everything", is_flag=True, help="Forget every login and cached ticket.")
@inputs.kubeconfig
@inputs.context
def command(everything: bool, kubeconfig: Path | None, context: str | None) -> None:
    """Forget the current context's login and cached ticket.

    The kubeconfig stays as it is, so `kubegate login` is all that it takes to come back.

    \b
    Examples:
      kubegate logout
      kubegate logout --all
    """
    if everything:
        owners = {name.partition(".")[0] for name in cache.names()}
    else:
        config = load_kubeconfig(kubeconfig, context)
        if (plugin := entry.plugin_in(config.user)) is None:
            raise SettingError(
                f"cluster {config.cluster_name!r} uses no login; name a --context, or use --all"
            )
        owners = {plugin.id}
    forgotten = [owner for owner in sorted(owners) if _forget(owner)]
    click.echo("Logged out." if forgotten else "You were not logged in.")


def _forget(owner: str) -> bool:
    """Delete one source's entries, and tell whether it had any."""
    with cache.locked(owner):
        try:
            if settings := cache.read(owner + LOGIN_SUFFIX).get("settings"):
                from cli.plugin.login import Login

                Login(owner, settings).revoke()
        except SettingError as error:
            inputs.warn(f"the provider has not withdrawn the refresh token: {error}")
        finally:
            names = [name for name in cache.names() if name.partition(".")[0] == owner]
            for name in names:
                cache.remove(name)
    return bool(names)

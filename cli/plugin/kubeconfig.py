"""Puts the plugin into one context of a person's kubeconfig files, and takes it out again."""

from collections.abc import Iterator

from cli.plugin import entry
from cli.plugin.credential import Plugin
from cli.plugin.sources import FileSource, Settings
from gateway.tickets.kubeconfig import cluster_with_door
from kubegate.cluster.kubeconfig import Kubeconfig, named_entries
from kubegate.cluster.kubeconfig_files import KubeconfigFiles
from kubegate.runtime.errors import SettingError


def put_in(files: KubeconfigFiles, config: Kubeconfig, settings: Settings) -> list[str]:
    """Send the context through the door, with the plugin as its user. Returns warnings."""
    if not config.context_name:
        raise SettingError(f"{config.path} has no context, and so no user to give the plugin")
    user = entry.wrap(config.user, settings)
    files.put("cluster", config.cluster_name, cluster_with_door(config, None))
    name = _own_user_name(files, config)
    files.put("user", name, user)
    context = files.entry("context", config.context_name) or {}
    files.put("context", config.context_name, context | {"user": name})
    return list(_warnings(config, user, settings))


def take_out(files: KubeconfigFiles, config: Kubeconfig) -> None:
    """Give the context's user its own credential back, if the plugin has it."""
    if entry.runs_plugin(config.user):
        files.put("user", config.user_name, entry.unwrap(config.user))


def _own_user_name(files: KubeconfigFiles, config: Kubeconfig) -> str:
    """A user that serves another cluster too is copied, or that cluster would see the tickets."""
    contexts = named_entries(files.merged(), "context").values()
    clusters = {each.get("cluster") for each in contexts if each.get("user") == config.user_name}
    if config.user_name and len(clusters) <= 1:
        return config.user_name
    name = f"{config.user_name or 'kubegate'}@{config.cluster_name}"
    while files.entry("user", name) is not None:
        name += "+"
    return name


def _warnings(config: Kubeconfig, user: entry.User, settings: Settings) -> Iterator[str]:
    if isinstance(source := Plugin(settings, {}).source, FileSource):
        try:
            source.ticket()
        except SettingError as error:
            yield f"kubectl will fail for as long as {error}"
    if entry.holds_secret(user):
        yield "`kubectl config view` now shows this user's key or token, among the plugin's env"
    if config.cluster.get("insecure-skip-tls-verify"):
        yield "with insecure-skip-tls-verify, whoever answers for the server gets the ticket"

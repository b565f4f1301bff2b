"""Puts the plugin into a cluster's contexts in a person's kubeconfig, and takes it out again."""

from collections.abc import Iterator

from cli.plugin import entry
from cli.plugin.credential import Plugin
from cli.plugin.sources import FileSource, Settings
from gateway.tickets.kubeconfig import cluster_with_door
from kubegate.cluster import objects
from kubegate.cluster.kubeconfig import Kubeconfig, named_entries
from kubegate.cluster.kubeconfig_files import KubeconfigFiles
from kubegate.runtime.errors import SettingError


def put_in(files: KubeconfigFiles, config: Kubeconfig, settings: Settings) -> list[str]:
    """Send the cluster through the door, with the plugin in each of its users. Returns warnings."""
    if not config.context_name:
        raise SettingError(f"{config.path} has no context, and so no user to give the plugin")
    user = entry.wrap(config.user, settings)
    files.put("cluster", config.cluster_name, cluster_with_door(config, None))
    warnings = list(_warnings(config, user, settings))
    for name, contexts in _users_of(files, config.cluster_name).items():
        try:
            wrapped = entry.wrap(files.entry("user", name) or {}, settings)
        except SettingError as error:
            warnings.append(f"context {contexts[0]!r} of this cluster gets no ticket: {error}")
            continue
        own_name = _own_user_name(files, name, config.cluster_name)
        files.put("user", own_name, wrapped)
        for each in contexts:
            files.put("context", each, (files.entry("context", each) or {}) | {"user": own_name})
    return warnings


def take_out(files: KubeconfigFiles, config: Kubeconfig) -> None:
    """Give each of the cluster's users its own credential back, if the plugin has it."""
    for name in _users_of(files, config.cluster_name):
        if entry.runs_plugin(user := files.entry("user", name) or {}):
            files.put("user", name, entry.unwrap(user))


def _users_of(files: KubeconfigFiles, cluster: str) -> dict[str, list[str]]:
    """The names of a cluster's contexts, by the name of their user."""
    found: dict[str, list[str]] = {}
    for name, context in named_entries(files.merged(), "context").items():
        if objects.text(context, "cluster") == cluster:
            found.setdefault(objects.text(context, "user"), []).append(name)
    return found


def _own_user_name(files: KubeconfigFiles, user: str, cluster: str) -> str:
    """A user that serves another cluster too is copied, or that cluster would see the tickets."""
    contexts = named_entries(files.merged(), "context").values()
    if user and all(
        each.get("cluster") == cluster for each in contexts if each.get("user") == user
    ):
        return user
    name = f"{user or 'kubegate'}@{cluster}"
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

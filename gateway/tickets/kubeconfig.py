"""Putting a ticket into a kubeconfig, finding it there, and taking it out again."""

from typing import Any
from urllib.parse import urlsplit

from kubegate.cluster import objects
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.errors import SettingError

# Host names ignore case, so every kubeadm certificate is valid for this one, yet no pod sends it.
DOOR_NAME = "KUBERNETES"

# Clients mask a URL's password in their errors but not its user, so the ticket is the password.
_USER = "ticket"
# The extension of a cluster that keeps the tls-server-name which DOOR_NAME has replaced.
_REPLACED = "kubegate-replaced"
_PROXY, _NAME = "proxy-url", "tls-server-name"


def ticket_in(config: Kubeconfig) -> str | None:
    """The ticket in a kubeconfig's proxy-url, if it holds one."""
    try:
        proxy = urlsplit(config.proxy_url or "")
    except ValueError:
        return None
    return proxy.password if proxy.username == _USER else None


def uses_door(config: Kubeconfig) -> bool:
    """Whether its proxy-url is the ticket door, with a ticket or for a plugin that brings one."""
    has_door_name = config.tls_server_name == DOOR_NAME
    is_https = (config.proxy_url or "").startswith("https://")
    return ticket_in(config) is not None or (has_door_name and is_https)


def cluster_with_door(config: Kubeconfig, token: str | None) -> dict[str, Any]:
    """Its cluster, reached through the ticket door. With no `token`, a plugin brings the ticket."""
    if config.proxy_url and not uses_door(config):
        raise SettingError(
            f"{config.path}: cluster {config.cluster_name!r} has a proxy-url of its own, and a"
            " kubeconfig holds only one; remove it first, or use `kubegate run --ticket-file`"
        )
    login = f"{_USER}:{token}@" if token else ""
    cluster = config.cluster | {_PROXY: f"https://{login}{config.address}", _NAME: DOOR_NAME}
    if config.tls_server_name not in (None, DOOR_NAME):
        replaced = {"name": _REPLACED, "extension": {_NAME: config.tls_server_name}}
        cluster["extensions"] = [*_other_extensions(cluster), replaced]
    return cluster


def cluster_without_door(config: Kubeconfig) -> dict[str, Any]:
    """Its cluster as it was before `cluster_with_door`."""
    cluster = dict(config.cluster)
    if not uses_door(config):
        return cluster
    del cluster[_PROXY]
    if config.tls_server_name == DOOR_NAME:
        del cluster[_NAME]
    for entry in objects.items(cluster, "extensions"):
        if objects.text(entry, "name") == _REPLACED:
            cluster[_NAME] = objects.text(entry, "extension", _NAME)
            cluster["extensions"] = _other_extensions(cluster)
            if not cluster["extensions"]:
                del cluster["extensions"]
    return cluster


def with_ticket(config: Kubeconfig, token: str) -> str:
    """The kubeconfig as YAML, with its chosen cluster reached through the ticket door.

    Programs written against release 0.1.0 call this. The commands use `cluster_with_door`.
    """
    # Here, since the gate imports this module and writes no kubeconfig.
    from kubegate.cluster.kubeconfig_files import with_absolute_names
    from kubegate.cluster.kubeconfig_writer import dump

    cluster = cluster_with_door(config, token)
    clusters = [
        entry | {"cluster": cluster}
        if str(entry.get("name") or "").strip() == config.cluster_name
        else entry
        for entry in config.document["clusters"]
    ]
    return dump(with_absolute_names(config.document | {"clusters": clusters}, config.path))


def _other_extensions(cluster: dict[str, Any]) -> list[Any]:
    listed = objects.items(cluster, "extensions")
    return [entry for entry in listed if objects.text(entry, "name") != _REPLACED]

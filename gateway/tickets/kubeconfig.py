"""Putting a ticket into a kubeconfig, and finding it there again."""

import copy
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.errors import SettingError

# Host names ignore case, so every kubeadm certificate is valid for this one, yet no pod sends it.
DOOR_NAME = "KUBERNETES"

# Clients mask a URL's password in their errors but not its user, so the ticket is the password.
_USER = "ticket"
_FILE_FIELDS = {
    "cluster": ("certificate-authority",),
    "user": ("client-certificate", "client-key", "tokenFile"),
}


def ticket_in(config: Kubeconfig) -> str | None:
    """The ticket in a kubeconfig's proxy-url, if it holds one."""
    try:
        proxy = urlsplit(config.proxy_url or "")
    except ValueError:
        return None
    return proxy.password if proxy.username == _USER else None


def with_ticket(config: Kubeconfig, token: str) -> str:
    """The kubeconfig as YAML, with its chosen cluster reached through the ticket door."""
    if config.proxy_url and ticket_in(config) is None:
        raise SettingError(
            f"{config.path}: cluster {config.cluster_name!r} has a proxy-url of its own, and a"
            " kubeconfig holds only one; remove it first"
        )
    document = copy.deepcopy(config.document)
    for entry in document["clusters"]:
        if str(entry.get("name") or "").strip() == config.cluster_name:
            entry["cluster"] = {  # A new mapping, since YAML anchors may share the old one.
                **entry["cluster"],
                "proxy-url": f"https://{_USER}:{token}@{config.address}",
                "tls-server-name": DOOR_NAME,
            }
    _anchor_files(document, config.path.absolute().parent)
    return yaml.safe_dump(document, sort_keys=False, width=float("inf"))


def _anchor_files(document: dict[str, Any], folder: Path) -> None:
    """Relative names start from the kubeconfig's folder, and the copy may be saved elsewhere."""
    for kind, keys in _FILE_FIELDS.items():
        for entry in document.get(f"{kind}s") or []:
            body = entry.get(kind) or {}
            body.update({key: str(folder / str(body[key])) for key in keys if body.get(key)})

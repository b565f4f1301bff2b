"""A newcomer's first context: the cluster's address, its verified CA, and a user who logs in."""

import base64
import os
import sys
from collections.abc import Collection
from pathlib import Path

import click
from cryptography.hazmat.primitives.serialization import Encoding

from cli import pinning
from cli.plugin import entry
from cli.plugin.options import ca_data
from cli.plugin.sources import Settings
from gateway.tickets.kubeconfig import DOOR_NAME
from kubegate.cluster.kubeconfig import named_entries, url_address
from kubegate.cluster.kubeconfig_files import ADMIN_KUBECONFIG, KubeconfigFiles, default_paths
from kubegate.runtime.documents import read_text
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort

DEFAULT_PORT = 6443


def parse_server(text: str) -> HostPort:
    """HOST, HOST:PORT, or the URL that a kubeconfig has."""
    return url_address(text, "it") if "://" in text else HostPort.parse(text, DEFAULT_PORT)


def has_terminal() -> bool:
    return sys.stdin.isatty() or sys.stderr.isatty()


def own_files(path: Path | None) -> KubeconfigFiles:
    """The files that kubectl reads. On a control plane, kubeadm's admin.conf is not among them."""
    if path is None and not os.environ.get("KUBECONFIG") and default_paths() == [ADMIN_KUBECONFIG]:
        path = Path.home() / ".kube/config"
    return KubeconfigFiles.find(path)


def cluster_ca(server: HostPort, pins: Collection[str], file: Path | None) -> str:
    """The CA in base64: the file's, or those in the gate's handshake that match a pin."""
    if file:
        return ca_data(read_text(file), str(file))
    if not pins:
        raise SettingError("SERVER needs --ca-cert-hash or --ca-file, to tell it from an impostor")
    try:
        shown = pinning.shown_by(server)
    except OSError as error:
        raise click.ClickException(f"cannot reach {server}: {describe(error)}") from None
    pinned = [each.public_bytes(Encoding.PEM) for each in shown if pinning.pin_of(each) in pins]
    if not pinned:
        raise click.ClickException(pinning.mismatch(f"{server} shows", shown))
    return base64.b64encode(b"".join(pinned)).decode()


def add(files: KubeconfigFiles, name: str, server: HostPort, ca: str, settings: Settings) -> None:
    """Add a cluster, user and context called `name`, or update those of an earlier login."""
    _require_free(files, name, server)
    cluster = {
        "server": f"https://{server}",
        "certificate-authority-data": ca,
        "proxy-url": f"https://{server}",
        "tls-server-name": DOOR_NAME,
    }
    files.put("cluster", name, cluster)
    files.put("user", name, entry.wrap(files.entry("user", name) or {}, settings))
    files.put(
        "context", name, (files.entry("context", name) or {}) | {"cluster": name, "user": name}
    )


def _require_free(files: KubeconfigFiles, name: str, server: HostPort) -> None:
    merged = files.merged()
    cluster, user, context = (
        named_entries(merged, k).get(name) for k in ("cluster", "user", "context")
    )
    is_earlier_login = (
        entry.runs_plugin(user or {})
        and (cluster or {}).get("server") in (None, f"https://{server}")
        and all((context or {}).get(key) in (None, name) for key in ("cluster", "user"))
    )
    if not is_earlier_login and (cluster or user or context):
        raise SettingError(
            f"{files} already has another {name!r}; choose a --name for this cluster"
        )

"""Runs a kubeconfig's `exec` plugin, as for an OIDC login. Only commands do, never daemons."""

import base64
import json
import os
import sys
from dataclasses import dataclass

from kubegate.cluster import objects
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError, describe

# Long enough to log in with a browser.
PLUGIN_TIMEOUT_SECONDS = 300

_CLUSTER_FIELDS = (
    "tls-server-name",
    "insecure-skip-tls-verify",
    "proxy-url",
    "disable-compression",
)


@dataclass(frozen=True, repr=False)
class PluginCredential:
    """What a plugin printed: a token, or a certificate with its key."""

    token: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = None


def run_credential_plugin(kubeconfig: Kubeconfig) -> PluginCredential:
    """What the user's plugin gives, or nothing if there is none. Raises SettingError.

    As in kubectl, a token or a certificate beside the plugin is used in its place.
    """
    plugin = kubeconfig.user.get("exec")
    if kubeconfig.token or (kubeconfig.certificate and kubeconfig.key):
        return PluginCredential()
    if not plugin:
        stored = objects.text(kubeconfig.user, "auth-provider", "config", "id-token")
        return PluginCredential(stored.encode() or None)
    try:
        status = objects.field(json.loads(_run(plugin, kubeconfig)), "status")
    except ValueError:
        status = None
    parts = ("token", "clientCertificateData", "clientKeyData")
    token, cert, key = (objects.text(status, part).encode() or None for part in parts)
    if not token and not cert:
        raise SettingError(f"{kubeconfig.path}: its exec plugin printed no credential")
    return PluginCredential(token, cert, key)


def cluster_info(plugin: object, kubeconfig: Kubeconfig) -> dict[str, object]:
    """What the plugin is told of the cluster. Only on request does it get more than the server."""
    info: dict[str, object] = {"server": kubeconfig.server}
    if objects.field(plugin, "provideClusterInfo") is not True:
        return info
    cluster = kubeconfig.cluster
    info |= {key: cluster[key] for key in _CLUSTER_FIELDS if cluster.get(key)}
    if ca := kubeconfig.ca:
        data = ca if isinstance(ca, bytes) else read_bytes(ca)
        info["certificate-authority-data"] = base64.b64encode(data).decode()
    for entry in objects.items(cluster, "extensions"):
        if objects.text(entry, "name") == "client.authentication.k8s.io/exec":
            info["config"] = objects.field(entry, "extension")
    return info


def _run(plugin: object, kubeconfig: Kubeconfig) -> bytes:
    from gevent import subprocess  # Here, so that daemons do not carry it.

    program = objects.text(plugin, "command")
    if os.path.dirname(program):
        program = str(kubeconfig.path.absolute().parent / program)
    mode = objects.text(plugin, "interactiveMode")
    interactive = mode != "Never" and sys.stdin.isatty()
    if mode == "Always" and not interactive:
        raise SettingError(f"{kubeconfig.path}: its exec plugin needs a terminal")
    request = {
        "apiVersion": objects.text(plugin, "apiVersion"),
        "kind": "ExecCredential",
        "spec": {"interactive": interactive, "cluster": cluster_info(plugin, kubeconfig)},
    }
    variables = {
        objects.text(entry, "name"): objects.text(entry, "value")
        for entry in objects.items(plugin, "env")
    }
    try:
        finished = subprocess.run(
            [program, *map(str, objects.items(plugin, "args"))],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=PLUGIN_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        failure = f"took more than {PLUGIN_TIMEOUT_SECONDS} s"
    except OSError as error:
        hint = objects.text(plugin, "installHint") if isinstance(error, FileNotFoundError) else ""
        failure = f"cannot be run ({describe(error)}) {hint}".strip()
    else:
        if finished.returncode == 0:
            return bytes(finished.stdout)
        failure = f"exited with code {finished.returncode}"
    raise SettingError(f"{kubeconfig.path}: its exec plugin {failure}")

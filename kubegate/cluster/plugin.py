"""Runs a kubeconfig's `exec` plugin, as for an OIDC login. Only commands do, never daemons."""

import json
import os
import sys
from dataclasses import dataclass

from kubegate.cluster import objects
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.errors import SettingError, describe

# Long enough to log in with a browser.
PLUGIN_TIMEOUT_SECONDS = 300


@dataclass(frozen=True, repr=False)
class PluginCredential:
    """What a plugin printed: a token, or a certificate with its key."""

    token: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = None


def run_credential_plugin(kubeconfig: Kubeconfig) -> PluginCredential:
    """What the user's plugin gives, or nothing if there is none. Raises SettingError."""
    plugin = kubeconfig.user.get("exec")
    if not plugin:
        return PluginCredential()
    try:
        status = objects.field(json.loads(_run(plugin, kubeconfig)), "status")
    except ValueError:
        status = None
    parts = ("token", "clientCertificateData", "clientKeyData")
    token, cert, key = (objects.text(status, part).encode() or None for part in parts)
    if not token and not cert:
        raise SettingError(f"{kubeconfig.path}: its exec plugin printed no credential")
    return PluginCredential(token, cert, key)


def _run(plugin: object, kubeconfig: Kubeconfig) -> bytes:
    from gevent import subprocess  # Here, so that daemons do not carry it.

    program = objects.text(plugin, "command")
    if os.sep in program:
        program = str(kubeconfig.path.absolute().parent / program)
    interactive = objects.text(plugin, "interactiveMode") != "Never" and sys.stdin.isatty()
    request = {
        "apiVersion": objects.text(plugin, "apiVersion"),
        "kind": "ExecCredential",
        "spec": {"interactive": interactive, "cluster": {"server": kubeconfig.server}},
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
        failure = f"cannot be run ({describe(error)})"
    else:
        if finished.returncode == 0:
            return bytes(finished.stdout)
        failure = f"exited with code {finished.returncode}"
    raise SettingError(f"{kubeconfig.path}: its exec plugin {failure}")

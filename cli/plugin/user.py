"""The user's own Kubernetes credential, found in a kubeconfig's user entry as client-go would."""

import binascii
import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from cli.plugin import inputs
from kubegate.runtime.errors import SettingError

# client-go reads a tokenFile again this often, so a running client asks the plugin as often.
REREAD_SECONDS = 60
FILE_FIELDS = ("client-certificate", "client-key", "tokenFile")
FIELDS = (*FILE_FIELDS, "client-certificate-data", "client-key-data", "token", "exec")

Request = Mapping[str, Any]
"""The `spec` of the ExecCredential that a client passes to a plugin."""


class UserCredential(NamedTuple):
    """A token, a certificate with its key, both or neither. `expires_at` is when to look again."""

    token: str
    certificate: str
    key: str
    expires_at: float


def check_shape(user: Mapping[str, Any]) -> None:
    """Raise SettingError for an entry that client-go would refuse to read."""
    for field in FILE_FIELDS:
        if not isinstance(user.get(field) or "", str):
            raise SettingError(f"the user's {field} must be a file's name")
    plugin = user.get("exec")
    if plugin and not (
        isinstance(plugin, dict)
        and plugin.get("command")
        and all(isinstance(plugin.get(part) or [], list) for part in ("args", "env"))
        and all(isinstance(each, dict) and "name" in each for each in plugin.get("env") or [])
    ):
        raise SettingError("the user's exec needs a command, and lists as its args and env")


def credential_of(user: Mapping[str, Any], request: Request) -> UserCredential:
    """Read the entry's files, or run its plugin. Raises SettingError."""
    token = inputs.read_text(user["tokenFile"]) if user.get("tokenFile") else user.get("token")
    certificate, key = _pem(user, "client-certificate"), _pem(user, "client-key")
    if certificate and not key:
        raise SettingError("the kubeconfig's user has a client certificate and no client-key")
    if user.get("exec") and not (token or certificate):
        return _from_plugin(user["exec"], request)
    has_files = any(user.get(field) for field in FILE_FIELDS)
    expires_at = time.time() + REREAD_SECONDS if has_files else float("inf")
    return UserCredential(str(token or "").strip(), certificate, key, expires_at)


def _pem(user: Mapping[str, Any], field: str) -> str:
    embedded = str(user.get(f"{field}-data") or "").strip()
    if not embedded:
        return inputs.read_text(user[field]) if user.get(field) else ""
    if embedded.startswith("-----BEGIN"):
        return embedded
    try:
        return inputs.decode(binascii.a2b_base64(embedded + "=="), f"{field}-data")
    except ValueError:
        raise SettingError(f"{field}-data is not base64") from None


def _from_plugin(plugin: Mapping[str, Any], request: Request) -> UserCredential:
    title, mode = f"the exec plugin {plugin.get('command')}", plugin.get("interactiveMode")
    interactive = bool(request.get("interactive")) and mode != "Never"
    if mode == "Always" and not interactive:
        raise SettingError(f"{title} needs a terminal on standard input")
    cluster = {"cluster": request.get("cluster")} if plugin.get("provideClusterInfo") else {}
    passed = {
        "apiVersion": plugin.get("apiVersion"),
        "kind": "ExecCredential",
        "spec": {"interactive": interactive, **cluster},
    }
    variables = {str(each["name"]): str(each.get("value", "")) for each in plugin.get("env") or []}
    variables["KUBERNETES_EXEC_INFO"] = json.dumps(passed)
    command = [str(word) for word in (plugin.get("command"), *(plugin.get("args") or []))]
    output = inputs.output_of(command, title, interactive, variables)
    try:
        status = json.loads(output)["status"]
        parts = ("token", "clientCertificateData", "clientKeyData")
        token, certificate, key = (str(status.get(part) or "") for part in parts)
        if bool(certificate) != bool(key) or not (token or certificate):
            raise ValueError
        return UserCredential(token, certificate, key, _time(status.get("expirationTimestamp")))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SettingError(f"{title} printed no credential") from None


def _time(timestamp: str | None) -> float:
    from datetime import datetime

    return datetime.fromisoformat(timestamp).timestamp() if timestamp else float("inf")

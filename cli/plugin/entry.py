"""Rewrites a kubeconfig's user entry to run the plugin, and back.

client-go lets a token or a certificate win over `exec`. So the user's own credential moves into a
variable of the plugin, which passes it on.
"""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from cli.plugin import credential
from cli.plugin.credential import Plugin
from cli.plugin.inputs import USER_VARIABLE
from cli.plugin.sources import Settings
from cli.plugin.user import FIELDS
from kubegate.cluster import objects
from kubegate.runtime.errors import SettingError

User = Mapping[str, Any]

_SUBCOMMAND = "credential"
_UNSUPPORTED = ("auth-provider", "username", "password")
_INSTALL_HINT = "This cluster is behind KubeGate. Install kubegate, and put it on your PATH."


def wrap(user: User, settings: Settings) -> dict[str, Any]:
    """The entry with the plugin around its credential, in the place of an earlier one.

    A plugin is not told where its kubeconfig is, so file names in `user` must be absolute. Raises
    SettingError.
    """
    earlier = objects.items(user, "exec", "env") if runs_plugin(user) else []
    variables = [each for each in earlier if objects.text(each, "name") != USER_VARIABLE]
    user = unwrap(user)
    if unsupported := [field for field in _UNSUPPORTED if user.get(field)]:
        raise SettingError(
            f"the plugin cannot pass on a user's {unsupported[0]}, only a certificate, a token or "
            "another plugin's credential"
        )
    if settings.get("ticket-file") == "-":
        raise SettingError("the plugin reads --ticket-file again and again, so it cannot be -")
    own = {field: user[field] for field in FIELDS if user.get(field)}
    if Plugin(settings, own).source is None and not own.keys() & {"token", "tokenFile", "exec"}:
        raise SettingError(
            "name where tickets come from: --ticket-file, --ticket-command, --ticket-env, "
            "--ticket-github or --issuer"
        )
    if own:
        variables.append({"name": USER_VARIABLE, "value": json.dumps(own)})
    plugin = {
        "apiVersion": credential.API_VERSION,
        "command": _program(),
        "args": [_SUBCOMMAND, *credential.arguments_of(settings)],
        **({"env": variables} if variables else {}),
        "interactiveMode": "IfAvailable",
        "provideClusterInfo": True,
        "installHint": _INSTALL_HINT,
    }
    return {key: value for key, value in user.items() if key not in FIELDS} | {"exec": plugin}


def unwrap(user: User) -> dict[str, Any]:
    """The entry with its own credential back in the plugin's place. Any other is unchanged."""
    if not runs_plugin(user):
        return dict(user)
    return _wrapped_in(user) | {key: value for key, value in user.items() if key != "exec"}


def without_carrier(user: User) -> dict[str, Any]:
    """The entry for a client that does not pass the door: its Kubernetes credential alone."""
    plugin = plugin_in(user)
    if plugin is None or plugin.user:
        return unwrap(user)
    return wrap(user, {**plugin.settings, credential.TOKEN_ONLY_FLAG: "true"})


def runs_plugin(user: User) -> bool:
    program = PureWindowsPath(objects.text(user, "exec", "command")).stem  # It splits at / too.
    return program == "kubegate" and objects.items(user, "exec", "args")[:1] == [_SUBCOMMAND]


def plugin_in(user: User) -> Plugin | None:
    """The plugin that the entry runs, if it is ours. Raises SettingError."""
    if not runs_plugin(user):
        return None
    settings = credential.settings_in(list(map(str, objects.items(user, "exec", "args")[1:])))
    if settings is None:
        raise SettingError(
            "each argument of `kubegate credential` in the kubeconfig must be one of its flags, "
            "written as --flag=value"
        )
    return Plugin(settings, _wrapped_in(user))


def holds_secret(user: User) -> bool:
    """Whether the plugin's variable has a key or token, which `kubectl config view` would show."""
    return bool(_wrapped_in(user).keys() & {"token", "client-key-data"})


def _wrapped_in(user: User) -> dict[str, Any]:
    for variable in objects.items(user, "exec", "env"):
        if objects.text(variable, "name") == USER_VARIABLE:
            return credential.json_object(objects.text(variable, "value"), USER_VARIABLE)
    return {}


def _program() -> str:
    """The bare name serves on any machine. Where PATH lacks it, only our own path can work."""
    is_command = Path(sys.argv[0]).stem == "kubegate"
    return (
        os.path.abspath(sys.argv[0]) if is_command and not shutil.which("kubegate") else "kubegate"
    )

"""The flags that name a ticket's source, for the commands that take one."""

import base64
import functools
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cli import options
from cli.plugin.credential import CLIENT_KEY_FLAG
from cli.plugin.sources import (
    LOGIN_FLAGS,
    SOURCE_FLAGS,
    CommandSource,
    source_of,
)
from kubegate.runtime.documents import read_text
from kubegate.runtime.errors import SettingError

Callback = Callable[..., Any]

_LOGIN = options.together(
    click.option("--issuer", metavar="URL", help="Log in at this OpenID Connect provider."),
    click.option("--client-id", metavar="ID", help="The cluster's client at the provider."),
    click.option(
        "--client-secret",
        metavar="TEXT",
        help="For a provider that gives even desktop programs one. It is not kept secret.",
    ),
    click.option(
        "--scope",
        metavar="NAMES",
        help="The scopes to ask for besides openid, with commas between them.  [default: those "
        "of offline_access, email, profile and groups that the provider lists]",
    ),
    click.option(
        "--issuer-ca-file", type=options.FILE, help="The provider's CA, if it is private."
    ),
    click.option("--issuer-ca-data", metavar="BASE64", help="That file's content, in base64."),
    click.option(
        "--redirect-uri",
        metavar="URL",
        help="Where on this machine the browser returns to.  "
        "[default: http://127.0.0.1:PORT/callback, with any free port]",
    ),
    click.option(
        "--prompt",
        metavar="WORD",
        help="OpenID Connect's `prompt`.  [default: consent, with the scope offline_access]",
    ),
    click.option(
        "--flow",
        type=click.Choice(["browser", "device"]),
        help="Log in with this machine's browser, or with a code on any device.  "
        "[default: device over SSH or with no browser]",
    ),
)
ticket_file = click.option(
    "--ticket-file",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path),
    help="A file that holds the ticket.",
)
sources_but_file = options.together(
    click.option("--ticket-command", metavar="COMMAND", help="A command that prints a ticket."),
    click.option(
        "--ticket-env",
        metavar="NAME",
        help="A variable that holds the ticket, such as one of a GitLab job's `id_tokens`.",
    ),
    click.option(
        "--ticket-github",
        metavar="AUDIENCE",
        help="Use the token of this GitHub Actions job, for this audience.",
    ),
    _LOGIN,
)
ticket_client_key = click.option(
    "--ticket-client-key",
    type=options.FILE,
    help="The private key that the ticket is bound to, for a user with no client certificate.",
)


def ticket_source(callback: Callback) -> Callback:
    """Adds every source's flags. The command gets `source: TicketSource | None` in their place."""

    @functools.wraps(callback)
    def with_source(**values: Any) -> Any:
        settings = take_settings(values)
        return callback(source=source_of(settings), **values)

    return ticket_file(sources_but_file(with_source))


def login_settings(callback: Callback) -> Callback:
    """Adds a login's flags. The command gets `settings: dict[str, str]` in their place."""

    @functools.wraps(callback)
    def with_settings(**values: Any) -> Any:
        settings = take_settings(values)
        return callback(settings=settings, **values)

    return _LOGIN(with_settings)


def settings_of(values: dict[str, Any]) -> dict[str, str]:
    """The plugin's settings, from the values of a source's flags and of `ticket_client_key`."""
    key = values.get("ticket_client_key")
    return take_settings(values) | ({CLIENT_KEY_FLAG: _absolute(str(key))} if key else {})


def take_settings(values: dict[str, Any]) -> dict[str, str]:
    """Remove a source's flags from a command's values. The result holds in any working folder."""
    settings = {}
    for flag in (*SOURCE_FLAGS, *LOGIN_FLAGS, "issuer-ca-file"):
        if (value := values.pop(flag.replace("-", "_"), None)) is not None:
            settings[flag] = str(value).strip()
            if not settings[flag]:
                raise SettingError(f"--{flag} is empty")
    if settings.get("ticket-file", "-") != "-":
        settings["ticket-file"] = _absolute(settings["ticket-file"])
    if "ticket-command" in settings:
        program, *arguments = CommandSource(settings).words()
        if os.path.dirname(program):
            settings["ticket-command"] = shlex.join([_absolute(program), *arguments])
    if file := settings.pop("issuer-ca-file", None):
        settings["issuer-ca-data"] = ca_data(read_text(Path(file)), file)
    return settings


def ca_data(pem: str, origin: str) -> str:
    """The certificates in a text, and nothing else of it, as the value of --issuer-ca-data."""
    from cryptography.hazmat.primitives.serialization import Encoding

    from kubegate.wire.certificates import load_certificates

    try:
        certificates = load_certificates(pem.encode(), "CA bundle")
    except ValueError as error:
        raise SettingError(f"{origin}: {error}") from None
    return base64.b64encode(b"".join(c.public_bytes(Encoding.PEM) for c in certificates)).decode()


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))

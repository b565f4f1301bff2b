"""The exec plugin: answers a client with the user's credential and a carrier that holds the ticket.

client-go asks again at its first request after `expirationTimestamp`, and closes its connections if
the certificates differ by a byte. So a carrier changes only with its ticket, and the timestamp is
as late as the ticket and the user's credential allow.
"""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cli.plugin import cache, claims, inputs, renewer
from cli.plugin.sources import LOGIN_FLAGS, RETRY_SECONDS, SOURCE_FLAGS, Settings, source_of
from cli.plugin.user import Request, UserCredential, check_shape, credential_of
from kubegate.runtime.errors import SettingError

API_VERSION = "client.authentication.k8s.io/v1"
CLIENT_KEY_FLAG = "ticket-client-key"
TOKEN_ONLY_FLAG = "token-only"
_FLAGS = {f"--{flag}" for flag in (*SOURCE_FLAGS, *LOGIN_FLAGS, CLIENT_KEY_FLAG, TOKEN_ONLY_FLAG)}


class Answer(NamedTuple):
    """What a client shows to the door and to the API server, and until when."""

    ticket: str
    token: str
    chain: str
    key: str
    thumbprint: str
    """Of `key`. It ties a renewal to the client's open connections."""
    expires_at: float


class Plugin:
    """One kubeconfig user's plugin: its flags, and the user's own credential that it wraps.

    With no source, the user's own token is the ticket. With no credential, the ticket is the token.
    """

    def __init__(self, settings: Settings, user: Mapping[str, Any]) -> None:
        check_shape(user)
        self.settings, self.user = settings, user
        self.source = source_of(settings)
        self.id = self.source.id if self.source else cache.digest(json.dumps(user, sort_keys=True))
        """What the names of its entries in the cache start with."""

    def ticket(self, interactive: bool = False, cluster: Mapping[str, Any] | None = None) -> str:
        """The ticket to show now. A wrapped plugin may ask for `cluster`. Raises SettingError."""
        if self.source:
            return self.source.ticket(interactive)
        request = {"interactive": interactive, "cluster": cluster}
        return _own_ticket(credential_of(self.user, request))

    def answer(self, request: Request) -> Answer:
        own = credential_of(self.user, request)
        # A login needs a person to read standard error, and works while kubectl reads a pipe.
        interactive = bool(request.get("interactive")) or sys.stderr.isatty()
        ticket = self.source.ticket(interactive) if self.source else _own_ticket(own)
        due = max(claims.last_use_time(ticket), time.time() + RETRY_SECONDS)
        if self.settings.get(TOKEN_ONLY_FLAG) == "true":
            return Answer(ticket, token=ticket, chain="", key="", thumbprint="", expires_at=due)
        key = own.key if own.certificate else self._client_key()
        carrier = self._carrier(ticket, own.certificate, "" if own.certificate else key)
        return Answer(
            ticket,
            token=own.token or ("" if own.certificate else ticket),
            chain=f"{own.certificate.strip()}\n{carrier['pem']}".lstrip(),
            key=key,
            thumbprint=carrier["thumbprint"],
            expires_at=min(due, own.expires_at),
        )

    def _client_key(self) -> str:
        """The carrier's key, for a user who has none. It stays the same from ticket to ticket."""
        if path := self.settings.get(CLIENT_KEY_FLAG):
            return inputs.read_text(path)
        name = f"{self.id}.key"
        if not (pem := cache.read(name).get("pem")):
            from gateway.tickets.client_key import generate_client_key

            with cache.locked(name):
                pem = cache.read(name).get("pem") or generate_client_key().decode()
                cache.write(name, {"pem": pem})
        return str(pem)

    def _carrier(self, ticket: str, certificate: str, key: str) -> cache.Entry:
        name, made_for = f"{self.id}.carrier-{cache.digest(certificate, key)}", cache.digest(ticket)
        entry = cache.read(name)
        if entry.get("for") != made_for:
            from cli.plugin.carrying import carrier_for

            pem, thumbprint = carrier_for(ticket, certificate, key)
            entry = {"for": made_for, "pem": pem, "thumbprint": thumbprint}
            cache.write(name, entry)
        return entry


def _own_ticket(own: UserCredential) -> str:
    return claims.checked(own.token, "with no source of tickets named, the user's own token")


def arguments_of(settings: Settings) -> list[str]:
    return [f"--{flag}={value}" for flag, value in settings.items()]


def settings_in(arguments: Sequence[str]) -> dict[str, str] | None:
    """The inverse of `arguments_of`, or None for arguments that it would not have written."""
    pairs = [argument.partition("=") for argument in arguments]
    if not all(flag in _FLAGS and value for flag, _, value in pairs):
        return None
    return {flag.removeprefix("--"): value for flag, _, value in pairs}


def json_object(text: str, origin: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise SettingError(f"{origin} is not a JSON object")
    return value


def from_environment(settings: Settings) -> tuple[Plugin, dict[str, Any]]:
    """The plugin, and the ExecCredential with which its client asks."""
    user, asked = (
        json_object(os.environ.get(name, ""), name)
        for name in (inputs.USER_VARIABLE, "KUBERNETES_EXEC_INFO")
    )
    return Plugin(settings, user), asked


def main(settings: Settings) -> int:
    """Print the ExecCredential, and return the exit code."""
    try:
        if sys.stdout.isatty():
            raise SettingError("`kubegate credential` prints secrets, and is for kubectl to run")
        plugin, asked = from_environment(settings)
        request = asked.get("spec") or {}
        answer = plugin.answer(request)
    except SettingError as error:
        print(f"kubegate: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    parts = {
        "token": answer.token,
        "clientCertificateData": answer.chain,
        "clientKeyData": answer.key,
        "expirationTimestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(answer.expires_at)),
    }
    status = {name: value for name, value in parts.items() if value}
    version = asked.get("apiVersion") or API_VERSION
    print(
        json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}), flush=True
    )
    if answer.thumbprint and request.get("cluster"):
        renewer.start(arguments_of(settings), answer.ticket, answer.thumbprint)
    return 0

"""Proves a new login: through the door and to the API server, as kubectl will go."""

import base64
import json
import sys
from contextlib import closing
from http import HTTPStatus

import click

from cli.plugin.credential import Plugin
from gateway.tickets.kubeconfig import DOOR_NAME
from kubegate.cluster import objects
from kubegate.cluster.connect import CONNECT_TIMEOUT_SECONDS, connect_through
from kubegate.cluster.http import HttpConnection, HttpError
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.certificates import TlsBundle
from kubegate.wire.http_connect import printable

_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
_JSON = {"Content-Type": "application/json"}
_FROM_GATE = "kubegate: "


def user_name(config: Kubeconfig, plugin: Plugin) -> str:
    """Who the API server takes the user for, if it says. Raises ClickException on a refusal."""
    if config.ca is None:
        return ""  # Only kubectl knows which of the system's CAs it would trust.
    ca = config.ca if isinstance(config.ca, bytes) else read_bytes(config.ca)
    cluster = {"server": config.server, "certificate-authority-data": base64.b64encode(ca).decode()}
    answer = plugin.answer({"cluster": cluster, "interactive": sys.stdin.isatty()})
    try:
        bundle = TlsBundle.parse(ca, answer.chain.encode(), answer.key.encode())
    except ValueError as error:
        raise SettingError(f"{config.path}: {error}") from None
    try:
        door = config.proxy_url or f"https://{config.address}"
        tls = connect_through(door, config.address, DOOR_NAME, bundle, CONNECT_TIMEOUT_SECONDS)
        with closing(HttpConnection(tls)) as connection:
            response = connection.request(
                "POST",
                _REVIEWS,
                token=answer.token or None,
                headers=_JSON,
                body=json.dumps(_REVIEW).encode(),
            )
        if response.status == HTTPStatus.UNAUTHORIZED:
            raise click.ClickException(_unauthorized(plugin))
        review = response.json() if response.status == HTTPStatus.CREATED else {}
    except OSError as error:
        raise click.ClickException(_failure(config, error)) from None
    return objects.text(review, "status", "userInfo", "username")


def _failure(config: Kubeconfig, error: OSError) -> str:
    if not (isinstance(error, HttpError) and str(error).startswith(_FROM_GATE)):
        return f"you are logged in, but cannot reach {config.address}: {describe(error)}"
    reason = printable(str(error).removeprefix(_FROM_GATE))
    return (
        f"you are logged in, but the gate refuses: {reason}. `kubegate login --force` logs in "
        "afresh, and the gate's log tells the operator more"
    )


def _unauthorized(plugin: Plugin) -> str:
    if plugin.user:
        return "the gate lets you in, but the API server refuses the kubeconfig's own credential"
    return (
        "the gate lets you in, but the API server does not take this provider's tokens. With a "
        "kubeconfig of your own, give `kubegate ticket kubeconfig --plugin` the same --issuer"
    )

"""The ways from a client to an API server: the kubeconfig's own, or straight to a control plane."""

import errno
import zlib
from contextlib import closing
from urllib.parse import urlsplit

from kubegate.cluster import objects
from kubegate.cluster.connect import (
    CONTROL_PLANE_NAME,
    connect_named,
    connect_server,
    connect_through,
    require_bundle,
)
from kubegate.cluster.http import MAX_BODY_BYTES, HttpConnection, HttpError, Response, parse_object
from kubegate.cluster.identity import Credentials
from kubegate.cluster.kubeconfig import url_address
from kubegate.cluster.objects import Object
from kubegate.runtime.errors import describe
from kubegate.view.reports import text_in
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline
from kubegate.wire.tls import TlsSocket

DIRECT_CONNECT_SECONDS = 3.0  # Lockdown drops a laptop's packets to a control plane's own address.
_MAX_MESSAGE_LENGTH = 800
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH)


class ViewError(Exception):
    """A request failed, and the message says why. `status` is the HTTP status, or 0 for none.

    `unreachable` means that nothing took the connection.
    """

    def __init__(self, message: str, status: int = 0, *, unreachable: bool = False) -> None:
        super().__init__(message)
        self.status, self.unreachable = status, unreachable


def get(credentials: Credentials, server: HostPort | None, path: str, timeout: float) -> Object:
    """GET a JSON object on a new connection, to `server` or else the kubeconfig's."""
    config = credentials.kubeconfig()
    if config is None:
        raise ViewError(credentials.problem or "there is no kubeconfig")
    address, connected = server or config.address, False
    try:
        with deadline(timeout, "the request"):
            connection = HttpConnection(_connect(credentials, server, timeout), str(address))
            connected = True
            with closing(connection):
                response = connection.start(
                    "GET",
                    path if server else config.path_prefix + path,
                    token=credentials.token(),
                    headers={"Accept": "application/json, */*", "Accept-Encoding": "gzip"},
                )
                response.body = connection.read_body()
        return _document(response)
    except OSError as error:
        if connected:
            raise ViewError(f"no answer from {address}: {describe(error)}") from None
        unreachable = (
            isinstance(error, TimeoutError | ConnectionRefusedError) or error.errno in _NO_ROUTE
        )
        message = f"cannot reach {address}: {describe(error)}"
        raise ViewError(message, unreachable=unreachable) from None


def _connect(credentials: Credentials, server: HostPort | None, timeout: float) -> TlsSocket:
    config = credentials.kubeconfig()
    if server is None or config is None:
        return connect_server(credentials, timeout)
    bundle, timeout = require_bundle(credentials), min(timeout, DIRECT_CONNECT_SECONDS)
    name = config.tls_server_name or CONTROL_PLANE_NAME
    proxy = config.proxy_url or config.environment_proxy
    if proxy is None:
        return connect_named(server, name, bundle, timeout)
    if config.proxy_url and url_address(proxy, "proxy-url") == config.address:
        # The ticket door is on the server's own address, so this control plane has one too.
        parts = urlsplit(proxy)
        login, at, _ = parts.netloc.rpartition("@")
        proxy = parts._replace(netloc=f"{login}{at}{server}").geturl()
    return connect_through(proxy, server, config.tls_server_name, bundle, timeout)


def _document(response: Response) -> Object:
    body = response.body
    if response.headers.get("content-encoding") == "gzip":
        try:
            body = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(body, MAX_BODY_BYTES)
        except zlib.error:
            raise HttpError("the answer is not valid gzip") from None
    if response.status == 200:
        return parse_object(body)
    try:
        said = objects.text(parse_object(body), "message")
    except HttpError:
        said = body.decode(errors="replace").strip()
    raise ViewError(text_in(said or response.reason, limit=_MAX_MESSAGE_LENGTH), response.status)

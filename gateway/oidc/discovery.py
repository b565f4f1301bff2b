"""Fetches an issuer's keys, by OpenID Connect Discovery. Every failure is a FetchError.

Only the address that the operator gave is asked, and the one that the issuer's own document names.
No redirect is followed. `HTTPS_PROXY` and `NO_PROXY` are honoured.
"""

import ssl
from contextlib import closing
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from gateway.oidc.jwks import KeySet, KeySetError
from gateway.oidc.urls import https_address
from kubegate.cluster.connect import connect_named, connect_through
from kubegate.cluster.http import HttpConnection, HttpError, parse_object
from kubegate.cluster.web_proxy import proxy_from_environment
from kubegate.runtime.errors import describe
from kubegate.runtime.threads import DISK
from kubegate.wire.certificates import TlsBundle, client_context
from kubegate.wire.http_connect import printable
from kubegate.wire.sockets import deadline
from kubegate.wire.tls import TlsError, TlsSocket

FETCH_SECONDS = 10.0  # For each of the two documents, from the name lookup to the last byte.
MAX_DOCUMENT_BYTES = 256 * 1024  # Microsoft Entra's key set, with its certificates, has 20 KiB.

_DISCOVERY_PATH = "/.well-known/openid-configuration"
_NOT_PUBLIC = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class FetchError(OSError):
    """The keys could not be fetched. The message names the address and the cause."""


def fetch_keys(issuer: str, jwks_url: str = "", ca: str = "") -> KeySet:
    """The keys that an issuer publishes now.

    `jwks_url` takes the place of discovery, and the PEM text `ca` that of this host's roots.
    """
    url = jwks_url or _discover(issuer, ca)
    try:
        return KeySet.parse(_get(url, ca))
    except KeySetError as error:
        raise FetchError(f"{url}: {error}") from None


def _discover(issuer: str, ca: str) -> str:
    """The address of an issuer's key set."""
    url = issuer.rstrip("/") + _DISCOVERY_PATH
    try:
        document = parse_object(_get(url, ca))
    except HttpError as error:
        raise FetchError(f"{url}: {error}") from None
    if (named := document.get("issuer")) != issuer:
        shown = printable(named) if isinstance(named, str) else "not named"
        raise FetchError(f"{url} says that the issuer is {shown}, and it must match to the letter")
    jwks_url = document.get("jwks_uri")
    try:
        https_address(jwks_url if isinstance(jwks_url, str) else "")
    except ValueError:
        raise FetchError(f"{url} names no jwks_uri with https") from None
    return str(jwks_url)


def _get(url: str, ca: str) -> bytes:
    parts = urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    try:
        with (
            deadline(FETCH_SECONDS, "the request"),
            closing(HttpConnection(_connect(url, ca), parts.netloc)) as http,
        ):
            _check_status(http.start("GET", target).status)
            body = bytearray()
            while chunk := http.read_chunk():
                body += chunk
                if len(body) > MAX_DOCUMENT_BYTES:
                    raise HttpError(f"the answer is larger than {MAX_DOCUMENT_BYTES >> 10} KiB")
            return bytes(body)
    except OSError as error:
        cure = "; see --ca-file" if isinstance(error, TlsError) else ""
        raise FetchError(f"{url}: {printable(describe(error))}{cure}") from None


def _check_status(status: int) -> None:
    if status in _NOT_PUBLIC:
        raise HttpError(
            f"it answered {status}, and gates show no credential; have it served to anyone, or"
            " give the keys with --jwks-file"
        )
    if status != HTTPStatus.OK:
        moved = ", and redirects are not followed" if 300 <= status < 400 else ""
        raise HttpError(f"it answered {status}{moved}")


def _connect(url: str, ca: str) -> TlsSocket:
    address = https_address(url)
    bundle = DISK.call("reading the trusted CAs", _authorities, ca, timeout=None)
    if proxy := proxy_from_environment(address):
        return connect_through(proxy, address, None, bundle, FETCH_SECONDS)
    return connect_named(address, address.host, bundle, FETCH_SECONDS)


@lru_cache(maxsize=8)
def _authorities(ca: str) -> TlsBundle:
    """Runs in a thread, because loading a host's 150 roots would hold up the event loop."""
    roots = ssl.get_default_verify_paths().cafile
    if not ca and roots is None:
        raise OSError("this host has no CA certificates; install them, or see --ca-file")
    try:
        bundle = TlsBundle.parse(ca.encode() or Path(roots or "").read_bytes())
    except ValueError as error:
        raise OSError(str(error)) from None
    client_context(bundle, ("http/1.1",), allow_tls12=True)  # The dial finds this in the cache.
    return bundle

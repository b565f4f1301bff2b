"""Opening verified TLS connections to control planes. Every failure is an OSError."""

import base64
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import cast
from urllib.parse import unquote_to_bytes, urlsplit

from cryptography import x509

from kubegate.cluster.http import HttpConnection, HttpError, Transport
from kubegate.cluster.identity import NODES_GROUP, RELAYS_GROUP, Credentials, groups
from kubegate.cluster.kubeconfig import SOCKS_PORTS, Kubeconfig, url_address
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import TlsBundle, client_context, is_valid_for
from kubegate.wire.sockets import Socket, deadline, dial
from kubegate.wire.tls import TlsError, TlsSocket

# Every kubeadm serving certificate has this name, whichever addresses it lacks.
CONTROL_PLANE_NAME = "kubernetes"
CONNECT_TIMEOUT_SECONDS = 5.0


class NoCredentialsError(OSError):
    """Nothing was dialled, because the CA or the kubeconfig cannot be read yet."""


def check_control_plane(certificate: x509.Certificate | None) -> None:
    """Raise TlsError unless this is a control plane's serving certificate.

    The name alone is not enough: the cluster CA also signs kubelets' certificates, with names that
    the kubelets choose.
    """
    if certificate is None or not is_valid_for(certificate, CONTROL_PLANE_NAME):
        raise TlsError(f"the peer's certificate is not valid for the name {CONTROL_PLANE_NAME}")
    if {NODES_GROUP, RELAYS_GROUP}.intersection(groups(certificate)):
        raise TlsError("the peer's certificate is a node's, not a control plane's")


def require_bundle(credentials: Credentials, *, anonymous: bool = False) -> TlsBundle:
    """The credentials' bundle for dialling. Raises NoCredentialsError if there is none yet."""
    bundle = credentials.client_bundle(anonymous=anonymous)
    if bundle is None:
        raise NoCredentialsError(credentials.problem or "the kubeconfig names no CA")
    return bundle


def connect_control_plane(
    address: HostPort,
    credentials: Credentials,
    alpn: Sequence[str] = ("http/1.1",),
    *,
    timeout: float = CONNECT_TIMEOUT_SECONDS,
    handshake_timeout: float | None = None,
    anonymous: bool = False,
    server_name: str | None = None,
    proxy_url: str | None = None,
) -> TlsSocket:
    """Dial a gate, a tunnel or an API server, and verify that it is a control plane.

    `timeout` bounds the dial, and then the handshake unless that has its own. `server_name` is
    only for an ingress to route by, and changes nothing about what is verified.
    """
    bundle = require_bundle(credentials, anonymous=anonymous)
    context, name = client_context(bundle, tuple(alpn)), server_name or CONTROL_PLANE_NAME
    if proxy_url is None:
        sock = dial(address, timeout)
    else:
        sock = open_tunnel(proxy_url, address, None, bundle, timeout)
    with _closing_on_failure(sock), deadline(handshake_timeout or timeout, "the TLS handshake"):
        tls = TlsSocket(sock, context, server_side=False, server_name=name)
        tls.handshake()
        check_control_plane(tls.peer_certificate)
    return tls


def connect_named(address: HostPort, name: str, bundle: TlsBundle, timeout: float) -> TlsSocket:
    """Dial a server whose certificate must be valid for `name`."""
    sock = dial(address, timeout)
    with _closing_on_failure(sock), deadline(timeout, "the TLS handshake"):
        return _secure(sock, name, bundle)


def connect_server(credentials: Credentials, timeout: float) -> TlsSocket:
    """Reach the kubeconfig's server as kubectl does, by its `tls-server-name` and `proxy-url`."""
    kubeconfig = credentials.kubeconfig()
    if kubeconfig is None:
        raise NoCredentialsError(credentials.problem or "there is no kubeconfig")
    bundle = credentials.client_bundle() or _with_system_roots(credentials, kubeconfig)
    name = kubeconfig.tls_server_name or kubeconfig.address.host
    url = kubeconfig.proxy_url or kubeconfig.environment_proxy
    if url is None:
        return connect_named(kubeconfig.address, name, bundle, timeout)
    try:
        return connect_through(url, kubeconfig.address, kubeconfig.tls_server_name, bundle, timeout)
    except OSError as error:
        if kubeconfig.proxy_url:
            raise
        raise OSError(f"through the proxy that HTTPS_PROXY names: {describe(error)}") from error


def connect_through(
    proxy_url: str, address: HostPort, name: str | None, bundle: TlsBundle, timeout: float
) -> TlsSocket:
    """A finished handshake through a proxy. `name` is a kubeconfig's `tls-server-name`."""
    proxy = open_tunnel(proxy_url, address, name, bundle, timeout)
    with _closing_on_failure(proxy), deadline(timeout, "the TLS handshake"):
        return _secure(proxy, name or address.host, bundle)


def open_tunnel(
    proxy_url: str, address: HostPort, name: str | None, bundle: TlsBundle, timeout: float
) -> Socket:
    """A connection to `address` through a web proxy or a SOCKS5 proxy."""
    proxy = _open_proxy(proxy_url, name, bundle, timeout)
    with _closing_on_failure(proxy), deadline(timeout, "the proxy's answer"):
        _request_tunnel(proxy, proxy_url, address)
    return proxy


def _secure(sock: Socket, name: str, bundle: TlsBundle) -> TlsSocket:
    context = client_context(bundle, ("http/1.1",), allow_tls12=True)
    announced = name if HostPort(name, 0).ip is None else None
    tls = TlsSocket(sock, context, server_side=False, server_name=announced)
    tls.handshake()
    if tls.peer_certificate is None or not is_valid_for(tls.peer_certificate, name):
        raise TlsError(f"the server's certificate is not valid for {name}")
    if name.lower() == CONTROL_PLANE_NAME:  # A kubelet may ask for that name too.
        check_control_plane(tls.peer_certificate)
    return tls


def _open_proxy(url: str, name: str | None, bundle: TlsBundle, timeout: float) -> Socket:
    try:
        address = url_address(url, "proxy-url")
    except SettingError as error:
        raise OSError(str(error)) from None
    if urlsplit(url).scheme in ("http", *SOCKS_PORTS):
        return dial(address, timeout)
    return cast(Socket, _OuterTls(connect_named(address, name or address.host, bundle, timeout)))


def _request_tunnel(proxy: Socket, url: str, target: HostPort) -> None:
    parts, headers, login = urlsplit(url), {}, None
    if parts.username or parts.password:
        login = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(b':'.join(login)).decode()}"
    if parts.scheme in SOCKS_PORTS:
        from kubegate.wire.socks import request_socks_tunnel  # Here, since few need it.

        request_socks_tunnel(proxy, target, login)
        return
    answer = HttpConnection(proxy, str(target)).start("CONNECT", str(target), headers=headers)
    if answer.status != 200:
        raise HttpError(answer.reason or f"the proxy answered {answer.status}")


class _OuterTls:
    """The TLS connection to a proxy, in the place of the socket under the inner TLS."""

    def __init__(self, tls: TlsSocket) -> None:
        self.recv, self.sendall, self.close = tls.recv, tls.sendall, tls.close
        self.fileno, self.setblocking = tls.sock.fileno, tls.sock.setblocking


def _with_system_roots(credentials: Credentials, kubeconfig: Kubeconfig) -> TlsBundle:
    if kubeconfig.ca is not None:
        raise NoCredentialsError(credentials.problem)
    if kubeconfig.cluster.get("insecure-skip-tls-verify") is True:
        raise NoCredentialsError(
            f"{kubeconfig.path} skips TLS verification, which KubeGate never does; "
            "give it a certificate-authority"
        )
    own = credentials.bundle() or TlsBundle()
    return TlsBundle(_system_roots(), own.chain, own.key)


@cache
def _system_roots() -> Sequence[x509.Certificate]:
    path = ssl.get_default_verify_paths().cafile
    if path is None:
        raise NoCredentialsError("the kubeconfig names no CA, and this host has no system roots")
    return TlsBundle.parse(Path(path).read_bytes()).authorities


@contextmanager
def _closing_on_failure(sock: Transport) -> Iterator[None]:
    try:
        yield
    except BaseException:
        sock.close()
        raise

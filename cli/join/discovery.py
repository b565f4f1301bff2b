"""How a new machine comes to trust the cluster, and learns that its line is still good.

A gate's TLS handshake includes the CA that signed its certificate. The machine takes it from there
if it matches the pin, and sends its secrets only on later connections, which that CA verifies.
"""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import click
import gevent
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from cli.join.grant import Grant
from cli.pinning import mismatch, pin_of, shown_by
from cli.setup.steps import StepError
from gateway.tickets.fields import show_time
from gateway.tickets.kubeconfig import DOOR_NAME
from kubegate.cluster import objects
from kubegate.cluster.connect import (
    CONNECT_TIMEOUT_SECONDS,
    CONTROL_PLANE_NAME,
    connect_named,
    connect_through,
)
from kubegate.cluster.http import HttpConnection, HttpError, Response
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.cluster.objects import Object
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import TlsBundle, load_certificates
from kubegate.wire.http_connect import printable

T = TypeVar("T")

CLUSTER_INFO = "/api/v1/namespaces/kube-public/configmaps/cluster-info"
KUBEADM_CONFIG = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config"
RETRY_SECONDS = 2.0  # Slow enough that a gate does not throttle several machines behind one NAT.
_FROM_GATE = "kubegate: "
_NEW_LINE = "print a new line with `kubegate join print`"


def published(cluster_info: Object) -> tuple[HostPort, list[x509.Certificate]]:
    """The endpoint and the CAs in kubeadm's ConfigMap. Raises ValueError or SettingError."""
    text = objects.text(cluster_info, "data", "kubeconfig")
    kubeconfig = Kubeconfig.parse(text.encode(), Path("kube-public/cluster-info"))
    if not isinstance(kubeconfig.ca, bytes):
        raise ValueError("it holds no certificate-authority-data")
    return kubeconfig.address, load_certificates(kubeconfig.ca, "CA bundle")


def discover(
    endpoint: HostPort,
    pins: Collection[str],
    grant: Grant,
    timeout: float,
    given: Sequence[x509.Certificate] = (),
) -> bytes:
    """The cluster's CA bundle as PEM, once gate and API server have accepted the grant.

    `given` stands in for the certificates that the endpoint would show. Raises StepError.
    """
    until = time.monotonic() + timeout
    shown = given or _patiently(endpoint, until, lambda: shown_by(endpoint))
    pinned = [certificate for certificate in shown if pin_of(certificate) in pins]
    if not pinned:
        raise StepError(mismatch("--ca-file holds" if given else f"{endpoint} shows", shown))
    trust = TlsBundle(pinned)
    _patiently(endpoint, until, lambda: _check(endpoint, trust, grant))
    answer = _patiently(endpoint, until, lambda: _get(endpoint, trust, grant, CLUSTER_INFO))
    # In a rotation it lists a second CA. Without anonymous access, the pinned one must do.
    with suppress(HttpError, ValueError, SettingError):
        pinned = published(answer.json())[1]
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in pinned)


def _check(endpoint: HostPort, trust: TlsBundle, grant: Grant) -> None:
    """Make kubeadm's first request. Raises StepError if it is refused for good, else OSError."""
    try:
        answer = _get(endpoint, trust, grant, KUBEADM_CONFIG, grant.token)
    except HttpError as error:
        if str(error).startswith(_FROM_GATE) and "ticket" in str(error):
            reason = printable(str(error).removeprefix(_FROM_GATE))
            raise StepError(f"the gate refuses this line: {reason}") from None
        raise
    if answer.status == HTTPStatus.OK:
        return
    by_gate = answer.status == HTTPStatus.FORBIDDEN and _FROM_GATE.encode() in answer.body
    if (by_gate or answer.status == HTTPStatus.UNAUTHORIZED) and time.time() >= grant.expires_at:
        raise StepError(f"this line expired on {show_time(grant.expires_at)}; {_NEW_LINE}")
    if answer.status == HTTPStatus.UNAUTHORIZED:
        raise StepError(f"the bootstrap token {grant.token_id} has been deleted; {_NEW_LINE}")
    if by_gate:  # The admission may not have reached this gate yet.
        raise HttpError(
            f"the gate does not admit this machine: the line is for {grant.address}, and the "
            "gate's log has the address that it saw"
        )
    raise HttpError(f"the API server answers {answer.status} for kube-system/kubeadm-config")


def _get(
    endpoint: HostPort, trust: TlsBundle, grant: Grant, path: str, token: str | None = None
) -> Response:
    if grant.ticket:
        door = f"https://ticket:{grant.ticket}@{endpoint}"
        tls = connect_through(door, endpoint, DOOR_NAME, trust, CONNECT_TIMEOUT_SECONDS)
    else:
        tls = connect_named(endpoint, CONTROL_PLANE_NAME, trust, CONNECT_TIMEOUT_SECONDS)
    with closing(HttpConnection(tls)) as connection:
        return connection.request("GET", path, token=token)


def _patiently(endpoint: HostPort, until: float, attempt: Callable[[], T]) -> T:
    """A machine that has just booted may have no network yet."""
    last = None
    while True:
        try:
            return attempt()
        except OSError as error:
            cause = describe(error)
        if time.monotonic() + RETRY_SECONDS > until:
            raise StepError(f"cannot join through {endpoint}: {cause}")
        if cause != last:
            click.echo(f"Waiting for {endpoint}: {cause}")
        last = cause
        gevent.sleep(RETRY_SECONDS)

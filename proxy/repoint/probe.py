"""Tests a path to the API server as the kubelet uses it: same credentials, name check and proxy."""

from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from kubegate.cluster import objects
from kubegate.cluster.connect import connect_named, connect_through, require_bundle
from kubegate.cluster.http import HttpConnection, Response
from kubegate.cluster.identity import Credentials, node_name
from kubegate.cluster.kubeconfig import url_address
from kubegate.cluster.objects import Object
from kubegate.cluster.topology_sync import CONTROL_PLANE_LABELS
from kubegate.runtime.errors import describe
from kubegate.wire.http_connect import printable
from kubegate.wire.tls import TlsSocket
from proxy.repoint.edit import ServerConfig

# The kubelet gives its own heartbeats as long.
TIMEOUT = 10.0

_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
# A Node's status lists its images, and is many times the size of the labels that we need.
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1, application/json"


class PathError(Exception):
    """The path does not take the kubelet to an API server that accepts it."""


class BusyError(Exception):
    """The path reaches an API server that is overloaded or failing, which says nothing of it."""


@dataclass(frozen=True)
class KubeletLease:
    """The kubelet's Lease."""

    renewed: str
    lease_seconds: int


class PathProbe:
    """One round's tests of the paths. Each is tried at most once."""

    def __init__(self, credentials: Credentials, earlier: "PathProbe | None" = None) -> None:
        """A path that has just worked for `earlier` still counts as working if it is now busy."""
        self._credentials = credentials
        self._earlier = earlier._results if earlier else {}
        self._results: dict[ServerConfig, bool | None] = {}
        self.failures: list[str] = []
        self.control_plane = False
        """Whether an answer showed this Node to be a control plane."""

    def works(self, endpoint: ServerConfig) -> bool | None:
        """Whether an authenticated request succeeds.

        If the API server is too busy to tell: True if it worked earlier, else None.
        """
        if endpoint not in self._results:
            try:
                self._read_node(endpoint)
                self._results[endpoint] = True
            except PathError as error:
                self.failures.append(f"{endpoint.server}: {error}")
                self._results[endpoint] = False
            except BusyError as error:
                self.failures.append(f"{endpoint.server}: {error}")
                self._results[endpoint] = self._earlier.get(endpoint) or None
        return self._results[endpoint]

    def _read_node(self, endpoint: ServerConfig) -> None:
        # Unlike /readyz, neither request is open to anonymous users. With resourceVersion=0 the
        # API server answers from its cache, so a fleet's probes never reach etcd.
        node = node_name(self._credentials.certificate())
        path = f"/api/v1/nodes/{quote(node, safe='')}?resourceVersion=0" if node else "/api"
        found = _get(self._credentials, endpoint, path, _METADATA_ONLY)
        labels = (objects.field(found, "metadata", "labels", key) for key in CONTROL_PLANE_LABELS)
        self.control_plane |= any(label is not None for label in labels)


def read_lease(credentials: Credentials, endpoint: ServerConfig) -> KubeletLease | None:
    """The kubelet's Lease, or None if it has none. Raises PathError or BusyError."""
    node = node_name(credentials.certificate())
    lease = node and _get(credentials, endpoint, f"{_LEASES}/{quote(node, safe='')}")
    if not lease:
        return None
    seconds = objects.field(lease, "spec", "leaseDurationSeconds")
    renewed = objects.text(lease, "spec", "renewTime")
    return KubeletLease(renewed, seconds if type(seconds) is int else 0)


def _get(
    credentials: Credentials, endpoint: ServerConfig, path: str, accept: str = "application/json"
) -> Object | None:
    """The object at `path`, or None if there is none: a kubelet makes its own Node and Lease."""
    address = url_address(endpoint.server, "server")
    prefix = urlsplit(endpoint.server).path.rstrip("/") if "://" in endpoint.server else ""
    connection = None
    try:
        with closing(HttpConnection(_connect(credentials, endpoint), str(address))) as connection:
            token, headers = credentials.token(), {"Accept": accept}
            response = connection.request(
                "GET", prefix + path, token=token, headers=headers, timeout=TIMEOUT
            )
        return _object_of(response)
    except OSError as error:
        # A finished handshake has shown the path to carry bytes, so what is slow is the server.
        if connection and isinstance(error, TimeoutError):
            raise BusyError(describe(error)) from error
        raise PathError(f"cannot reach the API server at {address}: {describe(error)}") from error


def _object_of(response: Response) -> Object | None:
    if response.status == HTTPStatus.OK:
        return response.json()
    if response.status == HTTPStatus.NOT_FOUND:
        return None
    refused = response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    answer = f"the API server answered {response.status}: {printable(response.reason)}"
    raise (PathError if refused else BusyError)(answer)


def _connect(credentials: Credentials, endpoint: ServerConfig) -> TlsSocket:
    address, bundle = url_address(endpoint.server, "server"), require_bundle(credentials)
    name = endpoint.server_name
    if endpoint.proxy_url:
        return connect_through(endpoint.proxy_url, address, name, bundle, TIMEOUT)
    try:
        return connect_named(address, name or address.host, bundle, TIMEOUT)
    except OSError:
        # The kubelet obeys HTTPS_PROXY, except for loopback. Its environment is closed to us and
        # ours may differ, so the path counts as working either way.
        web_proxy = getproxies().get("https")
        loopback = address.ip.is_loopback if address.ip else address.host == "localhost"
        if not web_proxy or loopback or proxy_bypass(address.host):
            raise
    url = web_proxy if "://" in web_proxy else f"http://{web_proxy}"
    return connect_through(url, address, name, bundle, TIMEOUT)

"""Turns an in-cluster name, such as `dex.auth.svc`, into an address, by asking the API server.

No DNS is involved, so a name cannot lead out of the cluster. The address is then routed like any
other. Few clusters dial by name, so Services are fetched when needed, and not watched.
"""

import random
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from time import monotonic
from typing import NamedTuple

from gateway.tunnel import failures
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.objects import Object
from kubegate.wire.address import HostPort, IPAddress
from kubegate.wire.sockets import deadline

FRESH_SECONDS = 5.0  # As long as CoreDNS's own answers last by default.
STALE_SECONDS = 600.0  # The same while the API server cannot be asked.
LOOKUP_SECONDS = 3.0
MAX_CACHED = 256
MAX_ALIASES = 4  # ExternalName Services in a row.

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_NAME = re.compile(rf"(?:({_LABEL})\.)?({_LABEL})\.({_LABEL})\.svc")


class ServiceName(NamedTuple):
    """A name of the form [HOSTNAME.]SERVICE.NAMESPACE.svc[.DOMAIN]."""

    hostname: str | None
    service: str
    namespace: str


@dataclass(frozen=True)
class Service:
    """Where a Service's name leads: to its cluster IP, its endpoints, or another name."""

    cluster_ip: IPAddress | None = None
    ports: frozenset[int] = frozenset()
    endpoints: tuple[tuple[str, IPAddress], ...] = ()
    """Of a headless Service: the ready ones, each with its hostname if it has one."""
    external_name: str = ""


Lookup = Callable[[ServiceName], Service | None]


def parse_name(host: str, domain: str) -> ServiceName | None:
    match = _NAME.fullmatch(host.lower().removesuffix(".").removesuffix(f".{domain}"))
    return ServiceName(*match.groups()) if match else None


def resolve(target: HostPort, domain: str, look_up: Lookup) -> HostPort:
    """The address for an in-cluster name, and any other target as it is. Raises DialError."""
    name = parse_name(target.host, domain)
    if name is None:
        return target
    for _ in range(MAX_ALIASES):
        service = look_up(name)
        if service is None:
            raise failures.unknown_service(target, f"{name.namespace}/{name.service}")
        if not service.external_name:
            return HostPort(str(_address(target, name, service)), target.port)
        if (name := parse_name(service.external_name, domain)) is None:
            break
    raise failures.external_name(target)


def _address(target: HostPort, name: ServiceName, service: Service) -> IPAddress:
    if service.cluster_ip and name.hostname is None:
        # Under IPVS, a cluster IP's other ports are those of the node that dials.
        if target.port not in service.ports:
            raise failures.not_a_service_port(target)
        return service.cluster_ip
    ready = [ip for hostname, ip in service.endpoints if name.hostname in (None, hostname)]
    if not ready:
        raise failures.no_endpoint(target)
    return random.choice(ready)


def project_service(service: Object, slices: Callable[[], Iterable[Object]]) -> Service:
    """Read a Service. `slices` lists its EndpointSlices, and is called only for a headless one."""
    spec = objects.field(service, "spec")
    if objects.text(spec, "type") == "ExternalName":
        return Service(external_name=objects.text(spec, "externalName"))
    if addresses := objects.addresses([objects.text(spec, "clusterIP")]):
        tcp = (
            p for p in objects.items(spec, "ports") if objects.text(p, "protocol") in ("", "TCP")
        )
        ports = frozenset(filter(None, (objects.port(entry, "port") for entry in tcp)))
        return Service(addresses[0], ports)
    return Service(
        endpoints=tuple(
            (objects.text(endpoint, "hostname"), address)
            for each in slices()
            for endpoint in objects.items(each, "endpoints")
            if objects.field(endpoint, "conditions", "ready") is not False
            for address in objects.addresses(objects.items(endpoint, "addresses")[:1])
        )
    )


class ServiceNames:
    """Resolves in-cluster names, with a short-lived cache of the Services that exist."""

    def __init__(self, api: Api, domain: str) -> None:
        self._api, self._domain = api, domain
        self._cache: dict[tuple[str, str], tuple[float, Service]] = {}  # Oldest first.

    def resolve(self, target: HostPort) -> HostPort:
        """See the function `resolve`."""
        try:
            return resolve(target, self._domain, self._look_up)
        except (ApiError, TimeoutError) as error:
            raise failures.service_unreadable(target, str(error)) from None

    def _look_up(self, name: ServiceName) -> Service | None:
        key = (name.namespace, name.service)
        fetched_at, cached = self._cache.get(key, (float("-inf"), None))
        if monotonic() - fetched_at < FRESH_SECONDS:
            return cached
        try:
            with deadline(LOOKUP_SECONDS, "the request"):
                service = self._fetch(*key)
        except (ApiError, TimeoutError):
            if monotonic() - fetched_at < STALE_SECONDS:
                return cached
            raise
        self._cache.pop(key, None)
        if service is not None:
            self._cache[key] = (monotonic(), service)
        if len(self._cache) > MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        return service

    def _fetch(self, namespace: str, name: str) -> Service | None:
        try:
            service = self._api.get_object(f"/api/v1/namespaces/{namespace}/services/{name}")
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        slices = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        query = {"labelSelector": f"kubernetes.io/service-name={name}"}
        return project_service(service, lambda: self._api.list(slices, query))

"""The ports that this node's hostNetwork pods declare, listed when a dial needs them.

A watch from each of 5,000 nodes would cost the API server more than these rare requests do.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from time import monotonic

import gevent
from gevent.lock import Semaphore

from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials
from kubegate.cluster.objects import Object
from kubegate.link.dials import Denial, DeniedError
from kubegate.runtime.errors import SettingError
from kubegate.runtime.tasks import Greenlet, spawn_job
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline

FRESH_SECONDS = 5.0  # A port stays open this long after its pod has gone.
STALE_SECONDS = 600.0  # The same while the API server cannot be asked.
MIN_LIST_INTERVAL_SECONDS = 0.5
LIST_TIMEOUT_SECONDS = 3.0
# A dial to a port that was open waits only this long for a new list. A webhook must not get slower
# because the API server that calls it is busy.
RECHECK_SECONDS = 0.5

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def declared_ports(pods: Iterable[Object]) -> frozenset[int]:
    """The TCP ports of the hostNetwork pods that have not finished."""
    ports = (
        objects.port(entry, "containerPort")
        for pod in pods
        if objects.field(pod, "spec", "hostNetwork") is True
        and objects.text(pod, "status", "phase") not in ("Succeeded", "Failed")
        for kind in ("containers", "initContainers")
        for container in objects.items(pod, "spec", kind)
        for entry in objects.items(container, "ports")
        if objects.text(entry, "protocol") in ("", "TCP")
    )
    return frozenset(filter(None, ports))


def unknown_without_api(port: int) -> bool:
    """Stands for `NodePorts.declares` in an agent that may not ask the API server."""
    raise DeniedError(
        Denial.FORBIDDEN,
        f"port {port} is refused: this agent may not list its node's pods; allow the port with"
        f" kubegate agent --node-port {port}, which is agent.nodePorts in the chart",
    )


def in_cluster_api() -> Api:
    """A client with the account, and for the address, that a kubelet gives every pod."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    try:
        address = HostPort.parse(host or "", int(port or ""))
    except ValueError:
        raise SettingError("--in-cluster needs KUBERNETES_SERVICE_HOST and _PORT") from None
    return Api(Credentials(None, ca_file=_ACCOUNT / "ca.crt", token=_ACCOUNT / "token"), address)


class NodePorts:
    """A short-lived cache of the declared ports. Concurrent dials share one request."""

    def __init__(self, api: Api, node: Callable[[], str | None]) -> None:
        self._api, self._node = api, node
        self._ports: frozenset[int] = frozenset()
        self._problem: str | None = None
        self._asked_at = self._answered_at = self._finished_at = float("-inf")
        self._listing = Semaphore()
        self._recheck: Greenlet | None = None

    def declares(self, port: int) -> bool:
        """Whether a pod declares the port. A "no" never comes from the cache.

        Raises DeniedError if the API server gives no answer and the cache has no "yes".
        """
        began = monotonic()
        if port not in self._ports or began - self._answered_at >= STALE_SECONDS:
            self._refresh(began)
        elif began - self._finished_at > FRESH_SECONDS:
            if self._recheck is None or self._recheck.dead:
                self._recheck = spawn_job("list pods", self._refresh, began)
            if self._problem is None:
                self._recheck.join(RECHECK_SECONDS)
        if self._problem is None:
            return port in self._ports
        if port in self._ports and began - self._answered_at < STALE_SECONDS:
            return True
        raise DeniedError(
            Denial.UNAVAILABLE,
            f"port {port} is refused: the agent cannot list the node's pods ({self._problem});"
            f" with kubegate agent --node-port {port} it need not",
        )

    def _refresh(self, since: float) -> None:
        """List the pods, unless another request began after `since`."""
        with self._listing:
            if self._asked_at < since:
                self._list_pods()

    def _list_pods(self) -> None:
        gevent.sleep(max(0, self._asked_at + MIN_LIST_INTERVAL_SECONDS - monotonic()))
        asked_at = monotonic()
        query = {"fieldSelector": f"spec.nodeName={self._node()}"}
        try:
            with deadline(LIST_TIMEOUT_SECONDS):
                self._ports = declared_ports(self._api.list("/api/v1/pods", query))
            self._problem, self._answered_at = None, asked_at
        except TimeoutError:
            self._problem = "the API server did not answer"
        except ApiError as error:
            self._problem = str(error)
        # Set last: if this dial is abandoned midway, the next in line must ask again.
        self._asked_at, self._finished_at = asked_at, monotonic()

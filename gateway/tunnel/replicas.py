"""Finds the tunnels that share one address. Each renews a Lease, and watches the others'.

Where the API server is itself a pod, neither the Endpoints nor the Nodes list its replicas.
"""

import hashlib
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from time import monotonic

from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.informer import Informer
from kubegate.cluster.objects import Object
from kubegate.link.messages import MAX_MEMBERS, Member
from kubegate.runtime import log
from kubegate.runtime.problem import Problem
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import HostPort
from kubegate.wire.sockets import deadline

LABEL = "kubegate.io/tunnel"
ADDRESS_ANNOTATION = "kubegate.io/address"
RENEW_SECONDS = 5.0
LEASE_SECONDS = 20  # Three renewals may fail. Agents search this long for a replica that died.
STEP_SECONDS = 0.5  # A starting replica announces itself this soon after its API server answers.
LEAVE_SECONDS = 1.0  # A sidecar stops after its API server, so this often goes unanswered.

Renewal = tuple[Member, str]
"""A Lease's holder, and its `renewTime`, which is only compared: clocks may differ."""


def project_lease(lease: Object) -> Renewal | None:
    try:
        address = HostPort.parse(objects.text(lease, "metadata", "annotations", ADDRESS_ANNOTATION))
    except ValueError:
        return None
    holder = Member(address, objects.text(lease, "spec", "holderIdentity")[:253])
    return holder, objects.text(lease, "spec", "renewTime")


class Replicas:
    """Keeps `members` equal to this tunnel and those whose Leases are being renewed."""

    def __init__(
        self,
        api: Api,
        namespace: str,
        own: HostPort,
        on_change: Callable[[tuple[Member, ...]], None],
    ) -> None:
        self._own = Member(own, socket.gethostname())
        self.members: tuple[Member, ...] = (self._own,)
        self._api, self._on_change = api, on_change
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._name = f"kubegate-tunnel-{hashlib.sha256(str(own).encode()).hexdigest()[:16]}"
        self._leases = Informer(
            api, self._path, project_lease, self._on_lease, {"labelSelector": LABEL}
        )
        self._seen_at: dict[str, float] = {}  # When each Lease last changed, by its key.
        self._renew_at = 0.0
        self._renewal_problem: str | None = None

    @property
    def problem(self) -> str | None:
        cause = self._renewal_problem or self._leases.problem
        return cause and Problem(
            f"agents are slow to find new replicas, since the Leases cannot be kept: {cause}",
            "Install the Helm chart in the namespace that --lease-namespace names.",
        )

    def own_addresses(self) -> tuple[HostPort, ...]:
        return (self._own.address,)

    def start(self, tasks: Tasks) -> None:
        tasks.spawn("watch leases", self._leases.run)
        self._renewing = tasks.every("renew lease", STEP_SECONDS, self._renew_if_due)
        tasks.every("expire leases", STEP_SECONDS, self._refresh)

    def leave(self) -> None:
        """Give up the Lease, so that agents need not wait for it to expire."""
        self._renewing.kill(block=False)
        with suppress(ApiError, TimeoutError), deadline(LEAVE_SECONDS):
            self._api.delete(f"{self._path}/{self._name}")

    def _renew_if_due(self) -> None:
        if monotonic() < self._renew_at:
            return
        try:
            self._renew()
            self._renewal_problem, self._renew_at = None, monotonic() + RENEW_SECONDS
            self._delete_expired()
        except ApiError as error:
            if self._renewal_problem is None:
                log.warning("cannot renew the lease", error=str(error))
            self._renewal_problem = str(error)

    def _renew(self) -> None:
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": self._name,
                "labels": {LABEL: ""},
                "annotations": {ADDRESS_ANNOTATION: str(self._own.address)},
            },
            "spec": {
                "holderIdentity": self._own.name,
                "leaseDurationSeconds": LEASE_SECONDS,
                "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            },
        }
        try:
            self._api.patch(f"{self._path}/{self._name}", lease)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self._api.post(self._path, lease)

    def _delete_expired(self) -> None:
        """Delete the Leases that are long behind our own. A living holder makes its own again."""
        names = {key.rpartition("/")[2]: seen_at for key, seen_at in self._seen_at.items()}
        watched_until = names.get(self._name, 0.0)
        for name, seen_at in names.items():
            if watched_until - seen_at > LEASE_SECONDS:
                with suppress(ApiError):  # Another replica was first.
                    self._api.delete(f"{self._path}/{name}")

    def _on_lease(self, key: str, _old: Renewal | None, new: Renewal | None) -> None:
        if new is None:
            del self._seen_at[key]
        else:
            self._seen_at[key] = monotonic()
        self._refresh()

    def _refresh(self) -> None:
        oldest = monotonic() - LEASE_SECONDS
        holders = (self._leases.items[key][0] for key, at in self._seen_at.items() if at > oldest)
        others = {holder for holder in holders if holder.address != self._own.address}
        listed = [self._own, *sorted(others, key=str)][:MAX_MEMBERS]
        members = tuple(sorted(listed, key=str))
        if members != self.members:
            self.members = members
            self._on_change(members)

"""Control planes take turns at setup by holding a Lease, as Kubernetes' own controllers do."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus

import gevent

from cli.setup.api_server import Object
from cli.setup.steps import StepError
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError

TITLE = "the Lease kube-system/kubegate-setup"
_COLLECTION = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
_NAME = "kubegate-setup"
_PATH = f"{_COLLECTION}/{_NAME}"

RENEW_SECONDS = 5.0
# A holder that stays silent this long has died. It outlasts several renewals that time out.
EXPIRY_SECONDS = 45.0
# One turn is a restart, a proof and at worst a rollback, each bounded by --timeout.
MAX_TURN_SECONDS = 1800.0
# Errors for this long are more than an etcd election.
OUTAGE_SECONDS = 10.0
POLL_SECONDS = 1.0


class Lease:
    """The Lease of one holder.

    `apis` gives the ways to the cluster, best first: the holder restarts one of them.

    It is called in each thread that uses the Lease, since an Api belongs to one thread.
    """

    def __init__(self, holder: str, apis: Callable[[], Sequence[Api]]) -> None:
        self._holder, self._apis = holder, apis

    @contextmanager
    def held(self, on_wait: Callable[[str], object]) -> Iterator[None]:
        """Wait for this node's turn, and keep it. Raises ApiError if there is no way to ask."""
        self._acquire(on_wait)
        done = threading.Event()
        renewal = threading.Thread(target=self._renew_until, args=(done,), daemon=True)
        renewal.start()
        try:
            yield
        finally:
            done.set()
            renewal.join(EXPIRY_SECONDS)
            with suppress(ApiError):  # It expires by itself.
                if _holder_of(self._read()) == self._holder:
                    self._call(lambda api: api.delete(_PATH))

    def _acquire(self, on_wait: Callable[[str], object]) -> None:
        """Wait for the Lease and take it.

        Expiry counts from the last change that we saw, so the nodes' clocks may differ.
        """
        holder, version = "", ""
        holder_since = version_since = time.monotonic()
        while True:
            try:
                lease, now = self._read(), time.monotonic()
                if objects.text(lease, "metadata", "resourceVersion") != version:
                    version, version_since = objects.text(lease, "metadata", "resourceVersion"), now
                # A lock on this host keeps out a second run, so our own name is a dead run's.
                if _holder_of(lease) in ("", self._holder) or now - version_since > EXPIRY_SECONDS:
                    self._write(lease)
                    return
                if _holder_of(lease) != holder:
                    holder, holder_since = _holder_of(lease), now
                    on_wait(holder)
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT and not _is_outage(error):
                    raise
                if not holder and time.monotonic() - holder_since > OUTAGE_SECONDS:
                    raise
                version_since = time.monotonic()  # The holder could not have renewed either.
            if time.monotonic() - holder_since > MAX_TURN_SECONDS:
                raise StepError(
                    f"nothing was changed: setup on {holder or 'another control plane'} has held "
                    f"{TITLE} for {MAX_TURN_SECONDS / 60:g} minutes; end that run first"
                )
            gevent.sleep(POLL_SECONDS)

    def _renew_until(self, done: threading.Event) -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(ApiError):
                if _holder_of(lease := self._read()) in ("", self._holder):
                    self._write(lease)

    def _read(self) -> Object | None:
        try:
            return self._call(lambda api: api.get_object(_PATH))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def _write(self, current: Object | None) -> None:
        """Create or renew the Lease in our name.

        The API server refuses this with a conflict if anyone has written since `current`.
        """
        spec = {
            "holderIdentity": self._holder,
            "leaseDurationSeconds": round(EXPIRY_SECONDS),
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if current is None:
            head = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
            fresh = head | {"metadata": {"name": _NAME}, "spec": spec}
            self._call(lambda api: api.post(_COLLECTION, fresh))
        else:
            self._call(lambda api: api.put(_PATH, current | {"spec": spec}))

    def _call(self, request: Callable[[Api], Object]) -> Object:
        *fallible, last = self._apis()
        for api in fallible:
            try:
                return request(api)
            except ApiError as error:
                if not _is_outage(error):
                    raise
        return request(last)


def _holder_of(lease: Object | None) -> str:
    return objects.text(lease, "spec", "holderIdentity")


def _is_outage(error: ApiError) -> bool:
    return error.status in (0, HTTPStatus.TOO_MANY_REQUESTS) or error.status >= 500

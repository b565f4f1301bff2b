"""The objects that the stand-in API servers share, with resource versions and a change history."""

from __future__ import annotations

import copy
import threading
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any

Object = dict[str, Any]

# Room for a change to every Node of the largest supported cluster, several times over.
HISTORY = 20_000
RESOURCES = {
    "CiliumNode": "ciliumnodes",
    "ConfigMap": "configmaps",
    "Endpoints": "endpoints",
    "EndpointSlice": "endpointslices",
    "Lease": "leases",
    "Node": "nodes",
    "Pod": "pods",
    "Service": "services",
    "ServiceAccount": "serviceaccounts",
    "ServiceCIDR": "servicecidrs",
}


class StatusError(Exception):
    """A request that the API refuses."""

    def __init__(self, code: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status: Object = {
            "kind": "Status",
            "apiVersion": "v1",
            "status": "Failure",
            "code": code,
            "reason": reason,
            "message": message,
        }


@dataclass(frozen=True)
class StoreEvent:
    resource: str
    type: str
    object: Object


class Store:
    """The stand-in for etcd. Stored objects are never changed in place."""

    def __init__(self) -> None:
        self.version = 1
        # The resources that exist; others give 404, as CiliumNodes do without Cilium.
        self.served = set(RESOURCES.values()) - {"ciliumnodes"}
        self._objects: dict[str, dict[tuple[str, str], Object]] = {
            resource: {} for resource in RESOURCES.values()
        }
        # One change for each version, so the last one made `version`.
        self._history: deque[StoreEvent] = deque(maxlen=HISTORY)
        self._changed = threading.Condition()

    def get(self, resource: str, name: str, namespace: str = "") -> Object:
        try:
            return copy.deepcopy(self._objects[resource][namespace, name])
        except KeyError:
            raise StatusError(404, "NotFound", f'{resource} "{name}" not found') from None

    def all(self, resource: str) -> tuple[list[Object], int]:
        """Every object of a resource in the order of its key, and the version they are from."""
        with self._changed:
            objects = self._objects[resource]
            return [objects[key] for key in sorted(objects)], self.version

    def put(self, item: Object) -> Object:
        """Create or replace an object, whatever was there."""
        resource, key = RESOURCES[item["kind"]], key_of(item)
        with self._changed:
            kind = "MODIFIED" if key in self._objects[resource] else "ADDED"
            stored = self._objects[resource][key] = self._record(resource, kind, item)
            return stored

    def create(self, item: Object) -> Object:
        resource, key = RESOURCES[item["kind"]], key_of(item)
        with self._changed:
            if key in self._objects[resource]:
                raise StatusError(409, "AlreadyExists", f'{resource} "{key[1]}" already exists')
            return self.put(item)

    def update(self, item: Object) -> Object:
        """Replace an object, unless it carries a resource version that is no longer the latest."""
        resource, (namespace, name) = RESOURCES[item["kind"]], key_of(item)
        with self._changed:
            latest = self.get(resource, name, namespace)["metadata"]["resourceVersion"]
            if item["metadata"].get("resourceVersion", latest) != latest:
                raise StatusError(409, "Conflict", f'{resource} "{name}" has been modified')
            return self.put(item)

    def patch(self, resource: str, name: str, patch: Object, namespace: str = "") -> Object:
        with self._changed:
            return self.update(_merged(self.get(resource, name, namespace), patch))

    def delete(self, resource: str, name: str, namespace: str = "") -> Object:
        with self._changed:
            last = self.get(resource, name, namespace)
            del self._objects[resource][namespace, name]
            return self._record(resource, "DELETED", last)

    def compact(self) -> None:
        """Forget the history, so that every watch so far has to list again."""
        with self._changed:
            self.version += 1
            self._history.clear()
            self._changed.notify_all()

    def changes_after(self, version: int, wait: float) -> list[StoreEvent]:
        """One change for each version after this one, waiting a while for the first."""
        with self._changed:
            self._changed.wait_for(lambda: self.version > version, wait)
            missed = max(self.version - version, 0)
            if missed > len(self._history):
                raise StatusError(410, "Expired", f"too old resource version: {version}")
            return list(islice(reversed(self._history), missed))[::-1]

    def _record(self, resource: str, kind: str, item: Object) -> Object:
        self.version += 1
        stored = copy.deepcopy(item)
        stored["metadata"]["resourceVersion"] = str(self.version)
        self._history.append(StoreEvent(resource, kind, stored))
        self._changed.notify_all()
        return stored


def key_of(item: Object) -> tuple[str, str]:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]


def _merged(target: Any, patch: Any) -> Any:
    """A JSON merge patch, RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = _merged(result.get(key), value)
    return result

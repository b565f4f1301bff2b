"""Where the policy lives in the cluster, and how it is changed without losing another's change."""

import json
import time
from collections.abc import Callable
from http import HTTPStatus

import gevent

from gateway.tickets.policy import Policy, PolicyError
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.objects import Object
from kubegate.runtime.backoff import Backoff

NAMESPACE = "kube-system"
NAME = "kubegate"
TITLE = f"the ConfigMap {NAMESPACE}/{NAME}"
COLLECTION = f"/api/v1/namespaces/{NAMESPACE}/configmaps"
_PATH = f"{COLLECTION}/{NAME}"
_FILE = "policy.json"

# Kubernetes allows a ConfigMap 1 MiB. This holds about 14,000 revocations.
MAX_POLICY_BYTES = 1_000_000

# Each conflict means that another writer got through, so only a flood of them outlasts this.
UPDATE_TIMEOUT = 30


def text_of(configmap: Object) -> str:
    return objects.text(configmap, "data", _FILE)


def decode(text: str) -> Policy:
    if not text:
        raise PolicyError(f"it has no {_FILE}")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise PolicyError(f"its {_FILE} is not JSON") from None
    return Policy.from_document(document)


def encode(policy: Policy) -> str:
    """JSON with an entry on each line, which is short and still reads and diffs well."""

    def show(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(entry)}" for entry in value) + "\n]"
        return json.dumps(value)

    members = [f'"{key}": {show(value)}' for key, value in policy.to_document().items()]
    text = "{\n" + ",\n".join(members) + "\n}\n"
    if len(text) > MAX_POLICY_BYTES:
        raise PolicyError(
            f"{TITLE} is full at {MAX_POLICY_BYTES} bytes; replace the signing key, then remove"
            " the old key's revocations with `kubectl edit`"
        )
    return text


def read(api: Api) -> Policy:
    return _fetch(api)[1]


def update(api: Api, change: Callable[[Policy], Policy]) -> Policy:
    """Store `change(policy)`. If someone else wrote meanwhile, make the change again on theirs."""
    deadline, backoff = time.monotonic() + UPDATE_TIMEOUT, Backoff(0.02, 0.5)
    while True:
        current, policy = _fetch(api)
        policy = change(policy.pruned(time.time()))
        try:
            _store(api, current, encode(policy))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or time.monotonic() > deadline:
                raise
            gevent.sleep(backoff.next())
        else:
            return policy


def _fetch(api: Api) -> tuple[Object | None, Policy]:
    try:
        configmap = api.get(_PATH)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None, Policy()
        raise
    try:
        return configmap, decode(text_of(configmap))
    except PolicyError as error:
        raise PolicyError(
            f"{TITLE} is broken, so gates keep their last good copy ({error}); mend it with"
            f" `kubectl -n {NAMESPACE} edit configmap {NAME}`"
        ) from None


def _store(api: Api, current: Object | None, text: str) -> None:
    if current is None:
        metadata = {"namespace": NAMESPACE, "name": NAME}
        fresh = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
        api.post(COLLECTION, {**fresh, "data": {_FILE: text}})
    else:  # Its resourceVersion goes back with it, and the API server refuses a stale one.
        api.put(_PATH, {**current, "data": {**current["data"], _FILE: text}})

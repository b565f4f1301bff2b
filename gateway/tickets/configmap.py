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

MAX_CONFIGMAP_BYTES = 1 << 20  # Kubernetes' limit on all the values of a ConfigMap.
# Revocations stop here, at about 17,000, which leaves room for keys and admissions.
MAX_POLICY_BYTES = 1_000_000
NEARLY_FULL_BYTES = 800_000

MAKE_ROOM = (
    "replace the signing key with `kubegate ticket trust NEW.pub --replace`, which ends every"
    " ticket so far and empties the list of revocations"
)

# Each conflict means that another writer got through, so only a flood of them outlasts this.
UPDATE_TIMEOUT = 30


def text_of(configmap: Object) -> str:
    """The policy's JSON in a ConfigMap object, or an empty string."""
    return objects.text(configmap, "data", _FILE)


def decode(text: str) -> Policy:
    """Read the policy's JSON. Raises PolicyError."""
    if not text:
        raise PolicyError(f"it has no {_FILE}")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise PolicyError(f"its {_FILE} is not JSON") from None
    return Policy.from_document(document)


def encode(policy: Policy) -> str:
    """The policy as it is stored. Raises PolicyError if no ConfigMap can hold it."""
    text = _to_json(policy)
    if len(text) > MAX_CONFIGMAP_BYTES:
        raise _full()
    return text


def _to_json(policy: Policy) -> str:
    """ASCII with an entry on each line, which diffs well. Near the limit it has no white space."""

    def show(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(entry)}" for entry in value) + "\n]"
        return json.dumps(value)

    document = policy.to_document()
    members = [f'"{key}": {show(value)}' for key, value in document.items()]
    text = "{\n" + ",\n".join(members) + "\n}\n"
    return text if len(text) <= MAX_POLICY_BYTES else json.dumps(document, separators=(",", ":"))


def _full() -> PolicyError:
    return PolicyError(
        f"{TITLE} is full, so nothing was changed; to shut a ticket out now, `kubegate ticket"
        " untrust` its key and delete any --ticket-key file that holds it on a gate; to make room,"
        f" {MAKE_ROOM}"
    )


def _revocations(policy: Policy) -> int:
    return len(policy.revoked_tickets) + len(policy.revoked_subjects)


def read(api: Api) -> Policy:
    """Fetch the cluster's policy, which is empty if there is no ConfigMap."""
    return _fetch(api)[1]


def update(api: Api, change: Callable[[Policy], Policy]) -> Policy:
    """Store `change(policy)`. If someone else wrote meanwhile, make the change again on theirs."""
    deadline, backoff = time.monotonic() + UPDATE_TIMEOUT, Backoff(0.02, 0.5)
    while True:
        current, policy = _fetch(api)
        before = policy.pruned(time.time())
        text = encode(policy := change(before))
        if len(text) > MAX_POLICY_BYTES and _revocations(policy) > _revocations(before):
            raise _full()
        try:
            _store(api, current, text)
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

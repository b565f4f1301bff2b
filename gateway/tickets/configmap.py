"""Where the policy lives in the cluster, and how it is changed without losing another's change.

The issuers have a key of their own in the ConfigMap. A command of release 0.1.0 writes policy.json
afresh, without what it does not know, but leaves the other keys alone.
"""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from http import HTTPStatus

import gevent

from gateway.tickets.issuers import TrustedIssuer
from gateway.tickets.policy import VERSION, Policy, PolicyError, read_issuers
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
_ISSUERS_FILE = "issuers.json"

MAX_CONFIGMAP_BYTES = 1 << 20  # Kubernetes' limit on all the values of a ConfigMap.
# Revocations stop here, at about 17,000, which leaves room for keys and admissions.
MAX_POLICY_BYTES = 1_000_000
NEARLY_FULL_BYTES = 800_000
# The issuers count towards those limits. A CA or a key set takes about 2 KB.
MAX_ISSUERS_BYTES = 200_000

MAKE_ROOM = (
    "replace the signing key with `kubegate ticket trust NEW.pub --replace`, which ends every"
    " ticket so far and empties the list of revocations"
)

# Each conflict means that another writer got through, so only a flood of them outlasts this.
UPDATE_TIMEOUT = 30


def text_of(configmap: Object) -> str:
    """The policy's JSON in a ConfigMap object, or an empty string."""
    return objects.text(configmap, "data", _FILE)


def issuers_text_of(configmap: Object) -> str:
    """The issuers' JSON in a ConfigMap object, or an empty string."""
    return objects.text(configmap, "data", _ISSUERS_FILE)


def decode_issuers(text: str) -> dict[str, TrustedIssuer]:
    """Read the issuers' JSON. Raises PolicyError."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise PolicyError(f"its {_ISSUERS_FILE} is not JSON") from None
    return read_issuers(document)


def issuers_document(issuers: Mapping[str, TrustedIssuer]) -> dict[str, object]:
    return {"version": VERSION, "issuers": [issuer.to_document() for issuer in issuers.values()]}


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
    """The policy as one document. Raises PolicyError if no ConfigMap can hold it."""
    text = _to_json(policy.to_document())
    if len(text) > MAX_CONFIGMAP_BYTES:
        raise _full()
    return text


def _to_files(policy: Policy) -> dict[str, str]:
    """The policy as the ConfigMap's keys and values. Raises PolicyError if it does not fit."""
    files = {_FILE: encode(replace(policy, issuers={}))}
    if policy.issuers:
        files[_ISSUERS_FILE] = _to_json(issuers_document(policy.issuers))
        if len(files[_ISSUERS_FILE]) > MAX_ISSUERS_BYTES:
            raise PolicyError(
                f"the issuers would take more than {MAX_ISSUERS_BYTES} bytes, so nothing was"
                " changed; let --ca-file hold only the CA that the issuer needs"
            )
    if _size(files) > MAX_CONFIGMAP_BYTES:
        raise _full()
    return files


def _size(files: Mapping[str, str]) -> int:
    return sum(map(len, files.values()))


def _to_json(document: Mapping[str, object]) -> str:
    """ASCII with an entry on each line, which diffs well. Near the limit it has no white space."""

    def show(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(entry)}" for entry in value) + "\n]"
        return json.dumps(value)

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
        files = _to_files(policy := change(before))
        if _size(files) > MAX_POLICY_BYTES and _revocations(policy) > _revocations(before):
            raise _full()
        try:
            _store(api, current, files)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or time.monotonic() > deadline:
                raise
            gevent.sleep(backoff.next())
        else:
            return policy


def _fetch(api: Api) -> tuple[Object | None, Policy]:
    try:
        configmap = api.get_object(_PATH)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None, Policy()
        raise
    try:
        policy, issuers = decode(text_of(configmap)), issuers_text_of(configmap)
        return configmap, replace(policy, issuers=decode_issuers(issuers)) if issuers else policy
    except PolicyError as error:
        raise PolicyError(
            f"{TITLE} is broken, so gates keep their last good copy ({error}); mend it with"
            f" `kubectl -n {NAMESPACE} edit configmap {NAME}`"
        ) from None


def _store(api: Api, current: Object | None, files: dict[str, str]) -> None:
    if current is None:
        metadata = {"namespace": NAMESPACE, "name": NAME}
        fresh = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
        api.post(COLLECTION, {**fresh, "data": files})
    else:  # Its resourceVersion goes back with it, and the API server refuses a stale one.
        others = {key: text for key, text in current["data"].items() if key != _ISSUERS_FILE}
        api.put(_PATH, {**current, "data": others | files})

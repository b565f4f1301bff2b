"""Decides who the holder of a verified ServiceAccount token is, and for how long. No I/O.

Every pod's token names the pod's node, so that claim alone makes no node's agent. The pod must also
belong to a DaemonSet, which only the cluster's own record of it can say.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from typing import NamedTuple, Self

from kubegate.cluster import objects
from kubegate.cluster.objects import Object

NO_RELAYS = "this tunnel takes no relays; start kubegate tunnel with --accept-relays"

_ACCOUNT = re.compile(r"([a-z0-9][a-z0-9-]{0,62})/([a-z0-9][a-z0-9.-]{0,252})")


class LoginError(ConnectionError):
    """A token gets no link. `status` answers the login, and the message quotes no token."""

    def __init__(self, sentence: str, status: int = HTTPStatus.FORBIDDEN) -> None:
        super().__init__(sentence)
        self.status = status


class Account(NamedTuple):
    """A ServiceAccount."""

    namespace: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read NAMESPACE/NAME. Raises ValueError."""
        if not (match := _ACCOUNT.fullmatch(text)):
            raise ValueError(f"{text!r} is not NAMESPACE/NAME, such as kubegate/kubegate-agent")
        return cls(match[1], match[2])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class AgentPod:
    """What the cluster records of a pod that runs under the agents' account."""

    uid: str
    node: str
    of_daemon_set: bool
    created_at: float = 0.0
    deleted_at: float | None = None
    """When its grace period ends. On a node that is down, the object outlasts that."""


@dataclass(frozen=True, slots=True)
class TokenHolder:
    """The objects that a token is bound to, as its claims name them."""

    account_uid: str
    pod: str
    pod_uid: str
    node: str


def project_pod(pod: Object) -> AgentPod | None:
    """The fields of a Pod that a login needs, or None if it has finished."""
    if objects.text(pod, "status", "phase") in ("Succeeded", "Failed"):
        return None
    controllers = [
        (objects.text(owner, "apiVersion"), objects.text(owner, "kind"))
        for owner in objects.items(pod, "metadata", "ownerReferences")
        if objects.field(owner, "controller") is True
    ]
    return AgentPod(
        uid=objects.text(pod, "metadata", "uid"),
        node=objects.text(pod, "spec", "nodeName"),
        of_daemon_set=controllers == [("apps/v1", "DaemonSet")],
        created_at=_timestamp(pod, "creationTimestamp") or 0.0,
        deleted_at=_timestamp(pod, "deletionTimestamp"),
    )


def holder_of(claims: Mapping[str, object], account: Account) -> TokenHolder:
    """Read a verified token's claims. Raises LoginError unless it is a pod's of this account."""
    if claims.get("sub") != f"system:serviceaccount:{account.namespace}:{account.name}":
        raise LoginError("the token's ServiceAccount is not the tunnel's --agent-service-account")
    bound = claims.get("kubernetes.io")
    holder = TokenHolder(
        account_uid=objects.text(bound, "serviceaccount", "uid"),
        pod=objects.text(bound, "pod", "name"),
        pod_uid=objects.text(bound, "pod", "uid"),
        node=objects.text(bound, "node", "name"),
    )
    if not (holder.account_uid and holder.pod and holder.pod_uid):
        raise LoginError("the token is bound to no pod; use a projected serviceAccountToken volume")
    return holder


def revocation(
    holder: TokenHolder, account_uid: str | None, pod: AgentPod | None, now: float
) -> str | None:
    """Why the token no longer counts, given the account and pod that now have its names."""
    if holder.account_uid != account_uid:
        return "the token's ServiceAccount has been deleted"
    if pod is None or pod.uid != holder.pod_uid or (pod.deleted_at or now) < now:
        return f"the token's pod {holder.pod} has ended or been deleted"
    return None


def check_role(holder: TokenHolder, pod: AgentPod, *, as_relay: bool) -> None:
    """Raise LoginError unless the pod is the kind of agent that it asks to be."""
    if as_relay and pod.of_daemon_set:
        raise LoginError("a DaemonSet's pod is its node's agent; start it without --relay")
    if not (as_relay or pod.of_daemon_set):
        raise LoginError("only a DaemonSet's pod is a node's agent; start this one with --relay")
    if not (as_relay or (holder.node and holder.node == pod.node)):
        raise LoginError("the token does not name its pod's node, as those of Kubernetes 1.30 do")


def _timestamp(pod: Object, name: str) -> float | None:
    with suppress(ValueError):
        return datetime.fromisoformat(objects.text(pod, "metadata", name)).timestamp()
    return None

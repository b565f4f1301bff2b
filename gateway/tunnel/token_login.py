"""Logs agents in by ServiceAccount token, with no request to the API server for each.

The cluster's published keys prove a token. Watches of the account and its pods then show what a
TokenReview would: that the objects which the token is bound to still exist.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from time import monotonic
from typing import TypeVar

import gevent
from gevent.event import Event

from gateway.oidc.jwks import KeySet, KeySetError
from gateway.oidc.token import TokenError, UnknownKeyError, verify
from gateway.tunnel import token_rules
from gateway.tunnel.token_rules import Account, AgentPod, LoginError, TokenHolder
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.informer import Informer
from kubegate.link import login
from kubegate.runtime import log
from kubegate.runtime.problem import Problem
from kubegate.runtime.tasks import Tasks
from kubegate.wire import http_connect
from kubegate.wire.http_connect import Head, HeadError
from kubegate.wire.sockets import Reader
from kubegate.wire.tls import TlsSocket

Key = TypeVar("Key")

KEYS_PATH = "/openid/v1/jwks"
KEYS_SECONDS = 60.0  # How long a withdrawn key can go on admitting.
MIN_KEYS_INTERVAL_SECONDS = 5.0  # Any stranger can ask for a fetch, by naming an unknown key.
KEYS_RETRY_SECONDS = 0.5
# Once the watches have been broken for this long, a deletion may have been missed: no token counts.
MAX_UNWATCHED_SECONDS = 120.0
MAX_KEYS_AGE_SECONDS = 180.0  # While they cannot be fetched, one may have been withdrawn.


@dataclass(frozen=True, slots=True)
class TokenAgent:
    """An agent that a token has proved."""

    holder: TokenHolder
    is_relay_agent: bool
    created_at: float

    @property
    def name(self) -> str:
        return self.holder.pod if self.is_relay_agent else self.holder.node


class TokenLogin:
    """Answers login requests, and says when an admitted agent has lost its right to a link."""

    def __init__(self, api: Api, account: Account, audience: str) -> None:
        self._api, self._account, self._audience = api, account, audience
        namespace = f"/api/v1/namespaces/{account.namespace}"
        self._pods = Informer(
            api,
            f"{namespace}/pods",
            token_rules.project_pod,
            query={"fieldSelector": f"spec.serviceAccountName={account.name}"},
        )
        self._accounts = Informer(
            api,
            f"{namespace}/serviceaccounts",
            lambda found: objects.text(found, "metadata", "uid"),
            query={"fieldSelector": f"metadata.name={account.name}"},
        )
        self._keys = KeySet()
        self._keys_problem: str | None = None
        self._keys_wanted = Event()
        self._watched_at = self._fetched_at = float("-inf")

    @property
    def problem(self) -> str | None:
        cause = self._keys_problem or self._pods.problem or self._accounts.problem
        cure = (
            "Install the Helm chart, with this tunnel's user or group in tunnel.subjects. The API "
            "server publishes its keys only if --service-account-issuer is an https URL."
        )
        return cause and Problem(f"cannot check the agents' tokens: {cause}", cure)

    def start(self, tasks: Tasks) -> None:
        tasks.spawn("watch agent pods", self._pods.run)
        tasks.spawn("watch agent account", self._accounts.run)
        tasks.spawn("fetch token keys", self._keep_fetching_keys)

    def serve(self, tls: TlsSocket, *, accept_relays: bool) -> TokenAgent:
        """Read a login request and answer it. The caller sets the deadline. Raises OSError."""
        try:
            agent = self._check(_read_request(tls))
            if agent.is_relay_agent and not accept_relays:
                raise LoginError(token_rules.NO_RELAYS)
        except LoginError as refusal:
            tls.sendall(http_connect.reply(refusal.status, str(refusal)))
            raise
        tls.sendall(http_connect.ESTABLISHED)
        return agent

    def revoked(self, agents: Mapping[Key, TokenAgent]) -> list[tuple[Key, str]]:
        """Which of these must lose their links, and why. A token's expiry is no reason.

        Call it regularly.
        """
        if not self._is_watching():
            return [(key, "the tunnel has lost track of the agents' pods") for key in agents]
        causes = ((key, self._revocation(agent.holder)) for key, agent in agents.items())
        return [(key, cause) for key, cause in causes if cause]

    def _is_watching(self) -> bool:
        """Whether the watches work, or did a short while ago."""
        pods, accounts = self._pods, self._accounts
        if pods.synced and accounts.synced and not (pods.problem or accounts.problem):
            self._watched_at = monotonic()
        return monotonic() - self._watched_at < MAX_UNWATCHED_SECONDS

    def _check(self, head: Head) -> TokenAgent:
        if monotonic() - self._fetched_at > MAX_KEYS_AGE_SECONDS or not self._is_watching():
            raise LoginError(
                "the tunnel cannot check tokens yet; if this lasts, read its log",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )
        token = head.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            claims = verify(token, self._keys, self._audience, time.time())
        except TokenError as error:
            if isinstance(error, UnknownKeyError):
                self._keys_wanted.set()
            raise LoginError(f"the token is refused: {error}", HTTPStatus.UNAUTHORIZED) from None
        holder = token_rules.holder_of(claims, self._account)
        if cause := self._revocation(holder):
            raise LoginError(cause)
        pod, as_relay = self._pod_of(holder), head.headers.get(login.KIND_HEADER) == login.RELAY
        assert pod is not None
        token_rules.check_role(holder, pod, as_relay=as_relay)
        return TokenAgent(holder, as_relay, pod.created_at)

    def _pod_of(self, holder: TokenHolder) -> AgentPod | None:
        return self._pods.items.get(f"{self._account.namespace}/{holder.pod}")

    def _revocation(self, holder: TokenHolder) -> str | None:
        account_uid = self._accounts.items.get(str(self._account))
        return token_rules.revocation(holder, account_uid, self._pod_of(holder), time.time())

    def _keep_fetching_keys(self) -> None:
        while True:
            self._keys_wanted.clear()
            try:
                self._keys, self._keys_problem = KeySet.parse(self._api.get(KEYS_PATH)), None
            except (ApiError, KeySetError) as error:
                if self._keys_problem is None:
                    log.warning("cannot fetch the cluster's token keys", error=str(error))
                self._keys_problem = f"{KEYS_PATH}: {error}"
                gevent.sleep(KEYS_RETRY_SECONDS)
            else:
                self._fetched_at = monotonic()
                gevent.sleep(MIN_KEYS_INTERVAL_SECONDS)
                self._keys_wanted.wait(KEYS_SECONDS - MIN_KEYS_INTERVAL_SECONDS)


def _read_request(tls: TlsSocket) -> Head:
    try:
        head = Reader(tls.recv).take(http_connect.parse_head)
    except HeadError as error:
        raise LoginError(str(error), HTTPStatus.BAD_REQUEST) from None
    if (head.method, head.target) != ("CONNECT", login.AUTHORITY):
        raise LoginError("the request is not an agent's login", HTTPStatus.BAD_REQUEST)
    return head

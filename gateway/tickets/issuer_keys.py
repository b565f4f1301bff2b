"""The current keys of the trusted issuers, as one gate process fetches and remembers them."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import gevent
from gevent.event import Event

from gateway.oidc.jwks import KeySet
from gateway.tickets import fields
from gateway.tickets.issuers import TrustedIssuer
from gateway.tickets.policy import Policy
from gateway.tickets.verify import issuer_token
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff, TokenBucket
from kubegate.runtime.problem import Problem
from kubegate.runtime.state import StateFile
from kubegate.runtime.tasks import Greenlet, Tasks, spawn_job
from kubegate.runtime.threads import DISK

SAVED_KEYS = "issuer-keys"
_SAVED_VERSION = 1

REFRESH_SECONDS = 300.0  # How long a key is still trusted after its issuer has dropped it.
RETRY_SECONDS = (1.0, 60.0)
# A token with an unknown key brings the next fetch forward. Anyone can send one, so all fetches
# from one issuer are held to this rate.
FETCH_BURST, SECONDS_PER_FETCH = 4, 10.0
# How long such a token waits for that fetch. It is half the time that a connection has to get in.
AWAIT_KEY_SECONDS = 3.0
DISK_SECONDS = 2.0

_REACH_IT = "Let this host reach the issuer. For a web proxy, set `HTTPS_PROXY` in the gate's unit."


class _Source(NamedTuple):
    """All that decides which keys are fetched."""

    url: str
    jwks_url: str
    ca: str


class _Fetcher:
    """Keeps one issuer's keys current. After a failure the last ones stay in use."""

    def __init__(self, name: str, source: _Source, folder: Path, shared: dict[str, KeySet]) -> None:
        self.name, self.source, self._shared = name, source, shared
        digest = hashlib.sha256(json.dumps([name, *source]).encode()).hexdigest()[:32]
        self.saved = StateFile(folder / f"{digest}.json", _SAVED_VERSION)
        self.fetched_at: float | None = None
        self.problem: str | None = None
        self.withdrawn = False
        """Set before its task is killed, which may come after the end of a fetch."""
        self._wanted, self._progress = Event(), Event()
        self._started = self._finished = 0
        self._allowance = TokenBucket(1 / SECONDS_PER_FETCH, FETCH_BURST)

    def run(self) -> None:
        backoff = Backoff(*RETRY_SECONDS)
        self._load()
        while True:
            while not self._allowance.take(time.monotonic()):
                gevent.sleep(1)
            self._wanted.clear()
            self._started += 1
            self._fetch()
            self._finished = self._started
            self._announce()
            if self.problem is None:
                backoff.reset()
            self._wanted.wait(backoff.next() if self.problem else REFRESH_SECONDS)

    def await_key(self, key_id: str | None, give_up_at: float) -> None:
        """Wait until the key is known, or until a fetch that starts from now on has ended."""
        earlier = self._started
        while not self.knows(key_id) and self._finished <= earlier:
            if self._started == earlier:
                self._wanted.set()
            if not self._progress.wait(max(0.0, give_up_at - time.monotonic())):
                return

    def knows(self, key_id: str | None) -> bool:
        return bool(self._shared.get(self.name, KeySet()).named(key_id))

    def _fetch(self) -> None:
        from gateway.oidc.discovery import FetchError, fetch_keys  # Most gates trust no issuer.

        try:
            keys = fetch_keys(*self.source)
        except FetchError as error:
            if str(error) != self.problem:
                log.warning("cannot fetch an issuer's keys", issuer=self.name, cause=error)
            self.problem = str(error)
            self._load()  # Another process of this gate may have got through.
            return
        if self.withdrawn:
            return
        self.problem = None
        self._use(keys, time.time())
        self.saved.save_soon({"fetched_at": self.fetched_at, "jwks": keys.to_document()})

    def _load(self) -> None:
        with suppress(TimeoutError):
            label = f"reading {self.saved.path}"
            saved = DISK.call(label, self.saved.load, _read_saved, timeout=DISK_SECONDS)
            if saved is not None and saved[1] > (self.fetched_at or 0) and not self.withdrawn:
                self._use(*saved)
                self._announce()

    def _use(self, keys: KeySet, fetched_at: float) -> None:
        if keys != self._shared.get(self.name):
            log.info("an issuer's keys changed", issuer=self.name, keys=len(keys))
        self._shared[self.name], self.fetched_at = keys, fetched_at

    def _announce(self) -> None:
        progress, self._progress = self._progress, Event()
        progress.set()


class IssuerKeys:
    """Fetches the keys of each issuer that the policy names, and saves them in `state_dir`."""

    def __init__(self, state_dir: Path) -> None:
        self.keys: dict[str, KeySet] = {}
        """By the issuer's name. Keys that the policy itself holds are not here."""
        self._folder = state_dir / SAVED_KEYS
        self._policy = Policy()
        self._tasks: Tasks  # Set by `start`.
        self._fetchers: dict[str, tuple[_Fetcher, Greenlet]] = {}

    def start(self, tasks: Tasks, policy: Policy) -> None:
        self._tasks = tasks
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """Start fetching for the policy's new issuers, and forget those that it has lost."""
        self._policy = policy
        wanted = {
            name: _Source(issuer.url, issuer.jwks_url, issuer.ca)
            for name, issuer in policy.issuers.items()
            if issuer.keys is None
        }
        for name, (fetcher, task) in list(self._fetchers.items()):
            if wanted.get(name) != fetcher.source:
                fetcher.withdrawn = True
                task.kill(block=False)
                del self._fetchers[name]
                self.keys.pop(name, None)
                spawn_job("forget an issuer's keys", _delete, fetcher.saved.path)
        for name in wanted.keys() - self._fetchers.keys():
            fetcher = _Fetcher(name, wanted[name], self._folder, self.keys)
            task = self._tasks.spawn_for_peer("fetch an issuer's keys", fetcher.run)
            self._fetchers[name] = fetcher, task

    def await_key(self, text: str) -> None:
        """If this is a trusted issuer's token and its key is unknown, wait briefly for a fetch."""
        if not self._fetchers or (token := issuer_token(text, self._policy)) is None:
            return
        issuers = [each for each in self._policy.issuers.values() if each.url == token.issuer]
        if any(each.keys and each.keys.named(token.key_id) for each in issuers):
            return
        same_url = [it for it, _ in self._fetchers.values() if it.source.url == token.issuer]
        give_up_at = time.monotonic() + AWAIT_KEY_SECONDS
        for fetcher in same_url:
            if not any(each.knows(token.key_id) for each in same_url):
                fetcher.await_key(token.key_id, give_up_at)

    def rows(self) -> list[dict[str, Any]]:
        """The state of each trusted issuer, as plain data."""
        return [self._row(issuer) for issuer in self._policy.issuers.values()]

    def warnings(self) -> list[str]:
        found: list[str] = []
        for name, (fetcher, _) in self._fetchers.items():
            effect = "the last ones stay in use" if name in self.keys else "its tokens are refused"
            if fetcher.problem:
                text = f"the keys of the issuer {name} cannot be fetched, so {effect}"
                found.append(Problem(f"{text}: {fetcher.problem}", _REACH_IT))
            if fetcher.saved.problem:
                found.append(fetcher.saved.problem)
        return found

    def _row(self, issuer: TrustedIssuer) -> dict[str, Any]:
        fetcher, _ = self._fetchers.get(issuer.name, (None, None))
        keys = len(issuer.keys or self.keys.get(issuer.name, ()))
        if fetcher is None:
            state = "fixed keys"
        else:
            state = "no keys" if not keys else "unreachable" if fetcher.problem else "current"
        return {
            "name": issuer.name,
            "ok": state in ("fixed keys", "current"),
            "state": state,
            "keys": keys,
            "fetched_at": fetcher and fetcher.fetched_at,
            "digest": issuer.digest,
        }


def _read_saved(document: dict[str, Any]) -> tuple[KeySet, float]:
    return KeySet.parse(document["jwks"]), fields.seconds(document, "fetched_at")


def _delete(path: Path) -> None:
    with suppress(OSError):
        DISK.call(f"writing {path}", path.unlink, timeout=DISK_SECONDS)

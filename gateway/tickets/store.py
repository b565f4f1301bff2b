"""The policy in force on this host: key files, plus the ConfigMap or the saved copy of it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gateway.tickets import configmap
from gateway.tickets.keys import BadKeyError, PublicKey
from gateway.tickets.policy import VERSION, Policy, PolicyError, read_issuers
from kubegate.cluster.api import Api
from kubegate.cluster.informer import Informer
from kubegate.runtime import log
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError
from kubegate.runtime.files import Reloading
from kubegate.runtime.state import StateFile
from kubegate.runtime.tasks import Tasks

SAVED_POLICY = "policy.json"
SAVED_ISSUERS = "issuers.json"

# How often the keys of the --ticket-key files are merged in, and a failed save is repeated.
REFRESH_SECONDS = 1.0


class PolicyStore:
    """Keeps `policy` up to date from the ConfigMap, its saved copy and the key files.

    `policy` is usable from the start, and `on_change` runs after each later change to it.
    Raises SettingError for a key file that exists and holds no usable public key.
    """

    def __init__(
        self,
        key_files: Sequence[Path],
        state_dir: Path | None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._key_files = [_KeyFile(path) for path in key_files]
        self._saved = StateFile(state_dir / SAVED_POLICY, VERSION) if state_dir else None
        self._saved_issuers = StateFile(state_dir / SAVED_ISSUERS, VERSION) if state_dir else None
        self._on_change = on_change
        self._informer: Informer[tuple[str, str]] | None = None
        self._broken: str | None = None
        self._nearly_full = False
        self._shared = (self._saved and self._saved.load(Policy.from_document)) or Policy()
        if issuers := self._saved_issuers and self._saved_issuers.load(read_issuers):
            self._shared = replace(self._shared, issuers=issuers)
        self._loaded = self._shared
        self._had_issuers = bool(self._shared.issuers)
        self.policy = self._merge()

    @property
    def synced(self) -> bool:
        """Whether the API server has answered for the ConfigMap since this process started."""
        return self._informer is not None and self._informer.synced

    def start(self, tasks: Tasks, api: Api) -> None:
        informer = self._informer = Informer(
            api,
            configmap.COLLECTION,
            lambda found: (configmap.text_of(found), configmap.issuers_text_of(found)),
            on_change=lambda key, old, new: self._receive(new),
            query={"fieldSelector": f"metadata.name={configmap.NAME}"},
            on_synced=lambda: None if informer.items else self._receive(None),
        )
        tasks.spawn("watch ticket policy", informer.run)
        tasks.every("read ticket keys", REFRESH_SECONDS, self._refresh_and_retry_save)

    def save(self) -> None:
        """Write the cluster's policy to the state folder. In a daemon this does not wait."""
        if self._saved and self._shared is not self._loaded:
            self._saved.save_soon(replace(self._shared, issuers={}).to_document())
            self._had_issuers |= bool(self._shared.issuers)
            if self._saved_issuers and self._had_issuers:
                self._saved_issuers.save_soon(configmap.issuers_document(self._shared.issuers))

    def warnings(self) -> list[str]:
        found = [file.warning() for file in self._key_files]
        if self._broken:
            found.append(
                f"{configmap.TITLE} is broken, so its last good state holds: {self._broken}"
            )
        if self._nearly_full:
            found.append(f"{configmap.TITLE} is nearly full; {configmap.MAKE_ROOM}")
        if self._informer and self._informer.problem:
            found.append(f"new ticket keys and revocations cannot arrive: {self._informer.problem}")
        found += self._save_problems()
        return [warning for warning in found if warning]

    def _save_problems(self) -> list[str]:
        files = (self._saved, self._saved_issuers if self._had_issuers else None)
        return [file.problem for file in files if file and file.problem]

    def _receive(self, texts: tuple[str, str] | None) -> None:
        text, issuers = texts or ("", "")
        self._broken = None
        try:
            published = Policy() if texts is None else configmap.decode(text)
        except PolicyError as error:
            self._note_broken(error)
            return
        try:
            if issuers:
                published = replace(published, issuers=configmap.decode_issuers(issuers))
        except PolicyError as error:  # Revocations must still arrive.
            self._note_broken(error)
            published = replace(published, issuers=self._shared.issuers)
        self._nearly_full = len(text) + len(issuers) > configmap.NEARLY_FULL_BYTES
        # A ConfigMap that is deleted, made afresh or rolled back forgives nobody.
        shared = published.with_revocations_of(self._shared.pruned(time.time()))
        if shared != self._shared:
            self._shared = shared
            self._refresh()
            self.save()

    def _note_broken(self, error: PolicyError) -> None:
        self._broken = str(error)
        log.error("the ticket policy is broken", cause=error, keeping_last_good=True)

    def _refresh_and_retry_save(self) -> None:
        self._refresh()
        if self._save_problems():
            self.save()

    def _merge(self) -> Policy:
        return self._shared.with_own_keys(key for file in self._key_files for key in file.read())

    def _refresh(self) -> None:
        policy = self._merge()
        if policy != self.policy:
            self.policy = policy
            log.info(
                "ticket policy changed",
                keys=list(policy.keys),
                issuers=list(policy.issuers) or None,
                revocations=len(policy.revoked_tickets) + len(policy.revoked_subjects),
                admitted=len(policy.admitted),
            )
            self._on_change()


class _KeyFile:
    """A --ticket-key file. A damaged one keeps its last keys; a removed one has none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._current = Reloading([path], self._load)
        self._load()

    def read(self) -> list[PublicKey]:
        return self._current.get() or []

    def warning(self) -> str | None:
        if self.read() or self._current.problem:
            return self._current.problem
        return f"--ticket-key {self._path} does not exist"

    def _load(self) -> list[PublicKey]:
        try:
            self._path.stat()
        except FileNotFoundError:
            return []
        except OSError:
            pass  # Reading it says why.
        try:
            return PublicKey.parse_all(read_bytes(self._path))
        except BadKeyError as error:
            raise SettingError(f"--ticket-key {self._path}: {error}") from None

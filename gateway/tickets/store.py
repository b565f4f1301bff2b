"""The policy in force on this host: key files, plus the ConfigMap or the saved copy of it."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gateway.tickets import configmap
from gateway.tickets.keys import BadKeyError, PublicKey
from gateway.tickets.policy import VERSION, Policy, PolicyError
from kubegate.cluster.api import Api
from kubegate.cluster.informer import Informer
from kubegate.runtime import log
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError
from kubegate.runtime.files import Reloading
from kubegate.runtime.state import StateFile
from kubegate.runtime.tasks import Tasks

SAVED_POLICY = "policy.json"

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
        self._on_change = on_change
        self._informer: Informer[str] | None = None
        self._broken: str | None = None
        self._nearly_full = False
        self._shared = (self._saved and self._saved.load(Policy.from_document)) or Policy()
        self._loaded = self._shared
        self.policy = self._merge()

    @property
    def synced(self) -> bool:
        """Whether the API server has answered for the ConfigMap since this process started."""
        return self._informer is not None and self._informer.synced

    def start(self, tasks: Tasks, api: Api) -> None:
        informer = self._informer = Informer(
            api,
            configmap.COLLECTION,
            configmap.text_of,
            on_change=lambda key, old, new: self._receive(new),
            query={"fieldSelector": f"metadata.name={configmap.NAME}"},
            on_synced=lambda: None if informer.items else self._receive(None),
        )
        tasks.spawn("watch ticket policy", informer.run)
        tasks.every("read ticket keys", REFRESH_SECONDS, self._refresh_and_retry_save)

    def save(self) -> None:
        """Write the cluster's policy to the state folder. In a daemon this does not wait."""
        if self._saved and self._shared is not self._loaded:
            self._saved.save_soon(self._shared.to_document())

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
        if self._saved:
            found.append(self._saved.problem)
        return [warning for warning in found if warning]

    def _receive(self, text: str | None) -> None:
        try:
            published = Policy() if text is None else configmap.decode(text)
        except PolicyError as error:
            self._broken = str(error)
            log.error("the ticket policy is broken", cause=error, keeping_last_good=True)
            return
        self._broken = None
        self._nearly_full = len(text or "") > configmap.NEARLY_FULL_BYTES
        # A ConfigMap that is deleted, made afresh or rolled back forgives nobody.
        shared = published.with_revocations_of(self._shared.pruned(time.time()))
        if shared != self._shared:
            self._shared = shared
            self._refresh()
            self.save()

    def _refresh_and_retry_save(self) -> None:
        self._refresh()
        if self._saved and self._saved.problem:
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

"""A node's memory of which control planes exist. It says nothing of their health."""

import time
from collections.abc import Callable, Iterable, Set
from pathlib import Path
from typing import Any

from kubegate.cluster import objects
from kubegate.link.messages import MAX_MEMBERS, Member, parse_members
from kubegate.runtime import log
from kubegate.runtime.state import StateFile
from kubegate.wire.address import HostPort

ENDPOINTS_PATH = "/api/v1/namespaces/default/endpoints/kubernetes"
STATE_VERSION = 1

FORGET_AFTER_SECONDS = 3600.0
# A longer gap between two looks means that this process was not running: that time proves nothing.
MAX_AGE_STEP_SECONDS = 120.0


def members_of_endpoints(endpoints: object, port: int | None = None) -> tuple[Member, ...]:
    """The members in the Endpoints `default/kubernetes`, on `port` or else on their own."""
    found: dict[Member, None] = {}
    for subset in objects.items(endpoints, "subsets"):
        ports = sorted(
            objects.items(subset, "ports"), key=lambda entry: objects.text(entry, "name") != "https"
        )
        number = port or (objects.port(ports[0], "port") if ports else None)
        if number is None:
            continue
        listed = objects.items(subset, "addresses") + objects.items(subset, "notReadyAddresses")
        for address in objects.addresses(objects.field(entry, "ip") for entry in listed):
            found[Member(HostPort(str(address), number))] = None
    return tuple(found)[:MAX_MEMBERS]


class Members:
    """Learns at once and forgets slowly, so that an empty or stale list strands nobody.

    `fixed` addresses come from --server: they are always members and are not saved. `learn` and
    `age` wait for the disk, so they belong in a greenlet, not in a loop callback.
    """

    def __init__(
        self,
        state_path: Path,
        fixed: Iterable[HostPort] = (),
        on_change: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._state = StateFile(state_path, STATE_VERSION)
        self._fixed = {address: Member(address) for address in fixed}
        self._on_change = on_change
        self._clock = clock
        self._learned = {
            member.address: member for member in self._state.load(parse_saved_members) or ()
        }
        self._lists: dict[HostPort, frozenset[HostPort]] = {}
        self._missed_for: dict[HostPort, float] = {}
        self._aged_at = clock()
        self._unsaved = False

    @property
    def problem(self) -> str | None:
        """Why the list could not be loaded or saved."""
        return self._state.problem

    def all(self) -> list[Member]:
        return list((self._fixed | self._learned).values())

    def learn(self, source: HostPort, members: Iterable[Member]) -> None:
        """Take the list that the server dialled at `source` now gives."""
        listed = {member.address: member for member in members}
        self._lists[source] = frozenset(listed)
        before = dict(self._learned)
        for address, member in listed.items():
            self._missed_for.pop(address, None)
            if address not in before:
                log.info("control plane learned", address=str(address), source=str(source))
            if member.name or address not in before:
                self._learned[address] = member
        spare = sorted(self._learned.keys() - listed.keys(), key=self._missed)
        while len(self._learned) > MAX_MEMBERS and spare:
            self._forget(spare.pop(), f"more than {MAX_MEMBERS} are known")
        if self._learned != before:
            self._changed()

    def age(self, answering: Set[HostPort]) -> None:
        """Note which addresses answer now, and forget what has long been unlisted and silent."""
        now = self._clock()
        step, self._aged_at = min(now - self._aged_at, MAX_AGE_STEP_SECONDS), now
        listed = frozenset().union(*(self._lists.get(source, ()) for source in answering))
        for address in self._learned:
            if address in answering or address in listed:
                self._missed_for.pop(address, None)
            elif listed:
                self._missed_for[address] = self._missed(address) + step
        gone = [address for address, age in self._missed_for.items() if age >= FORGET_AFTER_SECONDS]
        for address in gone:
            self._forget(address, "unlisted and unreachable for an hour")
        if gone:
            self._changed()
        elif self._unsaved:
            self._save()

    def _missed(self, address: HostPort) -> float:
        return self._missed_for.get(address, 0.0)

    def _forget(self, address: HostPort, why: str) -> None:
        log.info("control plane forgotten", address=str(address), why=why)
        del self._learned[address]
        self._missed_for.pop(address, None)
        self._lists.pop(address, None)

    def _changed(self) -> None:
        self._on_change()
        self._save()

    def _save(self) -> None:
        members = [member.to_json() for member in self._learned.values()]
        self._unsaved = not self._state.save({"members": members})


def parse_saved_members(saved: dict[str, Any]) -> tuple[Member, ...]:
    return parse_members(saved.get("members"))

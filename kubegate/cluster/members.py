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
    """The control planes that a node dials, from the lists that they give it and from `--server`.

    It learns at once and forgets slowly, so that an empty or stale list strands nobody. In between,
    a member may be retired: see `is_retired`. `fixed` addresses come from --server. They are always
    members, and are saved only if a list names them too.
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
        saved, self._retired = self._state.load(_parse_state) or ((), set())
        self._learned = {member.address: member for member in saved}
        self._lists: dict[HostPort, dict[HostPort, Member]] = {}  # By the address that gave each.
        self._answering: Set[HostPort] = frozenset()
        self._missed_for: dict[HostPort, float] = {}
        self._aged_at = clock()
        self._unsaved = False

    @property
    def problem(self) -> str | None:
        """Why the list could not be loaded or saved."""
        return self._state.problem

    def all(self) -> list[Member]:
        return list((self._fixed | self._learned).values())

    def is_retired(self, address: HostPort) -> bool:
        """Whether this member has left the cluster, so that its absence is nothing to report.

        It has if it does not answer, no answering control plane lists it, and one of their lists
        comes from the Nodes. The Endpoints alone prove nothing, since they drop a crashed API
        server too. It stays retired until it answers or is listed, and should still be dialled.
        """
        return address in self._retired

    def learn(self, source: HostPort, members: Iterable[Member]) -> None:
        """Take the list that the server dialled at `source` now gives."""
        listed = {member.address: member for member in members}
        self._lists[source] = listed
        self._answering |= {source}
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
        retirement_changed = self._update_retired()
        if self._learned != before:
            self._changed()
        elif retirement_changed:
            self._save()

    def age(self, answering: Set[HostPort]) -> None:
        """Note which addresses answer now, and forget what has long been unlisted and silent."""
        now = self._clock()
        step, self._aged_at = min(now - self._aged_at, MAX_AGE_STEP_SECONDS), now
        self._answering = frozenset(answering)
        retirement_changed = self._update_retired()
        listed = {member.address for member in self._listed()}
        for address in self._learned.keys() - self._fixed.keys():
            if address in answering or address in listed:
                self._missed_for.pop(address, None)
            elif listed:
                self._missed_for[address] = self._missed(address) + step
        gone = [address for address, age in self._missed_for.items() if age >= FORGET_AFTER_SECONDS]
        for address in gone:
            self._forget(address, "unlisted and unreachable for an hour")
        if gone:
            self._changed()
        elif retirement_changed or self._unsaved:
            self._save()

    def _listed(self) -> list[Member]:
        """The entries in the lists of all control planes that answer."""
        return [m for source in self._answering for m in self._lists.get(source, {}).values()]

    def _update_retired(self) -> bool:
        """Apply the rule of `is_retired`, and return whether that changed anything."""
        listed, before = self._listed(), self._retired
        absent = self._learned.keys() - self._answering - {member.address for member in listed}
        knows_nodes = any(member.name for member in listed)  # Only a Node gives a member its name.
        self._retired = absent if knows_nodes else absent & before
        for address in self._retired - before:
            log.info("control plane retired", address=str(address))
        return self._retired != before

    def _missed(self, address: HostPort) -> float:
        return self._missed_for.get(address, 0.0)

    def _forget(self, address: HostPort, why: str) -> None:
        log.info("control plane forgotten", address=str(address), why=why)
        del self._learned[address]
        self._missed_for.pop(address, None)
        self._lists.pop(address, None)
        self._retired.discard(address)

    def _changed(self) -> None:
        self._on_change()
        self._save()

    def _save(self) -> None:
        members = [member.to_json() for member in self._learned.values()]
        retired = {"retired": sorted(map(str, self._retired))} if self._retired else {}
        self._state.save_soon({"members": members, **retired})
        self._unsaved = self._state.problem is not None


def parse_saved_members(saved: dict[str, Any]) -> tuple[Member, ...]:
    """The members in a state file that `Members` wrote. Raises ValueError."""
    return parse_members(saved.get("members"))


def _parse_state(saved: dict[str, Any]) -> tuple[tuple[Member, ...], set[HostPort]]:
    members, retired = parse_saved_members(saved), objects.items(saved, "retired")
    return members, {member.address for member in members if str(member.address) in retired}

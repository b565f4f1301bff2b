"""What every gate must agree on: trusted keys, revocations and admitted addresses.

A Policy is a value. Each change returns a new one, so that a change can be made again on a
fresher copy when two people write at once.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from gateway.tickets import fields
from gateway.tickets.keys import PublicKey
from gateway.tickets.ticket import MAX_LIFETIME, Ticket
from kubegate.wire.address import IPAddress, parse_ip

T = TypeVar("T")

VERSION = 1

# An entry is dropped this long after it stops mattering, so that a writer whose clock runs
# ahead cannot bring a revoked ticket back to life.
KEEP_SPENT_SECONDS = 86400


class PolicyError(ValueError):
    """A policy cannot be read, or a change to it is refused."""


@dataclass(frozen=True)
class TrustedKey:
    """A key whose tickets the gates accept, and the limits on those tickets."""

    key: PublicKey
    name: str = ""
    max_lifetime: float | None = None
    subject_prefix: str = ""


@dataclass(frozen=True)
class Admission:
    """An address that counts as inside for a while."""

    until: float
    control_plane: bool = False


@dataclass(frozen=True)
class Policy:
    """The trusted keys, revocations and admitted addresses. Each change returns a new Policy."""

    keys: Mapping[str, TrustedKey] = field(default_factory=dict)
    """By key id."""
    revoked_tickets: Mapping[str, float] = field(default_factory=dict)
    """Ticket id to the time by which that ticket has expired anyway."""
    revoked_subjects: Mapping[str, float] = field(default_factory=dict)
    """Subject to a time: its tickets issued then or earlier are revoked."""
    admitted: Mapping[IPAddress, Admission] = field(default_factory=dict)

    def admits(self, address: IPAddress, now: float) -> bool:
        admission = self.admitted.get(address)
        return admission is not None and now < admission.until

    def revokes(self, ticket: Ticket) -> bool:
        cutoff = self.revoked_subjects.get(ticket.subject)
        return ticket.id in self.revoked_tickets or (
            cutoff is not None and ticket.issued_at <= cutoff
        )

    def trust(self, trusted: TrustedKey) -> Self:
        return replace(self, keys={**self.keys, trusted.key.id: trusted})

    def untrust(self, key_id: str, *, force: bool = False) -> Self:
        if key_id not in self.keys:
            raise PolicyError(f"key {key_id} is not trusted; `kubegate ticket list` shows the keys")
        if len(self.keys) == 1 and not force:
            raise PolicyError(
                f"key {key_id} is the last one, and without it every ticket holder is locked out;"
                " trust another key first, or pass --force"
            )
        return replace(self, keys=_without(self.keys, key_id))

    def replace_keys(self, trusted: TrustedKey) -> Self:
        """Trust one new key alone. No earlier ticket is valid then, so the revocations go too."""
        if trusted.key.id in self.keys:
            raise PolicyError(
                f"key {trusted.key.id} is trusted already, so its revoked tickets would be valid"
                " again; give --replace a new key"
            )
        keys = {trusted.key.id: trusted}
        return replace(self, keys=keys, revoked_tickets={}, revoked_subjects={})

    def with_own_keys(self, keys: Iterable[PublicKey]) -> Self:
        """Add a gate's own keys. Limits that the cluster puts on the same key still hold."""
        return replace(self, keys={**{key.id: TrustedKey(key) for key in keys}, **self.keys})

    def revoke_ticket(self, ticket_id: str, expires_at: float) -> Self:
        return replace(self, revoked_tickets=_latest(self.revoked_tickets, {ticket_id: expires_at}))

    def revoke_subject(self, subject: str, now: float) -> Self:
        return replace(self, revoked_subjects=_latest(self.revoked_subjects, {subject: now}))

    def with_revocations_of(self, earlier: "Policy") -> Self:
        """Add the revocations of another policy to these."""
        return replace(
            self,
            revoked_tickets=_latest(self.revoked_tickets, earlier.revoked_tickets),
            revoked_subjects=_latest(self.revoked_subjects, earlier.revoked_subjects),
        )

    def admit(self, address: IPAddress, admission: Admission) -> Self:
        return replace(self, admitted={**self.admitted, address: admission})

    def end_admission(self, address: IPAddress) -> Self:
        if address not in self.admitted:
            raise PolicyError(f"{address} is not admitted; `kubegate ticket list` shows who is")
        return replace(self, admitted=_without(self.admitted, address))

    def pruned(self, now: float) -> Self:
        """Drop the entries that can no longer change a verdict."""
        spent = now - KEEP_SPENT_SECONDS
        return replace(
            self,
            revoked_tickets={id: end for id, end in self.revoked_tickets.items() if end > spent},
            revoked_subjects={
                subject: cutoff
                for subject, cutoff in self.revoked_subjects.items()
                if cutoff + MAX_LIFETIME > spent
            },
            admitted={ip: entry for ip, entry in self.admitted.items() if entry.until > spent},
        )

    def to_document(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "keys": [_write_key(trusted) for trusted in self.keys.values()],
            "revoked_tickets": [
                {"id": id, "expires_at": end} for id, end in self.revoked_tickets.items()
            ],
            "revoked_subjects": [
                {"subject": subject, "revoked_at": cutoff}
                for subject, cutoff in self.revoked_subjects.items()
            ],
            "admitted": [
                {
                    "address": str(ip),
                    "expires_at": entry.until,
                    "control_plane": entry.control_plane,
                }
                for ip, entry in self.admitted.items()
            ],
        }

    @classmethod
    def from_document(cls, document: object) -> Self:
        """Read a stored policy, or raise PolicyError: a skipped entry could be a revocation."""
        if not isinstance(document, dict):
            raise PolicyError("the policy is not a JSON object")
        if document.get("version") != VERSION:
            raise PolicyError(f"the policy's version is not {VERSION}")
        return cls(
            keys=dict(_read_list(document, "keys", _read_key)),
            revoked_tickets=dict(_read_list(document, "revoked_tickets", _read_revoked_ticket)),
            revoked_subjects=dict(_read_list(document, "revoked_subjects", _read_revoked_subject)),
            admitted=dict(_read_list(document, "admitted", _read_admission)),
        )


def _without(entries: Mapping[Any, T], gone: object) -> dict[Any, T]:
    return {key: value for key, value in entries.items() if key != gone}


def _latest(times: Mapping[str, float], more: Mapping[str, float]) -> dict[str, float]:
    """Merge two sets of times, keeping the later, so no revocation shortens another."""
    return {**times, **{key: max(at, times.get(key, at)) for key, at in more.items()}}


def _read_list(document: fields.Fields, key: str, read: Callable[[fields.Fields], T]) -> list[T]:
    entries = document.get(key)  # Required, so that a misspelt list is not taken for an empty one.
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise PolicyError(f"the policy's '{key}' is not a list of objects")
    values = []
    for index, entry in enumerate(entries):
        try:
            values.append(read(entry))
        except ValueError as error:
            raise PolicyError(f"the policy's {key}[{index}] is unusable: {error}") from None
    return values


def _write_key(trusted: TrustedKey) -> dict[str, Any]:
    entry = {
        "name": trusted.name,
        "public_key": trusted.key.pem,
        "max_lifetime_seconds": trusted.max_lifetime,
        "subject_prefix": trusted.subject_prefix,
    }
    return {key: value for key, value in entry.items() if value not in (None, "")}


def _read_key(entry: fields.Fields) -> tuple[str, TrustedKey]:
    pem = entry.get("public_key")
    if not isinstance(pem, str):
        raise ValueError("'public_key' must be a string")
    key = PublicKey.parse(pem.encode())
    limited = "max_lifetime_seconds" in entry
    return key.id, TrustedKey(
        key,
        name=fields.name(entry, "name") if "name" in entry else "",
        max_lifetime=fields.seconds(entry, "max_lifetime_seconds") if limited else None,
        subject_prefix=fields.name(entry, "subject_prefix") if "subject_prefix" in entry else "",
    )


def _read_revoked_ticket(entry: fields.Fields) -> tuple[str, float]:
    return fields.name(entry, "id"), fields.seconds(entry, "expires_at")


def _read_revoked_subject(entry: fields.Fields) -> tuple[str, float]:
    return fields.name(entry, "subject"), fields.seconds(entry, "revoked_at")


def _read_admission(entry: fields.Fields) -> tuple[IPAddress, Admission]:
    control_plane = entry.get("control_plane", False)
    if not isinstance(control_plane, bool):
        raise ValueError("'control_plane' must be true or false")
    address = parse_ip(fields.name(entry, "address"))
    return address, Admission(fields.seconds(entry, "expires_at"), control_plane)

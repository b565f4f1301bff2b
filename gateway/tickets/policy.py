"""What every gate must agree on: trusted keys and issuers, revocations and admitted addresses.

A Policy is a value. Each change returns a new one, so that a change can be made again on a
fresher copy when two people write at once.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from gateway.tickets import fields
from gateway.tickets.issuers import MAX_ISSUERS, SUBJECT_SEPARATOR, TrustedIssuer
from gateway.tickets.keys import PublicKey
from gateway.tickets.ticket import ISSUED_ID_PREFIX, MAX_LIFETIME, Ticket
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
    """Who is trusted, revoked and admitted. Each change returns a new Policy."""

    keys: Mapping[str, TrustedKey] = field(default_factory=dict)
    """By key id."""
    revoked_tickets: Mapping[str, float] = field(default_factory=dict)
    """Ticket id to the time by which that ticket has expired anyway."""
    revoked_subjects: Mapping[str, float] = field(default_factory=dict)
    """Subject to a time: its tickets issued then or earlier are revoked."""
    admitted: Mapping[IPAddress, Admission] = field(default_factory=dict)
    issuers: Mapping[str, TrustedIssuer] = field(default_factory=dict)
    """By name."""

    def admits(self, address: IPAddress, now: float) -> bool:
        admission = self.admitted.get(address)
        return admission is not None and now < admission.until

    def revokes(self, ticket: Ticket) -> bool:
        """A token counts from its sign-in, so that refreshing it does not undo a revocation."""
        cutoff = self.revoked_subjects.get(ticket.subject)
        return ticket.id in self.revoked_tickets or (
            cutoff is not None
            and min(ticket.issued_at, ticket.signed_in_at or ticket.issued_at) <= cutoff
        )

    def issuer_of(self, subject: str) -> TrustedIssuer | None:
        """The trusted issuer whose name a subject carries."""
        name, separator, _ = subject.partition(SUBJECT_SEPARATOR)
        return self.issuers.get(name) if separator else None

    def trust(self, trusted: TrustedKey) -> Self:
        return replace(self, keys={**self.keys, trusted.key.id: trusted})

    def untrust(self, key_id: str, *, force: bool = False) -> Self:
        if key_id not in self.keys:
            raise PolicyError(f"key {key_id} is not trusted; `kubegate ticket list` shows the keys")
        if len(self.keys) == 1 and not self.issuers and not force:
            raise PolicyError(
                f"key {key_id} is the last one, and without it every ticket holder is locked out;"
                " trust another key first, or pass --force"
            )
        return replace(self, keys=_without(self.keys, key_id))

    def replace_keys(self, trusted: TrustedKey) -> Self:
        """Trust one new key alone. No earlier ticket is valid then, so their revocations go too.

        The issuers stay, and with them the revocations of their tokens and subjects.
        """
        if trusted.key.id in self.keys:
            raise PolicyError(
                f"key {trusted.key.id} is trusted already, so its revoked tickets would be valid"
                " again; give --replace a new key"
            )
        tickets, subjects = self.revoked_tickets.items(), self.revoked_subjects.items()
        return replace(
            self,
            keys={trusted.key.id: trusted},
            revoked_tickets={id: end for id, end in tickets if id.startswith(ISSUED_ID_PREFIX)},
            revoked_subjects={name: at for name, at in subjects if SUBJECT_SEPARATOR in name},
        )

    def trust_issuer(self, issuer: TrustedIssuer) -> Self:
        """Add an issuer, or replace the one that has its name."""
        others = _without(self.issuers, issuer.name)
        if len(others) >= MAX_ISSUERS:
            raise PolicyError(f"at most {MAX_ISSUERS} issuers can be trusted")
        for other in others.values():
            # One token would have two subjects, and revoking either would not shut it out.
            if other.url == issuer.url and not _have_separate_keys(other, issuer):
                raise PolicyError(
                    f"{issuer.url} is trusted already, as {other.name}; to add a rule to it,"
                    f" pass --name {other.name}"
                )
        return replace(self, issuers={**self.issuers, issuer.name: issuer})

    def untrust_issuer(self, name: str, *, force: bool = False) -> Self:
        others = _without(self.issuers, name)
        if not (others or self.keys or force):
            raise PolicyError(
                f"{name} is the last issuer and no key is trusted, so without it everyone outside"
                " is locked out; trust a key or another issuer first, or pass --force"
            )
        return replace(self, issuers=others)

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
        issuers = [issuer.to_document() for issuer in self.issuers.values()]
        return {
            "version": VERSION,
            **({"issuers": issuers} if issuers else {}),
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
            issuers=read_issuers(document) if "issuers" in document else {},
        )


def read_issuers(document: object) -> dict[str, TrustedIssuer]:
    """The issuers in a stored document. Raises PolicyError."""
    if not isinstance(document, dict) or document.get("version") != VERSION:
        raise PolicyError(f"the issuers are not in a JSON object of version {VERSION}")
    issuers = _read_list(document, "issuers", TrustedIssuer.from_document)
    if len(issuers) > MAX_ISSUERS:
        raise PolicyError(f"the policy has more than {MAX_ISSUERS} issuers")
    return {issuer.name: issuer for issuer in issuers}


def _have_separate_keys(one: TrustedIssuer, other: TrustedIssuer) -> bool:
    """Whether two entries for one URL are different issuers, as two kubeadm clusters are."""
    if one.keys and other.keys:
        return not any(a.material == b.material for a in one.keys.keys for b in other.keys.keys)
    return bool(one.keys or other.keys) or one.jwks_url != other.jwks_url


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

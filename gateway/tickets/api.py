"""Issues and verifies tickets from Python. This is KubeGate's one supported Python API.

It needs no cluster and does no I/O. docs/tickets.md has an example.
"""

import time
from collections.abc import Iterable
from datetime import timedelta
from ipaddress import ip_network

from gateway.tickets import configmap
from gateway.tickets.keys import BadKeyError, PublicKey, SigningKey
from gateway.tickets.policy import Policy, PolicyError
from gateway.tickets.ticket import Ticket, issue
from gateway.tickets.verify import Reason, TicketRefusedError, verify
from kubegate.wire.address import parse_ip

__all__ = [
    "BadKeyError",
    "Policy",
    "PolicyError",
    "PublicKey",
    "Reason",
    "SigningKey",
    "Ticket",
    "TicketRefusedError",
    "issue_ticket",
    "parse_policy",
    "verify_ticket",
]


def issue_ticket(
    key: SigningKey,
    subject: str,
    ttl: timedelta,
    *,
    cluster_name: str = "kubernetes",
    source_cidrs: Iterable[str] = (),
    client_key: str | None = None,
) -> str:
    """Sign a ticket that is valid from now for `ttl`, and only from `source_cidrs` if any.

    `client_key` binds it to the key with that JWK thumbprint (RFC 7638).
    Raises ValueError for a ticket that no gate would accept.
    """
    if isinstance(source_cidrs, str):
        raise ValueError("source_cidrs must be a list of ranges, not one string")
    ranges = [ip_network(cidr) for cidr in source_cidrs]
    return issue(key, subject, cluster_name, ttl.total_seconds(), time.time(), ranges, client_key)


def parse_policy(text: str) -> Policy:
    """Read the output of `kubegate ticket list --json`. Raises PolicyError."""
    return configmap.decode(text)


def verify_ticket(
    token: str,
    *,
    keys: Iterable[PublicKey] = (),
    policy: Policy | None = None,
    cluster_name: str = "kubernetes",
    source: str | None = None,
    client_key: str | None = None,
) -> Ticket:
    """Check a ticket as a gate does, and return its claims. Raises TicketRefusedError.

    `keys` are trusted like a gate's --ticket-key files. `policy` adds the cluster's keys, their
    limits and the revocations. A ticket that is bound to ranges needs the client's IP address as
    `source`; one that is malformed raises ValueError. One that is bound to a key needs the
    thumbprint of the key that the client proved as `client_key`. An issuer's token is valid here
    only if the policy holds that issuer's keys.
    """
    trusted = (policy or Policy()).with_own_keys(keys)
    address = None if source is None else parse_ip(source)
    return verify(token.strip(), trusted, cluster_name, address, time.time(), client_key=client_key)

"""Whether a ticket opens the door, and what to tell its holder if it does not."""

from enum import StrEnum

from gateway.tickets.fields import show_time
from gateway.tickets.policy import Policy
from gateway.tickets.ticket import BadTicketError, EndlessTicketError, Ticket, UnverifiedToken
from kubegate.runtime.durations import flag_duration
from kubegate.wire.address import IPAddress

# How far the issuer's clock may run ahead of a gate's. Expiry gets no such grace.
CLOCK_LEEWAY_SECONDS = 60

_ASK = "ask the cluster's operator for a new one"

# One sentence for all that is not validly signed, so that a stranger learns nothing by trying.
_NOT_VALID = f"the ticket is not valid for this cluster; check that it was copied whole, or {_ASK}"
_NEEDED = (
    "a ticket is needed to reach this cluster; ask the cluster's operator for one,"
    " and add it with `kubegate ticket kubeconfig`"
)


class Reason(StrEnum):
    """Why a ticket is refused, as the gate logs and counts it."""

    MISSING = "no_ticket"
    MALFORMED = "malformed"
    UNKNOWN_KEY = "unknown_key"
    BAD_SIGNATURE = "bad_signature"
    BAD_CLAIMS = "bad_claims"
    ENDLESS = "endless"
    WRONG_CLUSTER = "wrong_cluster"
    NOT_YET_VALID = "not_yet_valid"
    EXPIRED = "expired"
    REVOKED = "revoked"
    KEY_LIMIT = "key_limit"
    WRONG_SOURCE = "wrong_source"


class TicketRefusedError(Exception):
    """A ticket is refused. The message is one line of ASCII, for the ticket's holder."""

    def __init__(self, reason: Reason, sentence: str, ticket: Ticket | None = None) -> None:
        super().__init__(sentence.encode("ascii", "backslashreplace").decode())
        self.reason = reason
        self.ticket = ticket
        """Set only when a trusted key signed it."""


def verify(
    token: str, policy: Policy, cluster_name: str, source: IPAddress | None, now: float
) -> Ticket:
    """Check a ticket in full, and return its claims. Raises TicketRefusedError.

    `source` is the client's address, or None if that is not known.
    """
    ticket = _authenticate(token, policy)
    if cluster_name not in ticket.clusters:
        raise TicketRefusedError(
            Reason.WRONG_CLUSTER,
            f"ticket is for the cluster '{ticket.clusters[0]}' and this is '{cluster_name}';"
            f" ask for one issued with --cluster-name {cluster_name}",
            ticket,
        )
    if ticket.starts_at > now + CLOCK_LEEWAY_SECONDS:
        raise TicketRefusedError(
            Reason.NOT_YET_VALID,
            f"ticket is not valid before {show_time(ticket.starts_at)} and it is now"
            f" {show_time(now)}; wait, or check the clock of the machine that issued it",
            ticket,
        )
    recheck(ticket, policy, now)
    _check_source(ticket, source)
    return ticket


def recheck(ticket: Ticket, policy: Policy, now: float) -> None:
    """Repeat the checks that can change while a connection is open. Raises TicketRefusedError."""
    trusted = policy.keys.get(ticket.key_id)
    if trusted is None:
        reason, what = Reason.UNKNOWN_KEY, "ticket was signed by a key that is no longer trusted"
    elif policy.revokes(ticket):
        reason, what = Reason.REVOKED, "ticket was revoked"
    elif now >= ticket.expires_at:
        reason, what = Reason.EXPIRED, f"ticket expired on {show_time(ticket.expires_at)}"
    elif trusted.max_lifetime is not None and ticket.lifetime > trusted.max_lifetime:
        reason = Reason.KEY_LIMIT
        what = (
            f"ticket lasts {flag_duration(ticket.lifetime)} and its key may sign for"
            f" {flag_duration(trusted.max_lifetime)} at most"
        )
    elif not ticket.subject.startswith(trusted.subject_prefix):
        reason = Reason.KEY_LIMIT
        what = f"ticket's key may sign only for subjects that start with '{trusted.subject_prefix}'"
    else:
        return
    raise TicketRefusedError(reason, f"{what}; {_ASK}", ticket)


def _authenticate(token: str, policy: Policy) -> Ticket:
    if not token:
        raise TicketRefusedError(Reason.MISSING, _NEEDED)
    try:
        unverified = UnverifiedToken.parse(token)
    except BadTicketError:
        raise TicketRefusedError(Reason.MALFORMED, _NOT_VALID) from None
    trusted = policy.keys.get(unverified.key_id)
    if trusted is None:
        raise TicketRefusedError(Reason.UNKNOWN_KEY, _NOT_VALID)
    if not unverified.signed_by(trusted.key):
        raise TicketRefusedError(Reason.BAD_SIGNATURE, _NOT_VALID)
    try:
        return unverified.ticket()
    except BadTicketError as error:
        reason = Reason.ENDLESS if isinstance(error, EndlessTicketError) else Reason.BAD_CLAIMS
        raise TicketRefusedError(reason, f"ticket is unusable because {error}; {_ASK}") from None


def _check_source(ticket: Ticket, source: IPAddress | None) -> None:
    if not ticket.cidrs:
        return
    if source is None:
        sentence = (
            "ticket is bound to source addresses and the load balancer does not tell the gate"
            " yours; ask for a ticket without --source-cidr"
        )
    elif any(source in cidr for cidr in ticket.cidrs):
        return
    else:
        sentence = (
            f"ticket is not valid from your address {source}; connect from a range that"
            f" `kubegate ticket inspect` shows, or {_ASK}"
        )
    raise TicketRefusedError(Reason.WRONG_SOURCE, sentence, ticket)

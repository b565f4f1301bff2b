"""Whether a ticket opens the door, and what to tell its holder if it does not."""

from collections.abc import Mapping
from enum import StrEnum

from gateway.oidc.jwks import KeySet
from gateway.oidc.token import CLOCK_LEEWAY_SECONDS, Token, TokenError, UnknownKeyError
from gateway.tickets.carrier import MAX_TOKEN_BYTES
from gateway.tickets.fields import show_time
from gateway.tickets.issuers import TrustedIssuer
from gateway.tickets.policy import Policy
from gateway.tickets.ticket import BadTicketError, EndlessTicketError, Ticket, UnverifiedToken
from kubegate.runtime.durations import flag_duration
from kubegate.wire.address import IPAddress

_ASK = "ask the cluster's operator for a new one"
_SIGN_IN = "get a new one from its issuer, as with `kubegate login`"

# One sentence for all that is not validly signed, so that a stranger learns nothing by trying.
_NOT_VALID = f"the ticket is not valid for this cluster; check that it was copied whole, or {_ASK}"
_NEEDED = (
    "a ticket is needed to reach this cluster; ask the cluster's operator for one,"
    " and add it with `kubegate ticket kubeconfig`, or sign in with `kubegate login`;"
    " if this client cannot show the ticket that it has, start it with `kubegate run -- COMMAND`"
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
    WRONG_CLIENT_KEY = "wrong_client_key"
    NOT_ALLOWED = "not_allowed"  # A trusted issuer signed it, as it may for anyone.


class TicketRefusedError(Exception):
    """A ticket is refused. The message is one line of ASCII, for the ticket's holder."""

    def __init__(self, reason: Reason, sentence: str, ticket: Ticket | None = None) -> None:
        super().__init__(sentence.encode("ascii", "backslashreplace").decode())
        self.reason = reason
        self.ticket = ticket
        """Set only when a trusted key or issuer signed it."""


def verify(
    token: str,
    policy: Policy,
    cluster_name: str,
    source: IPAddress | None,
    now: float,
    *,
    client_key: str | None = None,
    issuer_keys: Mapping[str, KeySet] | None = None,
) -> Ticket:
    """Check a ticket, or a trusted issuer's token, and return its claims.

    `source` is the client's address and `client_key` the thumbprint of the key that it proved,
    each None if not known. `issuer_keys` are the fetched keys, by the issuer's name. Raises
    TicketRefusedError.
    """
    if issued := issuer_token(token, policy):
        ticket = _read_issued(issued, _find_signer(issued, policy, issuer_keys or {}))
    else:
        ticket = _authenticate(token, policy)
        _check_cluster(ticket, cluster_name)
    if ticket.starts_at > now + CLOCK_LEEWAY_SECONDS:
        raise TicketRefusedError(
            Reason.NOT_YET_VALID,
            f"ticket is not valid before {show_time(ticket.starts_at)} and it is now"
            f" {show_time(now)}; wait, or check the clock of the machine that issued it",
            ticket,
        )
    recheck(ticket, policy, now)
    _check_client_key(ticket, client_key)
    _check_source(ticket, source)
    return ticket


def issuer_token(text: str, policy: Policy) -> Token | None:
    """The token taken apart, if it claims to be a trusted issuer's. Nothing is checked yet."""
    if not policy.issuers or len(text) > MAX_TOKEN_BYTES:
        return None
    try:
        token = Token.parse(text)
    except TokenError:
        return None
    claimed = any(issuer.url == token.issuer for issuer in policy.issuers.values())
    return token if claimed and token.key_id not in policy.keys else None


def ends_at(ticket: Ticket, policy: Policy, shown_at: float) -> float:
    """When a connection ends that showed this ticket at that time."""
    issuer = policy.issuers.get(ticket.issuer or "")
    return ticket.expires_at if issuer is None else shown_at + issuer.session


def recheck(ticket: Ticket, policy: Policy, now: float, shown_at: float | None = None) -> None:
    """Repeat the checks that can change while a connection is open. Raises TicketRefusedError.

    With `shown_at`, an issuer's token is held to the session that began then, not to its expiry.
    """
    if ticket.issuer is not None:
        _recheck_issued(ticket, policy, now, shown_at)
        return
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
    elif issuer := policy.issuer_of(ticket.subject):
        reason, what = Reason.KEY_LIMIT, f"ticket's subject belongs to the issuer {issuer.name}"
    else:
        return
    raise TicketRefusedError(reason, f"{what}; {_ASK}", ticket)


def _recheck_issued(ticket: Ticket, policy: Policy, now: float, shown_at: float | None) -> None:
    """A rotation of the issuer's keys ends no connection, so they are not looked at again."""
    issuer = policy.issuers.get(ticket.issuer or "")
    if issuer is None:
        reason, sentence = Reason.UNKNOWN_KEY, "the token's issuer is no longer trusted"
    elif not any(rule in issuer.rule_ids for rule in ticket.rules):
        reason, sentence = Reason.NOT_ALLOWED, "the rule that admitted the token was withdrawn"
    elif policy.revokes(ticket):
        reason = Reason.REVOKED
        sentence = "ticket was revoked; sign in again at its issuer, or ask the cluster's operator"
    elif shown_at is None and now >= ticket.expires_at:
        reason = Reason.EXPIRED
        sentence = f"ticket expired on {show_time(ticket.expires_at)}; {_SIGN_IN}"
    elif shown_at is not None and now >= shown_at + issuer.session:
        reason = Reason.EXPIRED
        sentence = f"the session of {flag_duration(issuer.session)} is over; connect again"
    else:
        return
    raise TicketRefusedError(reason, sentence, ticket)


def _find_signer(token: Token, policy: Policy, fetched: Mapping[str, KeySet]) -> TrustedIssuer:
    """The issuer whose key signed the token. Several may have one URL, as kubeadm clusters do."""
    reason = Reason.UNKNOWN_KEY
    for issuer in policy.issuers.values():
        if issuer.url == token.issuer:
            try:
                token.check_signature(issuer.keys or fetched.get(issuer.name, KeySet()))
            except UnknownKeyError:
                continue
            except TokenError:
                reason = Reason.BAD_SIGNATURE
            else:
                return issuer
    raise TicketRefusedError(reason, _NOT_VALID)


def _read_issued(token: Token, issuer: TrustedIssuer) -> Ticket:
    """Hold a signed token to its issuer's rules.

    Anyone may hold such a token. So one that fits no rule is always `not_allowed`, which raises
    no alert, and its holder is not told what the rules are.
    """
    try:
        ticket = issuer.ticket_of(token)
    except BadTicketError as error:
        if any(rule.admits(token) for rule in issuer.rules):
            sentence = f"ticket is unusable because {error}; ask the cluster's operator"
            raise TicketRefusedError(Reason.BAD_CLAIMS, sentence) from None
        ticket = None
    if ticket is not None and ticket.rules:
        return ticket
    if any(rule.audience in token.audiences for rule in issuer.rules):
        what = "the token lacks the claims that this cluster asks for"
    else:
        what = "the token is for an audience that this cluster does not take"
    raise TicketRefusedError(Reason.NOT_ALLOWED, f"{what}; ask the cluster's operator", ticket)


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


def _check_cluster(ticket: Ticket, cluster_name: str) -> None:
    if cluster_name not in ticket.clusters:
        raise TicketRefusedError(
            Reason.WRONG_CLUSTER,
            f"ticket is for the cluster '{ticket.clusters[0]}' and this is '{cluster_name}';"
            f" ask for one issued with --cluster-name {cluster_name}",
            ticket,
        )


def _check_client_key(ticket: Ticket, proven: str | None) -> None:
    if ticket.client_key not in (None, proven):
        showed = "another" if proven else "none, which takes a client certificate and TLS 1.3"
        sentence = (
            f"ticket is bound to a client key and this client proved {showed};"
            " use the key that it was issued for, with --ticket-client-key if need be"
        )
        raise TicketRefusedError(Reason.WRONG_CLIENT_KEY, sentence, ticket)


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

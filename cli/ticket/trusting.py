"""The ticket commands that read or change the policy in the cluster."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from cli import options
from cli.ticket import inputs
from cli.ticket.issuers import describe_issuer
from gateway.tickets import configmap
from gateway.tickets.fields import show_time
from gateway.tickets.issuers import MAX_SESSION, SUBJECT_SEPARATOR, token_id
from gateway.tickets.keys import PublicKey
from gateway.tickets.policy import Policy, TrustedKey
from gateway.tickets.ticket import ISSUED_ID_PREFIX, MAX_LIFETIME
from gateway.tickets.verify import issuer_token
from kubegate.cluster.api import Api
from kubegate.runtime.durations import flag_duration
from kubegate.runtime.errors import SettingError

# Of a ticket from `ticket issue`, or of an issuer's token.
_GATES_ID = re.compile(f"({ISSUED_ID_PREFIX})?[0-9a-f]{{24}}")


@click.command()
@click.argument("public_key", type=inputs.INPUT)
@click.option("--name", type=inputs.NAME, help="A label, shown by `list` and taken by `untrust`.")
@click.option("--max-ttl", type=options.DURATION, help="Refuse its tickets that last longer.")
@click.option("--subject-prefix", type=inputs.NAME, help="Refuse its tickets for other subjects.")
@click.option(
    "--replace", is_flag=True, help="Withdraw every other key, and empty the list of revocations."
)
@inputs.kubeconfig
@inputs.context
def trust(
    public_key: Path,
    name: str | None,
    max_ttl: float | None,
    subject_prefix: str | None,
    kubeconfig: Path,
    context: str | None,
    replace: bool = False,
) -> None:
    """Have every gate accept the tickets of the key in PUBLIC_KEY.

    For a key that is trusted already, this changes what you name and keeps its other limits.

    \b
    Examples:
      kubegate ticket trust signing.key.pub
      kubegate ticket trust ci.key.pub --name ci --max-ttl 1h --subject-prefix ci-
    """
    key = inputs.read_key(public_key, "PUBLIC_KEY", PublicKey.parse)
    if max_ttl is not None and not 1 <= max_ttl <= MAX_LIFETIME:
        raise SettingError(f"--max-ttl must be from 1s to {flag_duration(MAX_LIFETIME)}")

    source = click.get_current_context().get_parameter_source("replace")
    if replace and source is not ParameterSource.COMMANDLINE:
        raise SettingError("--replace ends every ticket, so give it only as a flag")

    def change(policy: Policy) -> Policy:
        old = policy.keys.get(key.id, TrustedKey(key))
        limits = max_ttl or old.max_lifetime, subject_prefix or old.subject_prefix
        trusted = TrustedKey(key, name or old.name, *limits)
        return policy.replace_keys(trusted) if replace else policy.trust(trusted)

    with inputs.cluster(kubeconfig, context) as api:
        trusted = configmap.update(api, change).keys[key.id]
    click.echo(f"Trusted key {key.id} ({_limits(trusted)}).")
    if replace:
        click.echo("Every other key is withdrawn. Remove the gates' --ticket-key files, if any.")


@click.command()
@click.argument("key")
@click.option("--force", is_flag=True, help="Even if it is the last key.")
@inputs.kubeconfig
@inputs.context
def untrust(key: str, force: bool, kubeconfig: Path, context: str | None) -> None:
    """Stop accepting a key's tickets.

    Their open connections end too. KEY is the key's id, its name, or its public key file.

    \b
    Examples:
      kubegate ticket untrust old.key.pub
      kubegate ticket untrust ci
    """
    with inputs.cluster(kubeconfig, context) as api:
        key_id = _find_key(key, configmap.read(api))
        configmap.update(api, lambda policy: policy.untrust(key_id, force=force))
    click.echo(f"Key {key_id} is no longer trusted, unless a gate has it as a --ticket-key.")


@click.command()
@click.option("--ticket-file", type=inputs.INPUT, help="Revoke this ticket; - is stdin.")
@click.option("--id", "ticket_id", type=inputs.NAME, metavar="JTI", help="Revoke it by its id.")
@click.option("--subject", type=inputs.NAME, help="Revoke all that this subject holds so far.")
@inputs.kubeconfig
@inputs.context
@click.pass_context
def revoke(
    ctx: click.Context,
    ticket_file: Path | None,
    ticket_id: str | None,
    subject: str | None,
    kubeconfig: Path,
    context: str | None,
) -> None:
    """Revoke one ticket, or all that a subject holds.

    Their open connections end too. The gates log each connection's subject and ticket id.

    \b
    Examples:
      kubegate ticket revoke --ticket-file operator.ticket
      kubegate ticket revoke --id 5f0c1e9a7b3d4c2e8a6f1b0d
      kubegate ticket revoke --subject ci-deploy
      kubegate ticket revoke --subject 'https://dex.example.com#ada@example.com'
    """
    # A ticket-file in the environment or the config file is this host's own, and no target.
    named = [
        name
        for name in ("ticket_file", "ticket_id", "subject")
        if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    ]
    if len(named) != 1:
        raise SettingError("give exactly one of --ticket-file, --id and --subject, as a flag")
    with inputs.cluster(kubeconfig, context) as api:
        if subject and named == ["subject"]:
            _revoke_subject(api, subject)
        elif ticket_id and named == ["ticket_id"]:
            _revoke_id(api, ticket_id)
        elif ticket_file:
            _revoke_file(api, ticket_file)


@click.command("list")
@inputs.kubeconfig
@inputs.context
@click.option("--json", "as_json", is_flag=True, help="Print the policy as it is stored.")
def list_policy(kubeconfig: Path, context: str | None, as_json: bool) -> None:
    """Show trusted keys and issuers, revocations and admitted addresses.

    Tickets are issued offline, so nothing lists them; a gate's status page shows those in use.

    \b
    Examples:
      kubegate ticket list
      kubegate ticket list --json > policy.json
    """
    with inputs.cluster(kubeconfig, context) as api:
        policy = configmap.read(api)
        if as_json:
            click.echo(configmap.encode(policy), nl=False)
            return
    _print_table(
        "Trusted keys",
        ("ID", "NAME", "ALGORITHM", "LIMITS"),
        [(id, it.name or "-", it.key.algorithm, _limits(it)) for id, it in policy.keys.items()],
    )
    click.echo("Trusted issuers:" if policy.issuers else "Trusted issuers: none")
    for issuer in policy.issuers.values():
        click.echo(f"  {issuer.name} ({describe_issuer(issuer)})")
        for rule in issuer.rules:
            click.echo(f"    {rule}")
    _print_table(
        "Revoked tickets",
        ("ID", "REMEMBERED UNTIL"),
        [(id, show_time(end)) for id, end in policy.revoked_tickets.items()],
    )
    _print_table(
        "Revoked subjects",
        ("SUBJECT", "TICKETS ISSUED UP TO"),
        [(subject, show_time(cutoff)) for subject, cutoff in policy.revoked_subjects.items()],
    )
    _print_table(
        "Admitted addresses",
        ("ADDRESS", "AS", "UNTIL"),
        [
            (str(address), "control plane" if it.control_plane else "node", show_time(it.until))
            for address, it in policy.admitted.items()
            if policy.admits(address, time.time())
        ],
    )


def _find_key(given: str, policy: Policy) -> str:
    named = [id for id, trusted in policy.keys.items() if given and trusted.name == given]
    if len(named) > 1:
        raise SettingError(f"keys {' and '.join(named)} are all named {given!r}; give an id")
    if not named and given in policy.issuers:
        raise SettingError(f"{given} is an issuer; use `kubegate ticket untrust-issuer`")
    if named or inputs.KEY_ID.fullmatch(given):
        return named[0] if named else given
    try:
        return inputs.read_key(Path(given), "KEY", PublicKey.parse).id
    except SettingError as error:
        raise SettingError(f"no trusted key has that id or name, and {error}") from None


def _revoke_id(api: Api, ticket_id: str) -> None:
    end = int(time.time()) + MAX_LIFETIME
    policy = configmap.update(api, lambda it: it.revoke_ticket(ticket_id, end))
    click.echo(f"Revoked ticket {ticket_id}.")
    if policy.issuers and not _GATES_ID.fullmatch(ticket_id):
        inputs.warn(
            f"this ends no token of a trusted issuer, whose id is not its jti but starts with"
            f" {ISSUED_ID_PREFIX}; copy it from a gate's log or page"
        )


def _revoke_file(api: Api, path: Path) -> None:
    unverified, ticket = inputs.read_ticket(path)
    if ticket.issuer or issuer_token(unverified.token, configmap.read(api)):
        # Its id covers its expiry. A session that it opened last may outlast that.
        id, end = token_id(unverified.token), min(ticket.expires_at, time.time() + MAX_LIFETIME)
        configmap.update(api, lambda policy: policy.revoke_ticket(id, end + MAX_SESSION))
        click.echo(f"Revoked token {id}. Its holder can get another: see --subject.")
        return

    def change(policy: Policy) -> Policy:
        # A doctored copy with an early expiry must not get the real one forgiven early.
        trusted = policy.keys.get(ticket.key_id)
        genuine = trusted is not None and unverified.signed_by(trusted.key)
        end = ticket.expires_at if genuine else int(time.time()) + MAX_LIFETIME
        return policy.revoke_ticket(ticket.id, end)

    configmap.update(api, change)
    click.echo(f"Revoked ticket {ticket.id} of {ticket.subject}.")


def _revoke_subject(api: Api, subject: str) -> None:
    cutoff = int(time.time()) + 1
    policy = configmap.update(api, lambda policy: policy.revoke_subject(subject, cutoff - 0.001))
    # Tickets count in whole seconds. Let this one pass, so that the next ticket issued is valid.
    time.sleep(min(1, max(0, cutoff - time.time())))
    click.echo(f"Revoked every ticket issued to {subject} before {show_time(cutoff)}.")
    if issuer := policy.issuer_of(subject):
        click.echo(f"That issuer's subjects are named by the claim {issuer.subject_claim}.")
        click.echo("A later sign-in is admitted, so disable the account at its issuer too.")
    elif policy.issuers:
        example = f"{next(iter(policy.issuers))}{SUBJECT_SEPARATOR}NAME"
        inputs.warn(
            f"this ends no token of a trusted issuer, whose subjects are like {example}; copy one"
            " from a gate's log or page"
        )


def _limits(trusted: TrustedKey) -> str:
    limits = []
    if trusted.max_lifetime is not None:
        limits.append(f"up to {flag_duration(trusted.max_lifetime)}")
    if trusted.subject_prefix:
        limits.append(f"subjects {trusted.subject_prefix}*")
    return ", ".join(limits) or "no limits"


def _print_table(title: str, head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    click.echo(f"{title}:" if rows else f"{title}: none")
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for row in (head, *rows) if rows else ():
        click.echo(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip())

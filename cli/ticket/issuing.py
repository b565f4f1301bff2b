"""The ticket commands that change nothing in the cluster, and work without one."""

import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import click

from cli import options
from cli.plugin.entry import plugin_in
from cli.ticket import inputs
from gateway.oidc.jwks import KeySet
from gateway.tickets import configmap
from gateway.tickets import ticket as tickets
from gateway.tickets.client_key import pem_thumbprint, thumbprint
from gateway.tickets.fields import show_time
from gateway.tickets.issuers import TrustedIssuer
from gateway.tickets.keys import PublicKey, SigningKey
from gateway.tickets.kubeconfig import ticket_in
from gateway.tickets.policy import Policy
from gateway.tickets.ticket import Ticket, UnverifiedToken
from gateway.tickets.verify import Reason, TicketRefusedError, issuer_token, verify
from kubegate.cluster.kubeconfig_files import load_kubeconfig
from kubegate.cluster.plugin import cluster_info
from kubegate.runtime.durations import flag_duration
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import IPNetwork
from kubegate.wire.http_connect import printable


@click.command()
@click.argument("path", type=options.FILE)
def keygen(path: Path) -> None:
    """Make a signing key in PATH, and its public half in PATH.pub.

    Keep PATH off the cluster: gates need only PATH.pub. Neither file is ever overwritten.

    \b
    Examples:
      kubegate ticket keygen signing.key
    """
    key, public = SigningKey.generate(), Path(f"{path}.pub")
    with ExitStack() as undo:
        for file, data, mode in (
            (path, key.private_pem(), 0o600),
            (public, key.public.pem.encode(), 0o644),
        ):
            try:
                with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as new:
                    undo.callback(file.unlink)
                    new.write(data)
            except FileExistsError:
                raise SettingError(f"{file} exists already; choose another name") from None
            except OSError as error:
                raise SettingError(f"cannot write {describe(error)}") from None
        undo.pop_all()
    click.echo(f"Wrote key {key.public.id} to {path}. Next: kubegate ticket trust {public}")


@click.command()
@click.option("--key", type=inputs.INPUT, required=True, help="The signing key; - is stdin.")
@click.option("--subject", type=inputs.NAME, required=True, help="Who holds it, for the logs.")
@click.option("--ttl", type=options.DURATION, default="12h", help="How long it lasts.")
@options.cidrs("--source-cidr", "sources", "Make it valid only from this range.")
@click.option(
    "--client-key",
    type=inputs.INPUT,
    help="Make it valid only with this key: a client certificate, or a public or private key.",
)
@inputs.cluster_name
def issue(
    key: Path,
    subject: str,
    ttl: float,
    sources: tuple[IPNetwork, ...],
    cluster_name: str,
    client_key: Path | None = None,
) -> None:
    """Sign a ticket and print it.

    \b
    Examples:
      kubegate ticket issue --key signing.key --subject operator > operator.ticket
      kubegate ticket issue --key ci.key --subject ci-deploy --ttl 30m --source-cidr 192.0.2.0/24
      kubegate ticket issue --key signing.key --subject ada --ttl 90d --client-key ada.crt
    """
    signing_key = inputs.read_key(key, "--key", SigningKey.parse)
    bound = inputs.read_key(client_key, "--client-key", pem_thumbprint) if client_key else None
    if bound == thumbprint(signing_key.public.material):
        raise SettingError("--client-key is the signing key; give the key of the ticket's holder")
    try:
        now = time.time()
        click.echo(tickets.issue(signing_key, subject, cluster_name, ttl, now, sources, bound))
    except ValueError as error:
        raise SettingError(str(error)) from None


@click.command()
@click.option(
    "--ticket-file",
    type=inputs.INPUT,
    show_default="the ticket in the kubeconfig",
    help="The ticket; - is stdin.",
)
@click.option(
    "--ticket-key",
    "key_files",
    type=options.FILE,
    multiple=True,
    help="Judge it against this public key. Repeatable.",
)
@click.option("--check", is_flag=True, help="Judge it against the cluster's keys and revocations.")
@inputs.cluster_name
@inputs.kubeconfig
@inputs.context
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(
    ticket_file: Path | None,
    key_files: tuple[Path, ...],
    check: bool,
    cluster_name: str,
    kubeconfig: Path | None,
    context: str | None,
    as_json: bool,
) -> None:
    """Show what a ticket claims, and whether it is valid.

    The ticket itself is never printed. The exit code is 1 if it was judged and refused.

    \b
    Examples:
      kubegate ticket inspect --kubeconfig gated.conf
      kubegate ticket inspect --ticket-file operator.ticket --check
    """
    unverified, ticket = (
        inputs.read_ticket(ticket_file) if ticket_file else _embedded(kubeconfig, context)
    )
    policy = Policy()
    if check:
        with inputs.cluster(kubeconfig, context) as api:
            policy = configmap.read(api)
    for path in key_files:
        policy = policy.with_own_keys(inputs.read_key(path, "--ticket-key", PublicKey.parse_all))
    judged = check or bool(key_files)
    ticket, refusal = _judge(unverified, ticket, policy, cluster_name) if judged else (ticket, None)
    verdict = ("refused" if refusal else "accepted") if judged else "not checked"
    if as_json:
        cidrs = [str(cidr) for cidr in ticket.cidrs]
        facts = {**vars(ticket), "cidrs": cidrs}
        del facts["rules"]
        click.echo(json.dumps({**facts, "verdict": verdict, "refusal": refusal}, indent=2))
    else:
        _show(ticket, f"{verdict}: {refusal}" if refusal else verdict)
    if refusal:
        raise click.exceptions.Exit(1)


def _embedded(path: Path | None, context: str | None) -> tuple[UnverifiedToken, Ticket]:
    config = load_kubeconfig(path, context)
    token = ticket_in(config)
    if token is None and (plugin := plugin_in(config.user)):
        token = plugin.ticket(sys.stderr.isatty(), cluster_info(config.user["exec"], config))
    if token is None:
        raise SettingError(f"{config.path} holds no ticket; name one with --ticket-file")
    return inputs.open_ticket(token, str(config.path))


def _judge(
    unverified: UnverifiedToken, ticket: Ticket, policy: Policy, cluster_name: str
) -> tuple[Ticket, str | None]:
    """The ticket as a gate reads it, and the refusal with the detail that a gate withholds.

    It is judged as from one of its ranges, and with its key.
    """
    source = ticket.cidrs[0].network_address if ticket.cidrs else None
    issued = issuer_token(unverified.token, policy)
    issuers = [it for it in policy.issuers.values() if issued and it.url == issued.issuer]
    keys = {it.name: _fetch(it) for it in issuers if it.keys is None}
    try:
        token, now, key = unverified.token, time.time(), ticket.client_key
        return verify(
            token, policy, cluster_name, source, now, client_key=key, issuer_keys=keys
        ), None
    except TicketRefusedError as refusal:
        if ticket.issuer and not issued:
            return ticket, f"the issuer {printable(ticket.issuer)} is not trusted"
        rules = "; ".join(str(rule) for issuer in issuers for rule in issuer.rules)
        withheld = {
            Reason.UNKNOWN_KEY: f"key {ticket.key_id} is not trusted",
            Reason.BAD_SIGNATURE: "the signature is wrong, so the ticket was altered or cut short",
            Reason.NOT_ALLOWED: f"it fits none of its issuer's rules, which are: {rules}",
        }
        return refusal.ticket or ticket, withheld.get(refusal.reason, str(refusal))


def _fetch(issuer: TrustedIssuer) -> KeySet:
    from gateway.oidc.discovery import FetchError, fetch_keys

    try:
        return fetch_keys(issuer.url, issuer.jwks_url, issuer.ca)
    except FetchError as error:
        raise click.ClickException(f"cannot fetch the issuer's keys: {error}") from None


def _show(ticket: Ticket, verdict: str) -> None:
    left = ticket.expires_at - time.time()
    remaining = f"in {flag_duration(left)}" if left > 0 else "expired"
    for label, value in {
        "Subject": ticket.subject,
        "Audience" if ticket.issuer else "Cluster": ", ".join(ticket.clusters),
        "Ticket id": ticket.id,
        "Key id": ticket.key_id,
        "Valid from": show_time(ticket.starts_at),
        "Expires": f"{show_time(ticket.expires_at)} ({remaining})",
        "Sources": ", ".join(map(str, ticket.cidrs)) or "any",
        "Client key": ticket.client_key or "any",
        "Verdict": verdict,
    }.items():
        click.echo(f"{label + ':':<12}{value}")

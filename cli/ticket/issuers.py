"""The ticket commands that trust an identity provider, and stop trusting it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from cryptography.hazmat.primitives.serialization import Encoding

from cli import options
from cli.ticket import inputs
from gateway.oidc.jwks import KeySet, KeySetError
from gateway.tickets import configmap, fields
from gateway.tickets.issuers import DEFAULT_SESSION, Rule, TrustedIssuer, make_rule
from gateway.tickets.policy import Policy, PolicyError
from kubegate.runtime.durations import flag_duration
from kubegate.runtime.errors import SettingError
from kubegate.wire.certificates import load_certificates


def _parse_claim(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise ValueError(f"{text!r} is not NAME=VALUE")
    return fields.check_name(name, "its name"), fields.check_name(value, "its value")


_CLAIM = options.Parsed("name=value", _parse_claim)


def _is_flag(name: str) -> bool:
    source = click.get_current_context().get_parameter_source(name)
    return source is ParameterSource.COMMANDLINE


@click.command("trust-issuer")
@click.argument("url", type=inputs.NAME)
@click.option(
    "--audience", type=inputs.NAME, required=True, help="A token's `aud`, such as a client id."
)
@click.option(
    "--claim",
    "claims",
    type=_CLAIM,
    multiple=True,
    help="A claim that a token must have, or have in a list. Repeatable: all must match.",
)
@click.option("--any-subject", is_flag=True, help="Admit everyone who can get such a token.")
@click.option(
    "--session",
    type=options.DURATION,
    show_default=flag_duration(DEFAULT_SESSION),
    help="How long a connection lasts, whenever its token expires.",
)
@click.option(
    "--subject-claim", type=inputs.NAME, show_default="sub", help="The claim that names the holder."
)
@click.option("--ca-file", type=inputs.INPUT, help="The CA of the issuer's HTTPS server.")
@click.option("--jwks-url", metavar="URL", help="Where its keys are, in place of discovery.")
@click.option("--jwks-file", type=inputs.INPUT, help="Its keys, if gates cannot ask; - is stdin.")
@click.option(
    "--name", type=inputs.NAME, show_default="URL", help="What its subjects start with in the logs."
)
@click.option(
    "--replace", "afresh", is_flag=True, help="Drop the issuer's earlier rules and options."
)
@click.option("--skip-check", is_flag=True, help="Do not try to fetch its keys from here first.")
@inputs.kubeconfig
@inputs.context
def trust_issuer(
    url: str,
    audience: str,
    claims: tuple[tuple[str, str], ...],
    any_subject: bool,
    session: float | None,
    subject_claim: str | None,
    ca_file: Path | None,
    jwks_url: str | None,
    jwks_file: Path | None,
    name: str | None,
    afresh: bool,
    skip_check: bool,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Have every gate accept an OpenID Connect issuer's tokens as tickets.

    URL is the tokens' `iss`. Each call adds a rule, and a token must fit one of its issuer's rules.
    The other options hold for the whole issuer, and those that you leave out stay as they are.

    \b
    Examples:
      kubegate ticket trust-issuer https://dex.example.com --audience kubernetes --claim groups=dev
      kubegate ticket trust-issuer https://gitlab.com --audience prod --claim project_path=acme/app
    """
    if (any_subject and not _is_flag("any_subject")) or (afresh and not _is_flag("afresh")):
        raise SettingError("give --any-subject and --replace only as flags")
    if "/.well-known/" in url:
        raise SettingError(f"give the issuer itself: {url.partition('/.well-known/')[0]}")
    rule = _rule(audience, claims, any_subject)
    # A ca-file in the environment or the config file is the cluster's CA, and not the issuer's.
    ca = _read_ca(ca_file) if ca_file and _is_flag("ca_file") else None
    given = _key_source(ca, jwks_url, jwks_file)
    given |= {"session": session} if session else {}
    given |= {"subject_claim": subject_claim} if subject_claim else {}

    def entry(policy: Policy) -> TrustedIssuer:
        return _entry(policy, name, url, rule, given, afresh)

    with inputs.cluster(kubeconfig, context) as api:
        before = configmap.read(api)
        before.trust_issuer(issuer := entry(before))
        if issuer.keys is None and not skip_check:
            _check_keys(issuer)
        after = configmap.update(api, lambda policy: policy.trust_issuer(entry(policy)))
    _show("Trusted issuer", after.issuers[issuer.name])
    _warn_of_likely_slips(rule)


@click.command("untrust-issuer")
@click.argument("issuer")
@click.option("--audience", type=inputs.NAME, help="Withdraw only the rules for this audience.")
@click.option(
    "--claim",
    "claims",
    type=_CLAIM,
    multiple=True,
    help="Withdraw only the rules that have this claim. Repeatable.",
)
@click.option("--force", is_flag=True, help="Even if no key and no other issuer is trusted.")
@inputs.kubeconfig
@inputs.context
def untrust_issuer(
    issuer: str,
    audience: str | None,
    claims: tuple[tuple[str, str], ...],
    force: bool,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Stop accepting an issuer's tokens, or withdraw some of its rules.

    The connections that they admitted end too. ISSUER is its URL, or its --name.

    \b
    Examples:
      kubegate ticket untrust-issuer https://dex.example.com
      kubegate ticket untrust-issuer https://gitlab.com --claim project_path=acme/app
    """
    # Left in the environment, either would turn a withdrawal into less than was asked for.
    audience = audience if _is_flag("audience") else None
    wanted = set(claims if _is_flag("claims") else ())

    def change(policy: Policy) -> Policy:
        trusted = _find(policy, name)
        kept = tuple(
            rule
            for rule in trusted.rules
            if audience not in (None, rule.audience) or not wanted.issubset(rule.claims)
        )
        if kept == trusted.rules:
            raise PolicyError(f"{name} has no such rule; `kubegate ticket list` shows its rules")
        if kept:
            return policy.trust_issuer(replace(trusted, rules=kept))
        return policy.untrust_issuer(name, force=force)

    with inputs.cluster(kubeconfig, context) as api:
        name = _find(configmap.read(api), issuer.strip()).name
        left = configmap.update(api, change).issuers.get(name)
    if left is None:
        click.echo(f"Issuer {name} is no longer trusted.")
    else:
        _show("Withdrew that from issuer", left)


def describe_issuer(issuer: TrustedIssuer) -> str:
    """An issuer's options, in a few words."""
    keys = f"keys from {issuer.jwks_url or 'discovery'}{' with its own CA' if issuer.ca else ''}"
    return ", ".join(
        [
            *([f"iss {issuer.url}"] if issuer.url != issuer.name else []),
            f"sessions of {flag_duration(issuer.session)}",
            f"subjects by {issuer.subject_claim}",
            f"fixed keys: {len(issuer.keys)}" if issuer.keys else keys,
        ]
    )


def _show(title: str, issuer: TrustedIssuer) -> None:
    click.echo(f"{title} {issuer.name} ({describe_issuer(issuer)}). It admits tokens with:")
    for rule in issuer.rules:
        click.echo(f"  {rule}")
    open_to_all = {rule.audience for rule in issuer.rules if not rule.claims}
    if moot := open_to_all & {rule.audience for rule in issuer.rules if rule.claims}:
        inputs.warn(
            f"the rule for any subject still admits every token for {min(moot)}; to narrow it,"
            " trust the issuer again with --replace"
        )


def _warn_of_likely_slips(rule: Rule) -> None:
    if len({name for name, _ in rule.claims}) < len(rule.claims):
        inputs.warn("a token must have all values of a repeated claim; for either, add a rule each")
    for name, value in rule.claims:
        if "*" in value or "," in value:
            inputs.warn(
                f"{name}={value} matches that very text, and is no pattern or list; for several"
                " values, add a rule each"
            )


def _rule(audience: str, claims: Sequence[tuple[str, str]], any_subject: bool) -> Rule:
    if claims and any_subject:
        raise SettingError("give either --claim or --any-subject, not both")
    if not claims and not any_subject:
        raise SettingError(
            "without --claim, everyone who can get a token from this issuer gets in, and from"
            " GitHub, GitLab or Google anyone can; name a claim, or pass --any-subject"
        )
    return make_rule(audience, claims)


def _key_source(ca: str | None, jwks_url: str | None, jwks_file: Path | None) -> dict[str, Any]:
    """The fields of a TrustedIssuer that these options set."""
    if jwks_file is None:
        return ({"ca": ca, "keys": None} if ca else {}) | (
            {"jwks_url": jwks_url.strip(), "keys": None} if jwks_url else {}
        )
    if ca or jwks_url:
        raise SettingError("with --jwks-file nothing is fetched, so drop --jwks-url and --ca-file")
    try:
        keys = KeySet.parse(inputs.read_text(jwks_file, "--jwks-file").encode())
    except KeySetError as error:
        raise SettingError(f"cannot use --jwks-file {jwks_file}: {error}") from None
    return {"keys": keys, "ca": "", "jwks_url": ""}


def _read_ca(path: Path) -> str:
    """The certificates alone: the ConfigMap must not get a key that is in the same file."""
    try:
        found = load_certificates(inputs.read_text(path, "--ca-file").encode(), "CA bundle")
    except ValueError as error:
        raise SettingError(f"cannot use --ca-file {path}: {error}") from None
    return b"".join(each.public_bytes(Encoding.PEM) for each in found).decode()


def _entry(
    policy: Policy, name: str | None, url: str, rule: Rule, given: dict[str, Any], afresh: bool
) -> TrustedIssuer:
    """The issuer as it is to be stored, given what the policy holds of it already."""
    old = policy.issuers.get(name or url)
    if old is not None and old.url != url and not afresh:
        raise PolicyError(f"{old.name} is the name of {old.url}; pass another --name, or --replace")
    try:
        if old is None or afresh:
            return TrustedIssuer(name or url, url, (rule,), **given)
        return replace(old, rules=tuple(dict.fromkeys((*old.rules, rule))), **given)
    except ValueError as error:
        raise SettingError(str(error)) from None


def _check_keys(issuer: TrustedIssuer) -> None:
    """Better now than at the first sign-in."""
    from gateway.oidc.discovery import FetchError, fetch_keys

    try:
        fetch_keys(issuer.url, issuer.jwks_url, issuer.ca)
    except FetchError as error:
        raise click.ClickException(
            f"cannot fetch the issuer's keys, so nothing was changed: {error}"
            " (if only the gates can reach it, pass --skip-check)"
        ) from None


def _find(policy: Policy, given: str) -> TrustedIssuer:
    if given in policy.issuers:
        return policy.issuers[given]
    found = [it for it in policy.issuers.values() if it.url.rstrip("/") == given.rstrip("/")]
    if len(found) > 1:
        raise PolicyError(f"{' and '.join(it.name for it in found)} have that URL; give a name")
    if not found:
        raise PolicyError(f"{given} is not trusted; `kubegate ticket list` shows the issuers")
    return found[0]

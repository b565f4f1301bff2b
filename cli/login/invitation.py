"""The line that an operator hands to developers. It holds no secret, but must arrive unaltered."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from cli import pinning
from cli.plugin.options import ca_data
from cli.plugin.sources import Settings, source_of
from cli.ticket import inputs
from gateway.tickets import configmap
from kubegate.cluster.kubeconfig_files import load_kubeconfig
from kubegate.runtime.documents import decode_text, read_bytes
from kubegate.runtime.errors import SettingError
from kubegate.runtime.text import short_list
from kubegate.wire.address import HostPort
from kubegate.wire.certificates import load_certificates

ASK = "ask the operator for the line that `kubegate login --print-command` prints"


def line(
    kubeconfig: Path | None,
    context: str | None,
    server: HostPort | None,
    given: Settings,
    name: str | None,
) -> str:
    """The command, with what is not `given` filled in from the cluster's trusted issuers."""
    config = load_kubeconfig(kubeconfig, context)
    if config.ca is None:
        raise SettingError(f"{config.path} names no certificate-authority to take the hash of")
    pem = config.ca if isinstance(config.ca, bytes) else read_bytes(config.ca)
    try:
        authorities = load_certificates(decode_text(pem, "the CA").encode(), "cluster's CA")
    except ValueError as error:
        raise SettingError(f"{config.path}: {error}") from None
    with inputs.cluster(kubeconfig, context) as api:
        issuers = {issuer.url: issuer for issuer in configmap.read(api).issuers.values()}
    if not issuers:
        raise SettingError("the gates trust no issuer yet; run `kubegate ticket trust-issuer`")
    issuer = issuers[_one_of(issuers, "issuer", given)]
    audiences = (rule.audience for rule in issuer.rules)
    settings = {"issuer": issuer.url, "client-id": _one_of(audiences, "client-id", given), **given}
    if issuer.ca:
        settings.setdefault("issuer-ca-data", ca_data(issuer.ca, "the issuer's CA"))
    source_of(settings)
    if server is None and config.address.ip and config.address.ip.is_loopback:
        inputs.warn(f"only this host can reach {config.address}; name the public one as SERVER")
    words = [
        "kubegate",
        "login",
        str(server or config.address),
        *(["--name", name] if name else []),
    ]
    words += [word for ca in authorities for word in ("--ca-cert-hash", pinning.pin_of(ca))]
    words += [word for flag, value in settings.items() for word in (f"--{flag}", value)]
    return shlex.join(words)


def _one_of(trusted: Iterable[str], flag: str, given: Settings) -> str:
    choices = sorted(set(trusted))
    chosen = given.get(flag, choices[0] if len(choices) == 1 else None)
    if chosen is None or chosen not in choices:
        raise SettingError(f"--{flag} must be one that the gates trust: {short_list(choices)}")
    return chosen

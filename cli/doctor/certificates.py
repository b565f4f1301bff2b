"""Whether each certificate in use is whole, current, from the cluster CA and fit for its job."""

import time
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from admin import formatting
from admin.report import expires_soon
from cli.doctor.host import LocalDaemon, LocalHost
from cli.doctor.results import Result, ok, problem
from cli.setup.certificates import lacks_key_identifier
from kubegate.cluster.connect import check_control_plane
from kubegate.cluster.identity import Credentials, common_name, node_name, relay_name
from kubegate.wire.certificates import TlsBundle
from kubegate.wire.tls import TlsError

_RENEW_SERVING = "`kubeadm certs renew apiserver`"
_RENEW_IDENTITY = "`kubegate setup renew`, and check that kubegate-renew.timer runs"
_RENEW_KUBELET = "the kubelet renews it: see `journalctl -u kubelet` and `kubectl get csr`"


def check(host: LocalHost) -> Iterator[Result]:
    for part in host.parts.values():
        if part in host.serving:
            yield from _serving(part)
            yield from _examine(part.credentials, _RENEW_IDENTITY)
        elif part.settings["kubeconfig"].exists() or not part.settings.get("ca_file"):
            yield from _examine(part.credentials, _RENEW_KUBELET)
    if agent := host.parts.get("agent"):
        certificate = agent.credentials.certificate()
        if certificate and not node_name(certificate) and not relay_name(certificate):
            yield problem(
                f"the agent's certificate, {common_name(certificate)}, is no node's and no relay's",
                "give the agent the kubelet's kubeconfig",
            )
    own = {part.settings["kubeconfig"] for part in host.parts.values()}
    if host.credentials.kubeconfig() and host.kubeconfig not in own:
        # A person's certificate may come from another CA than the server's.
        cure = f"renew {host.kubeconfig}, as with `kubeadm certs renew admin.conf`"
        yield from _examine(host.credentials, cure, from_cluster_ca=False)


def _serving(part: LocalDaemon) -> Iterator[Result]:
    settings = part.settings
    files = (settings["kubeconfig"], settings["cert"], settings["key"], settings.get("ca_file"))
    credentials = Credentials(*files)
    yield from _examine(credentials, _RENEW_SERVING)
    yield from _strictness(credentials, settings["cert"])
    try:
        if certificate := credentials.certificate():
            check_control_plane(certificate)
    except TlsError as error:
        yield problem(
            f"nodes will refuse {settings['cert']}: {error}",
            f"give the {part.name} the API server's serving pair as --cert and --key",
        )


def _strictness(credentials: Credentials, path: Path) -> Iterator[Result]:
    bundle = credentials.bundle()
    if bundle is None or (certificate := bundle.certificate) is None:
        return
    issuers = (ca for ca in bundle.authorities if _signs(ca, certificate))
    if any(lacks_key_identifier(certificate, issuer) for issuer in issuers):
        yield problem(
            f"{path} has no Authority Key Identifier, so Python 3.13 and other strict clients "
            "refuse the API server",
            "`kubegate setup control-plane --apply`",
        )


def _examine(
    credentials: Credentials, cure: str, *, from_cluster_ca: bool = True
) -> Iterator[Result]:
    if credentials.problem:
        yield problem(credentials.problem, cure)
    bundle = credentials.bundle() or TlsBundle()
    if bundle.authorities:
        newest = max(bundle.authorities, key=lambda ca: ca.not_valid_after_utc)
        yield _dates("the CA", newest, "rotate the cluster CA")
    if (certificate := bundle.certificate) is None:
        return
    yield _dates("the certificate", certificate, cure)
    signed = any(_signs(authority, bundle.chain[-1]) for authority in bundle.authorities)
    if from_cluster_ca and bundle.authorities and not signed:
        yield problem(f"the certificate {common_name(certificate)} is not the cluster CA's", cure)


def _dates(what: str, certificate: x509.Certificate, cure: str) -> Result:
    title, now = f"{what} {common_name(certificate)}", time.time()
    begins = certificate.not_valid_before_utc.timestamp()
    ends = certificate.not_valid_after_utc.timestamp()
    if now < begins:
        return problem(f"{title} is not valid yet", "set this host's clock right")
    text = f"{title} {'expires' if now < ends else 'expired'} {formatting.relative(ends, now)}"
    return problem(text, cure) if expires_soon(begins, ends, now) else ok(text)


def _signs(authority: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True

"""Replaces the cluster's CA in the documented order: trust the new, reissue, withdraw the old."""

import ssl
from datetime import UTC, datetime
from functools import partial

from cli.setup import identity
from demo.client import Client, dial
from kubegate.link.connection import ALPN
from kubegate.wire.address import HostPort
from tests.lab import wait_for
from tests.lab.cluster import with_bundle
from tests.lab.control_plane import PKI
from tests.lab.node import KUBELET_CONF

# An API server looks at its CA file at least once a minute.
TRUST_SECONDS = 120


def rotate(lab):
    """Move the serving certificates, the nodes' and KubeGate's own to the other spare CA.

    The cluster's first CA stays in every bundle: it signed the administrator's certificate and the
    kubelets' serving ones.
    """
    cluster = lab.cluster
    old = cluster.issuer
    new = next(spare for spare in cluster.spare_cas if spare is not old)
    _distribute(lab, [old, new])
    _await_verdict(lab, new, accepted=True)
    cluster.issuer = new
    for name in cluster.worker_names:  # A kubelet reads its CA only as it starts.
        cluster.issue_node_certificate(name)
        lab.kubelets.restart(name)
    for cp in cluster.cp_names:
        cluster.issue_apiserver_certificate(cp)
        issue_identity(cluster, cp)
    for cp in cluster.cp_names:
        for address in (("127.0.0.1", 6443), (cluster.host(cp).ip, 8180)):
            serves = partial(_serves, cluster, cp, address, new)
            wait_for(f"new certificate at {address} on {cp}", serves, TRUST_SECONDS)
    _distribute(lab, [new])
    if old is not cluster.ca:
        _await_verdict(lab, old, accepted=False)


def issue_identity(cluster, cp):
    """Renew the gate's and the tunnel's kubeconfig, from the CA of the moment."""
    host, issuer = cluster.host(cp), cluster.issuer
    signer = identity.Signer.parse(issuer.cert.read_bytes(), issuer.key.read_bytes())
    kubeconfig = identity.issue(signer, cp, datetime.now(UTC))
    bundle = host.path(f"{PKI}/ca.crt").read_bytes()
    host.write(identity.KUBECONFIG, with_bundle(kubeconfig, bundle), 0o600)


def _distribute(lab, authorities):
    cluster = lab.cluster
    bundle = b"".join(ca.cert.read_bytes() for ca in dict.fromkeys([cluster.ca, *authorities]))
    for name in (*cluster.worker_names, *cluster.cp_names):
        host = cluster.host(name)
        path = identity.KUBECONFIG if name in cluster.cp_names else KUBELET_CONF
        host.write(f"{PKI}/ca.crt", bundle)
        host.write(path, with_bundle(host.path(path).read_bytes(), bundle), 0o600)


def _await_verdict(lab, authority, *, accepted):
    """Wait until every API server and tunnel takes, or refuses, a node of this CA."""
    cluster = lab.cluster
    node = authority.node("chaos")
    for cp in cluster.cp_names:
        for takes in (_api_server_takes, _tunnel_takes):
            wait_for(
                f"{'trust in the new' if accepted else 'refusal of the old'} CA at {cp}",
                lambda takes=takes, cp=cp: takes(cluster, cp, node) is accepted,
                TRUST_SECONDS,
            )


def _api_server_takes(cluster, cp, node):
    connect = partial(dial, HostPort("127.0.0.1", 6443))
    with cluster.host(cp).network(), Client(connect, cluster.client_context(node)) as client:
        return client.get("/api").status == 200


def _tunnel_takes(cluster, cp, node):
    context = cluster.client_context(node)
    context.set_alpn_protocols([ALPN])
    with (
        cluster.host(cp).connect(cluster.host(cp).ip, 8180) as sock,
        context.wrap_socket(sock, server_hostname="kubernetes") as tls,
    ):
        try:
            return bool(tls.recv(1))  # In TLS 1.3 the verdict comes after the handshake.
        except ssl.SSLError as error:
            if error.reason != "TLSV1_ALERT_UNKNOWN_CA":
                raise
            return False


def _serves(cluster, cp, address, authority):
    host, context = cluster.host(cp), authority.client_context(cluster.admin)
    with (
        host.connect(*address) as sock,
        context.wrap_socket(sock, server_hostname="kubernetes"),
    ):
        return True

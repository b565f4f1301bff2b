"""Kubeconfigs whose ticket travels in a carrier, with `cat` as their credential plugin."""

import json
import secrets

from cryptography.hazmat.primitives.serialization import load_pem_private_key

from gateway.tickets.carrier import make_carrier
from gateway.tickets.client_key import generate_client_key

SERVICE_ACCOUNTS = "https://kubernetes.default.svc"
_VERSION = "client.authentication.k8s.io/v1"


def service_account_token(lab, name, *flags):
    lab.kubectl("create", "serviceaccount", name, check=False)
    return lab.kubectl("create", "token", name, *flags).stdout.strip()


def carrying(lab, ticket, own_token=None):
    """The carrier goes beside `own_token`, with a new key, or after the admin's certificate."""
    c = lab.cluster
    if own_token:
        key = generate_client_key()
        chain = make_carrier(ticket, load_pem_private_key(key, None).public_key())
    else:
        key, chain = c.admin.key.read_bytes(), c.admin.cert.read_bytes() + make_carrier(ticket)
    status = {
        "token": own_token,
        "clientCertificateData": chain.decode(),
        "clientKeyData": key.decode(),
    }
    answer = c.dir / f"credential-{secrets.token_hex(4)}"
    answer.write_text(
        json.dumps({"apiVersion": _VERSION, "kind": "ExecCredential", "status": status})
    )
    cluster = {
        "server": c.lb_url,
        "proxy-url": c.lb_url,
        "tls-server-name": "KUBERNETES",
        "certificate-authority": str(c.ca.cert),
    }
    plugin = {
        "apiVersion": _VERSION,
        "command": "cat",
        "args": [str(answer)],
        "interactiveMode": "Never",
    }
    document = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"exec": plugin}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    (path := answer.with_suffix(".kubeconfig")).write_text(json.dumps(document))
    return path

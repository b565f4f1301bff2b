"""The API server's audit log, as the tests read it."""

import json
import secrets

from tests.lab import wait_for

LOG, POLICY = "/var/log/kube-audit/audit.log", "/etc/kubernetes/pki/audit-policy.json"
FLAGS = {"audit-policy-file": POLICY, "audit-log-path": LOG}
_MARK = "/version?mark="


def policy():
    """Record the marked requests, and the kubelets' heartbeats."""
    rules = [
        {"level": "Metadata", "nonResourceURLs": ["/version"]},
        {"level": "Metadata", "resources": [{"group": "coordination.k8s.io"}], "verbs": ["update"]},
    ]
    head = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy"}
    return json.dumps(head | {"rules": rules, "omitStages": ["RequestReceived"]})


def events(host):
    *lines, _unfinished = host.path(LOG).read_text().split("\n")
    return [json.loads(line) for line in lines]


def source_of(host, request):
    """Call `request` with a path of its own, and return the address that the log has for it."""
    path = _MARK + secrets.token_hex(4)
    request(path)
    event = wait_for("event", lambda: [e for e in events(host) if path in e["requestURI"]])[0]
    (source,) = event["sourceIPs"]
    return source

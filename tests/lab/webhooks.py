"""Admission webhooks in a lab cluster."""

import base64
from typing import Any

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


def register_webhook(cluster: Any, service: str, resource: str, **selectors: object) -> None:
    """Have NAMESPACE/NAME, with a certificate from the cluster's CA, validate each create."""
    namespace, name = service.split("/")
    ca = base64.b64encode(cluster.ca.cert.read_bytes()).decode()
    rule = {"apiGroups": ["*"], "apiVersions": ["v1"], "operations": ["CREATE"]}
    webhook = {
        "name": f"{name}.kubegate.test",
        "clientConfig": {"service": {"namespace": namespace, "name": name}, "caBundle": ca},
        "rules": [rule | {"resources": [resource]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        **selectors,
    }
    cluster.api(CONFIGURATIONS, {"metadata": {"name": f"{name}-{resource}"}, "webhooks": [webhook]})

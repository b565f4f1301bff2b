"""Proving a path as the kubelet would use it: the same credentials, and the same name check."""

from http import HTTPStatus
from urllib.parse import quote

from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials, node_name
from kubegate.cluster.kubeconfig import url_address
from kubegate.cluster.topology_sync import CONTROL_PLANE_LABELS
from proxy.repoint.edit import Endpoint

# The kubelet gives its own heartbeats as long.
TIMEOUT = 10.0


class Proofs:
    """One look at the paths. Each is tried at most once."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._results: dict[Endpoint, bool] = {}
        self.failures: list[str] = []
        self.control_plane = False
        """Whether an answer showed this Node to be a control plane."""

    def works(self, endpoint: Endpoint) -> bool:
        if endpoint not in self._results:
            try:
                self._ask(endpoint)
                self._results[endpoint] = True
            except ApiError as error:
                self.failures.append(f"{endpoint.server}: {error}")
                self._results[endpoint] = False
        return self._results[endpoint]

    def _ask(self, endpoint: Endpoint) -> None:
        """Unlike /readyz, neither request is open to anonymous users."""
        address = url_address(endpoint.server, "server")
        name = endpoint.server_name or address.host
        api = Api(self._credentials, address, server_name=name, timeout=TIMEOUT)
        node = node_name(self._credentials.certificate())
        try:
            found = api.get(f"/api/v1/nodes/{quote(node, safe='')}" if node else "/api")
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # A kubelet registers its Node itself.
                raise
        else:
            labels = (
                objects.field(found, "metadata", "labels", key) for key in CONTROL_PLANE_LABELS
            )
            self.control_plane |= any(label is not None for label in labels)

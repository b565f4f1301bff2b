"""A stand-in for kube-apiserver: health, objects, watches, and logs by the egress socket."""

from __future__ import annotations

import json
import re
import select
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from demo.authority import Authority, Identity
from demo.client import Client, ConnectRefusedError, dial_egress
from demo.query import Query, not_found
from demo.serving import RequestHandler, Server
from demo.store import Object, StatusError, Store, key_of
from kubegate.wire.address import HostPort

WATCH_SECONDS = 1800
# How soon a quiet watch notices that its client has left.
WATCH_TICK_SECONDS = 0.25
# Enough for `kubectl get nodes`, `get pods` and `logs`.
DISCOVERY: dict[str, Object] = {
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {
        "kind": "APIResourceList",
        "groupVersion": "v1",
        "resources": [
            {"name": "nodes", "kind": "Node", "namespaced": False, "verbs": ["get", "list"]},
            {"name": "pods", "kind": "Pod", "namespaced": True, "verbs": ["get", "list"]},
        ],
    },
}
_NODE_PROXY = re.compile(r"/api/v1/nodes/([^/:]+):([0-9]+)/proxy(/.*)")


class ApiServer(Server):
    """Serves a Store over TLS. A test may set `ready`, `unauthorized` and `context` at any time."""

    def __init__(
        self,
        address: HostPort,
        authority: Authority,
        identity: Identity,
        store: Store,
        *,
        name: str = "api-server",
        egress_socket: Path | None = None,
    ) -> None:
        super().__init__(address, self._serve_http, authority.server_context(identity))
        self.name = name
        self.store = store
        self.egress_socket = egress_socket
        self.ready = True
        # As during --shutdown-delay-duration: /readyz fails and everything else still works.
        self.stopping = False
        # As while etcd stalls: /readyz takes this many seconds.
        self.readyz_delay = 0.0
        # As under overload: this many requests for /readyz are answered 429.
        self.readyz_throttles = 0
        # Users who get 401, such as an expired credential's or "system:anonymous".
        self.unauthorized: set[str] = set()
        # Called with each path and query. It may raise StatusError in place of the answer.
        self.before_request: Callable[[str], object] = lambda target: None
        # Further documents by path, such as the keys at /openid/v1/jwks.
        self.documents = dict(DISCOVERY)
        # Requests so far, by path without the query.
        self.requests: Counter[str] = Counter()
        self._kubelet_client = authority.client_context(authority.admin(f"{name}-kubelet-client"))

    def _serve_http(self, connection: socket.socket) -> None:
        RequestHandler(connection, self._respond)

    def _respond(self, request: RequestHandler) -> None:
        self.wait_awake()
        path = urlsplit(request.path).path
        self.requests[path] += 1
        if path == "/readyz" and self.readyz_delay:
            time.sleep(self.readyz_delay)
        try:
            self.before_request(request.path)
            if request.user in self.unauthorized:
                raise StatusError(401, "Unauthorized", "Unauthorized")
            if path == "/readyz" and self.readyz_throttles > 0:
                self.readyz_throttles -= 1
                request.reply(429, b"Too many requests, please try again later.\n")
            elif path == "/readyz" and not self.ready:
                request.reply(500, b"[-]etcd failed: reason withheld\nreadyz check failed\n")
            elif path == "/readyz" and self.stopping:
                request.reply(500, b"[-]shutdown failed: reason withheld\nreadyz check failed\n")
            elif path in ("/readyz", "/livez", "/healthz"):
                request.reply(200, b"ok")
            elif path == "/version":
                version = {"major": "1", "minor": "34", "gitVersion": "v1.34.0-stand-in"}
                request.reply(200, {**version, "server": self.name})
            elif proxied := _NODE_PROXY.fullmatch(path):
                self._proxy_to_node(request, *proxied.groups())
            elif path in self.documents:
                request.reply(200, self.documents[path])
            else:
                self._serve_objects(request, Query.parse(request.command, request.path))
        except StatusError as error:
            request.reply(error.code, error.status)

    def _serve_objects(self, request: RequestHandler, query: Query) -> None:
        query.authorize(request.user)
        if query.resource not in self.store.served:
            raise not_found()
        if query.verb == "watch":
            events = (json.dumps(event).encode() + b"\n" for event in self._watch(request, query))
            request.stream(events, "application/json")
        elif query.subresource == "log":
            request.reply(200, self._logs(query))
        else:
            request.reply(201 if query.verb == "create" else 200, self._apply(query, request.body))

    def _apply(self, query: Query, body: bytes) -> Object:
        match query.verb:
            case "get":
                return self.store.get(query.resource, query.name, query.namespace)
            case "list":
                return self._page(query)
            case "delete":
                return self.store.delete(query.resource, query.name, query.namespace)
            case "patch":
                patch = json.loads(body)
                return self.store.patch(query.resource, query.name, patch, query.namespace)
        item = json.loads(body)
        if query.namespace:
            item["metadata"]["namespace"] = query.namespace
        return self.store.create(item) if query.verb == "create" else self.store.update(item)

    def _page(self, query: Query) -> Object:
        """Later pages keep the first one's version, so a watch from it repeats what changed."""
        items, version = self.store.all(query.resource)
        if token := query.options.get("continue"):
            first_version, *last_key = token.split("/")
            version = int(first_version)
            items = [item for item in items if key_of(item) > tuple(last_key)]
        items = [item for item in items if query.selects(item)]
        page = items[: int(query.options.get("limit", 0)) or None]
        metadata = {"resourceVersion": str(version)}
        if len(page) < len(items):
            metadata["continue"] = "/".join((str(version), *key_of(page[-1])))
        return {"apiVersion": "v1", "kind": "List", "metadata": metadata, "items": page}

    def _watch(self, request: RequestHandler, query: Query) -> Iterator[Object]:
        deadline = time.monotonic() + int(query.options.get("timeoutSeconds", WATCH_SECONDS))
        version = int(query.options.get("resourceVersion", 0))
        if not version:
            items, version = self.store.all(query.resource)
            yield from ({"type": "ADDED", "object": item} for item in filter(query.selects, items))
        client = select.poll()
        client.register(request.connection, select.POLLIN)
        while time.monotonic() < deadline and not client.poll(0):
            try:
                changes = self.store.changes_after(version, WATCH_TICK_SECONDS)
            except StatusError as error:
                yield {"type": "ERROR", "object": error.status}
                return
            self.wait_awake()
            version += len(changes)
            for change in changes:
                if change.resource == query.resource and query.selects(change.object):
                    yield {"type": change.type, "object": change.object}
        if query.options.get("allowWatchBookmarks") == "true":
            yield {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(version)}}}

    def _logs(self, query: Query) -> bytes:
        pod = self.store.get("pods", query.name, query.namespace)
        status = self.store.get("nodes", pod["spec"]["nodeName"])["status"]
        kubelet = HostPort(
            status["addresses"][0]["address"], status["daemonEndpoints"]["kubeletEndpoint"]["Port"]
        )
        try:
            with Client(lambda: self._dial(kubelet), self._kubelet_client, kubelet.host) as client:
                return client.get(f"/containerLogs/{query.namespace}/{query.name}/main").body
        except (OSError, HTTPException) as error:
            prefix = "proxy error, " if isinstance(error, ConnectRefusedError) else ""
            message = f"dialing {kubelet}: {prefix}{error}"
            raise StatusError(500, "InternalError", message) from error

    def _proxy_to_node(self, request: RequestHandler, node: str, port: str, path: str) -> None:
        Query("get", "", "nodes/proxy", f"{node}:{port}", "", {}).authorize(request.user)
        address = self.store.get("nodes", node)["status"]["addresses"][0]["address"]
        headers = {"X-Forwarded-Uri": urlsplit(request.path).path}
        try:
            with closing(HTTPConnection(address, int(port))) as http:
                http.sock = self._dial(HostPort(address, int(port)))
                http.request(request.command, path, headers=headers)
                response = http.getresponse()
                status, body = response.status, response.read()
        except (OSError, HTTPException) as error:
            message = f"error trying to reach service: {error}"
            raise StatusError(503, "ServiceUnavailable", message) from error
        request.reply(status, body)

    def _dial(self, target: HostPort) -> socket.socket:
        if not self.egress_socket:
            raise ConnectionError("this API server has no egress socket")
        return dial_egress(self.egress_socket, target)

"""What a request to the Kubernetes API asks for, and whether its user may ask that."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from demo.serving import ANONYMOUS
from demo.store import Object, StatusError, key_of

_PATH = re.compile(
    r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/(?P<namespace>[^/]+))?"
    r"/(?P<resource>[^/]+)(?:/(?P<name>[^/]+)(?:/(?P<subresource>[^/]+))?)?"
)
_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_NODE_PREFIX = "system:node:"


@dataclass(frozen=True)
class Query:
    verb: str
    namespace: str
    resource: str
    name: str
    subresource: str
    options: dict[str, str]

    @classmethod
    def parse(cls, method: str, target: str) -> Query:
        url = urlsplit(target)
        match = _PATH.fullmatch(url.path)
        if not match:
            raise not_found()
        parts, options = match.groupdict(""), dict(parse_qsl(url.query))
        collection = "watch" if options.get("watch") in ("1", "true") else "list"
        verb = _VERBS.get(method, "get" if parts["name"] else collection)
        return cls(verb, options=options, **parts)

    def selects(self, item: Object) -> bool:
        labels = item["metadata"].get("labels", {})
        return (
            self.namespace in ("", key_of(item)[0])
            and all(_field(item, path) == value for path, value in self._terms("fieldSelector"))
            and all(
                key in labels and value in ("", labels[key])
                for key, value in self._terms("labelSelector")
            )
        )

    def authorize(self, user: str) -> None:
        """A node may do what the Node authorizer of Kubernetes 1.32 allows; others, anything."""
        is_node = user.startswith(_NODE_PREFIX)
        if user == ANONYMOUS or (is_node and not self._allows(user.removeprefix(_NODE_PREFIX))):
            message = f'User "{user}" cannot {self.verb} resource "{self.resource}"'
            raise StatusError(403, "Forbidden", message)

    def _allows(self, node: str) -> bool:
        fields = dict(self._terms("fieldSelector"))
        return {
            "endpoints": self.verb == "get",
            "services": self.verb in ("get", "list", "watch"),
            "nodes": node in (self.name, fields.get("metadata.name")),
            "pods": fields.get("spec.nodeName") == node,
            "leases": self.name in ("", node),
        }.get(self.resource, False)

    def _terms(self, selector: str) -> list[tuple[str, str]]:
        terms = (term.partition("=") for term in self.options.get(selector, "").split(",") if term)
        return [(key, value.lstrip("=")) for key, _, value in terms]


def not_found() -> StatusError:
    return StatusError(404, "NotFound", "the server could not find the requested resource")


def _field(item: Object, path: str) -> str:
    value: Any = item
    for key in path.split("."):
        value = value.get(key, "") if isinstance(value, dict) else ""
    return str(value).lower() if isinstance(value, bool) else str(value)

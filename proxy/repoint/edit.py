"""Changes how a kubeconfig reaches its server, and leaves the rest of its text as it is."""

from dataclasses import dataclass, field

from kubegate.cluster import objects
from kubegate.runtime import yaml_edit

SERVER = "server"
SERVER_NAME = "tls-server-name"
PROXY_URL = "proxy-url"


class EditError(Exception):
    """The kubeconfig cannot be changed safely."""


@dataclass(frozen=True)
class ServerConfig:
    """How a kubeconfig reaches its server: `server`, `tls-server-name` and `proxy-url`."""

    server: str
    server_name: str | None = None
    proxy_url: str | None = field(default=None, repr=False)  # It may hold a password.


def point_at(text: str, cluster: str, endpoint: ServerConfig) -> str:
    """Return `text` with the named cluster at `endpoint`. Comments and layout stay."""
    values = {
        SERVER: endpoint.server,
        PROXY_URL: endpoint.proxy_url,
        SERVER_NAME: endpoint.server_name,
    }
    try:
        settings = ("clusters", _index(yaml_edit.load(text), cluster), "cluster")
        for key, value in values.items():
            text = yaml_edit.set_value(text, (*settings, key), value, after=SERVER)
    except yaml_edit.SharedValueError as error:
        raise EditError(f"cluster {cluster!r} shares its values through YAML anchors") from error
    except yaml_edit.YamlEditError as error:
        raise EditError(str(error)) from error
    return text


def _index(document: object, cluster: str) -> int:
    for index, entry in enumerate(objects.items(document, "clusters")):
        named = str(objects.field(entry, "name")) == cluster
        if named and objects.field(entry, "cluster", SERVER) is not None:
            return index
    raise EditError(f"it has no cluster {cluster!r} with a server of its own")

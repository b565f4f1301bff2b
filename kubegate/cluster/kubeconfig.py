"""A kubeconfig, read as kubectl reads it: one context, its cluster and its user."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

from kubegate.cluster import objects
from kubegate.runtime.documents import parse_document, read_bytes
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort

# Embedded data, or the file that holds it. Files are read later, and again when they change.
DataOrPath = bytes | Path

KUBEADM_ADMIN_CONF = "/etc/kubernetes/admin.conf"

_DEFAULT_PORTS = {"https": 443, "http": 80}
SOCKS_PORTS = {"socks5": 1080, "socks5h": 1080}  # With either, the proxy looks the name up.


@dataclass(frozen=True)
class Kubeconfig:
    """One context of a kubeconfig. `cluster` and `user` are its entries within `document`."""

    path: Path
    cluster_name: str
    server: str
    address: HostPort
    tls_server_name: str | None
    ca: DataOrPath | None = field(repr=False)
    certificate: DataOrPath | None = field(repr=False)
    key: DataOrPath | None = field(repr=False)
    token: DataOrPath | None = field(repr=False)
    proxy_url: str | None = field(repr=False)
    document: dict[str, Any] = field(repr=False)
    cluster: dict[str, Any] = field(repr=False)
    user: dict[str, Any] = field(repr=False)
    context_name: str = ""
    user_name: str = ""
    environment_proxy: str | None = field(default=None, repr=False)
    """The proxy that HTTPS_PROXY names for the server. Only `KubeconfigFiles` sets it."""

    @classmethod
    def load(cls, path: Path, context: str | None = None) -> Self:
        return cls.parse(read_bytes(path), path, context)

    @classmethod
    def parse(cls, data: bytes, path: Path, context: str | None = None) -> Self:
        """Parse a kubeconfig. Relative file names in `data` start from the folder of `path`."""
        return cls.from_document(parse_document(data, str(path)), path, context)

    @classmethod
    def from_document(cls, document: dict[str, Any], path: Path, context: str | None) -> Self:
        """As `parse`, for a document that has been parsed already."""
        try:
            context_name, cluster_name, user_name = _choose(document, context)
            user = _lookup(named_entries(document, "user"), "user", user_name) if user_name else {}
            cluster = _lookup(named_entries(document, "cluster"), "cluster", cluster_name)
            server = _text(cluster, "server")
            if server is None:
                raise SettingError(f"cluster {cluster_name!r} has no server")
            folder = path.absolute().parent
            return cls(
                path=path,
                cluster_name=cluster_name,
                server=server,
                address=url_address(server, "server"),
                tls_server_name=_text(cluster, "tls-server-name"),
                ca=_source(cluster, "certificate-authority", folder),
                certificate=_source(user, "client-certificate", folder),
                key=_source(user, "client-key", folder),
                token=_token(user, folder),
                proxy_url=_text(cluster, "proxy-url"),
                document=document,
                cluster=cluster,
                user=user,
                context_name=context_name,
                user_name=user_name,
            )
        except SettingError as error:
            raise SettingError(f"{path}: {error}") from None

    @property
    def impersonation(self) -> list[tuple[str, str]]:
        """The headers that the user's `as`, `as-uid`, `as-groups` and `as-user-extra` stand for."""
        single = {"User": self.user.get("as"), "Uid": self.user.get("as-uid")}
        pairs = [(name, value) for name, value in single.items() if value]
        pairs += [("Group", group) for group in objects.items(self.user, "as-groups")]
        extra = self.user.get("as-user-extra")
        for key in extra if isinstance(extra, dict) else ():
            pairs += [(f"Extra-{quote(key, '')}", value) for value in objects.items(extra, key)]
        return [(f"Impersonate-{name}", str(value)) for name, value in pairs]

    @property
    def path_prefix(self) -> str:
        """What stands before `/api` when the server is behind a path, as with Rancher."""
        return urlsplit(_with_scheme(self.server)).path.rstrip("/")


def url_address(url: str, what: str) -> HostPort:
    """The host and port of a URL. It may hold a password, so errors do not show it.

    `what` is the setting's name. One that names a proxy may hold a SOCKS URL too.
    """
    is_proxy = "proxy" in what.lower()
    ports = _DEFAULT_PORTS | (SOCKS_PORTS if is_proxy else {})
    try:
        parts = urlsplit(_with_scheme(url))
        if parts.scheme not in ports or not parts.hostname:
            raise ValueError
        return HostPort.parse(parts.netloc.rpartition("@")[2], ports[parts.scheme])
    except ValueError:
        others = ", with https, http or socks5" if is_proxy else ""
        raise SettingError(f"{what} is not a URL like https://HOST:PORT{others}") from None


def _with_scheme(url: str) -> str:
    return url if "://" in url else f"https://{url}"


def _choose(document: dict[str, Any], wanted: str | None) -> tuple[str, str, str]:
    """The names of the context, its cluster and its user."""
    clusters, users, contexts = (named_entries(document, k) for k in ("cluster", "user", "context"))
    if not clusters:
        raise SettingError("it lists no clusters, so it is not a kubeconfig")
    name = wanted or _text(document, "current-context")
    if name is not None:
        context = _lookup(contexts, "context", name)
    elif len(contexts) == 1:
        ((name, context),) = contexts.items()
    elif not contexts and len(clusters) == 1 and len(users) <= 1:
        # The shape of kubeadm's discovery file and of cluster-info.
        context = {"cluster": next(iter(clusters)), "user": next(iter(users), None)}
    else:
        raise SettingError("current-context is not set, and there is more than one to choose from")
    return name or "", _text(context, "cluster") or "", _text(context, "user") or ""


def named_entries(document: dict[str, Any], kind: str) -> dict[str, dict[str, Any]]:
    """What each cluster, user or context holds, by its name. Raises SettingError."""
    listed = document.get(f"{kind}s") or []
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise SettingError(f"{kind}s must be a list of entries with a name and a {kind}")
    entries: dict[str, dict[str, Any]] = {}
    for entry in listed:
        name, body = _text(entry, "name") or "", entry.get(kind) or {}
        if not isinstance(body, dict):
            raise SettingError(f"{kind} {name!r} must be a mapping")
        if name in entries:
            raise SettingError(f"two {kind}s are named {name!r}")
        entries[name] = body
    return entries


def _lookup(entries: dict[str, dict[str, Any]], kind: str, name: str) -> dict[str, Any]:
    if name not in entries:
        known = ", ".join(map(repr, list(entries)[:10])) or "none"
        raise SettingError(f"there is no {kind} named {name!r} (it has {known})")
    return entries[name]


def _text(entry: dict[str, Any], key: str) -> str | None:
    value = entry.get(key)
    if isinstance(value, dict | list):
        raise SettingError(f"{key} must be a single value")
    return None if value is None else str(value).strip() or None


def _source(entry: dict[str, Any], key: str, folder: Path) -> DataOrPath | None:
    embedded = _text(entry, f"{key}-data")
    if embedded is None:
        name = _text(entry, key)
        return None if name is None else folder / name
    if embedded in ("DATA+OMITTED", "REDACTED"):
        raise SettingError(f"{key}-data was left out; export with `kubectl config view --raw`")
    if embedded.startswith("-----BEGIN"):
        return embedded.encode(errors="replace")
    try:
        packed = "".join(embedded.split())
        return base64.b64decode(packed + "=" * (-len(packed) % 4), validate=True)
    except ValueError:
        raise SettingError(f"{key}-data is not base64") from None


def _token(user: dict[str, Any], folder: Path) -> DataOrPath | None:
    if name := _text(user, "tokenFile"):
        return folder / name
    token = _text(user, "token")
    return None if token is None else token.encode(errors="replace")

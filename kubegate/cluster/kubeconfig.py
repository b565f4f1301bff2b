"""A kubeconfig, read as kubectl reads it: one context, its cluster and its user."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from kubegate.runtime.documents import parse_document, read_bytes
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort

# Embedded data, or the file that holds it. Files are read later, and again when they change.
DataOrPath = bytes | Path

_DEFAULT_PORTS = {"https": 443, "http": 80}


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

    @classmethod
    def load(cls, path: Path, context: str | None = None) -> Self:
        return cls.parse(read_bytes(path), path, context)

    @classmethod
    def parse(cls, data: bytes, path: Path, context: str | None = None) -> Self:
        """Parse a kubeconfig. Relative file names in `data` start from the folder of `path`."""
        document = parse_document(data, str(path))
        try:
            cluster_name, cluster, user = _choose(document, context)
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
            )
        except SettingError as error:
            raise SettingError(f"{path}: {error}") from None

    @property
    def path_prefix(self) -> str:
        """What stands before `/api` when the server is behind a path, as with Rancher."""
        return urlsplit(_with_scheme(self.server)).path.rstrip("/")


def url_address(url: str, what: str) -> HostPort:
    """The host and port of a URL. It may hold a password, so errors do not show it."""
    try:
        parts = urlsplit(_with_scheme(url))
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError
        return HostPort.parse(parts.netloc.rpartition("@")[2], _DEFAULT_PORTS[parts.scheme])
    except ValueError:
        raise SettingError(f"{what} is not a URL like https://HOST:PORT") from None


def _with_scheme(url: str) -> str:
    return url if "://" in url else f"https://{url}"


def _choose(
    document: dict[str, Any], wanted: str | None
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    clusters, users, contexts = (_entries(document, k) for k in ("cluster", "user", "context"))
    if not clusters:
        raise SettingError("it lists no clusters, so it is not a kubeconfig")
    name = wanted or _text(document, "current-context")
    if name is not None:
        context = _lookup(contexts, "context", name)
    elif len(contexts) == 1:
        (context,) = contexts.values()
    elif not contexts and len(clusters) == 1 and len(users) <= 1:
        # The shape of kubeadm's discovery file and of cluster-info.
        context = {"cluster": next(iter(clusters)), "user": next(iter(users), None)}
    else:
        raise SettingError("current-context is not set, and there is more than one to choose from")
    cluster_name = _text(context, "cluster") or ""
    user_name = _text(context, "user")
    user = _lookup(users, "user", user_name) if user_name else {}
    return cluster_name, _lookup(clusters, "cluster", cluster_name), user


def _entries(document: dict[str, Any], kind: str) -> dict[str, dict[str, Any]]:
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

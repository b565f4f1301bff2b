"""A person's kubeconfig files, found, merged and changed by kubectl's rules.

Commands use this. A daemon reads the one file that it is given, with `Kubeconfig.load`.
"""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from kubegate.cluster import kubeconfig_writer as writer
from kubegate.cluster.kubeconfig import KUBEADM_ADMIN_CONF, Kubeconfig, named_entries
from kubegate.cluster.web_proxy import proxy_from_environment
from kubegate.runtime.documents import parse_document, read_bytes
from kubegate.runtime.errors import SettingError

Kind = Literal["cluster", "user", "context"]
Body = dict[str, Any]

ADMIN_KUBECONFIG = Path(KUBEADM_ADMIN_CONF)

_FILE_FIELDS = {
    "cluster": ("certificate-authority",),
    "user": ("client-certificate", "client-key", "tokenFile"),
}
_CURRENT = "current-context"


def load_kubeconfig(path: Path | None, context: str | None = None) -> Kubeconfig:
    """The context that `kubectl --kubeconfig PATH --context CONTEXT` would use."""
    return KubeconfigFiles.find(path).select(context)


def default_paths() -> list[Path]:
    """The files that kubectl would read, else the one that kubeadm leaves on a control plane."""
    if listed := os.environ.get("KUBECONFIG"):
        if names := [name for name in listed.split(os.pathsep) if name]:
            return list(dict.fromkeys(map(Path, names)))
        raise SettingError("KUBECONFIG names no file")
    own = Path(os.path.expanduser("~/.kube/config"))
    use_own = os.path.exists(own) or not os.path.exists(ADMIN_KUBECONFIG)
    return [own if use_own else ADMIN_KUBECONFIG]


class KubeconfigFiles:
    """Kubeconfig files as one. The first file to name an entry gives the whole of it.

    Every file name that comes out is absolute. Changes show at once, and reach the disk with
    `save`. Each method may raise SettingError.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        self._read = {path: _read(path) for path in paths}
        self._documents = {path: _parse(data, path) for path, data in self._read.items()}

    @classmethod
    def find(cls, path: Path | None = None) -> Self:
        """Read the file of a --kubeconfig flag or, with None, the default files."""
        return cls([path] if path else default_paths())

    def __str__(self) -> str:
        return os.pathsep.join(map(str, self.paths))

    # Reading

    def merged(self) -> Body:
        """The files as one document, like `kubectl config view --raw`."""
        merged: Body = {}
        for path, document in self._documents.items():
            for key, value in with_absolute_names(document, path).items():
                if not merged.get(key):
                    merged[key] = value
                elif key in ("clusters", "users", "contexts", "extensions") and value:
                    known = set(map(_name, merged[key]))
                    merged[key] += [entry for entry in value if _name(entry) not in known]
        return merged

    def select(self, context: str | None = None) -> Kubeconfig:
        """The current context, or the named one. Its `path` is the file that has its cluster."""
        if not any(self._documents.values()) and set(self._read.values()) == {None}:
            many = f"no file of KUBECONFIG exists ({self})"
            raise SettingError(many if self.paths[1:] else f"{self} does not exist")
        config = Kubeconfig.from_document(self.merged(), Path(str(self)), context)
        return replace(
            config,
            path=self.file_of("cluster", config.cluster_name),
            environment_proxy=proxy_from_environment(config.address),
        )

    def entry(self, kind: Kind, name: str) -> Body | None:
        """A copy of what a cluster, user or context holds, or None if no file has it."""
        return copy.deepcopy(named_entries(self.merged(), kind).get(name))

    def file_of(self, kind: Kind, name: str) -> Path:
        """The file that has this entry, or that would get it."""
        holders = (p for p, each in self._documents.items() if name in named_entries(each, kind))
        return next(holders, self._default_file())

    def _default_file(self) -> Path:
        return next((path for path in self.paths if self._read[path] is not None), self.paths[-1])

    # Changing

    def put(self, kind: Kind, name: str, body: Body) -> None:
        """Add an entry, or replace what it holds."""
        path = self.file_of(kind, name)
        document = self._document_to_change(path)
        listed = document[f"{kind}s"] = list(document.get(f"{kind}s") or [])
        for index, entry in enumerate(listed):
            if _name(entry) == name:
                old = entry.get(kind) or {}
                absolute = _absolute(kind, old, path)
                # What did not change stays as it was written, such as a relative file name.
                kept = {key: old[key] for key in old if absolute[key] == body.get(key)}
                listed[index] = {**entry, kind: {key: kept.get(key, body[key]) for key in body}}
                return
        listed.append({"name": name, kind: dict(body)})

    def remove(self, kind: Kind, name: str) -> None:
        """Remove an entry from the file that has it, if any does."""
        document = self._documents[self.file_of(kind, name)]
        if listed := document.get(f"{kind}s"):
            document[f"{kind}s"] = [entry for entry in listed if _name(entry) != name]

    def use_context(self, name: str) -> None:
        """Make a context the current one."""
        if self.merged().get(_CURRENT) != name:
            self._document_to_change(self._default_file())[_CURRENT] = name

    def _document_to_change(self, path: Path) -> Body:
        if not self._documents[path]:
            self._documents[path] = {"apiVersion": "v1", "kind": "Config"}
        return self._documents[path]

    # Writing

    def dump(self) -> str:
        """The merged document as YAML, which means the same wherever it is saved."""
        return writer.dump(self.merged())

    def save(self) -> list[Path]:
        """Write each change to its own file, atomically and with mode 0600. Returns those files."""
        changed = [
            path for path in self.paths if self._documents[path] != _parse(self._read[path], path)
        ]
        with writer.locked(changed):
            for path in changed:
                if _read(path) != self._read[path]:
                    raise SettingError(f"another program has just changed {path}; try again")
            for path in changed:
                data = writer.revise(self._read[path] or b"", self._documents[path]).encode()
                writer.write_private(path, data)
                self._read[path] = data
        return changed

    def save_as(self, path: Path) -> None:
        """Write the merged document to one file, atomically and with mode 0600."""
        is_ours = os.path.realpath(path) in map(os.path.realpath, self.paths)
        if is_ours and self.paths[1:]:
            raise SettingError(
                f"{path} is one of the files of KUBECONFIG, and would get the others' entries too"
            )
        with writer.locked([path]):
            if not is_ours:
                _check_nothing_is_lost(path, self.merged())
            writer.write_private(path, self.dump().encode())


def _check_nothing_is_lost(path: Path, new: Body) -> None:
    """Raise SettingError unless the file is missing, or is an earlier copy of `new`."""
    try:
        old = _parse(_read(path), path)
    except SettingError:  # It may be the ticket, or a signing key.
        raise SettingError(f"{path} exists and is no kubeconfig; name another") from None
    for kind in ("cluster", "user"):
        kept = named_entries(new, kind)
        for name, body in named_entries(old, kind).items():
            if name not in kept or (kind == "cluster" and _is_another(body, kept[name])):
                raise SettingError(
                    f"{path} has another {kind}, {name!r}, which would be lost; name another "
                    "file, or remove that one first"
                )


def _is_another(old: Body, new: Body) -> bool:
    """kubeadm gives every cluster one name. A cluster changes its server or its CA, not both."""
    authority = ("certificate-authority-data", "certificate-authority")
    return old.get("server") != new.get("server") and any(
        old.get(k) != new.get(k) for k in authority
    )


def with_absolute_names(document: Body, path: Path) -> Body:
    """A copy of the document in the file `path`, whose file names hold in any folder."""
    document = copy.deepcopy(document)
    for kind in _FILE_FIELDS:
        for entry in document.get(f"{kind}s") or []:
            if entry.get(kind):
                entry[kind] = _absolute(kind, entry[kind], path)
    return document


def _absolute(kind: str, body: Body, path: Path) -> Body:
    """As in kubectl, names start from the folder as it was typed, even if it is a symlink."""

    def resolve(name: object) -> str:
        text = str(name).strip()
        return text if os.path.isabs(text) else os.path.abspath(path.parent / text)

    names = {key: body.get(key) for key in _FILE_FIELDS.get(kind, ())}
    body = body | {
        key: resolve(name) for key, name in names.items() if name and isinstance(name, str | int)
    }
    plugin = body.get("exec")
    if isinstance(plugin, dict) and os.path.dirname(str(plugin.get("command"))):
        body["exec"] = plugin | {"command": resolve(plugin["command"])}
    return body


def _name(entry: Body) -> str:
    name = entry.get("name")
    return "" if name is None else str(name).strip()


def _read(path: Path) -> bytes | None:
    """The file's content, or None if there is no such file."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        pass  # Reading it names the cause.
    return read_bytes(path)


def _parse(data: bytes | None, path: Path) -> Body:
    document = parse_document(data or b"", str(path))
    try:
        if document.get("kind") not in (None, "", "Config") and "clusters" not in document:
            raise SettingError("its kind is not Config, so it is not a kubeconfig")
        for kind in get_args(Kind):
            named_entries(document, kind)
        extensions = document.get("extensions") or []
        if not isinstance(extensions, list) or not all(isinstance(e, dict) for e in extensions):
            raise SettingError("extensions must be a list of entries with a name")
    except SettingError as error:
        raise SettingError(f"{path}: {error}") from None
    return document

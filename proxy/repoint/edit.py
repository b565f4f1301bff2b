"""Changes how a kubeconfig reaches its server, and leaves the rest of its text as it is."""

import copy
import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

SERVER = "server"
SERVER_NAME = "tls-server-name"
PROXY_URL = "proxy-url"
_BOM = "\ufeff"
_PLAIN = re.compile(r"[A-Za-z][\w./:-]*[\w/]", re.ASCII)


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
    body = text.removeprefix(_BOM)
    try:
        expected = _expected(body, cluster, endpoint)
        edited = _assign(body, cluster, SERVER, endpoint.server)
        edited = _assign(edited, cluster, SERVER_NAME, endpoint.server_name)
        edited = _assign(edited, cluster, PROXY_URL, endpoint.proxy_url)
        intact = _load(edited) == expected
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the file, which may hold a key.
        raise EditError("it is not plain YAML or JSON") from error
    if not intact:
        raise EditError(f"cluster {cluster!r} shares its values through YAML anchors")
    return text[: len(text) - len(body)] + edited


def _scannable(text: str) -> str:
    """JSON may be indented with tabs, which YAML forbids. Offsets stay the same."""
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text


def _load(text: str) -> Any:
    return yaml.safe_load(_scannable(text))


def _expected(text: str, cluster: str, endpoint: ServerConfig) -> Any:
    index, _ = _find(text, cluster)
    document = dict(_load(text))
    clusters = document["clusters"] = list(document["clusters"])
    entry = clusters[index] = copy.deepcopy(clusters[index])
    entry["cluster"][SERVER] = endpoint.server
    for key, value in ((SERVER_NAME, endpoint.server_name), (PROXY_URL, endpoint.proxy_url)):
        entry["cluster"][key] = value
        if value is None:
            del entry["cluster"][key]
    return document


def _pair(node: yaml.Node | None, name: str) -> tuple[yaml.Node, yaml.Node] | None:
    if not isinstance(node, yaml.MappingNode):
        return None
    return next(((key, value) for key, value in reversed(node.value) if key.value == name), None)


def _child(node: yaml.Node | None, name: str) -> yaml.Node | None:
    pair = _pair(node, name)
    return pair[1] if pair else None


def _find(text: str, cluster: str) -> tuple[int, yaml.MappingNode]:
    clusters = _child(yaml.compose(_scannable(text), yaml.SafeLoader), "clusters")
    for index, entry in enumerate(
        clusters.value if isinstance(clusters, yaml.SequenceNode) else ()
    ):
        name, settings = _child(entry, "name"), _child(entry, "cluster")
        named = name is not None and name.value == cluster
        if named and isinstance(settings, yaml.MappingNode) and _pair(settings, SERVER):
            return index, settings
    raise EditError(f"it has no cluster {cluster!r} with a server of its own")


def _assign(text: str, cluster: str, name: str, value: str | None) -> str:
    _, settings = _find(text, cluster)
    pair = _pair(settings, name)
    if value is None:
        return _remove(text, settings, *pair) if pair else text
    if pair is None:
        return _insert(text, settings, name, value)
    old = pair[1]
    if old.value == value:
        return text
    start, end = old.start_mark.index, _end(text, old)
    space = " " if start == end else ""
    return text[:start] + space + _spell(value, like=old) + text[end:]


def _end(text: str, node: yaml.Node) -> int:
    """Where a scalar's last character is. A block scalar's own mark includes its line break."""
    start = node.start_mark.index
    return int(start + len(text[start : node.end_mark.index].rstrip()))


def _spell(value: str, like: yaml.Node) -> str:
    style = getattr(like, "style", None)
    if style == "'":
        return "'" + value.replace("'", "''") + "'"
    if style is None and _PLAIN.fullmatch(value) and yaml.safe_load(value) == value:
        return value
    return json.dumps(value)


def _line_start(text: str, index: int) -> int:
    return text.rfind("\n", 0, index) + 1


def _line_end(text: str, index: int) -> int:
    found = re.compile(r"\r?\n|\Z").search(text, index)
    assert found
    return found.start()


def _insert(text: str, settings: yaml.MappingNode, name: str, value: str) -> str:
    """Add a pair straight after `server`, written in the same way."""
    server = _pair(settings, SERVER)
    assert server
    key, old = server
    pair = f"{_spell(name, like=key)}: {_spell(value, like=old)}"
    newline = "\r\n" if "\r\n" in text else "\n"
    indent = text[_line_start(text, key.start_mark.index) : key.start_mark.index]
    at = _end(text, old)
    if settings.flow_style:
        gap = " " if indent.strip() else newline + indent
        return f"{text[:at]},{gap}{pair}{text[at:]}"
    at = _line_end(text, at)
    return text[:at] + newline + indent + pair + text[at:]


def _remove(text: str, settings: yaml.MappingNode, key: yaml.Node, value: yaml.Node) -> str:
    start, end = key.start_mark.index, _end(text, value)
    if not settings.flow_style:
        before = text[: _line_start(text, start)].removesuffix("\n").removesuffix("\r")
        return before + text[_line_end(text, end) :]
    position = [other for other, _ in settings.value].index(key)
    if position == 0:
        return text[:start] + text[settings.value[1][0].start_mark.index :]
    return text[: settings.value[position - 1][1].end_mark.index] + text[end:]

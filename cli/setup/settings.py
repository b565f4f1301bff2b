"""The keys that setup keeps in the daemons' config file. The rest of it is the operator's."""

import posixpath
from collections.abc import Mapping
from typing import Any

import yaml

from kubegate.runtime.documents import decode_text, parse_document
from kubegate.runtime.errors import SettingError

FILE = "/etc/kubegate/config.yaml"
MANAGED = {
    "gate": (
        "node-ip",
        "floating-ip",
        "port",
        "api-server",
        "pod-cidr",
        "load-balancer",
        "proxy-protocol",
        "mode",
    ),
    "tunnel": ("node-ip", "api-server", "pod-cidr", "socket"),
    "proxy": ("balancer", "ca-file", "ticket-file"),
    "lockdown": ("load-balancer", "pod-cidr"),
}


class Config:
    """The file's text, edited key by key so that its comments and layout stay."""

    def __init__(self, content: bytes | None) -> None:
        self.text = decode_text(content or b"", FILE)

    def is_blank(self) -> bool:
        return not self.text.strip()

    def effective(self, daemon: str) -> dict[str, Any]:
        """What the file tells a daemon: the top level, and over that its own section."""
        document = _parse(self.text)
        shared = {key: value for key, value in document.items() if not isinstance(value, dict)}
        both = shared | _section(document, daemon)
        return {key: value for key, value in both.items() if value is not None}

    def paths(self, daemon: str, key: str) -> list[str]:
        """The path that a key names, as the daemon will read it, if the key is set."""
        value = self.effective(daemon).get(key)
        return [] if value is None else [posixpath.join(posixpath.dirname(FILE), str(value))]

    def update(self, daemon: str, values: Mapping[str, object]) -> None:
        """Set keys in a daemon's section. None removes one."""
        for key, value in values.items():
            document = _parse(self.text)
            section = _section(document, daemon)
            if section.get(key) == value:
                continue
            section = {k: v for k, v in (section | {key: value}).items() if v is not None}
            wanted = {k: v for k, v in (document | {daemon: section}).items() if v != {}}
            edited = _edit(self.text, daemon, key, value)
            if edited is None or not _reads_as(edited, wanted):
                edited = yaml.safe_dump(wanted, sort_keys=False) if wanted else ""
            self.text = edited


def _parse(text: str) -> dict[str, Any]:
    def dashed(mapping: Mapping[Any, Any]) -> dict[str, Any]:
        return {
            str(key).replace("_", "-"): dashed(value) if isinstance(value, dict) else value
            for key, value in mapping.items()
            if value is not None
        }

    return dashed(parse_document(text.encode(), FILE))


def _section(document: Mapping[str, Any], daemon: str) -> dict[str, Any]:
    section = document.get(daemon, {})
    if not isinstance(section, dict):
        raise SettingError(f"{daemon} in {FILE} must hold `key: value` settings")
    return section


def _reads_as(text: str, wanted: Mapping[str, Any]) -> bool:
    try:
        return _parse(text) == wanted
    except SettingError:
        return False


def _edit(text: str, daemon: str, key: str, value: object) -> str | None:
    """Change one pair in place, or return None if the text is not in YAML's block style."""
    text += "\n" if text and not text.endswith("\n") else ""
    spelled = yaml.safe_dump([value], default_flow_style=True, width=1000).strip()[1:-1]
    pair = f"{key}: {spelled}"
    try:
        found = _find(yaml.compose(text, yaml.SafeLoader), daemon)
    except yaml.YAMLError:
        return None
    if found is None:
        return f"{text}{daemon}:\n  {pair}\n"
    title, section = found
    if not isinstance(section, yaml.MappingNode):
        at = _line_end(text, title)
        return f"{text[:at]}  {pair}\n{text[at:]}"
    if section.flow_style:
        return None
    old = _find(section, key)
    if old is None:
        at = _line_end(text, section)
        return f"{text[:at]}{' ' * section.value[0][0].start_mark.column}{pair}\n{text[at:]}"
    if value is not None:
        return text[: old[0].start_mark.index] + pair + text[_end(old[1]) :]
    first = (title if len(section.value) == 1 else old[0]).start_mark
    return text[: first.index - first.column] + text[_line_end(text, old[1]) :]


def _find(mapping: yaml.Node | None, name: str) -> tuple[yaml.Node, yaml.Node] | None:
    pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else []
    return next((pair for pair in pairs if str(pair[0].value).replace("_", "-") == name), None)


def _end(node: yaml.Node) -> int:
    """Where a value's text ends. A block's own mark lies further on, at whatever follows it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.index)


def _line_end(text: str, node: yaml.Node) -> int:
    return text.index("\n", _end(node) - 1) + 1

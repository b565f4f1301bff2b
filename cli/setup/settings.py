"""The keys that setup keeps in the daemons' config file. The rest of it is the operator's."""

import posixpath
from collections.abc import Mapping
from typing import Any

import yaml

from cli.config import entries_for, key_of
from kubegate.runtime.documents import decode_text, parse_document
from kubegate.runtime.errors import SettingError
from kubegate.runtime.yaml_edit import YamlEditError, set_value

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
    "lockdown": ("load-balancer", "pod-cidr", "floating-ip"),
}


class Config:
    """The file's text, edited key by key so that its comments and layout stay."""

    def __init__(self, content: bytes | None) -> None:
        self.text = decode_text(content or b"", FILE)

    def is_blank(self) -> bool:
        return not self.text.strip()

    def effective(self, daemon: str) -> dict[str, Any]:
        """The settings that the file gives a daemon, as it reads them. With "", the top level's."""
        return {
            entry.key: entry.value
            for entry in entries_for(_parse(self.text), FILE, [daemon])
            if entry.value is not None and not isinstance(entry.value, dict)
        }

    def paths(self, daemon: str, key: str) -> list[str]:
        """The path that a key names, as the daemon will read it, if the key is set."""
        value = self.effective(daemon).get(key)
        return [] if value is None else [posixpath.join(posixpath.dirname(FILE), str(value))]

    def update(self, daemon: str, values: Mapping[str, object]) -> None:
        """Set keys in a daemon's section. None removes one, and with the last one the section."""
        for key, value in values.items():
            document = _parse(self.text)
            self.effective(daemon)  # Raises SettingError if the section is no mapping.
            old = document.get(daemon) or {}
            written = next((each for each in reversed(old) if key_of(each) == key), key)
            if old.get(written) == value:
                continue
            new = {k: v for k, v in old.items() if k == written or key_of(k) != key}
            new = _present(new | {written: value})
            wanted = _present(document | {daemon: new or None})
            edited = _edited(self.text, [daemon, written] if new else [daemon], value)
            if edited is None or _present(_parse(edited)) != wanted:
                edited = yaml.safe_dump(wanted, sort_keys=False) if wanted else ""
            self.text = edited


def _parse(text: str) -> dict[str, Any]:
    return parse_document(text.encode(), FILE)


def _present(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the keys that have no value, at any depth."""
    return {
        key: _present(value) if isinstance(value, dict) else value
        for key, value in mapping.items()
        if value is not None
    }


def _edited(text: str, path: list[str], value: object) -> str | None:
    """The text with that one change, or None if it cannot be made in place."""
    try:
        edited = set_value(text, path, value)
        _parse(edited)
    except (YamlEditError, SettingError):
        return None
    return edited

"""What setup found before it put a gate in front of the API server, for `--undo` to put back."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from cli.setup.steps import Machine
from kubegate.runtime.errors import SettingError
from kubegate.runtime.state import decode_state

FILE = "/etc/kubegate/replaced.json"
VERSION = 1


@dataclass(frozen=True)
class Replaced:
    """The API server's settings before it had a gate.

    The defaults are kubeadm's, and serve a node that had a gate from its first day.
    """

    bind_address: str | None = None
    cluster_bind_address: str | None = None
    named_loopback: bool = False

    @classmethod
    def load(cls, machine: Machine) -> "Replaced":
        content = machine.read(FILE)
        try:
            return cls() if content is None else decode_state(content, VERSION, cls._parse)
        except ValueError as error:
            cure = "remove it, and --undo restores kubeadm's defaults"
            raise SettingError(f"{FILE} is damaged ({error}): {cure}") from None

    @classmethod
    def _parse(cls, document: dict[str, Any]) -> "Replaced":
        own, shared = document["bind_address"], document["cluster_bind_address"]
        if not all(isinstance(address, str | None) for address in (own, shared)):
            raise ValueError("an address in it is not text")
        return cls(own, shared, document["named_loopback"] is True)

    def text(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n"

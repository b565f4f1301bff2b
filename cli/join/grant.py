"""The secret part of a join line: what lets one kind of node in, packed into a single word."""

import base64
import json
import re
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from kubegate.runtime.errors import SettingError

PREFIX = "kubegate1."
# Packed or unpacked. A worker's takes about 400 bytes, and a control plane's grows with its ranges.
MAX_GRANT_BYTES = 64 << 10
CUT_SHORT = "the line is cut short or damaged; copy the whole of it again"
_TOKEN = re.compile(r"[a-z0-9]{6}\.[a-z0-9]{16}")


@dataclass(frozen=True)
class Grant:
    """A worker's has a `ticket`. A control plane's has its admitted `address` instead."""

    token: str = field(repr=False)
    """kubeadm's bootstrap token."""
    expires_at: int
    parts: list[str]
    ticket: str = field(default="", repr=False)
    address: str = ""
    certificate_key: str = field(default="", repr=False)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The keys of the config file, by daemon."""

    @property
    def token_id(self) -> str:
        return self.token.partition(".")[0]

    def pack(self) -> str:
        """zlib's end mark and checksum show a word that has lost or changed a character."""
        given = {name: value for name, value in asdict(self).items() if value}
        packed = zlib.compress(json.dumps(given, separators=(",", ":")).encode())
        return PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")

    @classmethod
    def unpack(cls, word: str) -> Self:
        """Raises SettingError, which quotes nothing of the word."""
        if not word.startswith(PREFIX):
            newer = re.match(r"kubegate\d+\.", word)
            raise SettingError("a newer KubeGate printed this line" if newer else CUT_SHORT)
        inflater = zlib.decompressobj()
        try:
            packed = base64.urlsafe_b64decode(word.removeprefix(PREFIX) + "==")
            grant = cls(**json.loads(inflater.decompress(packed, MAX_GRANT_BYTES)))
        except (ValueError, TypeError, RecursionError, zlib.error):
            raise SettingError(CUT_SHORT) from None
        if not inflater.eof or not grant._is_well_formed():
            raise SettingError(CUT_SHORT)
        return grant

    def _is_well_formed(self) -> bool:
        texts = (self.token, self.ticket, self.address, self.certificate_key)
        return (
            isinstance(self.parts, list)
            and all(isinstance(text, str) for text in (*texts, *self.parts))
            and isinstance(self.expires_at, int)
            and isinstance(self.settings, dict)
            and all(isinstance(keys, dict) for keys in self.settings.values())
            and bool(_TOKEN.fullmatch(self.token))
            and bool(self.ticket) != bool(self.address)
        )

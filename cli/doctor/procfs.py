"""What listens on this host, and how the process behind it was started."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from kubegate.wire.address import HostPort, IPAddress, parse_ip

_PROC = Path("/proc")
_LISTEN = "0A"


@dataclass(frozen=True)
class Listening:
    ip: IPAddress
    port: int
    inode: int

    def __str__(self) -> str:
        return str(HostPort(str(self.ip), self.port))

    def serves(self, address: HostPort) -> bool:
        named = address.ip == self.ip if address.ip else self.ip.is_loopback
        return self.port == address.port and (named or self.ip.is_unspecified)


@dataclass(frozen=True)
class Process:
    arguments: list[str]
    environment: dict[str, str]
    folder: Path


def listening() -> list[Listening]:
    found = []
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):  # IPv6 may be switched off.
            found += list(_rows((_PROC / "net" / table).read_text()))
    return found


def _rows(table: str) -> Iterator[Listening]:
    for row in map(str.split, table.splitlines()[1:]):
        if row[3] == _LISTEN:
            host, port = row[1].split(":")
            # The kernel prints an address as 32-bit words in the machine's own byte order.
            words = (int(host[at : at + 8], 16) for at in range(0, len(host), 8))
            packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
            yield Listening(parse_ip(str(ip_address(packed))), int(port, 16), int(row[9]))


def owner(sockets: list[Listening], address: HostPort) -> Process | None:
    """The process that listens there, if it is root's or this user's and we may look at it."""
    wanted = {f"socket:[{sock.inode}]" for sock in sockets if sock.serves(address)}
    for folder in _PROC.glob("[0-9]*") if wanted else ():
        with suppress(OSError):
            if folder.stat().st_uid in (0, os.geteuid()) and not wanted.isdisjoint(_held(folder)):
                variables = (word.partition("=") for word in _words(folder / "environ"))
                environment = {name: value for name, _, value in variables}
                return Process(_words(folder / "cmdline"), environment, (folder / "cwd").readlink())
    return None


def _held(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            yield os.readlink(descriptor)


def _words(path: Path) -> list[str]:
    return [os.fsdecode(word) for word in path.read_bytes().split(b"\0")[:-1]]

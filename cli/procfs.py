"""This host's TCP sockets, and the processes that hold them, as /proc shows them."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from kubegate.wire.address import HostPort, IPAddress, parse_ip

_PROC = Path("/proc")
_ESTABLISHED, _LISTEN = "01", "0A"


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
class Established:
    local: HostPort
    remote: HostPort
    inode: int


@dataclass(frozen=True)
class ProcessInfo:
    arguments: list[str]
    environment: dict[str, str]
    folder: Path

    @property
    def program(self) -> str:
        """The name of its executable, or `kubegate` for a Python that runs that command."""
        names = [Path(word).name for word in self.arguments[:2]]
        return "kubegate" if "kubegate" in names else "".join(names[:1])


def listening() -> list[Listening]:
    return [Listening(*_endpoint(row[1]), int(row[9])) for row in _rows(_LISTEN)]


def established() -> list[Established]:
    def address(column: str) -> HostPort:
        ip, port = _endpoint(column)
        return HostPort(str(ip), port)

    return [Established(address(r[1]), address(r[2]), int(r[9])) for r in _rows(_ESTABLISHED)]


def _rows(state: str) -> Iterator[list[str]]:
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):  # IPv6 may be switched off.
            rows = map(str.split, (_PROC / "net" / table).read_text().splitlines()[1:])
            yield from (row for row in rows if row[3] == state)


def _endpoint(column: str) -> tuple[IPAddress, int]:
    host, port = column.split(":")
    # The kernel prints an address as 32-bit words in the machine's own byte order.
    words = (int(host[at : at + 8], 16) for at in range(0, len(host), 8))
    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    return parse_ip(str(ip_address(packed))), int(port, 16)


def owner(sockets: list[Listening], address: HostPort) -> ProcessInfo | None:
    """The process that listens there, if it is root's or this user's and we may look at it."""
    return next(holders([sock.inode for sock in sockets if sock.serves(address)]), None)


def holders(inodes: Collection[int]) -> Iterator[ProcessInfo]:
    """The processes of root or of this user that hold one of these sockets."""
    wanted = {f"socket:[{inode}]" for inode in inodes}
    for folder in _PROC.glob("[0-9]*") if wanted else ():
        with suppress(OSError):
            if folder.stat().st_uid in (0, os.geteuid()) and not wanted.isdisjoint(_held(folder)):
                variables = (word.partition("=") for word in _words(folder / "environ"))
                environment = {name: value for name, _, value in variables}
                yield ProcessInfo(
                    _words(folder / "cmdline"), environment, (folder / "cwd").readlink()
                )


def _held(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            yield os.readlink(descriptor)


def _words(path: Path) -> list[str]:
    return [os.fsdecode(word) for word in path.read_bytes().split(b"\0")[:-1]]

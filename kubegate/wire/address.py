"""Parsing IP addresses and HOST:PORT strictly, and looking addresses up in ranges."""

import re
from collections.abc import Iterator
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Generic, NamedTuple, Self, TypeAlias, TypeVar

IPAddress: TypeAlias = IPv4Address | IPv6Address
IPNetwork: TypeAlias = IPv4Network | IPv6Network
T = TypeVar("T")

_HOST_PORT = re.compile(
    r"(?:\[(?P<bracketed>[0-9a-f:.]{2,45})\]|(?P<plain>[\w.-]{1,253}))(?::(?P<port>\d{1,5}))?",
    re.ASCII | re.IGNORECASE,
)


@lru_cache(maxsize=1024)  # The same few peers come again and again, and ipaddress is slow.
def parse_ip(text: str) -> IPAddress:
    """Read an address, without its zone. An IPv4-mapped one becomes IPv4. Raises ValueError."""
    address = ip_address(text.partition("%")[0] if ":" in text else text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


class HostPort(NamedTuple):
    """A host and a port, usable as a socket address."""

    host: str
    """A name, or an address without brackets."""
    port: int

    @classmethod
    @lru_cache(maxsize=1024)  # The same few targets are dialled again and again.
    def parse(cls, text: str, default_port: int | None = None) -> Self:
        """Read HOST:PORT or [IPV6]:PORT; with a default, a host alone too. Raises ValueError."""
        bare_ipv6 = default_port is not None and text.count(":") > 1 and not text.startswith("[")
        match = _HOST_PORT.fullmatch(f"[{text}]" if bare_ipv6 else text)
        if not match:
            raise ValueError(f"{text[:100]!r} is not HOST:PORT or [IPV6]:PORT")
        port = int(match["port"]) if match["port"] else default_port
        if port is None or port > 65535:
            raise ValueError(f"{text!r} needs a port, at most 65535")
        if match["plain"]:
            return cls(match["plain"], port)
        try:
            return cls(str(parse_ip(str(IPv6Address(match["bracketed"])))), port)
        except ValueError:
            raise ValueError(f"{text!r} does not hold a valid IPv6 address") from None

    @property
    def ip(self) -> IPAddress | None:
        """The host as an address, or None if it is a name."""
        try:
            return parse_ip(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class NetworkMap(Generic[T]):
    """A map from IP ranges to values, with longest-prefix lookup. It costs a step per length."""

    def __init__(self) -> None:
        # By IP version, then by number of host bits in rising order, then by the network's bits.
        self._tables: dict[int, dict[int, dict[int, tuple[IPNetwork, T]]]] = {4: {}, 6: {}}

    @staticmethod
    def _place(network: IPNetwork) -> tuple[int, int]:
        host_bits = network.max_prefixlen - network.prefixlen
        return host_bits, int(network.network_address) >> host_bits

    def __setitem__(self, network: IPNetwork, value: T) -> None:
        host_bits, key = self._place(network)
        tables = self._tables[network.version]
        if host_bits not in tables:
            tables[host_bits] = {}
            self._tables[network.version] = dict(sorted(tables.items()))
        tables[host_bits][key] = (network, value)

    def get(self, network: IPNetwork) -> T | None:
        """The value of exactly this range."""
        host_bits, key = self._place(network)
        entry = self._tables[network.version].get(host_bits, {}).get(key)
        return entry[1] if entry else None

    def discard(self, network: IPNetwork) -> None:
        host_bits, key = self._place(network)
        tables = self._tables[network.version]
        if tables.get(host_bits, {}).pop(key, None) and not tables[host_bits]:
            del tables[host_bits]

    def matches(self, address: IPAddress) -> Iterator[tuple[IPNetwork, T]]:
        """Every range that holds the address, narrowest first."""
        number = int(address)
        for host_bits, table in self._tables[address.version].items():
            if entry := table.get(number >> host_bits):
                yield entry

    def lookup(self, address: IPAddress) -> T | None:
        """The value of the narrowest range that holds the address."""
        return next((value for _, value in self.matches(address)), None)

    def __contains__(self, address: IPAddress) -> bool:
        return any(self.matches(address))

    def items(self) -> Iterator[tuple[IPNetwork, T]]:
        for tables in self._tables.values():
            for table in tables.values():
                yield from table.values()

    def __len__(self) -> int:
        return sum(len(table) for tables in self._tables.values() for table in tables.values())

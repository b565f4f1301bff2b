"""Whether anything listens more widely than docs/ports.md allows."""

from collections.abc import Iterator
from dataclasses import dataclass

from cli.doctor.host import LocalHost
from cli.doctor.results import Result, ok, problem
from cli.procfs import Listening


@dataclass(frozen=True)
class Allowance:
    what: str
    port: int
    loopback_only: bool  # otherwise one address, and not the wildcard
    cure: str

    def allows(self, sock: Listening) -> bool:
        return sock.ip.is_loopback if self.loopback_only else not sock.ip.is_unspecified


_ETCD = (
    Allowance("etcd", 2379, False, "name its addresses in --listen-client-urls"),
    Allowance("etcd's peer port", 2380, False, "name its address in --listen-peer-urls"),
    Allowance("etcd's metrics port", 2381, True, "give --listen-metrics-urls 127.0.0.1"),
)


def check(host: LocalHost) -> Iterator[Result]:
    allowances = list(_allowances(host))
    found = [
        problem(
            f"{allowed.what} is open on {sock}, and belongs on "
            f"{'loopback' if allowed.loopback_only else 'one address'}",
            allowed.cure,
        )
        for allowed in allowances
        for sock in host.sockets
        if sock.port == allowed.port and not allowed.allows(sock)
    ]
    if allowances:
        yield from found or [ok("none is open wider than docs/ports.md allows")]


def _allowances(host: LocalHost) -> Iterator[Allowance]:
    for name, part in host.parts.items():
        settings = part.settings
        cure = f"give the {name} a loopback --admin; docs/monitoring.md shows how to scrape it"
        for address in settings["admin"]:
            yield Allowance(f"the {name}'s admin port", address.port, True, cure)
        for key in ("port", "probe_port"):
            if key in settings:
                title = f"the {name}'s {key.replace('_', ' ')}"
                yield Allowance(title, settings[key], False, "give --bind one address, or drop it")
        if "listen" in settings:
            yield Allowance("the proxy's port", settings["listen"].port, True, "stop what holds it")
    if host.api_server:
        yield from _ETCD

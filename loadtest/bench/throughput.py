"""The data paths beside their peers."""

from collections.abc import Iterator
from contextlib import ExitStack

from demo.client import DOOR_NAME, dial
from loadtest.bench import workloads
from loadtest.bench.channels import Plain
from loadtest.bench.peers import find_haproxy, start_haproxy
from loadtest.bench.race import Race
from loadtest.bench.report import Settings, Table
from loadtest.bench.rigs import (
    api_rig,
    door_route,
    konnectivity_routes,
    pod_rig,
    tcp_route,
    tunnel_route,
    working,
)
from loadtest.bench.workloads import Route


def relay(settings: Settings) -> Iterator[Table]:
    """Gate and proxy against HAProxy."""
    yield from _relays(
        "Gate and proxy",
        settings,
        {"gate, inside traffic": (["gate"], 1), "proxy, bare API server": (["proxy"], 1)},
    )


def variants(settings: Settings) -> Iterator[Table]:
    """A gate with two workers, and a proxy with its link to a gate."""
    yield from _relays(
        "Other arrangements",
        settings,
        {
            "gate, one worker": (["gate"], 1),
            "gate, two workers": (["gate"], 2),
            "proxy, link and gate": (["gate", "proxy"], 1),
        },
    )


def _relays(
    title: str, settings: Settings, arrangements: dict[str, tuple[list[str], int]]
) -> Iterator[Table]:
    with ExitStack() as rigs:
        ours, peers = [], []
        for name, (parts, workers) in arrangements.items():
            stack, target = rigs.enter_context(api_rig(*parts, workers=workers))
            stack.balancer.stop()
            entry = (
                stack.workers[0].proxy_address if stack.workers else stack.control_planes[0].address
            )
            ours.append(tcp_route(name, entry, *stack.daemons))
        if find_haproxy():
            for name, splice in (("HAProxy, copying", False), ("HAProxy, splice", True)):
                peers.append(tcp_route(name, *start_haproxy(stack, target, splice=splice)))
        yield from Race(workloads.ALL, settings).run(
            title, tcp_route("direct", target), peers, ours
        )


def door(settings: Settings) -> Iterator[Table]:
    """The ticket door against HAProxy ending TLS."""
    with api_rig("gate") as (stack, target):
        stack.balancer.stop()
        context = stack.authority.client_context()
        peers = []
        if find_haproxy():
            address, haproxy = start_haproxy(stack, target, tls=True)

            def connect() -> Plain:
                return Plain(context.wrap_socket(dial(address), server_hostname=DOOR_NAME))

            peers.append(working(Route("HAProxy ending TLS", connect, [haproxy])))
        race = Race([workloads.BULK, workloads.DIALS], settings)
        direct = tcp_route("direct, no TLS", target)
        yield from race.run("Ticket door", direct, peers, [door_route(stack)])


def tunnel(settings: Settings) -> Iterator[Table]:
    """Tunnel and agent against konnectivity, in HTTPConnect mode."""
    yield from _tunnels("Tunnel, HTTPConnect mode", settings, grpc=False)


def grpc(settings: Settings) -> Iterator[Table]:
    """The same in GRPC mode."""
    yield from _tunnels("Tunnel, GRPC mode", settings, grpc=True)


def _tunnels(title: str, settings: Settings, *, grpc: bool) -> Iterator[Table]:
    with pod_rig() as (stack, target):
        stack.balancer.stop()
        ours = [tunnel_route(stack, target, grpc=grpc)]
        peers = konnectivity_routes(stack, target, settings.konnectivity, grpc=grpc)
        yield from Race(workloads.ALL, settings).run(
            title, tcp_route("direct", target), peers, ours
        )

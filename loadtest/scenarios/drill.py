"""The failover drill: break one thing at a time under load, and mend it again."""

import math
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import click

from demo.api_server import ApiServer
from demo.hosts import ControlPlane
from demo.stack import Stack
from demo.store import Store
from loadtest.scenarios.outcome import Phase

COMMAND_SECONDS = 120


@dataclass(frozen=True)
class Fault:
    name: str
    cause: Callable[[], object]
    mend: Callable[[], object]
    failures_per_user: int = 1
    """A connection to a lost control plane is closed, and takes its one request with it."""


def stack_faults(stack: Stack) -> list[Fault]:
    """Each strikes another control plane than the last, which its clients have just left."""
    balancer, (first, second, third) = stack.balancer, stack.control_planes
    return [
        Fault("balancer blackholed", balancer.freeze, balancer.thaw, failures_per_user=0),
        Fault("balancer killed", balancer.stop, balancer.start, failures_per_user=0),
        Fault("control plane frozen", first.freeze, first.thaw),
        Fault("control plane killed", second.kill, partial(_revive, second)),
        lost_etcd(third.api),
    ]


def lost_etcd(api: ApiServer) -> Fault:
    """/readyz fails and requests for objects hang, so only readiness tells a proxy to leave."""
    store, back = api.store, threading.Event()

    class StalledStore:
        def __getattr__(self, name: str) -> object:
            back.wait()
            return getattr(store, name)

    def cause() -> None:
        back.clear()
        api.ready, api.store = False, cast(Store, StalledStore())

    def mend() -> None:
        api.ready, api.store = True, store
        back.set()

    return Fault("API server without etcd", cause, mend)


def _revive(host: ControlPlane) -> None:
    host.start()
    host.gate.wait_ready()


def command_faults(commands: Sequence[tuple[str, str]]) -> list[Fault]:
    return [Fault(cause, partial(_shell, cause), partial(_mend, mend)) for cause, mend in commands]


def _mend(command: str) -> None:
    try:
        _shell(command)
    except KeyboardInterrupt:
        _shell(command)  # The interruption killed it, perhaps before it had done its work.
        raise


def _shell(command: str) -> None:
    try:
        subprocess.run(command, shell=True, check=True, timeout=COMMAND_SECONDS)
    except subprocess.SubprocessError as error:
        raise click.ClickException(str(error)) from None


def drill(faults: Sequence[Fault], hold: float, gap_allowed: float) -> Iterator[Phase]:
    """A fault's phase lasts while it holds, and half as long again after it is mended."""
    time.sleep(hold / 2)
    yield Phase("before any fault", -math.inf, time.monotonic())
    for fault in faults:
        click.echo(f"  {fault.name}")
        start = time.monotonic()
        try:
            fault.cause()
            time.sleep(hold)
        finally:
            fault.mend()
        time.sleep(hold / 2)
        yield Phase(fault.name, start, time.monotonic(), fault.failures_per_user, gap_allowed)

"""Serves a tunnel's stream: checks its target with the guard, dials it, and joins the two."""

import errno
import socket
import time
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge

from agent.guard import HostFacts, permit
from agent.settings import Settings
from kubegate.link.dials import ROUTE_HEADER, Denial, DeniedError, DialRoute
from kubegate.link.stream import Stream
from kubegate.runtime import log
from kubegate.runtime.dial_failures import FailureRuns
from kubegate.runtime.errors import describe
from kubegate.wire.address import HostPort
from kubegate.wire.socket_end import SocketEnd
from kubegate.wire.sockets import dial_plain
from kubegate.wire.traffic import Traffic

PREFIX = "kubegate_agent"

_HERE = "this node"
_ROUTES = {route.value: route for route in DialRoute}
_UNREACHABLE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EPERM)


def denial_for(error: OSError, address: HostPort, timeout: float) -> DeniedError:
    """Turn a failed connect into the agent's answer.

    It never says "connection refused": kubectl would replace such a text with a hint of its own.
    """
    if isinstance(error, ConnectionRefusedError):
        return DeniedError(Denial.NOT_LISTENING, f"nothing is listening on {address}")
    if isinstance(error, TimeoutError):
        return DeniedError(
            Denial.TIMED_OUT,
            f"connecting to {address} timed out after {timeout:g} s; check network policies and"
            " firewalls, or raise kubegate agent --dial-timeout",
        )
    denial = Denial.NO_ROUTE if error.errno in _UNREACHABLE else Denial.UNAVAILABLE
    return DeniedError(denial, f"cannot connect to {address}: {describe(error)}")


class TargetDialer:
    """Connects the streams of all tunnels to their targets, and counts them."""

    def __init__(self, settings: Settings, registry: CollectorRegistry) -> None:
        self.pending = 0
        self.stopping = False
        self.traffic = Traffic(PREFIX)
        self.failure_runs = FailureRuns()
        self._rules, self._timeout = settings.rules, settings.dial_timeout
        self._failures = log.RateLimited("dial failed")
        dials = Counter(
            f"{PREFIX}_dials_total", "Dials asked of it.", ("route", "result"), registry=registry
        )
        self._dials = cache(dials.labels)
        pending = Gauge(f"{PREFIX}_pending_dials", "Dials with no answer yet.", registry=registry)
        pending.set_function(lambda: self.pending)
        registry.register(self.traffic)

    def stop(self) -> None:
        """Refuse every stream from now on."""
        self.stopping = True

    def serve(self, stream: Stream, host: HostFacts) -> None:
        """Answer the stream. The link kills this greenlet if the dial is abandoned."""
        route, result = _ROUTES.get(stream.headers.get(ROUTE_HEADER, "")), "abandoned"
        self.pending += 1
        try:
            sock = self._connect(route, stream.authority, host)
        except DeniedError as error:
            result = error.denial.name.lower()
            self._failures.add(result, target=stream.authority, error=str(error))
            if route:
                self.failure_runs.failed(_HERE, route, str(error), time.monotonic())
            stream.refuse(error.denial.value, str(error))
        else:
            result = "ok"
            self.failure_runs.succeeded(_HERE, route or "")
            stream.accept()
            self.traffic.carry(stream, SocketEnd(sock))
        finally:
            self.pending -= 1
            self._dials(route or "none", result).inc()

    def _connect(self, route: DialRoute | None, authority: str, host: HostFacts) -> socket.socket:
        if self.stopping:
            raise DeniedError(Denial.UNAVAILABLE, "the agent is stopping")
        if route is None:
            raise DeniedError(Denial.FORBIDDEN, "the agent does not know this route; upgrade it")
        try:
            address = target = HostPort.parse(authority)
        except ValueError as error:
            raise DeniedError(Denial.FORBIDDEN, f"the target {error}") from None
        try:
            address = permit(route, target, self._rules, host)
            return dial_plain(address, self._timeout)
        except OSError as error:
            raise denial_for(error, address, self._timeout) from None

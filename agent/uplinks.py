"""Holding a link to every tunnel: a greenlet for each known address dials while it is wanted."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import gevent
from gevent.event import Event

from agent.coverage import Coverage, Identity
from agent.guard import Host
from agent.host import is_local
from agent.uplink import Uplink
from kubegate.cluster.connect import NoCredentialsError, connect_control_plane
from kubegate.cluster.identity import Credentials, common_name, is_current, relay_name
from kubegate.cluster.members import Members
from kubegate.link.connection import ALPN
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import Draining, Hello, MemberList, Role
from kubegate.link.stream import Stream
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.errors import describe
from kubegate.runtime.status import Timeline
from kubegate.runtime.tasks import Greenlet, Tasks, spawn_job
from kubegate.wire.address import HostPort, parse_ip

# A tunnel that comes back is dialled within a second, however long it was away. The kernel repeats
# a SYN after 1 s and then not before 3 s, so a longer connect would only leave a gap.
REDIAL_SECONDS = (0.1, 1.0)
CONNECT_SECONDS = 2.0
CONNECT_BY_NAME_SECONDS = 10.0  # Room for a resolver's second try.
HANDSHAKE_SECONDS = 20.0  # After a restart a tunnel has thousands in its queue.
# What a whole fleet may spend on searching behind a balancer for a tunnel that is down.
SEARCH_HANDSHAKES_PER_SECOND = 100
MAX_SEARCH_PAUSE_SECONDS = 20.0


def credential_problem(credentials: Credentials) -> str | None:
    """Why no tunnel would admit this agent now."""
    material = credentials.material()
    if material is None or material.certificate is None or not material.authorities:
        return credentials.problem or "the kubeconfig names no client certificate and CA"
    if not is_current(material.certificate, time.time()):
        return "the client certificate has expired, or is not valid yet"
    return None


@dataclass
class Attempts:
    """The dialling of one address."""

    wake: Event = field(default_factory=Event)
    since: float = field(default_factory=time.time)
    problem: str | None = None
    task: "Greenlet | None" = None


class Uplinks:
    """Call `follow_members` whenever `members` changes."""

    def __init__(
        self,
        credentials: Credentials,
        members: Members,
        pace: KeepaliveConfig,
        *,
        serve: Callable[[Stream, Host], None],
        declares_port: Callable[[int], bool],
    ) -> None:
        self.members = members
        self.attempts: dict[HostPort, Attempts] = {}
        self.open: set[Uplink] = set()
        self.results = {"linked": 0, "duplicate": 0, "failed": 0}
        self.timeline = Timeline()
        self._credentials, self._pace = credentials, pace
        self._serve, self._declares_port = serve, declares_port
        self._led_to: dict[HostPort, Identity] = {}
        self._tasks: Tasks | None = None

    def start(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self.follow_members()

    def drain(self) -> None:
        self._tasks = None
        for attempts in self.attempts.values():
            if attempts.task is not None:
                attempts.task.kill(block=False)
        for uplink in self.open:
            uplink.control.send(Draining())

    def held(self) -> dict[Identity, Uplink]:
        usable = (uplink for uplink in self.open if not (uplink.draining or uplink.link.closed))
        return {uplink.identity: uplink for uplink in usable}

    def coverage(self) -> Coverage:
        held = {identity: uplink.addresses for identity, uplink in self.held().items()}
        return Coverage(held, self._led_to)

    def age_members(self) -> None:
        coverage = self.coverage()
        self.members.age({address for address in self.attempts if coverage.holder(address)})

    def follow_members(self) -> None:
        """Give each member a dialling greenlet, and take it from those that are forgotten."""
        if self._tasks is None:
            return
        addresses = [member.address for member in self.members.all()]
        for address in self.attempts.keys() - addresses:
            self._led_to.pop(address, None)
            if task := self.attempts.pop(address).task:
                task.kill(block=False)
        for address in addresses:
            if address not in self.attempts:
                attempts = self.attempts[address] = Attempts()
                attempts.task = self._tasks.spawn_for_peer(
                    "link", self._keep_dialling, address, attempts
                )
        self._reconsider()

    def _reconsider(self) -> None:
        for attempts in self.attempts.values():
            attempts.wake.set()

    def _keep_dialling(self, address: HostPort, attempts: Attempts) -> None:
        pauses = Backoff(*REDIAL_SECONDS)
        while True:
            began = monotonic()
            while not self.coverage().wants(address, self.attempts):
                attempts.wake.clear()
                attempts.wake.wait()
            if monotonic() - began > REDIAL_SECONDS[1]:
                pauses.reset()
            began = monotonic()
            pause = max(self._dial(address, attempts), pauses.next())
            gevent.sleep(max(0, began + pause - monotonic()))

    def _dial(self, address: HostPort, attempts: Attempts) -> float:
        """Try once, and return how long the fleet's size asks us to wait before the next try."""
        try:
            uplink = self._connect(address)
        except OSError as error:
            self.results["failed"] += 1
            self._note_failure(address, attempts, describe(error))
            return 0
        attempts.problem, self._led_to[address] = None, uplink.identity
        if uplink.identity in self.held():
            self.results["duplicate"] += 1
            uplink.link.close("this tunnel is already held")
            share = uplink.hello.links / SEARCH_HANDSHAKES_PER_SECOND
            return min(share, MAX_SEARCH_PAUSE_SECONDS) * random.uniform(0.5, 1.5)
        self.results["linked"] += 1
        self.open.add(uplink)
        spawn_job("control", self._attend, uplink)
        return 0

    def _connect(self, address: HostPort) -> Uplink:
        if problem := credential_problem(self._credentials):
            raise NoCredentialsError(f"waiting for a certificate: {problem}")
        is_relay = relay_name(self._credentials.certificate()) is not None
        timeout = CONNECT_BY_NAME_SECONDS if address.ip is None else CONNECT_SECONDS
        with connect_control_plane(
            address, self._credentials, [ALPN], timeout=timeout, handshake_timeout=HANDSHAKE_SECONDS
        ) as tls:
            if tls.alpn != ALPN:
                raise ConnectionError("what answers there is not a tunnel")
            own_end = parse_ip(tls.sock.getsockname()[0])
            host = Host(is_relay, own_end, is_local, self._declares_port)
            return Uplink(address, tls, self._pace, host, self._serve)

    def _note_failure(self, address: HostPort, attempts: Attempts, problem: str) -> None:
        if problem != attempts.problem and self.coverage().holder(address) is None:
            log.warning("cannot link", address=str(address), error=problem)
            self.timeline.add(f"Cannot link to {address}: {problem}")
        attempts.problem = problem

    def _attend(self, uplink: Uplink) -> None:
        cause = "internal error"
        try:
            certificate = self._credentials.certificate()
            uplink.control.send(Hello(common_name(certificate) if certificate else "", Role.AGENT))
            log.info("linked", tunnel=str(uplink))
            self.timeline.add(f"Linked to {uplink}")
            self._follow(uplink)
        except OSError as error:
            cause = uplink.link.cause or describe(error)
        finally:
            uplink.link.close(cause)
            self.open.discard(uplink)
            log.warning("link ended", tunnel=str(uplink), cause=cause)
            self._lose(uplink, f"The link to {uplink} ended: {cause}")

    def _follow(self, uplink: Uplink) -> None:
        while True:
            match uplink.control.receive():
                case MemberList(members):
                    self.members.learn(uplink.via, members)
                case Draining() if not uplink.draining:
                    log.info("tunnel is stopping", tunnel=str(uplink))
                    self._lose(uplink, f"{uplink} is stopping")

    def _lose(self, uplink: Uplink, news: str) -> None:
        self.timeline.add(news)
        if not uplink.draining:
            uplink.draining = True
            for address in self.attempts.keys() & {uplink.via, *uplink.addresses}:
                self.attempts[address].since = time.time()
            self._reconsider()

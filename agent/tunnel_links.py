"""Keeps a link to every tunnel. Each known address has a greenlet that dials it when needed."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from time import monotonic

import gevent
from gevent.event import Event

from agent.connector import Connector, Registration, TokenRefusedError
from agent.coverage import Coverage, TunnelId
from agent.guard import HostFacts
from agent.local_address import is_local
from kubegate.cluster.connect import NoCredentialsError
from kubegate.cluster.identity import Credentials
from kubegate.cluster.members import Members
from kubegate.link.dials import ROUTE_HEADER
from kubegate.link.handshake import WaitingPeer, await_hello
from kubegate.link.keepalive import KeepaliveConfig
from kubegate.link.messages import Draining, Hello, Member, MemberList, Message, NodeExists, Role
from kubegate.link.stream import Stream
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff
from kubegate.runtime.errors import describe
from kubegate.runtime.status import Timeline
from kubegate.runtime.tasks import Greenlet, Tasks, spawn_job
from kubegate.view.streams import REPORT_ROUTE
from kubegate.wire.address import HostPort, parse_ip

# A tunnel that comes back is dialled within a second, however long it was away. The kernel repeats
# a SYN after 1 s and then not before 3 s, so a longer connect would only leave a gap.
REDIAL_SECONDS = (0.1, 1.0)
# A retired control plane is still dialled, in case the lists that left it out were stale.
RETIRED_MEMBER_REDIAL_SECONDS = 10.0
REFUSED_TOKEN_REDIAL_SECONDS = (2.5, 5.0)
HELLO_SECONDS = 10.0
# What a whole fleet may spend on searching behind a balancer for a tunnel that is down.
SEARCH_HANDSHAKES_PER_SECOND = 100
MAX_SEARCH_PAUSE_SECONDS = 20.0
# A new replica cannot write its Lease while a webhook on Leases waits for an agent there. So a
# shared address is dialled now and then although no replica is known to be missing.
RECHECK_HANDSHAKES_PER_SECOND = 5
MIN_RECHECK_SECONDS = 10.0


class LinkState(StrEnum):
    """The state of a link to a tunnel. The values are shown on the status page."""

    LINKED = "linked"
    OUTDATED = "outdated"  # Made under an earlier registration. It serves until it is replaced.
    REPLACED = "replaced"  # We have told the tunnel to stop using it, and close it once it is idle.
    DRAINING = "draining"  # The tunnel is stopping, or the link has ended.


_CURRENT = (LinkState.LINKED, LinkState.DRAINING)


@dataclass(eq=False)
class TunnelLink:
    """One link to one tunnel. Only `TunnelLinks` changes its state."""

    via: HostPort
    """The address that was dialled, which may be a balancer's."""
    peer: WaitingPeer
    registration: Registration
    state: LinkState = LinkState.LINKED
    since: float = field(default_factory=time.time)
    replicas: tuple[Member, ...] = ()
    """The tunnels that it lists behind `via`, which are neither dialled nor remembered."""
    node_exists: bool = True
    """What the tunnel last said of this agent's Node."""
    has_listed: bool = False
    """Whether the tunnel's list of members has arrived."""

    def __str__(self) -> str:
        address = self.peer.hello.address or self.via
        return str(address) if address == self.via else f"{address} through {self.via}"

    @property
    def tunnel(self) -> TunnelId:
        return TunnelId(self.peer.hello.name, self.peer.hello.address)

    @property
    def addresses(self) -> frozenset[HostPort]:
        """The addresses that the tunnel calls its own."""
        return frozenset(filter(None, (self.peer.hello.address, *self.peer.hello.addresses)))


@dataclass
class DialState:
    """How the dialling of one address stands."""

    wake: Event = field(default_factory=Event)
    """Set when it may have become worth dialling."""
    since: float = field(default_factory=time.time)
    """When the address was learned, or last lost its link."""
    problem: str | None = None
    task: "Greenlet | None" = None
    fleet: int = 0
    """How many links the tunnel had that last answered there."""


class TunnelLinks:
    """The agent's links. Call `follow_members` when `members` changes, and `maintain` regularly.

    `serve` answers each stream that a tunnel opens. Without a `connector`, tunnels are dialled
    directly, with the certificate of `credentials`.
    """

    def __init__(
        self,
        credentials: Credentials,
        members: Members,
        keepalive: KeepaliveConfig,
        *,
        serve: Callable[[Stream, HostFacts], None],
        declares_port: Callable[[int], bool],
        connector: Connector | None = None,
    ) -> None:
        self.members = members
        self.dial_states: dict[HostPort, DialState] = {}
        self.open: set[TunnelLink] = set()
        self.results = {"linked": 0, "duplicate": 0, "failed": 0}
        self.timeline = Timeline()
        self.on_linked: Callable[[], object] = lambda: None
        self.serve_report: Callable[[Stream, TunnelLink], None] | None = None
        """Answers the streams of the report route, in place of `serve`."""
        self._connector, self._keepalive = connector or Connector(credentials), keepalive
        self._serve, self._declares_port = serve, declares_port
        self._last_reached: dict[HostPort, TunnelId] = {}
        self._tasks: Tasks | None = None

    def start(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self.follow_members()

    def drain(self, within: float = 0.0) -> None:
        """Stop dialling, and tell every tunnel to open no more streams, and when the rest end."""
        self._tasks = None
        for dial in self.dial_states.values():
            if dial.task is not None:
                dial.task.kill(block=False)
        for link in self.open:
            link.peer.control.send(Draining(within=within))

    def linked(self) -> dict[TunnelId, TunnelLink]:
        """The tunnels that need no new link, each with the link that it has."""
        current = (link for link in self.open if link.state is LinkState.LINKED)
        return {link.tunnel: link for link in current if not link.peer.link.closed}

    def coverage(self) -> Coverage:
        linked = {tunnel: link.addresses for tunnel, link in self.linked().items()}
        return Coverage(linked, self._last_reached)

    def control_plane_of(self, link: TunnelLink) -> str:
        """The name of the tunnel's Node, or else of its machine."""
        named = (m.name for m in self.members.all() if m.name and m.address in link.addresses)
        return next(named, link.peer.hello.name)

    def maintain(self) -> None:
        self.age_members()
        if not self._connector.problem():
            self._replace_outdated(self._connector.registration())

    def missing_replicas(self) -> dict[Member, HostPort]:
        """The replicas that linked tunnels list and we lack, each with the address to reach it."""
        links = self.linked().values()
        held = {address for link in links for address in link.addresses}
        return {m: link.via for link in links for m in link.replicas if m.address not in held}

    def holds_every_replica(self) -> bool:
        listed = any(link.has_listed for link in self.linked().values())
        return listed and not self.missing_replicas()

    def age_members(self) -> None:
        """Tell `members` which of them answer, from which it finds the retired ones."""
        coverage = self.coverage()
        self.members.age({address for address in self.dial_states if coverage.tunnel_at(address)})

    def follow_members(self) -> None:
        """Start a dialling greenlet for each new member, and stop those of forgotten ones."""
        if self._tasks is None:
            return
        addresses = [member.address for member in self.members.all()]
        for address in self.dial_states.keys() - addresses:
            self._last_reached.pop(address, None)
            if task := self.dial_states.pop(address).task:
                task.kill(block=False)
        for address in addresses:
            if address not in self.dial_states:
                dial = self.dial_states[address] = DialState()
                dial.task = self._tasks.spawn_for_peer("link", self._keep_dialling, address, dial)
        self._wake_diallers()

    # Dialling

    def _wake_diallers(self) -> None:
        for dial in self.dial_states.values():
            dial.wake.set()

    def _should_dial(self, address: HostPort) -> bool:
        wanted = (member for member in self.dial_states if not self.members.is_retired(member))
        is_own = any(address in link.addresses for link in self.linked().values())
        searched = not is_own and address in self.missing_replicas().values()
        return searched or self.coverage().should_dial(address, wanted)

    def _recheck_after(self, address: HostPort, dial: DialState) -> float | None:
        if not any(link.replicas and link.via == address for link in self.open):
            return None
        pause = max(MIN_RECHECK_SECONDS, dial.fleet / RECHECK_HANDSHAKES_PER_SECOND)
        return pause * random.uniform(0.5, 1.5)

    def _keep_dialling(self, address: HostPort, dial: DialState) -> None:
        pauses = Backoff(*REDIAL_SECONDS)
        while True:
            began = monotonic()
            while not self._should_dial(address):
                dial.wake.clear()
                if not dial.wake.wait(self._recheck_after(address, dial)):
                    break
            if monotonic() - began > REDIAL_SECONDS[1]:
                pauses.reset()
                if address in self.missing_replicas().values():  # The whole fleet has just heard.
                    gevent.sleep(_search_pause(dial.fleet) * random.random())
            began = monotonic()
            pause = max(self._dial(address, dial), pauses.next())
            if self.members.is_retired(address):
                dial.wake.clear()
                dial.wake.wait(RETIRED_MEMBER_REDIAL_SECONDS)
            gevent.sleep(max(0, began + pause - monotonic()))

    def _dial(self, address: HostPort, dial: DialState) -> float:
        """Try once, and return the least pause before the next try that the fleet's size allows."""
        try:
            link, host = self._connect(address)
        except OSError as error:
            proxy = self._connector.proxy
            way = f"through the proxy {proxy}: " if proxy else ""
            self._note_failure(address, dial, f"{way}{describe(error)}")
            refused = isinstance(error, TokenRefusedError)
            return random.uniform(*REFUSED_TOKEN_REDIAL_SECONDS) if refused else 0
        dial.problem, self._last_reached[address] = None, link.tunnel
        dial.fleet = link.peer.hello.links
        if link.tunnel in self.linked():
            self.results["duplicate"] += 1
            link.peer.link.close("this tunnel is already held")
            return _search_pause(dial.fleet) * random.uniform(0.5, 1.5)
        self.results["linked"] += 1
        self.open.add(link)
        link.peer.admit(
            Hello(link.registration.name, Role.AGENT), partial(self._on_stream, link, host)
        )
        self.on_linked()
        spawn_job("control", self._run, link)
        return 0

    def _connect(self, address: HostPort) -> tuple[TunnelLink, HostFacts]:
        """Dial, and wait for the tunnel's hello. Raises OSError."""
        connector = self._connector
        if problem := connector.problem():
            raise NoCredentialsError(f"{connector.waiting}: {problem}")
        registration, is_relay_agent = connector.registration(), connector.relay() is not None
        with connector.connect(address) as tls:
            own_end = parse_ip(tls.sock.getsockname()[0])
            peer = await_hello(
                tls.into_end(), expect=Role.TUNNEL, keepalive=self._keepalive, timeout=HELLO_SECONDS
            )
        host = HostFacts(is_relay_agent, own_end, is_local, self._declares_port)
        return TunnelLink(address, peer, registration), host

    def _note_failure(self, address: HostPort, dial: DialState, problem: str) -> None:
        if self.members.is_retired(address):
            dial.problem = None  # So that it is reported afresh if the member is listed again.
            return
        self.results["failed"] += 1
        if problem != dial.problem and self.coverage().tunnel_at(address) is None:
            log.warning("cannot link", address=str(address), error=problem)
            name = next((m.name for m in self.members.all() if m.address == address), "")
            self.timeline.add(f"Cannot link to {address}{f' ({name})' * bool(name)}: {problem}")
        dial.problem = problem

    # The life of a link

    def _run(self, link: TunnelLink) -> None:
        log.info("linked", tunnel=str(link))
        self.timeline.add(f"Linked to {self._title(link)}")
        try:
            link.peer.receive_until_closed(partial(self._on_message, link))
        finally:
            self.open.discard(link)
            cause, was_replaced = link.peer.link.cause, link.state is LinkState.REPLACED
            self._set_state(link, LinkState.DRAINING, f"ended: {cause}")
            report = log.info if was_replaced or self._is_retired(link) else log.warning
            report("link ended", tunnel=str(link), cause=cause)

    def _on_stream(self, link: TunnelLink, host: HostFacts, stream: Stream) -> None:
        if self.serve_report and stream.headers.get(ROUTE_HEADER) == REPORT_ROUTE:
            self.serve_report(stream, link)
        else:
            self._serve(stream, host)

    def _on_message(self, link: TunnelLink, message: Message) -> None:
        match message:
            # An outdated link may lead to a cluster that this host has left.
            case MemberList(members, indirect) if link.state in _CURRENT:
                link.replicas, link.has_listed = members if indirect else (), True
                # The shared address is then the one member. Having a name, it retires the others.
                self.members.learn(
                    link.via, [Member(link.via, "replicas")] if indirect else members
                )
                self._wake_diallers()
            case Draining() if link.state is not LinkState.DRAINING:
                log.info("tunnel is stopping", tunnel=str(link))
                self._set_state(link, LinkState.DRAINING, "is draining: the tunnel is stopping")
            case NodeExists(exists) if exists != link.node_exists:
                link.node_exists = exists
                self.timeline.add(f"{self._title(link)} {'has' if exists else 'lacks'} this Node")

    def _replace_outdated(self, registration: Registration) -> None:
        """Take each link of an earlier registration one step on. No open stream is cut."""
        linked = self.linked()
        for link in list(self.open):
            if link.state is LinkState.LINKED and registration.replaces(link.registration):
                log.info("linking again under a new name or CA", tunnel=str(link))
                self._set_state(link, LinkState.OUTDATED, "is outdated")
            elif link.state is LinkState.OUTDATED:
                if link.tunnel in linked or self._is_retired(link):
                    link.peer.control.send(Draining())
                    self._set_state(link, LinkState.REPLACED, "is replaced")
            elif link.state is LinkState.REPLACED and not link.peer.link.stream_count:
                link.peer.link.close("the agent has new credentials")

    def _set_state(self, link: TunnelLink, state: LinkState, news: str) -> None:
        self.timeline.add(f"The link to {self._title(link)} {news}")
        earlier, link.state = link.state, state
        if earlier is LinkState.LINKED:
            for address in self.dial_states.keys() & {link.via, *link.addresses}:
                self.dial_states[address].since = time.time()
            self.age_members()
            self._wake_diallers()

    def _title(self, link: TunnelLink) -> str:
        return f"{link} ({self.control_plane_of(link)})"

    def _is_retired(self, link: TunnelLink) -> bool:
        return self.members.is_retired(link.peer.hello.address or link.via)


def _search_pause(fleet: int) -> float:
    return min(fleet / SEARCH_HANDSHAKES_PER_SECOND, MAX_SEARCH_PAUSE_SECONDS)

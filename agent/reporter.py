"""The agent's part in the cluster view: it speaks for the daemons of its host, and for no other."""

import hashlib
import json
from pathlib import Path
from time import monotonic

from gevent.event import Event

from agent.tunnel_links import LinkState, TunnelLink, TunnelLinks
from kubegate.link.messages import Report
from kubegate.link.stream import Stream
from kubegate.view import streams
from kubegate.view.host import HostDaemons, NotAnsweringError, Question
from kubegate.view.model import PartName, State
from kubegate.view.reports import REPORT_SECONDS, Observations, Sighting, report_to_json

# A tunnel counts as scraped for this long. It is more than the usual intervals, 30 and 60 s.
SCRAPED_SECONDS = 75.0

_PARTS = {f"{part}:1": part for part in PartName}


class Reporter:
    """Sends each tunnel the host's report when it changes, and answers for status and metrics."""

    def __init__(self, state_dir: Path, links: TunnelLinks) -> None:
        self.host = HostDaemons(state_dir, PartName.AGENT, lambda: observe(links))
        self._links, self._linked = links, Event()
        self._scraped_at: dict[TunnelLink, float] = {}
        links.on_linked, links.serve_report = self._linked.set, self.serve

    def run(self) -> None:
        sent: dict[TunnelLink, Report] = {}
        while True:
            self._linked.wait(REPORT_SECONDS)
            self._linked.clear()
            if self._links.open:
                report = Report(report_to_json(self.host.report()))
                for link in list(self._links.open):
                    if sent.get(link) != report:
                        link.peer.control.send(report)
                sent = dict.fromkeys(self._links.open, report)

    def serve(self, stream: Stream, link: TunnelLink) -> None:
        """Answer a stream of the report route."""
        if part := _PARTS.get(stream.authority):
            try:
                streams.answer(stream, self.host.ask(part, Question.STATUS))
            except NotAnsweringError as error:
                stream.refuse(502, str(error))
        elif stream.authority not in (streams.METRICS, streams.SHARED_METRICS):
            stream.refuse(404, "the agent has no such document")
        elif stream.authority == streams.METRICS or self._choose_for_metrics(link) is link:
            streams.answer(stream, json.dumps(self.host.metrics()).encode())
        else:
            streams.answer(stream, streams.SCRAPED_ELSEWHERE)

    def _choose_for_metrics(self, asking: TunnelLink) -> TunnelLink:
        """The one tunnel, of those that Prometheus scrapes, that gets this host's metrics.

        Rendezvous hashing spreads the nodes evenly, and moves only those of a tunnel that stops.
        """
        now = monotonic()
        self._scraped_at = {
            link: at
            for link, at in self._scraped_at.items()
            if link.state is LinkState.LINKED and now - at < SCRAPED_SECONDS
        } | {asking: now}
        return max(self._scraped_at, key=_weight)


def _weight(link: TunnelLink) -> bytes:
    return hashlib.sha256(f"{link.registration.name} {link.tunnel}".encode()).digest()


def observe(links: TunnelLinks) -> Observations:
    """How the agent finds the tunnel at each member's address."""
    linked, coverage, found = links.linked(), links.coverage(), []
    for address, dial in links.dial_states.items():
        if (tunnel := coverage.tunnel_at(address)) is not None:
            release = linked[tunnel].peer.hello.release
            found.append(Sighting(str(address), State.READY, release=release))
        elif not links.members.is_retired(address):
            state = State.DOWN if dial.problem else State.UNKNOWN
            found.append(Sighting(str(address), state, dial.problem or ""))
    return Observations(sightings=tuple(sorted(found, key=lambda sighting: sighting.peer)))

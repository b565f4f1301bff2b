"""One scrape: asks every agent for its host's metrics, and labels each sample with its node.

Each agent answers only one of the tunnels that are scraped, so every node is scraped once. A
node's text is checked line by line, since one bad line would make Prometheus drop the whole scrape.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic

import gevent
from gevent.pool import Pool

from gateway.tunnel.agent_registry import AgentLink
from gateway.tunnel.view_reports import Reports
from kubegate.cluster import objects
from kubegate.runtime.tasks import spawn_job
from kubegate.view import streams
from kubegate.view.host import load_json
from kubegate.view.model import PartName
from kubegate.view.reports import CONTROL_PLANE_PARTS, RELEASES_WITHOUT_REPORTS
from kubegate.wire.sockets import deadline

MAX_METRICS_BYTES = 128 << 10  # From one host. A worker's are about 8 KiB.
MAX_SCRAPE_BYTES = 256 << 20  # Five times what 5,000 simulated workers give.
MAX_SAMPLES = 1000  # From one daemon. A proxy with 64 control planes has about 900.
MAX_SERIES_LENGTH = 300
MAX_ASKED_AT_ONCE = 128  # Their answers may all be read in one turn of the loop.
ASKED_PER_TURN = 16  # Carried connections get a turn of the loop between batches.
NODE_SECONDS = 6.0  # Longer than an agent waits for a daemon beside it.

_LABEL = r'([a-z][a-z0-9_]*)="((?:[ !#-\[\]-~]|\\[\\"n])*)"'
_SERIES = re.compile(rf"(kubegate_[a-z0-9_]+)(?:\{{((?:{_LABEL},)*{_LABEL})\}})?")
_VALUE = re.compile(r"-?[0-9]{1,20}(?:\.[0-9]{1,20})?(?:e[+-][0-9]{1,2})?|NaN|[+-]Inf")
_OUR_NAMES = ("kubegate_up", "kubegate_scrape_")
# Two series that differ only in a label which an alert sets would fail its rule for all nodes.
_ALERT_LABELS = {"alertname", "alertstate", "severity"}
_OUR_LABELS = frozenset({"node", "instance", "job", "kubegate_control_plane", *_ALERT_LABELS})
_FOREIGN_NAMES = {
    part: tuple(f"kubegate_{other}_" for other in PartName if other is not part)
    for part in PartName
}
_RESULTS = ("collected", "elsewhere", "older_release", "failed")


class Exposition:
    """Samples in Prometheus's text format, grouped by name."""

    def __init__(self) -> None:
        self._families: defaultdict[str, bytearray] = defaultdict(bytearray)
        self.size = 0

    def __iter__(self) -> Iterator[bytearray]:
        return iter(self._families.values())

    def add(self, name: str, labels: str, value: object) -> None:
        line = f"{name}{{{labels}}} {value}\n".encode()
        self._families[name] += line
        self.size += len(line)

    def add_host(self, node: str, metrics: object, *, control_plane: bool) -> None:
        """Add what `HostDaemons.metrics` gave on this node, without any line that is not sound.

        No daemon may give another's metrics, since the alerts on a gate or tunnel go by name.
        """
        listed = metrics if isinstance(metrics, dict) else {}
        for part in PartName:
            if part in listed and (control_plane or part not in CONTROL_PLANE_PARTS):
                own = f'{node_label(node)},daemon="{part}"'
                self.add("kubegate_up", own, int(listed[part] is not None))
                for (name, labels), value in _samples(objects.text(listed, part)).items():
                    if not name.startswith(_FOREIGN_NAMES[part]):
                        self.add(name, own + labels, value)


def node_label(node: str) -> str:
    """The label for a name that a certificate gave, in which anything may stand."""
    plain = re.sub(r"[^A-Za-z0-9.:_-]", "_", node)
    return f'node="{plain}"'


def _samples(text: str) -> dict[tuple[str, str], str]:
    found = {}
    for line in text.split("\n", MAX_SAMPLES)[:MAX_SAMPLES]:
        written, _, value = line.rpartition(" ")
        fits = len(written) <= MAX_SERIES_LENGTH and _VALUE.fullmatch(value)
        if fits and (series := _parse_series(written)):
            found[series] = value
    return found


@lru_cache(maxsize=4096)  # All nodes have the same few hundred.
def _parse_series(text: str) -> tuple[str, str] | None:
    """A series' name, and its labels but `daemon`, each after a comma. None if it is not sound."""
    match = _SERIES.fullmatch(text)
    if match is None or match[1].startswith(_OUR_NAMES):
        return None
    pairs = re.findall(_LABEL, match[2] or "")
    names = {name for name, _ in pairs}
    if len(names) < len(pairs) or names & _OUR_LABELS:
        return None
    return match[1], "".join(f',{name}="{v}"' for name, v in sorted(pairs) if name != "daemon")


def scrape(
    reports: Reports, nodes: Collection[str], seconds: float, room: int, *, whole: bool
) -> Exposition:
    """Collect this tunnel's share of the nodes, or with `whole` all, within `seconds`.

    Once it has `room` bytes, further workers count as failed. Control planes always fit.
    """
    exposition, results = Exposition(), Counter[str]()
    links, control_planes, own = reports.links(), reports.control_planes(), reports.own_name()
    # The certificate of a deleted Node stays valid, but must add nothing.
    asked = {name: link for name, link in links.items() if name in nodes or link.is_relay_agent}

    def collect(name: str, link: AgentLink) -> None:
        result, metrics = _ask(link, streams.METRICS if whole else streams.SHARED_METRICS)
        if exposition.size < room or name in control_planes or metrics is None:
            results[result] += 1
            exposition.add_host(name, metrics, control_plane=name in control_planes)

    give_up_at = monotonic() + seconds
    no_agent_gives_ours = own not in asked or asked[own].release in RELEASES_WITHOUT_REPORTS
    # A single target lands on another replica each time, so it leaves out those that are no Nodes.
    if no_agent_gives_ours and (own in nodes or not whole):
        exposition.add_host(own, reports.host.metrics(), control_plane=True)
    planes_first = sorted(asked.items(), key=lambda each: each[0] not in control_planes)
    _run_all((partial(collect, *each) for each in planes_first), give_up_at - monotonic())
    results["failed"] += len(asked) - results.total()
    for result in _RESULTS:
        exposition.add("kubegate_scrape_nodes", f'result="{result}"', results[result])
    if not any(link.is_relay_agent for link in links.values()):
        for name in [name for name in nodes if name not in links]:
            exposition.add("kubegate_scrape_agent_missing", node_label(name), 1)
    return exposition


def _ask(agent: AgentLink, authority: str) -> tuple[str, object]:
    if agent.release in RELEASES_WITHOUT_REPORTS:
        return "older_release", None
    try:
        text = streams.fetch(agent.link, authority, MAX_METRICS_BYTES, NODE_SECONDS)
    except OSError:
        return "failed", None
    return "elsewhere" if text == streams.SCRAPED_ELSEWHERE else "collected", load_json(text)


def _run_all(jobs: Iterable[Callable[[], None]], seconds: float) -> None:
    pool = Pool(MAX_ASKED_AT_ONCE)
    try:
        with suppress(TimeoutError), deadline(max(seconds, 0.1)):
            for count, job in enumerate(jobs, 1):
                pool.wait_available()
                pool.add(spawn_job("scrape", job))
                if not count % ASKED_PER_TURN:
                    gevent.sleep(0.001)
            pool.join()
    finally:
        pool.kill()

"""Reads the cluster view through the API server, from as many tunnels as it takes.

A request through the balancer lands on any API server, and so on any tunnel. Each tunnel has the
reports of all nodes, so one answer is most of the view. The reader asks several times at once, and
then the control planes one by one, in case it met a dead tunnel or one that lacks a link.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import gevent
from gevent.queue import Empty, Queue

from kubegate.cluster import objects
from kubegate.cluster.identity import Credentials
from kubegate.cluster.members import ENDPOINTS_PATH, members_of_endpoints
from kubegate.cluster.objects import Object
from kubegate.cluster.topology_sync import CONTROL_PLANE_LABELS, NODES_PATH
from kubegate.runtime.errors import SettingError
from kubegate.view import routes
from kubegate.view.merge import merge, unanswered
from kubegate.view.model import ClusterView, Diagnosis, Hop, PartName, State
from kubegate.view.paths import CHECK_BALANCER
from kubegate.view.reports import BALANCER
from kubegate.view.routes import ViewError
from kubegate.view.snapshot import VIEW_PORT, Snapshot, parse_snapshot
from kubegate.wire.address import HostPort

__all__ = ["ClusterReader", "ViewError"]

REQUESTS_AT_ONCE = 3  # As many as most clusters have control planes.
ROUNDS = 3
LATE_ANSWER_SECONDS = 2.0  # How long the other answers are waited for, once one has come.
LIST_AGAIN_SECONDS = 60.0
MAX_NAMED_NODES = 3  # Of a cluster whose control planes are no Nodes.
MAX_CAUSES = 3

_GRANT = "have an administrator apply `kubegate status --print-rbac`, and bind you to kubegate:view"
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
# The API server's answers for a Node that the right lacks, that is gone, or that has no address.
_ABOUT_THE_NAME = (400, 403, 404, 500)
Route = HostPort | None  # None is the kubeconfig's server.
Failures = dict[Route, list[ViewError]]
T = TypeVar("T")


class ClusterReader:
    """A client of the view. Keep one, since it remembers the control planes for when a way fails.

    `servers` are control planes to try beside the kubeconfig's server. `nodes` are the Nodes whose
    names the caller's right holds; by default the control planes. `renew` gives fresh credentials.
    """

    def __init__(
        self,
        credentials: Credentials,
        servers: Sequence[HostPort] = (),
        timeout: float = 10.0,
        *,
        nodes: Sequence[str] = (),
        renew: Callable[[], Credentials] | None = None,
    ) -> None:
        self._credentials, self._renew, self._timeout = credentials, renew, timeout
        self._given_servers, self._given_nodes = tuple(servers), tuple(nodes)
        self._servers: tuple[HostPort, ...] = ()
        self._nodes = list(nodes)
        self._listed_at = float("-inf")
        self._failures: Failures = {}

    def view(self) -> ClusterView:
        """The cluster as it is now. What goes wrong is in the result, and is not raised."""
        view = self._view()
        rejected = (e.status in (0, HTTPStatus.UNAUTHORIZED) for e in self._failures.get(None, ()))
        if not view.nodes and self._renew and any(rejected):
            with suppress(SettingError):  # The next view has them, as after a token has run out.
                self._credentials = self._renew()
        return view

    def daemon_status(self, node: str, part: PartName) -> dict[str, Any]:
        """One daemon's /status, as its node sent it. Raises ViewError."""
        failures: Failures = {}
        self._learn_cluster(failures)
        request = self._from_tunnel(f"/nodes/{quote(node, safe='')}/{part}/status")
        if self._nodes and (document := self._first_answer(request, failures)) is not None:
            return document
        raise _most_telling(failures)

    def node_names(self) -> list[str]:
        """The Nodes by whose names the view is asked for. Raises ViewError."""
        failures: Failures = {}
        self._learn_cluster(failures)
        if not self._nodes:
            raise _most_telling(failures)
        return sorted(self._nodes)

    def _view(self) -> ClusterView:
        self._failures = failures = Failures()
        self._learn_cluster(failures)
        snapshots: dict[str, Snapshot] = {}
        view = None
        for asked in self._rounds(failures) if self._nodes else ():
            known = len(snapshots)
            for document in self._ask(asked, self._from_tunnel("/cluster"), failures):
                try:
                    snapshot = parse_snapshot(document)
                    snapshots.setdefault(snapshot.control_plane, snapshot)
                except ValueError as error:
                    failures.setdefault(None, []).append(ViewError(str(error), HTTPStatus.OK))
            if len(snapshots) > known:
                view = merge(list(snapshots.values()), time.time(), self._unreachable(snapshots))
            if view and (_is_complete(view) or known == len(snapshots)):
                break
        return view or self._explain()

    def _rounds(self, failures: Failures) -> Iterator[list[Route]]:
        """The routes of each round. Those that nothing answers on, or that deny us, are dropped."""
        for number in range(ROUNDS):
            failed = {
                route
                for route, errors in failures.items()
                if any(error.unreachable or error.status in _DENIED for error in errors)
            }
            usual: list[Route] = [] if None in failed else [None] * REQUESTS_AT_ONCE
            servers = dict.fromkeys((*self._given_servers, *self._servers))
            direct = [s for s in servers if s not in failed] if number or not usual else []
            if usual or direct:
                yield [*usual, *direct]

    def _first_answer(self, request: Callable[[Route], T], failures: Failures) -> T | None:
        """Ask on one route of each kind at a time, until one answers."""
        for asked in self._rounds(failures):
            with closing(self._ask(list(dict.fromkeys(asked)), request, failures)) as answers:
                for answer in answers:
                    return answer
        return None

    def _ask(
        self, asked: Sequence[Route], request: Callable[[Route], T], failures: Failures
    ) -> Generator[T, None, None]:
        """Make the request on each route at once, and give the answers as they come."""
        results: Queue[tuple[Route, T | ViewError]] = Queue()

        def attempt(route: Route) -> None:
            try:
                results.put((route, request(route)))
            except ViewError as error:
                results.put((route, error))

        jobs = [gevent.spawn(attempt, route) for route in asked]
        give_up_at = time.monotonic() + 2 * self._timeout
        try:
            for _ in jobs:
                route, result = results.get(timeout=max(give_up_at - time.monotonic(), 0.01))
                if isinstance(result, ViewError):
                    failures.setdefault(route, []).append(result)
                else:
                    yield result
                    give_up_at = min(give_up_at, time.monotonic() + LATE_ANSWER_SECONDS)
        except Empty:
            pass
        finally:
            gevent.killall(jobs)

    def _get(self, route: Route, path: str) -> Object:
        return routes.get(self._credentials, route, path, self._timeout)

    def _from_tunnel(self, path: str) -> Callable[[Route], Object]:
        """A request that tries each Node's name in turn, since the right may hold only some."""

        def request(route: Route) -> Object:
            *others, last = self._nodes
            for node in others:
                try:
                    return self._get(route, _view_path(node, path))
                except ViewError as error:
                    if error.status not in _ABOUT_THE_NAME:
                        raise
            return self._get(route, _view_path(last, path))

        return request

    def _learn_cluster(self, failures: Failures) -> None:
        """List the Nodes' names and the API servers. If that fails, the last lists hold."""
        is_due = time.monotonic() - self._listed_at >= LIST_AGAIN_SECONDS
        if is_due and (found := self._first_answer(self._lists, failures)):
            self._nodes, self._servers = found[0], found[1] or self._servers
            self._listed_at = time.monotonic()

    def _lists(self, route: Route) -> tuple[list[str], tuple[HostPort, ...]]:
        # Version 0 is served from the API server's cache, which spares etcd 5,000 Nodes.
        labelled = {"labelSelector": CONTROL_PLANE_LABELS[0], "resourceVersion": "0"}
        nodes = list(self._given_nodes)
        for query in (labelled, {"limit": str(MAX_NAMED_NODES)}):
            if not nodes:
                listed = objects.items(
                    self._get(route, f"{NODES_PATH}?{urlencode(query)}"), "items"
                )
                nodes = [objects.text(node, "metadata", "name") for node in listed]
        if not nodes:
            raise ViewError("the cluster has no Node yet, and the view needs one's name", 404)
        servers: tuple[HostPort, ...] = ()
        with suppress(ViewError):  # They are only a second way in.
            servers = tuple(
                m.address for m in members_of_endpoints(self._get(route, ENDPOINTS_PATH))
            )
        return nodes, servers

    def _unreachable(self, snapshots: dict[str, Snapshot]) -> str | None:
        """Why the kubeconfig's server took no connection, unless it is a control plane itself."""
        config = self._credentials.kubeconfig()
        hosts = {h for s in snapshots.values() for each in s.control_planes.values() for h in each}
        if config is None or config.address.host in hosts:
            return None
        errors = self._failures.get(None, ())
        return next((f"this client {error}" for error in errors if error.unreachable), None)

    def _explain(self) -> ClusterView:
        causes = dict(map(_explained, _by_weight(self._failures)))
        problems = list(causes)[:MAX_CAUSES]
        return unanswered(problems, time.time(), causes[problems[0]])


def _view_path(node: str, path: str) -> str:
    return f"{NODES_PATH}/{quote(node, safe='')}:{VIEW_PORT}/proxy{path}"


def _by_weight(failures: Failures) -> list[ViewError]:
    """The errors, with a tunnel's own answer first and mere silence last."""
    errors = [error for listed in failures.values() for error in listed]
    errors.sort(key=lambda error: (error.status != HTTPStatus.BAD_GATEWAY, not error.status))
    return errors or [ViewError("no API server answered in time")]


def _most_telling(failures: Failures) -> ViewError:
    return _by_weight(failures)[0]


def _is_complete(view: ClusterView) -> bool:
    """Whether no further tunnel could add to it: all hosts report, or all tunnels that can have."""
    parts = {node.name: node.parts for node in view.nodes if node.control_plane}
    silent = [parts[plane.name] for plane in view.control_planes if not plane.answered]
    tunnels = [each.get(PartName.TUNNEL) for each in silent]
    if all(tunnel and tunnel.state in (State.DOWN, State.OLD) for tunnel in tunnels):
        return True
    return not view.unseen and all(PartName.AGENT in each for each in silent)


def _explained(error: ViewError) -> tuple[Diagnosis, Hop | None]:
    """What a failed request means, and which hop it shows to be the cause."""
    text = f"the cluster cannot be seen: {error}"
    if error.status == HTTPStatus.FORBIDDEN:
        return Diagnosis(text, _GRANT), None
    if error.status == HTTPStatus.UNAUTHORIZED:
        return Diagnosis(text, "renew the kubeconfig's credential"), None
    if error.unreachable:
        cure = f"{CHECK_BALANCER}; --server names a control plane to ask directly"
        return Diagnosis(text, cure), Hop(BALANCER, State.DOWN, str(error), cure)
    if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
        return Diagnosis(text, "`kubegate doctor` with this kubeconfig names the broken hop"), None
    if "kubegate: " in str(error):  # A tunnel took port 0 for a dial, and refused that.
        text = "the cluster cannot be seen: the tunnels that answer are of an older release"
        cure = "upgrade a control plane's tunnel; until then use `kubegate status` on each host"
        return Diagnosis(text, cure), Hop("tunnel", State.OLD, "they run, and have no view", cure)
    cure = "the view needs a tunnel on at least one control plane; run `kubegate doctor` there"
    return Diagnosis(text, cure), Hop("tunnel", State.DOWN, str(error), cure)

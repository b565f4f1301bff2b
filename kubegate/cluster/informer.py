"""List and watch: a local copy of one kind of object, cut down to the fields that we use."""

from collections.abc import Callable, Mapping
from contextlib import closing
from http import HTTPStatus
from typing import Generic, TypeVar

import gevent

from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.objects import Object
from kubegate.runtime import log
from kubegate.runtime.backoff import Backoff

# The API server is on this host, and a revocation must arrive soon after it comes back.
RETRY_SECONDS = (0.1, 1.0)
# A CNI's resources appear when it is installed, usually just after the cluster comes up.
ABSENT_RETRY_SECONDS = 10.0
# Objects handled between two turns of the event loop: a few milliseconds of work.
_BATCH = 50
_WATCH_RESUMABLE = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS)
_TRANSIENT = (0, HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)

Item = TypeVar("Item")


def key_of(obj: Object) -> str:
    """An object's key in `Informer.items`: NAMESPACE/NAME, or its name alone."""
    namespace, name = (objects.text(obj, "metadata", part) for part in ("namespace", "name"))
    return f"{namespace}/{name}" if namespace else name


class Informer(Generic[Item]):
    """A list-and-watch cache that keeps `items` equal to `project(object)` for each at `path`.

    `on_change(key, old, new)` runs only when a projection differs; None stands for no object.
    When the API server cannot be reached the last copy stays, and `problem` says why.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        project: Callable[[Object], Item | None],
        on_change: Callable[[str, Item | None, Item | None], None] = lambda key, old, new: None,
        query: Mapping[str, str] | None = None,
        on_synced: Callable[[], None] = lambda: None,
    ) -> None:
        self.path = path
        self.items: dict[str, Item] = {}
        self.synced = False  # a full list has been read at least once
        self.absent = False  # this cluster does not serve the resource
        self.problem: str | None = None
        self.refused = False  # the last try failed, and not for an outage or overload
        self.forbidden = False  # and our credential was accepted
        self._api = api
        self._project = project
        self._on_change = on_change
        self._on_synced = on_synced
        self._query = query
        self._version = ""
        self._backoff = Backoff(*RETRY_SECONDS)

    def run(self) -> None:
        """List and watch for ever."""
        while True:
            self.follow()
            if self.absent:
                gevent.sleep(ABSENT_RETRY_SECONDS)

    def follow(self) -> None:
        """List if need be, then watch until the server ends the watch or something fails."""
        pause = 0.0
        try:
            if not self._version:
                self._list()
            self._watch()
            self._backoff.reset()
        except ApiError as error:
            self._failed(error)
            pause = error.retry_after
        gevent.sleep(pause + self._backoff.next())

    def replace(self, items: Mapping[str, Item]) -> None:
        """Make the copy equal to `items`, and list afresh before the next watch."""
        self._version = ""
        # Removals come last, so that a thing that moved between two objects is never missing.
        for count, key in enumerate([*items, *(self.items.keys() - items.keys())], 1):
            self._set(key, items.get(key))
            if count % _BATCH == 0:
                _yield_to_loop()

    def _list(self) -> None:
        listed: dict[str, Item] = {}
        version = ""
        for page in self._api.pages(self.path, self._query):
            version = objects.text(page, "metadata", "resourceVersion")
            for obj in objects.items(page, "items"):
                if isinstance(obj, dict) and (item := self._item_of(obj)) is not None:
                    listed[key_of(obj)] = item
            _yield_to_loop()
        self.absent = False
        self._complete(listed)
        self._version = version

    def _complete(self, listed: Mapping[str, Item]) -> None:
        self.replace(listed)
        self.synced = True
        self._on_synced()

    def _watch(self) -> None:
        with closing(self._api.watch(self.path, self._version, self._query)) as events:
            for count, event in enumerate(events, 1):
                self._report(None)
                self._apply(event.kind, event.object)
                if count % _BATCH == 0:
                    _yield_to_loop()

    def _apply(self, kind: str, obj: Object) -> None:
        if kind in ("ADDED", "MODIFIED"):
            self._set(key_of(obj), self._item_of(obj))
        elif kind == "DELETED":
            self._set(key_of(obj), None)
        self._version = objects.text(obj, "metadata", "resourceVersion") or self._version

    def _item_of(self, obj: Object) -> Item | None:
        """Project an object. One that crashes `project` keeps its last item, and stops no other."""
        try:
            return self._project(obj)
        except Exception as failure:
            log.defect("watch", failure)
            return self.items.get(key_of(obj))

    def _set(self, key: str, new: Item | None) -> None:
        old = self.items.get(key)
        if new == old:
            return
        if new is None:
            del self.items[key]
        else:
            self.items[key] = new
        try:
            self._on_change(key, old, new)
        except Exception as failure:  # A node that keeps changing must not end the daemon.
            log.defect("watch", failure)

    def _failed(self, error: ApiError) -> None:
        self.refused = not (error.is_busy or error.status in _TRANSIENT)
        self.forbidden = self.refused and error.status != HTTPStatus.UNAUTHORIZED
        # Every API server has the core group, so there a 404 comes from something in between.
        if error.status == HTTPStatus.NOT_FOUND and not self.path.startswith("/api/"):
            self.absent = True
            self._report(None)
            self._complete({})
            return
        # A restarted server may be on a restored etcd, whose versions run behind ours, and a
        # watch from a version in the future is silent. So a broken watch is not resumed.
        if error.status not in _WATCH_RESUMABLE:
            self._version = ""
        if error.status != HTTPStatus.GONE:
            self._report(str(error))

    def _report(self, problem: str | None) -> None:
        if problem and not self.problem:
            log.warning("cannot follow the cluster", path=self.path, error=problem)
        elif self.problem and not problem:
            log.info("following the cluster", path=self.path)
        self.problem = problem


def _yield_to_loop() -> None:
    # sleep(0) runs other callbacks only; a timer makes the loop poll its descriptors too.
    gevent.sleep(1e-4)

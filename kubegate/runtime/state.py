"""State files: what a daemon remembers across restarts, as one versioned JSON object each."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import gevent
from gevent.lock import Semaphore

from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.files import write_atomically
from kubegate.runtime.problem import Problem
from kubegate.runtime.tasks import Greenlet, spawn_job
from kubegate.runtime.threads import DISK

T = TypeVar("T")

MAX_STATE_BYTES = 64 << 20  # The largest, the Nodes of a cluster of 5,000, is about 1 MiB.
SAVE_SECONDS = 10.0  # A write and two fsyncs, on a disk that is busy but works.
RETRY_SECONDS = 1.0
FLUSH_SECONDS = 2.0  # How long an exiting daemon waits for the disk.


def decode_state(data: bytes, version: int, parse: Callable[[dict[str, Any]], T]) -> T:
    """Check the envelope and hand the object to `parse`. Raises ValueError for anything amiss."""
    if len(data) > MAX_STATE_BYTES:
        raise ValueError(f"it is larger than {MAX_STATE_BYTES} bytes")
    try:
        document = json.loads(data)
        found = document["version"]
        if not 1 <= found <= version:
            raise ValueError(f"it has version {found}, and this release reads up to {version}")
        return parse(document)
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError("it does not have the expected fields") from error


class StateFile:
    """One state file. It is only a cache, so a bad file or disk never stops the daemon."""

    def __init__(self, path: Path, version: int) -> None:
        self.path, self._version = path, version
        self.problem: str | None = None
        """Why the last load or save failed."""
        self._wanted = b""
        self._saved: bytes | None = None
        self._saving = Semaphore()

    def load(self, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """What `parse` makes of the file, or None if it is missing or damaged.

        This blocks the thread. A daemon that is already serving calls it through `DISK`.
        """
        try:
            with self.path.open("rb") as file:
                return decode_state(file.read(MAX_STATE_BYTES + 1), self._version, parse)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self._report("read", error)
            return None

    def save(self, content: Mapping[str, object]) -> bool:
        """Write `content` unless it is there already, and return whether it is now on disk.

        The calling greenlet waits for up to SAVE_SECONDS. A write that takes longer may still land.
        """
        self._wanted = self._encode(content)
        return self._write_wanted()

    def save_soon(self, content: Mapping[str, object]) -> None:
        """As `save`, but in a daemon it returns at once, and tries until the newest is on disk."""
        self._wanted = self._encode(content)
        if _writers is None:
            self._write_wanted()
        elif self._wanted != self._saved and self not in _writers:
            _writers[self] = spawn_job("save state", self._keep_writing, _writers)

    def _encode(self, content: Mapping[str, object]) -> bytes:
        return json.dumps({"version": self._version, **content}).encode() + b"\n"

    def _keep_writing(self, writers: "dict[StateFile, Greenlet]") -> None:
        try:
            while self._wanted != self._saved:
                if not self._write_wanted():
                    gevent.sleep(RETRY_SECONDS)
        finally:
            del writers[self]

    def _write_wanted(self) -> bool:
        with self._saving:
            if (data := self._wanted) != self._saved:
                self._saved = None  # Unknown, until this write is known to have ended.
                try:
                    DISK.call(f"writing {self.path}", self._write, data, timeout=SAVE_SECONDS)
                except OSError as error:
                    # Without the scratch file's name.
                    self._report("write", OSError(error.errno, error.strerror))
                    return False
                self._saved = data
        self.problem = None
        return True

    def _write(self, data: bytes) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self.path, data)

    def _report(self, verb: str, error: Exception) -> None:
        problem = f"cannot {verb} {self.path}: {describe(error)}"
        if problem != self.problem:
            self.problem = Problem(problem, "Make room in --state-dir, and make it writable.")
            log.warning(f"cannot {verb} saved state", path=self.path, cause=describe(error))


# The files that `save_soon` is writing, or None outside `saving_in_background`.
_writers: dict[StateFile, Greenlet] | None = None


@contextmanager
def saving_in_background() -> Iterator[None]:
    """Within the block `save_soon` does not wait. At its end, what is unsaved gets a last try."""
    global _writers
    writers = _writers = {}
    try:
        yield
    finally:
        _writers = None
        last_tries = [spawn_job("save state", file._write_wanted) for file in writers]
        gevent.joinall(last_tries, timeout=FLUSH_SECONDS)
        gevent.killall([*last_tries, *writers.values()], block=False)

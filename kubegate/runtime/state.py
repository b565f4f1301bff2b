"""What a daemon remembers across restarts: one versioned JSON object a file."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import gevent
from gevent.lock import Semaphore

from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.files import write_atomically

T = TypeVar("T")

MAX_STATE_BYTES = 64 << 20  # The largest, the Nodes of a cluster of 5,000, is about 1 MiB.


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
    """A cache. Losing it costs a slower start, so a bad file or disk never stops the daemon."""

    def __init__(self, path: Path, version: int) -> None:
        self.path, self._version = path, version
        self.problem: str | None = None
        """Why the last load or save failed."""
        self._saved: bytes | None = None
        self._saving = Semaphore()

    def load(self, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """What `parse` makes of the file, or None if it is missing or damaged."""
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

        This blocks the calling greenlet but not the loop, so do not call it from a loop callback.
        """
        data = json.dumps({"version": self._version, **content}).encode() + b"\n"
        with self._saving:
            if data != self._saved:
                if error := gevent.get_hub().threadpool.apply(self._write, (data,)):
                    self._report("write", error)
                    return False
                self._saved = data
        self.problem = None
        return True

    def _write(self, data: bytes) -> OSError | None:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self.path, data)
        except OSError as error:
            return OSError(error.errno, error.strerror)  # Without the scratch file's name.
        return None

    def _report(self, verb: str, error: Exception) -> None:
        problem = f"cannot {verb} {self.path}: {describe(error)}"
        if problem != self.problem:
            self.problem = problem
            log.warning(f"cannot {verb} saved state", path=self.path, cause=describe(error))

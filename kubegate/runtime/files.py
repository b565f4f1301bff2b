"""Writing a file atomically, and reloading a value when its files change."""

import itertools
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from kubegate.runtime import log
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.problem import Problem
from kubegate.runtime.threads import DISK

T = TypeVar("T")

POLL_SECONDS = 0.5  # How long a daemon can take to notice that a file has changed.
POLL_WAIT_SECONDS = 0.1  # How long one slow file can delay the check of the next.
FIRST_POLL_WAIT_SECONDS = 2.0  # The same before the daemon serves, when it has no value yet.


def write_atomically(
    path: Path, data: bytes, *, mode: int = 0o600, owner: tuple[int, int] | None = None
) -> None:
    """Replace the file so that readers, and a power cut, see all of the old or all of the new."""
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            if owner is not None:
                os.fchown(descriptor, *owner)
            if hasattr(os, "fchmod"):  # On Windows the file has its folder's access rights.
                os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(scratch, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(scratch)
        raise
    if sys.platform == "win32":  # It cannot open a folder.
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def try_lock(descriptor: int) -> bool:
    """Take the file's lock unless another holds it. Closing the descriptor gives it back."""
    import fcntl  # Here, since Windows has none.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)  # Follows symlinks, so a swapped target shows as a new inode.
    except (OSError, ValueError):  # The latter for a name with a NUL, which `load` will report.
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


class Reloading(Generic[T]):
    """A value made from files, made again when one of them changes. A failure keeps the last.

    `paths` may be a function, for files that name other files. `load` raises OSError, ValueError
    or SettingError to reject what it finds. In a daemon both run in a thread: see `poll_files`.
    """

    def __init__(
        self, paths: Iterable[Path] | Callable[[], Iterable[Path]], load: Callable[[], T]
    ) -> None:
        self.problem: str | None = None
        """Why the files as they are now could not be loaded."""
        self._paths = paths if callable(paths) else list(paths).copy
        self._load = load
        self._stamps: list[tuple[Path, tuple[int, ...] | None]] | None = None
        self._value: T | None = None
        self._checking = threading.Lock()
        self._checked_at = 0.0
        self._loop_thread: int | None = None
        """Once it is polled, the thread that must not touch the disk."""
        self._watched = [] if callable(paths) else list(self._paths())
        self._label = ""
        _instances[next(_numbers)] = self

    def get(self) -> T | None:
        """The newest good value, or None if there has never been one."""
        if threading.get_ident() != self._loop_thread:
            self._check()
        return self._value

    @property
    def missing(self) -> bool:
        """Whether one of the files was not there at the last check."""
        return any(stamp is None for _, stamp in self._stamps or ())

    def _check(self) -> None:
        with self._checking:
            self._checked_at = time.monotonic()
            self._watched = list(self._paths())
            stamps = [(path, _stamp(path)) for path in self._watched]
            if stamps != self._stamps:
                self._stamps = stamps
                self._reload()

    def _reload(self) -> None:
        try:
            self._value, self.problem = self._load(), None
        except (OSError, ValueError, SettingError) as error:
            if _is_transient(error):
                self._stamps = None
            if describe(error) != self.problem:
                cure = "Put the file in place, or correct it. It is read again without a restart."
                self.problem = Problem(describe(error), cure)
                kept = self._value is not None
                log.warning("cannot load a file", cause=self.problem, keeping_last_good=kept)

    def _poll(self, timeout: float) -> None:
        """Check the files in a thread, unless the last check has not ended."""
        self._loop_thread = threading.get_ident()
        if not DISK.is_busy(self._label):
            self._label = f"reading {', '.join(map(str, self._watched)) or 'a file'}"
            with suppress(TimeoutError):
                DISK.call(self._label, self._check, timeout=timeout)


_instances: WeakValueDictionary[int, Reloading[Any]] = WeakValueDictionary()
_numbers = itertools.count()


def poll_files(timeout: float = POLL_WAIT_SECONDS) -> None:
    """Check the files of every `Reloading` in threads, waiting `timeout` for each.

    From the first call on, `get` answers the calling thread from memory, so call this every
    POLL_SECONDS. `daemon.run` does.
    """
    # Values of the same files share a thread. On a slow disk, a fixed order would starve the rest.
    for reloading in sorted(_instances.values(), key=lambda each: each._checked_at):
        reloading._poll(timeout)


def _is_transient(error: BaseException) -> bool:
    """Whether the same files may load next time, as after running out of descriptors."""
    cause = error if isinstance(error, OSError) else error.__cause__ or error.__context__
    return isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)

"""Files that change under a running process: writing them whole, and noticing new versions."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from kubegate.runtime import log
from kubegate.runtime.errors import SettingError, describe

T = TypeVar("T")


def write_atomically(
    path: Path, data: bytes, *, mode: int = 0o600, owner: tuple[int, int] | None = None
) -> None:
    """Replace the file so that readers, and a power cut, see all of the old or all of the new."""
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            if owner is not None:
                os.fchown(descriptor, *owner)
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(scratch, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(scratch)
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def try_lock(descriptor: int) -> bool:
    """Take the file's lock unless another holds it. Closing the descriptor gives it back."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        facts = os.stat(path)  # Follows symlinks, so a swapped target shows as a new inode.
    except OSError:
        return None
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_ctime_ns


class Reloading(Generic[T]):
    """A value made from files, made again when one of them changes. A failure keeps the last.

    `paths` may be a function, for files that name other files. `load` raises OSError, ValueError
    or SettingError to reject what it finds.
    """

    def __init__(
        self, paths: Iterable[Path] | Callable[[], Iterable[Path]], load: Callable[[], T]
    ) -> None:
        self.problem: str | None = None
        """Why the files as they are now could not be loaded."""
        self._paths = paths if callable(paths) else list(paths).copy
        self._load = load
        self._stamps: object = None
        self._value: T | None = None

    def get(self) -> T | None:
        """The newest good value, or None if there has never been one."""
        stamps = [(path, _stamp(path)) for path in self._paths()]
        if stamps == self._stamps:
            return self._value
        self._stamps = stamps
        try:
            self._value, self.problem = self._load(), None
        except (OSError, ValueError, SettingError) as error:
            if _is_passing(error):
                self._stamps = None
            if describe(error) != self.problem:
                self.problem = describe(error)
                kept = self._value is not None
                log.warning("cannot load a file", cause=self.problem, keeping_last_good=kept)
        return self._value


def _is_passing(error: BaseException) -> bool:
    """Whether the same files may load next time, as after running out of descriptors."""
    cause = error if isinstance(error, OSError) else error.__cause__ or error.__context__
    return isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)

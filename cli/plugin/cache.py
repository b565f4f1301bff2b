"""The user's private folder of tickets, logins and carriers: a small JSON file for each."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kubegate.runtime.errors import SettingError, describe

# Longer than whoever holds a lock may take, which is a person at a provider's login page.
LOCK_TIMEOUT_SECONDS = 360
QUIET_WAIT_SECONDS = 5  # After this, the user is told what the wait is for.
# Each CI job leaves entries of its own, so any that goes unchanged for this long is deleted.
KEEP_SECONDS = 90 * 86400

Entry = dict[str, Any]


def digest(*parts: str) -> str:
    """A name for an entry, which tells nothing of the parts."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def user_caches() -> str:
    """Where this user's programs keep their caches."""
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(os.path.join("~", ".cache"))


def folder() -> str:
    """The folder, made if need be. Raises SettingError unless it is this user's alone."""
    path = os.path.abspath(os.path.join(user_caches(), "kubegate"))
    with _explained():
        os.makedirs(path, mode=0o700, exist_ok=True)
        if sys.platform != "win32":  # There, the access list of the user's profile protects it.
            status = os.stat(path)
            if status.st_uid != os.geteuid():
                raise PermissionError(f"{path} belongs to another user")
            if status.st_mode & 0o077:
                os.chmod(path, 0o700)
    return path


def read(name: str) -> Entry:
    """The entry, which is empty if it is missing or damaged."""
    try:
        with open(os.path.join(folder(), name), "rb") as file:
            entry = json.load(file)
    except (OSError, ValueError):
        return {}
    return entry if isinstance(entry, dict) else {}


def write(name: str, entry: Entry) -> None:
    write_text(name, json.dumps(entry))


def write_text(name: str, text: str) -> str:
    """Replace a file in one step, and return its path."""
    import tempfile

    path = os.path.join(folder(), name)
    with _explained():
        descriptor, scratch = tempfile.mkstemp(dir=folder(), prefix=f"{name}.")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(scratch, path)
    for other in os.scandir(folder()):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - KEEP_SECONDS:
                os.unlink(other)
    return path


def names() -> list[str]:
    return sorted(name for name in os.listdir(folder()) if not name.endswith(".lock"))


def remove(name: str) -> None:
    with _explained(), suppress(FileNotFoundError):
        os.unlink(os.path.join(folder(), name))


@contextmanager
def locked(name: str, timeout: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
    """Be the only process that works on this entry. A process that dies gives the lock back."""
    import filelock

    lock = filelock.FileLock(os.path.join(folder(), f"{name}.lock"), mode=0o600)
    with _explained():
        with suppress(filelock.Timeout):
            lock.acquire(min(timeout, QUIET_WAIT_SECONDS))
        if not lock.is_locked:
            print("kubegate: waiting for another process to get the ticket", file=sys.stderr)
            try:
                lock.acquire(timeout)
            except filelock.Timeout:
                raise SettingError(f"that process has taken over {timeout:g} s") from None
    try:
        with suppress(OSError):
            os.utime(lock.lock_file)  # Or it might be deleted for its age while it is held.
        yield
    finally:
        lock.release()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingError(
            f"cannot keep tickets in the cache ({describe(error)}); "
            "set XDG_CACHE_HOME to a folder of your own"
        ) from None

"""A hold keeps repoint from moving the kubelet onto a proxy that is about to be removed.

It is a shared lock on the state folder, so it also ends with the process that took it.
"""

import os
from contextlib import suppress
from pathlib import Path

from kubegate.runtime.files import try_lock

_locked: list[int] = []


def take(state_dir: Path) -> bool:
    """Hold until `release`. False, to be tried again, while repoint is looking."""
    import fcntl  # Here, since checking a config file loads every command, on Windows too.

    try:
        folder = os.open(state_dir, os.O_RDONLY)
    except FileNotFoundError:  # No repoint has started, since its unit makes the folder.
        return True
    with suppress(BlockingIOError):
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        _locked.append(folder)
        return True
    os.close(folder)
    return False


def release() -> None:
    """End this process's holds, if it has any."""
    while _locked:
        os.close(_locked.pop())


def is_taken(state_dir: Path) -> bool:
    try:
        folder = os.open(state_dir, os.O_RDONLY)
    except OSError:  # The folder is only a cache, and its loss must not stop a move.
        return False
    try:
        return not try_lock(folder)
    finally:
        os.close(folder)

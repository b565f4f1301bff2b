"""Two small processes that live beside `kubegate run`, and end when its pipe to them closes.

This file is also their program. It imports only the standard library, so that they start at once.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

# A helper ends within milliseconds. This is for one that somebody has stopped.
EXIT_SECONDS = 5.0


class _Helper:
    def __init__(self, *arguments: str, detached: bool) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", __file__, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=detached,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0) if detached else 0,
        )

    def _send(self, data: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError):  # Somebody has killed it.
            self._process.stdin.write(data)

    def close(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=EXIT_SECONDS)


class Cleaner(_Helper):
    """If `run` is killed, removes a folder and ends the command, which has lost its forwarder.

    It has a session of its own, so that it outlives a kill of the whole process group.
    """

    def __init__(self, folder: os.PathLike[str]) -> None:
        super().__init__("clean", os.fspath(folder), detached=True)

    def also_end(self, pid: int) -> None:
        """This takes no lock, so a process may call it between fork and exec."""
        self._send(b"%d\n" % pid)


class GroupWitness(_Helper):
    """Tells a signal that went to the whole process group from one that went to `run` alone.

    Ctrl-C reaches the command by itself. Passed on as well it would come twice, which many programs
    take as an order to skip their cleanup. A handler cannot see how its signal was addressed, so
    this other member of the group keeps the signals blocked and is asked what it has pending.
    """

    def __init__(self, signals: Collection[int]) -> None:
        with _blocked(signals):  # The new process inherits that.
            super().__init__("witness", detached=False)

    def also_got(self, number: int) -> bool:
        """Whether it has had this signal since it was last asked. It blocks the thread."""
        assert self._process.stdout
        self._send(bytes([number]))
        return self._process.stdout.read(1) == b"y"


@contextmanager
def _blocked(signals: Collection[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _clean(folder: str) -> None:
    pids = sys.stdin.read().split()
    shutil.rmtree(folder, ignore_errors=True)
    for pid in pids:
        with suppress(OSError):
            os.kill(int(pid), signal.SIGTERM)


def _witness() -> None:
    while asked := os.read(0, 1):
        pending = asked[0] in signal.sigpending()
        if pending:
            signal.sigwait(asked)
        os.write(1, b"y" if pending else b"n")


if __name__ == "__main__":
    if sys.argv[1] == "clean":
        _clean(sys.argv[2])
    else:
        _witness()

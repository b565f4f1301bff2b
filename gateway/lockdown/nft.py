"""Running nft, and the trial: a change that undoes itself unless it is confirmed."""

import fcntl
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gevent import subprocess

from gateway.lockdown.ruleset import REMOVAL, TABLE
from kubegate.runtime.errors import describe
from kubegate.runtime.files import try_lock, write_atomically

# A table for 5,000 nodes loads in well under a second.
NFT_TIMEOUT = 30

# A shell in a session of its own outlives the SSH connection that a bad rule has just cut. Its
# input is the undo file, whose lock it holds. Whoever removes that file decides: it or `confirm`.
_UNDO_LATER = 'sleep "$1"; [ "$2" -ef /dev/stdin ] && rm -- "$2" && exec "$3" --file -'


class FirewallError(Exception):
    """The firewall could not be read or changed. The message is one sentence."""


def load(script: str) -> None:
    _run("--file", "-", script=script)


def exists() -> bool:
    return f"table {TABLE}" in _run("list", "tables").splitlines()


def rules() -> str:
    """Our table without counts or set elements, so that it reads the same until it is changed."""
    return _run("--stateless", "--terse", "list", "table", *TABLE.split()) if exists() else ""


class Control:
    """The files by which the lockdown commands of one host keep out of each other's way."""

    def __init__(self, state_dir: Path) -> None:
        self._lock = state_dir / "lockdown.lock"
        self._undo = state_dir / "lockdown-undo.nft"

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Be the only one to change the table."""
        with _file_errors():
            self._lock.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self._lock, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            if not try_lock(lock):
                raise FirewallError(
                    "another `kubegate lockdown` is running on this host; stop it first"
                )
            yield
        finally:
            os.close(lock)

    def load_on_trial(self, script: str, seconds: float) -> None:
        """The way back is laid first, since the change may end the session that we run in."""
        previous = REMOVAL + (_run("list", "table", *TABLE.split()) if exists() else "")
        self._begin_trial(previous, seconds)
        try:
            load(script)
        except FirewallError:
            self.end_trial()
            raise
        if not self.on_trial():  # The undo may have come before the change.
            load(previous)
            raise FirewallError("the time to confirm ran out while loading; give a longer one")

    def _begin_trial(self, previous: str, seconds: float) -> None:
        with _file_errors():
            write_atomically(self._undo, previous.encode())
            with self._undo.open("rb") as undo:
                fcntl.flock(undo, fcntl.LOCK_EX)
                delay, path = str(math.ceil(seconds)), self._undo.absolute()
                subprocess.Popen(
                    ["sh", "-c", _UNDO_LATER, "kubegate-lockdown-undo", delay, path, _program()],
                    stdin=undo,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )

    def on_trial(self) -> bool:
        """An undo file that nobody holds was left by a reboot, and means nothing."""
        with _file_errors():
            try:
                with self._undo.open("rb") as undo:
                    return not try_lock(undo.fileno())
            except FileNotFoundError:
                return False

    def end_trial(self) -> bool:
        """Keep the table as it is. False if there was no trial, or its time had run out."""
        running = self.on_trial()
        with _file_errors():
            try:
                self._undo.unlink()
            except FileNotFoundError:
                return False
        return running


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FirewallError(f"cannot use {describe(error)}") from None


def _program() -> str:
    program = shutil.which("nft") or shutil.which("nft", path="/usr/sbin:/sbin")
    if program is None:
        raise FirewallError("nft is not installed; install the nftables package")
    return program


def _run(*arguments: str, script: str = "") -> str:
    try:
        done = subprocess.run(
            [_program(), *arguments],
            input=script.encode(),
            capture_output=True,
            timeout=NFT_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise FirewallError(f"nft did not finish in {NFT_TIMEOUT} s") from None
    except OSError as error:
        raise FirewallError(f"cannot run nft: {describe(error)}") from None
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        hint = "; run this as root" if "not permitted" in complaint else ""
        raise FirewallError(f"nft failed: {complaint or done.returncode}{hint}")
    output: bytes = done.stdout
    return output.decode()

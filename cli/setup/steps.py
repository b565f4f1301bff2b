"""The steps of a plan, and the machine that they act on."""

import difflib
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click
import gevent

from kubegate.cluster.api import ApiError
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.files import write_atomically

# Longer than any unit's own start or stop timeout, so that systemd's verdict comes first.
COMMAND_TIMEOUT_SECONDS = 180
POLL_SECONDS = 0.5
API_SERVER = "api-server"


class StepError(click.ClickException):
    """A step failed. The message says why, and what became of the steps before it."""


@dataclass(frozen=True)
class Step:
    summary: str
    run: Callable[[], object]
    diff: str = ""
    affects: str = ""
    """The daemon that it starts, stops or reloads, or API_SERVER."""


Steps = Iterator[Step]


def run_step(step: Step) -> None:
    try:
        step.run()
    except (OSError, ApiError) as error:
        raise StepError(f"cannot {step.summary}: {describe(error)}") from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Let SIGTERM unwind and clean up as Ctrl-C does, and carry on after a hang-up."""
    handlers = {signal.SIGTERM: signal.default_int_handler, signal.SIGHUP: lambda *_: None}
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def diff(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), n=2, lineterm="")
    return "\n".join("..." if line.startswith("@@") else line for line in list(lines)[3:])


def poll_until_clear(obstacle: Callable[[], str | None], seconds: float) -> str | None:
    """Call `obstacle` until it returns None. If time runs out, return its last answer."""
    deadline = time.monotonic() + seconds
    while (found := obstacle()) and time.monotonic() < deadline:
        gevent.sleep(POLL_SECONDS)
    return found


@dataclass(frozen=True)
class Machine:
    """This node's files and programs. `root` is a folder when files are only rendered."""

    root: Path = Path("/")

    @property
    def is_this_host(self) -> bool:
        """Whether there are daemons and a cluster behind the files, to check and to probe."""
        return self.root == Path("/")

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")

    def read(self, name: str) -> bytes | None:
        try:
            return self.path(name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            hint = "; run this as root" if isinstance(error, PermissionError) else ""
            raise SettingError(f"cannot read {describe(error)}{hint}") from None

    def exists(self, name: str) -> bool:
        return self.read(name) is not None

    def store(self, name: str, content: bytes, mode: int = 0o644) -> None:
        """Write a file. One that exists keeps its mode and owner, and a symlink its target."""
        path, owner = self.path(name).resolve(), None
        with suppress(FileNotFoundError):
            old = path.stat()
            mode, owner = old.st_mode & 0o7777, (old.st_uid, old.st_gid)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, mode=mode, owner=owner)

    def discard(self, name: str) -> None:
        """Remove a file, and its folder if that is ours and now empty."""
        path = self.path(name)
        path.unlink(missing_ok=True)
        if "kubegate" in path.parent.name:
            with suppress(OSError):
                path.parent.rmdir()

    def write(self, name: str, text: str) -> Steps:
        old = self.read(name)
        if old != text.encode():
            change = diff((old or b"").decode(errors="replace"), text)
            yield Step(f"write {name}", lambda: self.store(name, text.encode()), change)

    def remove(self, name: str) -> Steps:
        if self.exists(name):
            yield Step(f"remove {name}", lambda: self.discard(name))

    def run(self, *command: str, check: bool = True) -> str:
        shown = " ".join(command)
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise StepError(f"cannot run `{shown}`: {describe(error)}") from None
        if check and result.returncode:
            raise StepError(f"`{shown}` failed: {result.stderr or result.stdout}")
        return result.stdout.strip()

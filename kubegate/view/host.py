"""The daemons of one host. Each answers questions on a Unix socket, and any can ask the others.

A client sends one line, a Question, and reads the answer to its end. A socket stays on disk when
its daemon ends, which tells a daemon that is down from one that was never here.
"""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from enum import StrEnum
from functools import partial
from pathlib import Path

import gevent

from kubegate.runtime import log
from kubegate.runtime.errors import describe
from kubegate.runtime.problem import restart_cure
from kubegate.runtime.tasks import Tasks
from kubegate.runtime.threads import DISK
from kubegate.runtime.unit_names import WORKER_UNIT, is_worker_alias, service_name
from kubegate.view.model import Diagnosis, PartName, State
from kubegate.view.reports import HostReport, Observations, PartReport, parse_report
from kubegate.wire.sockets import Listener, Socket, deadline, listen_unix

FOLDER = "status"
ANSWER_SECONDS = 4.0  # A gate may wait 2 s for its workers.
MAX_ANSWER_BYTES = 8 << 20  # A tunnel's status for 5,000 nodes is about a megabyte.
LISTEN_CHECK_SECONDS = 10.0
STARTING_SECONDS = 60.0  # A unit that has run this long and has no socket is an older release.

ENABLED_UNITS = Path("/etc/systemd/system/multi-user.target.wants")
RUNNING_UNITS = Path("/run/systemd/units")  # A link for each, to the id of its present run.


class Question(StrEnum):
    """What a daemon can be asked."""

    SUMMARY = "summary"  # Its PartReport.
    STATUS = "status"  # As /status.
    METRICS = "metrics"  # As /metrics.
    PROXIES = "proxies"  # `Observations.proxies`.


class NotAnsweringError(ConnectionError):
    """A daemon gave no answer. `report` says what that means."""

    def __init__(self, state: State, text: str, cure: str = "") -> None:
        super().__init__(text)
        self.report = PartReport(state, problems=(Diagnosis(text, cure),) if cure else ())


def socket_path(state_dir: Path, part: PartName) -> Path:
    return state_dir / FOLDER / f"{part}.sock"


class HostDaemons:
    """One daemon's socket, and its way to the others that share its state folder."""

    def __init__(
        self, state_dir: Path, own: PartName, observe: Callable[[], Observations] = Observations
    ) -> None:
        self.observe = observe
        self._state_dir, self._own = state_dir, own
        self._answer: Callable[[Question], bytes] | None = None
        self._listener: Listener | None = None

    def serve(self, answer: Callable[[Question], bytes], tasks: Tasks) -> None:
        """Answer on this daemon's socket from now on. It takes a predecessor's place."""
        self._answer = answer
        tasks.spawn("status socket", self._keep_listening)

    def ask(self, part: PartName, question: Question) -> bytes:
        """One daemon's answer. Raises NotAnsweringError."""
        if part is self._own and self._answer is not None:
            return self._answer(question)
        try:
            with deadline(ANSWER_SECONDS):
                label = f"connecting to {socket_path(self._state_dir, part)}"
                # Equal calls would share one run, and so one socket. A partial equals no other.
                sock = DISK.call(label, partial(self._connect, part), timeout=None)
                with closing(Socket(socket.AF_UNIX, fileno=sock.detach())) as connected:
                    connected.sendall(f"{question}\n".encode())
                    return _read_to_end(connected)
        except NotAnsweringError:
            raise
        except OSError as error:
            raise NotAnsweringError(
                State.DOWN, f"it does not answer: {describe(error)}", restart_cure(part)
            ) from None

    def ask_all(self, question: Question) -> Mapping[PartName, bytes | PartReport]:
        """The answer of each daemon that belongs here, or what is known of one that gave none."""

        def attempt(part: PartName) -> bytes | PartReport:
            try:
                return self.ask(part, question)
            except NotAnsweringError as error:
                return error.report

        try:
            parts = DISK.call(
                f"listing {self._state_dir / FOLDER}", self._present, timeout=ANSWER_SECONDS
            )
        except TimeoutError:
            parts = [self._own]
        jobs = {part: gevent.spawn(attempt, part) for part in parts if part is not self._own}
        return {self._own: attempt(self._own), **{part: job.get() for part, job in jobs.items()}}

    def report(self) -> HostReport:
        answers = self.ask_all(Question.SUMMARY).items()
        return parse_report(
            {part: load_json(a) if isinstance(a, bytes) else a.to_json() for part, a in answers}
        )

    def metrics(self) -> dict[str, str | None]:
        """Each daemon's samples, or None for one that is down."""
        return {
            part: samples_in(answer) if isinstance(answer, bytes) else None
            for part, answer in self.ask_all(Question.METRICS).items()
            if isinstance(answer, bytes) or answer.state is State.DOWN
        }

    def _keep_listening(self) -> None:
        """Take the path, and again if it is deleted or a successor that took it has failed."""
        path, problem = socket_path(self._state_dir, self._own), None
        while True:
            try:
                if sock := DISK.call(f"binding {path}", self._bind_if_free, path, timeout=None):
                    earlier, self._listener = self._listener, Listener(sock, self._serve)
                    if earlier is not None:
                        earlier.close()
            except OSError as error:
                if problem != (problem := error.strerror):
                    log.warning("cannot report to the cluster view", socket=path, cause=problem)
            gevent.sleep(LISTEN_CHECK_SECONDS)

    def _serve(self, sock: Socket, _: object) -> None:
        assert self._answer is not None
        with deadline(ANSWER_SECONDS):
            asked = sock.recv(64).decode(errors="replace").strip()
            if asked in list(Question):
                sock.sendall(self._answer(Question(asked)))

    # In a thread

    def _bind_if_free(self, path: Path) -> socket.socket | None:
        if self._listener is not None and self._listens(self._own):
            return None
        self._state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with _short(path) as short:
            return listen_unix(short)

    def _present(self) -> list[PartName]:
        """Where systemd runs us, its units say what is installed. Elsewhere the sockets do."""
        by_socket = [p for p in PartName if os.path.lexists(socket_path(self._state_dir, p))]
        if not self._is_unit():
            return by_socket
        return [
            part
            for part in PartName
            if os.path.lexists(ENABLED_UNITS / _unit(part))
            or _running_for(part) is not None
            or (part in by_socket and self._listens(part))
        ]

    def _is_unit(self) -> bool:
        try:
            return os.readlink(_invocation(self._own)) == os.environ.get("INVOCATION_ID")
        except OSError:
            return False

    def _listens(self, part: PartName) -> bool:
        with suppress(OSError), closing(self._connect(part)):
            return True
        return False

    def _connect(self, part: PartName) -> socket.socket:
        path = socket_path(self._state_dir, part)
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with _short(path) as short:
                sock.connect(str(short))
        except OSError as error:
            sock.close()
            if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                raise self._not_listening(part, path) from None
            raise
        return sock

    def _not_listening(self, part: PartName, path: Path) -> NotAnsweringError:
        if not self._is_unit():
            cure = f"start `kubegate {part}` there; if it was removed for good, delete {path}"
            return NotAnsweringError(State.DOWN, "it is not running", cure)
        if (_running_for(part) or 0) > STARTING_SECONDS:
            return NotAnsweringError(State.OLD, "its release does not report")
        return NotAnsweringError(State.DOWN, "it is not running", restart_cure(part))


def load_json(answer: bytes) -> object:
    """The JSON in an answer, or None."""
    try:
        return json.loads(answer)
    except (ValueError, RecursionError):
        return None


def _unit(part: PartName) -> str:
    """The unit that runs a part. In `kubegate worker`, the part's own name is an alias of it."""
    name = service_name(part)
    return WORKER_UNIT if is_worker_alias(ENABLED_UNITS.parent / name) else name


def _invocation(part: PartName) -> Path:
    return RUNNING_UNITS / f"invocation:{_unit(part)}"


def _running_for(part: PartName) -> float | None:
    try:
        return time.time() - _invocation(part).lstat().st_mtime
    except OSError:
        return None


@contextmanager
def _short(path: Path) -> Iterator[Path]:
    """Another name for the path, which fits a socket's 107 bytes however deep its folder lies."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{folder}", path.name)
    finally:
        os.close(folder)


def _read_to_end(sock: Socket) -> bytes:
    answer = bytearray()
    while more := sock.recv(1 << 16):
        answer += more
        if len(answer) > MAX_ANSWER_BYTES:
            raise ConnectionError(f"its answer is larger than {MAX_ANSWER_BYTES >> 20} MiB")
    if not answer:
        raise ConnectionError("it closed the connection")
    return bytes(answer)


def samples_in(exposition: bytes) -> str:
    """A daemon's metrics without their comments."""
    lines = exposition.decode(errors="replace").split("\n")
    return "\n".join(line for line in lines if line and not line.startswith("#"))

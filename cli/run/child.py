"""Runs the user's command so that a shell can hardly tell that `kubegate run` stands between.

The command stays in our process group, with our terminal and our descriptors, so pipelines and job
control treat the two as one job.
"""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import click
import gevent
from gevent.event import Event
from gevent.lock import Semaphore

from cli.run.helpers import GroupWitness
from kubegate.runtime.errors import describe
from kubegate.runtime.threads import Threads

# The exit codes of a shell.
EXIT_CANNOT_RUN, EXIT_NOT_FOUND, EXIT_SIGNAL_BASE = 126, 127, 128
# Without the witness's answer a signal is passed on, and may come twice. So this outlasts a busy
# machine's pauses. A dead witness costs no wait, since its pipe ends.
WITNESS_SECONDS = 15.0

_HAS_JOB_CONTROL = hasattr(signal, "SIGTSTP")
_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
_PASSED_ON = (*_ENDING, "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")

_threads = Threads()


def environment(ours: Mapping[str, str], kubeconfig: Path) -> dict[str, str]:
    """The command's variables. Its HTTPS_PROXY stays, but must not be used for the forwarder."""
    variables = {**ours, "KUBECONFIG": str(kubeconfig)}
    if any(name.lower() in ("https_proxy", "http_proxy", "all_proxy") for name in ours):
        for name, other in (("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")):
            listed = (ours.get(name) or ours.get(other) or "").strip(", ")
            variables[name] = listed if listed == "*" else f"{listed},127.0.0.1".lstrip(",")
    return variables


def run(words: Sequence[str], variables: Mapping[str, str], on_start: Callable[[int], None]) -> int:
    """Run the command to its end. Returns its exit code, or minus the signal that ended it.

    `on_start` gets the command's pid. Where there is fork, the new process calls it before exec, so
    that the pid is known even if this process is killed as the command starts.
    """
    if not _HAS_JOB_CONTROL:  # On Windows, the console gives Ctrl-C to each of its programs.
        with _handling(_signals(_ENDING), lambda _: None):
            program = shutil.which(words[0]) or words[0]  # Windows itself finds no .cmd file.
            process = _start([program, *words[1:]], variables)
            on_start(process.pid)
            return _threads.call("waiting for the command", process.wait, timeout=None)

    asking = Semaphore()  # Equal calls would share one answer, which holds for one signal only.

    def pass_on(number: int) -> None:
        went_to_group = False
        with asking, suppress(OSError, ValueError):  # The latter once the command has ended.
            went_to_group = _threads.call(
                "asking the witness", witness.also_got, number, timeout=WITNESS_SECONDS
            )
        with suppress(OSError):
            if process.returncode is None and not (went_to_group and _is_in_our_group(process)):
                os.kill(process.pid, number)

    signals = _signals(_PASSED_ON)
    # Handlers run on the loop, and so not before `process` is set.
    with _handling(signals, pass_on), closing(GroupWitness(signals)) as witness:
        process = _start(words, variables, before=lambda: on_start(os.getpid()))
        return _wait(process)


def wait_for_interruption(on_ready: Callable[[], None]) -> None:
    """Call `on_ready`, and return when a signal asks this process to end."""
    interrupted = Event()
    with _handling(_signals(_ENDING), lambda _: interrupted.set()):
        on_ready()
        interrupted.wait()


def exit_like(status: int) -> NoReturn:
    """End as the command did. A shell stops its loop only for a program that Ctrl-C has killed."""
    if -status in _signals(_ENDING):
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise click.exceptions.Exit(status if status >= 0 else EXIT_SIGNAL_BASE - status)


def _start(
    words: Sequence[str], variables: Mapping[str, str], before: Callable[[], None] | None = None
) -> "subprocess.Popen[bytes]":
    try:
        # Inherited descriptors stay open, as for `<(...)` and make's job server.
        return subprocess.Popen(words, env=variables, close_fds=False, preexec_fn=before)
    except OSError as error:
        failure = click.ClickException(f"cannot run {describe(error)}")
        missing = isinstance(error, FileNotFoundError)
        failure.exit_code = EXIT_NOT_FOUND if missing else EXIT_CANNOT_RUN  # type: ignore[misc]
        raise failure from None


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """Wait for the end. Stop if the command stops by itself, since the shell sees only us."""
    while True:
        _, status = _threads.call(
            "waiting for the command", os.waitpid, process.pid, os.WUNTRACED, timeout=None
        )
        if os.WIFSTOPPED(status):
            # After Ctrl-Z we were stopped too, and this is read only once both have continued.
            changed, later = os.waitpid(process.pid, os.WNOHANG | os.WCONTINUED)
            status = later if changed else status
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            process.returncode = os.waitstatus_to_exitcode(status)
            return process.returncode
        # A SIGSTOP in the background is no job control. Its sender will continue only the command.
        number = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
        if number == signal.SIGTSTP or (number == signal.SIGSTOP and _is_in_foreground()):
            os.kill(os.getpid(), signal.SIGSTOP)
            os.kill(process.pid, signal.SIGCONT)


def _is_in_our_group(process: "subprocess.Popen[bytes]") -> bool:
    return os.getpgid(process.pid) == os.getpgrp()


def _is_in_foreground() -> bool:
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _signals(names: Iterable[str]) -> list[int]:
    """Those that this system has. One that we were told to ignore, as by nohup, stays ignored."""
    known = (getattr(signal, name) for name in names if hasattr(signal, name))
    return [number for number in known if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def _handling(signals: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as handlers:
        for number in signals:
            watcher = gevent.signal_handler(number, handler, number)
            handlers.callback(watcher.cancel)
        yield

"""`kubegate run` toward its command: its files, exit code, signals and terminal."""

import os
import pty
import select
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml

from cli.run.child import environment
from tests.login.laptop import finish
from tests.support import eventually, gone

# Prints its pid, and then each signal that it gets. It ends with its input.
# It polls, because Python leaves a signal unhandled that comes just before a blocking call.
COUNTER = """
import os, select, signal
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
    signal.signal(number, lambda got, _: os.write(1, f"{signal.Signals(got).name}\\n".encode()))
print(os.getpid(), flush=True)
while not select.select([0], [], [], 0.05)[0]:
    pass
"""


def test_the_command_gets_a_private_kubeconfig_its_descriptors_and_its_exit_code(laptop, stack):
    script = """
        stat -c %a "$KUBECONFIG" "${KUBECONFIG%/*}"; cat "$1" - ; echo "$2"
        cp "$KUBECONFIG" seen; exit 7
    """
    line = 'echo input | kubegate run sh -c "$0" - <(echo passed) --help'
    result = laptop.run("bash", "-c", line, script, code=7)

    assert result.stdout.split() == ["600", "700", "passed", "input", "--help"]
    assert result.stderr == ""
    seen = yaml.safe_load((laptop.home / "seen").read_text())
    assert seen["clusters"][0]["cluster"].keys() == {
        "server",
        "tls-server-name",
        "certificate-authority-data",
    }
    assert seen["users"][0]["user"]["client-key"] == str(stack.operator.key)
    assert seen["contexts"][0]["context"]["namespace"] == "web"
    assert not list(laptop.temporary.iterdir())


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["no-such-program"], 127, "cannot run no-such-program: no such file"),
        (["/dev/null"], 126, "cannot run /dev/null: permission denied"),
        (["sh", "-c", "kill -KILL $$"], 137, ""),
        (["sh", "-c", "kill -INT $$"], -signal.SIGINT, ""),
    ],
)
def test_other_ends_are_told_as_a_shell_tells_them(laptop, words, code, said):
    assert said in laptop.run("kubegate", "run", "--", *words, code=code).stderr
    assert not list(laptop.temporary.iterdir())


def test_each_signal_arrives_once_whether_it_went_to_run_or_to_its_group(laptop):
    words = ("kubegate", "run", "--", sys.executable, "-c", COUNTER)
    process = laptop.start(*words, stdin=-1, start_new_session=True)
    process.stdout.readline()
    family = psutil.Process(process.pid).children(recursive=True)
    # Many rounds, so that a signal also comes while `run` is still handling the last of its kind.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) * 100:
        for send in (os.killpg, os.kill):
            send(process.pid, number)
            assert process.stdout.readline().strip() == number.name
            # A second copy would come before this one.
            os.kill(process.pid, signal.SIGUSR1)
            assert process.stdout.readline().strip() == "SIGUSR1"
    result = finish(process)
    assert result.stdout == result.stderr == ""
    assert all(gone(member.pid) for member in family)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_run_leaves_no_file_and_no_process(laptop, kill):
    words = ("kubegate", "run", "--", "sh", "-c", 'echo "$KUBECONFIG"; exec sleep 600')
    with laptop.start(*words, start_new_session=True) as process:
        assert Path(process.stdout.readline().strip()).exists()
        family = psutil.Process(process.pid).children(recursive=True)
        kill(process.pid, signal.SIGKILL)
    eventually(lambda: not list(laptop.temporary.iterdir()))
    eventually(lambda: all(gone(member.pid) for member in family))


def test_a_run_that_is_killed_as_its_command_starts_still_ends_it(laptop):
    # On one core, the command mostly takes its first step before `run` takes its next.
    pinned = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
    script = "echo $$; kill -KILL $PPID; exec sleep 600"
    for _ in range(5):
        with laptop.start(*pinned, "kubegate", "run", "--", "sh", "-c", script) as process:
            eventually(partial(gone, int(process.stdout.readline())))


def test_under_nohup_the_command_ignores_a_hangup_too(laptop):
    script = "kill -HUP $PPID $$; echo alive"
    assert laptop.run("nohup", "kubegate", "run", "sh", "-c", script).stdout == "alive\n"


class Terminal:
    """An interactive bash on a terminal of its own."""

    def __init__(self, laptop):
        self._ours, theirs = pty.openpty()
        words = ("setsid", "--ctty", "bash", "--norc", "--noediting", "-i")
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        self.shell = laptop.start(*words, env={"PS1": "ready>", "HISTFILE": ""}, **streams)
        os.close(theirs)
        self._unread = ""

    def type(self, keys, *, expect):
        os.write(self._ours, keys.encode())
        while expect not in self._unread:
            assert select.select([self._ours], [], [], 60)[0], self._unread
            self._unread += os.read(self._ours, 4096).decode()
        before, _, self._unread = self._unread.partition(expect)
        return before

    def has_stopped(self, name):
        members = psutil.Process(self.shell.pid).children(recursive=True)
        return [each.status() for each in members if each.name() == name] == [psutil.STATUS_STOPPED]

    def close(self):
        for member in psutil.Process(self.shell.pid).children(recursive=True):
            with suppress(psutil.Error):
                member.kill()
        self.shell.kill()
        self.shell.wait()
        os.close(self._ours)


def test_ctrl_c_ctrl_z_and_fg_work_on_a_terminal(laptop):
    laptop.program(
        "editor",
        f"""#!{sys.executable}
import os, select, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
print("started", flush=True)
while not select.select([0], [], [], 0.05)[0]:  # As COUNTER does, for the Ctrl-C.
    pass
for line in sys.stdin:
    if line == "suspend\\n":
        os.kill(os.getpid(), signal.SIGTSTP)
    print(line.upper(), flush=True)
sys.exit(3)
""",
    )
    terminal = Terminal(laptop)
    try:
        terminal.type("kubegate run -- editor\n", expect="started")
        terminal.type("\x03", expect="interrupted")
        assert "interrupted" not in terminal.type("one\n", expect="ONE")
        for keys in ("\x1a", "suspend\n", "\x1a"):
            terminal.type(keys, expect="Stopped")
            terminal.type("", expect="ready>")
            # The shell waits only for its own child. An editor that still runs could read this.
            eventually(lambda: terminal.has_stopped("editor"), "the editor to stop")
            terminal.type("fg\n", expect="editor")
            assert "interrupted" not in terminal.type("two\n", expect="TWO")
        terminal.type("\x04", expect="ready>")
        terminal.type("echo code=$?\n", expect="code=3")
    finally:
        terminal.close()
    assert not list(laptop.temporary.iterdir())


@pytest.mark.parametrize(
    ("ours", "exceptions"),
    [
        ({}, None),
        ({"HTTPS_PROXY": "http://proxy"}, "127.0.0.1"),
        ({"https_proxy": "http://proxy", "no_proxy": ".corp,"}, ".corp,127.0.0.1"),
        ({"ALL_PROXY": "socks5://proxy", "NO_PROXY": "*"}, "*"),
    ],
)
def test_the_command_keeps_its_web_proxy_but_not_for_the_forwarder(ours, exceptions):
    expected = dict.fromkeys(["NO_PROXY", "no_proxy"] if exceptions else [], exceptions)
    assert environment(ours, Path("file")) == ours | expected | {"KUBECONFIG": "file"}

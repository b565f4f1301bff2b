"""A small daemon as a real process: signals, systemd, and crashes."""

import platform
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import islice

import pytest

from kubegate.runtime.tasks import MAX_CRASHES
from kubegate.wire.sockets import is_readable
from tests.support import REPOSITORY

PROGRAM = """
import gc, resource, sys, weakref, gevent
from kubegate.runtime import daemon, log, memory

def crash():
    raise KeyError("a secret")

def abandon_an_old_cycle():
    cycle = Sample()
    cycle.itself = cycle
    weakref.finalize(cycle, log.info, "freed")
    gc.collect()

def faults_of_one_turn():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    buffers = [b"x" * (256 << 10) for _ in range(16)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def report_faults():
    first, _, third = (faults_of_one_turn() for _ in range(3))
    log.info("faults", third_is_free=third < first / 10)

class Sample:
    name, runs = "sample", 0
    def start(self, tasks):
        {start}
    def drain(self):
        gevent.sleep({drain})
        log.info("drained")
    def crash_twice(self):
        self.runs += 1
        if self.runs < 3:
            crash()
        log.info("recovered")

log.configure()
sys.exit(daemon.run(Sample()))
"""


@pytest.fixture
def launch():
    processes = []

    def start(start="pass", drain=0, env=None):
        command = [sys.executable, "-c", PROGRAM.format(start=start, drain=drain)]
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, stderr=pipe, text=True, cwd=REPOSITORY, env=env))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def logs(process, words):
    return any(words in line for line in process.stderr)


def test_it_drains_on_sigterm_and_keeps_systemd_informed(launch, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        process = launch(env={"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "150000"})
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        # A full queue would drop STOPPING=1, so it is emptied while the watchdog cannot fill it.
        process.send_signal(signal.SIGSTOP)
        while is_readable(systemd.fileno()):
            systemd.recv(99)
        process.terminate()
        process.send_signal(signal.SIGCONT)
        assert b"STOPPING=1" in iter(lambda: systemd.recv(99), None)
    assert logs(process, "drained")
    assert process.wait(60) == 0


def test_a_busy_systemd_is_not_waited_for_and_still_hears_of_readiness(launch, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, ExitStack() as senders:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        with suppress(BlockingIOError):
            while True:  # A sender each, so that it is the receiver's queue that fills.
                other = senders.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
                other.sendto(b"another unit", socket.MSG_DONTWAIT, systemd.getsockname())
        start = "gevent.spawn_later(0.1, log.info, 'the loop runs')"
        process = launch(start, env={"NOTIFY_SOCKET": systemd.getsockname()})
        assert logs(process, "cannot notify systemd")
        assert logs(process, "the loop runs")
        assert b"READY=1" in iter(lambda: systemd.recv(99), None)


def test_a_second_signal_cuts_the_drain_short(launch):
    process = launch(drain=600)
    assert logs(process, "started")
    process.send_signal(signal.SIGINT)
    assert logs(process, "draining")
    process.terminate()
    assert process.wait(60) == 0


def test_a_task_that_crashes_is_run_again(launch):
    assert logs(launch("tasks.spawn('flaky', self.crash_twice)"), "recovered")


def test_a_task_for_one_peer_may_crash_any_number_of_times(launch):
    process = launch("tasks.spawn_for_peer('bad peer', crash)")
    crashes = (line for line in process.stderr if "unexpected error" in line and "bad peer" in line)
    assert len(list(islice(crashes, MAX_CRASHES + 2))) == MAX_CRASHES + 2
    process.terminate()
    assert process.wait(60) == 0


@pytest.mark.parametrize(
    "start",
    [
        "tasks.spawn('doomed', crash)",
        "gevent.spawn(crash)",
        "gevent.get_hub().loop.timer(0.01).start(crash)",
    ],
)
def test_what_cannot_be_run_again_ends_the_process(launch, start):
    process = launch(start)
    _, output = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "KeyError" in output
    assert "a secret" not in output


def test_a_quiet_daemon_frees_what_only_the_garbage_collector_can(launch):
    hurry = "memory.FULL_COLLECTION_SECONDS = 0.1; memory.FULL_COLLECTION_CPU_SHARE = 1"
    process = launch(f"{hurry}; gevent.spawn(abandon_an_old_cycle)")
    assert logs(process, "freed")
    assert process.poll() is None


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other C libraries are not tuned")
def test_the_buffers_of_one_turn_are_used_again_in_the_next(launch):
    process = launch("report_faults()")
    assert "third_is_free=True" in next(line for line in process.stderr if "faults" in line)

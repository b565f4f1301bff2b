import subprocess
import sys

import gevent

from kubegate.runtime.timer import Timer
from tests.support import REPOSITORY

MANY_TIMERS = """
import gevent
from kubegate.runtime.timer import Timer

for _ in range(100):
    Timer().start(0, int)
    timer = Timer()
    timer.start(60, int)
    timer.start(60, int)
    timer.cancel()
    gevent.sleep(0.002)
"""
A_DROPPED_WATCHER = "import gevent; gevent.get_hub().loop.timer(1)"


def run_on_libuv(program):
    pretend = {"PRETEND_TO_BE": "win32", "PYTHONPATH": str(REPOSITORY / "tests/laptop/hooks")}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=pretend, cwd=REPOSITORY, capture_output=True, timeout=120)


def test_a_new_start_takes_the_place_of_the_pending_call():
    timer, calls = Timer(), []
    timer.start(0, calls.append, "first")
    timer.start(0.01, calls.append, "second")
    assert timer.pending
    while timer.pending:
        gevent.sleep(0.01)
    assert calls == ["second"]


def test_a_cancelled_call_is_not_made():
    timer, calls = Timer(), []
    timer.start(0, calls.append, "cancelled")
    timer.cancel()
    gevent.sleep(0.01)
    assert (calls, timer.pending) == ([], False)


def test_a_call_may_start_its_own_timer_again():
    timer, calls = Timer(), []

    def count():
        calls.append(timer.pending)
        if len(calls) < 3:
            timer.start(0, count)

    timer.start(0, count)
    while timer.pending:
        gevent.sleep(0.01)
    assert calls == [False] * 3


def test_on_libuv_no_watcher_is_dropped_unclosed():
    assert b"dropped without close()" in run_on_libuv(A_DROPPED_WATCHER).stderr
    result = run_on_libuv(MANY_TIMERS)
    assert (result.returncode, result.stderr) == (0, b"")


def test_no_other_code_makes_the_loops_own_timers():
    sources = (
        path for init in REPOSITORY.glob("*/__init__.py") for path in init.parent.rglob("*.py")
    )
    makers = {path for path in sources if "loop.timer(" in path.read_text()}
    others = {path for path in makers if not path.is_relative_to(REPOSITORY / "tests")}
    assert others == {REPOSITORY / "kubegate/runtime/timer.py"}

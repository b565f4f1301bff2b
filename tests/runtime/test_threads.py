"""Blocking calls in threads: one that hangs holds up only those who wait for it."""

import threading

import gevent
import pytest

from kubegate.runtime import threads
from kubegate.runtime.threads import Threads


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def test_a_call_returns_or_raises_what_its_work_does():
    assert Threads().call("parsing", int, "7", timeout=30) == 7
    with pytest.raises(ValueError, match="invalid literal"):
        Threads().call("parsing", int, "x", timeout=30)


def test_any_number_of_callers_of_a_hung_label_take_one_thread(release, monkeypatch):
    pool, runs = Threads(), []

    def hang():
        runs.append(1)
        release.wait()

    for _ in range(2 * threads.MAX_THREADS):
        with pytest.raises(TimeoutError):
            pool.call("hung", hang, timeout=0)
    assert pool.call("another", len, "abc", timeout=30) == 3
    monkeypatch.setattr(threads, "STALLED_SECONDS", 0)
    assert pool.stalled() == ["hung"]
    release.set()
    pool.call("hung", hang, timeout=30)
    assert (runs, pool.stalled()) == ([1], [])


def test_different_calls_with_one_label_run_in_order(release):
    pool, written = Threads(), []

    def write(text):
        if text == "old":
            release.wait()
        written.append(text)

    with pytest.raises(TimeoutError):
        pool.call("file", write, "old", timeout=0)
    gevent.spawn_later(0.05, release.set)
    pool.call("file", write, "new", timeout=30)
    assert written == ["old", "new"]


def test_a_full_pool_makes_callers_wait_and_spares_the_other_pool(release):
    full = Threads()
    for number in range(threads.MAX_THREADS):
        with pytest.raises(TimeoutError):
            full.call(f"hung {number}", release.wait, timeout=0)
    with pytest.raises(TimeoutError):
        full.call("one more", len, "abc", timeout=0.05)
    assert Threads().call("one more", len, "abc", timeout=30) == 3
    release.set()
    assert full.call("one more", len, "abc", timeout=30) == 3

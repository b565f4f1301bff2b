"""The fault run's own checks can fail, and its schedule always leaves a control plane."""

import random
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest

from demo.client import dial
from tests.chaos import faults, held, memory, schedule, traffic, watchers
from tests.chaos.verdict import Judge, Observations, broken_promises
from tests.support import eventually, read_to_end, server


def test_a_seed_fixes_the_rounds_and_every_kind_of_fault_comes_up():
    rounds = list(islice(schedule.rounds(7, 30), 70))
    assert rounds == list(islice(schedule.rounds(7, 30), 70))
    assert rounds != list(islice(schedule.rounds(8, 30), 70))
    struck = {(fault.action, fault.subject) for round_ in rounds for fault in round_.faults}
    assert all(callable(getattr(faults, action)) for action, _ in struck)
    assert sorted({action for action, _ in struck}) == schedule.actions()
    for action in ("kill", "freeze", "restart"):
        assert {(action, program) for program in schedule.HOSTS_BY_PROGRAM} <= struck


def test_every_round_spares_a_control_plane_and_kills_no_daemon_whose_memory_is_measured():
    for round_ in islice(schedule.rounds(1, 30), 1000):
        for fault in round_.faults:
            assert round_.healthy_control_plane not in fault.hosts
            assert fault.action not in schedule.FATAL or fault.host not in schedule.NEVER_KILLED


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        (lambda data: data, (1, 0, 0)),
        (lambda data: data[:-1], (0, 1, 0)),
        (lambda data: data[1:], (0, 0, 1)),
        (lambda data: data + b"!", (0, 0, 1)),
    ],
    ids=["exact", "cut short", "a byte lost", "a byte added"],
)
def test_a_stream_passes_fails_or_is_wrong(answer, score, monkeypatch):
    monkeypatch.setattr(traffic, "PAUSE_SECONDS", 0)
    violations = []
    with server(lambda sock: sock.sendall(answer(read_to_end(sock)))) as target:
        exchange = partial(traffic.echo_exactly, partial(dial, target.address), random.Random(1))
        flow = traffic.Flow("echo", exchange, violations)
        flow.step()
    assert (flow.passed, flow.failed, len(violations)) == score


@pytest.mark.parametrize(("sent", "wrong"), [(b"\0\0\0\6ab", 0), (b"\0\0\0\6a", 1), (b"", 1)])
def test_a_target_tells_a_whole_stream_from_a_cut_one(sent, wrong):
    violations = []
    with (
        server(partial(traffic.echo_to_the_end, violations)) as target,
        dial(target.address) as sock,
    ):
        sock.sendall(sent)
        sock.shutdown(socket.SHUT_WR)
        assert read_to_end(sock) == sent
    assert len(violations) == wrong


def test_a_silent_or_unready_node_is_wrong_unless_it_was_cut_off():
    nodes = watchers.NodeWatcher(SimpleNamespace(cp_names=["cp1"], worker_names=["w1", "w2"]))
    for name in ("w1", "w2"):
        nodes.observe(name, 100, True)
        nodes.observe(name, 130, False)
    wrong = ["w1 was NotReady", "w1 went 30 s without renewing its lease"]
    assert nodes.take_findings({"w2"}) == (30, wrong)
    assert nodes.take_findings(set()) == (0, [])


def one_ready_node(leases):
    """A cluster whose list of leases is whatever `leases` returns."""

    def api(path, on):
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        return {"items": leases()} if path.endswith("/leases") else ready

    return SimpleNamespace(cp_names=["cp1"], worker_names=["w1"], api=api, node_ready=bool)


def test_a_watcher_waits_for_a_lease_that_a_ready_kubelet_has_yet_to_make():
    lease = {"metadata": {"name": "w1"}, "spec": {"renewTime": "2030-01-01T00:00:00Z"}}
    answers = iter([[], []])
    with watchers.NodeWatcher(one_ready_node(lambda: next(answers, [lease]))) as nodes:
        eventually(lambda: not nodes.lagging(since=1))


def test_a_watcher_that_dies_fails_the_run_with_its_own_error():
    with ExitStack() as stack:
        nodes = stack.enter_context(watchers.NodeWatcher(one_ready_node(lambda: [{}])))
        with pytest.raises(RuntimeError, match=r"KeyError.*metadata"):
            eventually(lambda: not nodes.lagging(since=1), timeout=20)
        with pytest.raises(RuntimeError, match=r"KeyError.*metadata"):
            stack.close()


def test_a_count_that_stays_above_its_baseline_is_a_leak():
    watcher = watchers.LeakWatcher({"a": 3, "b": 3})
    assert watcher.leaks({"a": 3, "b": 4}) == ["b stays at 4 or more, and was 3"]
    assert watcher.leaks({"a": 4, "b": 5}) == ["b stays at 4 or more, and was 3"]
    assert watcher.leaks({"a": 4, "b": 3}) == []


@pytest.mark.parametrize("partial_reading", [{"links": 2}, {"fds": 20, "links": 1}])
def test_a_reading_with_something_absent_clears_no_count(partial_reading):
    watcher = watchers.LeakWatcher({"fds": 20, "links": 2})
    assert "is missing, or below" in watcher.leaks(partial_reading)[0]
    assert watcher.leaks({"fds": 21, "links": 2}) == ["fds stays at 21 or more, and was 20"]


def test_a_daemon_without_metrics_is_not_counted_as_holding_nothing():
    with pytest.raises(ConnectionError, match="does not report its descriptors"):
        watchers.resource_counts([SimpleNamespace(get=lambda _: (503, ""))])


def round_of(*actions, host="w1", subject=""):
    return schedule.Round(tuple(schedule.Fault(action, host, subject) for action in actions), 2)


ONE = Counter({"w1": 1})


@pytest.mark.parametrize(
    ("round_", "seen", "broken"),
    [
        (round_of("reload"), Observations(), 0),
        (round_of("reload"), Observations(cut_connections=ONE), 1),
        (round_of("stall_logs", "add_node"), Observations(failed_exchanges=ONE), 1),
        (round_of("stall_logs", "kill"), Observations(failed_exchanges=ONE), 0),
        (round_of("slow_down"), Observations(failed_exchanges=ONE), 0),
        (round_of("slow_down"), Observations(cut_connections=ONE), 1),
        (round_of("lose_packets"), Observations(kubelet_restarts=ONE), 1),
        (round_of("kill", subject="proxy"), Observations(kubelet_restarts=ONE + ONE), 0),
        (round_of("kill", subject="proxy"), Observations(kubelet_restarts=ONE + ONE + ONE), 1),
        (round_of("kill", host="w2", subject="proxy"), Observations(kubelet_restarts=ONE), 1),
    ],
)
def test_what_a_round_may_cost_depends_on_its_faults(round_, seen, broken):
    assert len(broken_promises(round_, seen)) == broken


def test_starvation_excuses_a_round_but_not_a_run():
    judge, round_ = Judge(), round_of("reload")
    assert judge.judge(round_, Observations(cut_connections=ONE, starved_seconds=0.2))[0]
    starved = Observations(cut_connections=ONE, starved_seconds=3)
    assert judge.judge(round_, starved) == ([], ["1 held connections were cut on w1"])
    assert "too busy to tell" in judge.judge(round_, starved)[0][-1]


@pytest.mark.parametrize(
    ("size_at", "seconds", "verdict"),
    [
        (lambda t: 60 + min(t, 600) / 100, 3600, "levels off"),
        (lambda t: 60 + t / 1000, 3600, "STILL GROWS, by 3.6 MB/h"),
        (lambda t: 60 + t**0.5 / 6, 3600, "slows, to 5.4 MB/h"),
        (lambda t: 60, 60, "too short a run to tell"),
    ],
)
def test_the_report_says_whether_memory_levels_off(size_at, seconds, verdict):
    samples = [(at, {"gate@cp3": size_at(at)}) for at in range(seconds + 1)]
    assert list(memory.report(samples))[-1].endswith(verdict)


@pytest.mark.parametrize("alive", [True, False])
def test_a_held_stream_that_was_cut_is_told_from_one_that_lives(alive):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"\0\0\0\5" + b"!" * alive)
        theirs.shutdown(socket.SHUT_WR)
        assert held.echoes_stream(ours) is alive


def test_the_pipe_that_a_daemon_keeps_for_splice_is_told_from_a_leak():
    def pipes_after(code):
        program = [sys.executable, "-c", f"import os; {code}; print(flush=True); input()"]
        with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            found = watchers.splice_pipes(process.pid)
            process.kill()
        return found

    assert pipes_after("os.close(os.pipe()[0])") == 0
    assert pipes_after("os.pipe()") == 1
    assert pipes_after("os.pipe(); os.pipe()") == 1

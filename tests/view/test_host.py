"""How a daemon tells whether its neighbours run, are down, or were never installed."""

import json
import os
import shutil

import pytest

from kubegate.runtime.tasks import Tasks
from kubegate.runtime.threads import DISK
from kubegate.view import host
from kubegate.view.host import HostDaemons, socket_path
from kubegate.view.model import PartName, State
from tests.support import eventually


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "LISTEN_CHECK_SECONDS", 0.05)
    tasks, started = Tasks(), []

    def start(part, version="1", tasks=tasks):
        daemon = HostDaemons(folder, part)
        daemon.serve(lambda _: json.dumps({"state": "ready", "version": version}).encode(), tasks)
        eventually(lambda: daemon._listener)
        started.append(daemon)
        return daemon

    start.folder = folder = tmp_path / ("longer-than-a-socket's-path-" * 4)
    yield start
    tasks.stop()
    for daemon in started:
        daemon._listener.close()


def start_and_end(start, part):
    tasks = Tasks()
    daemon = start(part, "ended", tasks)
    tasks.stop()
    # A check that is still in its thread would find the socket closed, and listen again.
    eventually(lambda: not DISK.is_busy(f"binding {socket_path(start.folder, part)}"))
    daemon._listener.close()


def states(daemon):
    return {str(name): part.state for name, part in daemon.report().items()}


def test_a_socket_that_is_left_behind_shows_a_daemon_that_is_down(start):
    agent = start(PartName.AGENT)
    start(PartName.PROXY)
    start_and_end(start, PartName.REPOINT)
    assert states(agent) == {"agent": State.READY, "proxy": State.READY, "repoint": State.DOWN}
    [problem] = agent.report()[PartName.REPOINT].problems
    assert str(socket_path(start.folder, PartName.REPOINT)) in problem.cure


def test_a_daemon_takes_its_socket_back_from_a_failed_successor_and_after_a_deletion(start):
    agent = start(PartName.AGENT)
    start(PartName.GATE, "first")
    start_and_end(start, PartName.GATE)
    eventually(lambda: agent.report()[PartName.GATE].version == "first")
    shutil.move(start.folder, start.folder.with_name("deleted"))
    eventually(lambda: states(agent).get("gate") is State.READY)


def test_under_systemd_the_units_say_what_is_installed(start, tmp_path, monkeypatch):
    for name in ("ENABLED_UNITS", "RUNNING_UNITS"):
        monkeypatch.setattr(host, name, tmp_path)
    monkeypatch.setenv("INVOCATION_ID", "ours")
    (tmp_path / "invocation:kubegate-agent.service").symlink_to("ours")
    (tmp_path / "kubegate-proxy.service").symlink_to("enabled")
    (long_running := tmp_path / "invocation:kubegate-repoint.service").symlink_to("another")
    os.utime(long_running, (0, 0), follow_symlinks=False)
    agent = start(PartName.AGENT)
    start_and_end(start, PartName.LOCKDOWN)  # Its unit has been removed.
    assert states(agent) == {"agent": State.READY, "proxy": State.DOWN, "repoint": State.OLD}

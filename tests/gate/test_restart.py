import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import pytest

from demo.client import dial
from demo.daemon import DaemonProcess
from gateway.gate import worker
from gateway.gate.report import ProcessReport
from gateway.gate.server import DrainPlan
from gateway.gate.settings import Settings
from kubegate.runtime.status import Timeline
from kubegate.runtime.tasks import Tasks, wait_until
from kubegate.wire.address import HostPort, parse_ip
from tests.gate.rig import PATIENT, rig
from tests.support import eventually, free_port, gone, is_closed


@contextmanager
def steady_traffic(r, new_client=None):
    """New connections all the time, each of which must be served, on both ports."""
    done, served = Event(), []

    def keep_connecting():
        while not done.wait(0.005):
            with (new_client or r.direct)() as client:
                served.append(client.get("/version").status)
            r.probe()

    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(keep_connecting)
        try:
            yield
            count = len(served)
            eventually(lambda: traffic.done() or len(served) > count + 5, "more traffic")
        finally:
            done.set()
        traffic.result()
    assert set(served) == {200}


def workers(r, gate=None):
    return [row["pid"] for row in (gate or r.gate).status()["tables"]["workers"] if row["ok"]]


def await_workers(r, count, without=(), gate=None):
    def all_there():
        pids = workers(r, gate)
        return pids if len(pids) == count and not set(pids) & set(without) else None

    return eventually(all_there, f"{count} workers")


def test_workers_share_the_port_and_one_view_and_are_replaced():
    with rig("--workers=2") as r, ExitStack() as stack:
        main, other = await_workers(r, 2)
        ticket, held = r.ticket("spread"), []
        for stopped in (main, other):
            os.kill(stopped, signal.SIGSTOP)
            held += [stack.enter_context(r.door(ticket)) for _ in range(3)]
            os.kill(stopped, signal.SIGCONT)
        eventually(
            lambda: [row["open_connections"] for row in r.table("workers")] == [3, 3],
            "an even split",
        )
        assert r.count(reason="ticket") == 6
        started = r.gate.metric("kubegate_process_start_time_seconds", process="worker2")
        assert started > r.gate.metric("kubegate_process_start_time_seconds", process="main") > 0
        assert r.table("subjects") == [
            {"subject": "spread", "reason": "ticket", "open_connections": 6}
        ]
        r.revoke("spread")
        assert all(map(is_closed, held))

        os.kill(other, signal.SIGKILL)
        _, replacement = await_workers(r, 2, without=[other])
        assert r.count(reason="ticket") == 6
        assert r.gate.metric("kubegate_gate_worker_restarts_total") == 1

        os.kill(main, signal.SIGKILL)
        eventually(lambda: gone(replacement), "the orphan to leave")


def test_the_greenlets_of_every_worker_are_counted():
    with rig("--workers=2") as r, ExitStack() as held:
        main, _ = await_workers(r, 2)
        ticket = r.ticket()
        os.kill(main, signal.SIGSTOP)
        for _ in range(100):
            held.enter_context(dial(r.host.address)).sendall(b"\x16")  # A greenlet awaits more.
        held.enter_context(r.door(ticket))  # It is accepted last.
        os.kill(main, signal.SIGCONT)
        eventually(lambda: r.gate.metric("kubegate_greenlets") > 100, "the worker's greenlets")


def test_a_stopping_gate_fails_the_probe_first_and_lets_connections_finish():
    with rig("--workers=2", "--drain-timeout=5m", "--shutdown-delay=1s") as r:
        pids = await_workers(r, 2)
        with r.direct() as early:
            assert early.get("/version").status == 200
            r.gate.terminate()
            r.await_probe(503)
            with r.direct() as late:
                assert late.get("/version").status == 200
            assert (early.get("/version").status, early.connections) == (200, 1)
        assert r.gate.wait() == 0
        assert all(map(gone, pids))


def test_a_drain_has_an_end():
    with rig("--drain-timeout=200ms") as r:
        sock = r.door(r.ticket("stayer"))
        assert r.gate.stop() == 0
        assert is_closed(sock)
        eventually(lambda: r.events("connection", subject="stayer", cause="the gate stopped"))


def test_a_reload_refuses_nobody_and_a_failed_one_changes_nothing(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("{}")
    with rig("--workers=2", f"--config={config}", autostart=False) as r:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.bind(str(r.stack.dir / "notify"))
            systemd.settimeout(30)
            r.gate.env["NOTIFY_SOCKET"] = systemd.getsockname()
            r.gate.start().wait_ready()
            old = await_workers(r, 2)
            os.kill(old[0], signal.SIGSTOP)
            at_the_worker = r.door(r.ticket("leaver"))
            os.kill(old[0], signal.SIGCONT)
            with r.holder(r.ticket("leaver")) as client, steady_traffic(r):
                assert client.get("/version").status == 200
                config.write_text("gate: {mode: nonsense}")
                os.kill(r.gate.pid, signal.SIGHUP)
                eventually(
                    lambda: r.events("the successor did not start, so this gate stays"), "a report"
                )
                assert workers(r) == old

                config.write_text("gate: {mode: audit}")
                os.kill(r.gate.pid, signal.SIGHUP)
                new = await_workers(r, 2, without=old)
                assert r.gate.status()["figures"]["mode"] == "audit"
                assert (client.get("/version").status, client.connections) == (200, 1)
                r.revoke("leaver")  # The old gate still enforces on what it holds.
                assert is_closed(at_the_worker)
                assert r.gate.wait() == 0
            said = iter(lambda: systemd.recv(100), b"STOPPING=1")
            assert b"MAINPID=%d" % new[0] in list(said)
        assert all(map(gone, old))
        causes = [line["cause"] for line in r.events("connection", subject="leaver")]
        assert ["revoked" in cause for cause in causes] == [True, True]


def test_a_second_gate_stands_by_until_the_first_stops():
    with rig(constants=PATIENT) as r:
        second = DaemonProcess(r.stack.workspace, "second", [], r.gate.admin)
        second.command, second.env = r.gate.command, r.gate.env
        with steady_traffic(r):
            second.start()
            eventually(lambda: "standing by" in second.log(), "the second gate to stand by")
            assert workers(r) == [r.gate.pid]
            r.gate.terminate()
            assert r.gate.wait() == 0
            assert await_workers(r, 1) == [second.pid]
        assert second.metric("kubegate_gate_probes_total", result="unready") == 0
        second.stop()
        with pytest.raises(ConnectionRefusedError):
            dial(r.host.address)


def test_a_proxy_fails_no_request_through_the_reload_of_its_only_gate():
    with rig(parts=("gate", "proxy")) as r:
        old = r.gate.pid
        r.stack.wait_linked()
        r.stack.balancer.stop()
        with steady_traffic(r, lambda: r.stack.client(r.worker.proxy_address)):
            os.kill(old, signal.SIGHUP)
            assert r.gate.wait() == 0
        assert await_workers(r, 1, without=[old])


def test_a_hung_worker_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "HUNG_SECONDS", 2)
    loopback = parse_ip("127.0.0.1")
    nobody = HostPort(str(loopback), free_port())
    settings = Settings(node_ips=(loopback,), api_server=nobody, state_dir=tmp_path, workers=2)
    pool = worker.WorkerPool(settings, Timeline())

    def serving():
        row = pool.rows(ProcessReport())[1]
        return row["pid"] if row["ok"] else None

    pool.start(Tasks(), [])
    try:
        wait_until(serving, 60)
        os.kill(hung := serving(), signal.SIGSTOP)
        pool.reports()  # A scrape does not hang with it.
        wait_until(lambda: serving() not in (None, hung), 60)
        assert serving() not in (None, hung)
        assert gone(hung)
    finally:
        pool.drain(DrainPlan())
        pool.wait()

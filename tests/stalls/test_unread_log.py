"""A gate whose standard error nobody reads keeps serving, and says what it dropped."""

import json
import os
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from demo.client import dial
from demo.serving import in_thread
from demo.stack import Stack
from tests.support import eventually

DROPPED = "kubegate_log_lines_dropped_total"
# A smaller queue, in each of the gate's processes, fills after a few connections.
SMALL_QUEUE = "from kubegate.runtime import log_queue\nlog_queue.MAX_QUEUED_BYTES = 8192\n"


def full_pipe():
    reader, writer = os.pipe()
    return reader, fill(writer)


def full_socket():
    """As journald's stream is."""
    reader, writer = (sock.detach() for sock in socket.socketpair())
    return reader, fill(writer)


def fill(writer):
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    return writer


@pytest.fixture(params=[full_pipe, full_socket])
def gate(request):
    """A gate with two workers, whose log is stalled from before its first line."""
    flags = {"gate": ["--workers", "2", "--log-format", "json"]}
    with Stack(1, 0, parts=["gate"], flags=flags, autostart=False) as stack:
        host = stack.control_planes[0]
        (stack.dir / "sitecustomize.py").write_text(SMALL_QUEUE)
        env = host.gate.env | {"PYTHONPATH": str(stack.dir)}
        reader, writer = request.param()
        process = subprocess.Popen(
            host.gate.command, stderr=writer, env=env, start_new_session=True
        )
        log = open(reader, "rb")  # noqa: SIM115
        os.close(writer)
        try:
            eventually(lambda: host.gate.metric("kubegate_gate_workers") == 2, "both workers")
            yield stack, process, log
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            log.close()


def overflow(stack):
    host = stack.control_planes[0]
    for _ in range(100):
        with stack.client(host.address) as client:
            assert client.get("/version").status == 200
    eventually(lambda: host.gate.metric(DROPPED), "a dropped line")


def probe(host):
    with dial(host.probe) as sock:
        sock.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
        return sock.recv(99)


def test_it_serves_counts_and_reports_the_loss_when_the_log_is_read_again(gate):
    stack, process, log = gate
    host = stack.control_planes[0]
    with stack.client(host.address) as held:
        assert held.get("/version").status == 200
        overflow(stack)
        assert held.get("/version").status == 200
    eventually(lambda: b" 200 " in probe(host), "the probe to pass")
    assert any("log lines were dropped" in text for text in host.gate.status()["warnings"])

    lines = []
    reader = in_thread(lambda: lines.extend(line for line in log if line.strip()))

    def reported():
        events = map(json.loads, list(lines))  # Fails if two workers' lines were mixed.
        return sum(each["count"] for each in events if each["event"] == "log lines were dropped")

    eventually(lambda: reported() == host.gate.metric(DROPPED), "every loss to be reported")
    process.terminate()
    assert process.wait(60) == 0
    reader.join(60)
    assert json.loads(lines[-1])["event"] == "stopped"


@pytest.mark.parametrize("gate", [full_socket], indirect=True)
def test_it_stops_although_its_last_lines_cannot_be_written(gate):
    _, process, _ = gate
    process.terminate()
    assert process.wait(60) == 0

"""What the gate does while the disk or name lookups hang, or a worker talks nonsense."""

import os
import pickle
import signal
import socket

import pytest

from gateway.gate.worker import WorkerChannel
from tests.gate.rig import rig, status
from tests.stalls.test_hung_disk import hooks, hung
from tests.support import eventually, stopped


def test_traffic_waits_for_no_lookup_of_the_api_server_and_no_handover_socket():
    with rig(autostart=False) as r:
        flag = r.stack.dir / "hang"
        r.api.address = r.api.address._replace(host="127.0.0.1", port=r.stack.workspace.free_port())
        with stopped(r.api):
            pass
        r.gate.command.append(f"--api-server=localhost:{r.api.address.port}")
        r.gate.env = r.gate.env | hooks(flag)
        taken = socket.create_server(r.host.address)
        r.gate.start().wait_live()
        eventually(lambda: r.gate.metric("kubegate_gate_api_server_ready"), "the first lookup")
        with hung(flag):
            taken.close()
            r.await_probe(200)
            assert status(r.direct()) == status(r.holder(r.ticket())) == 200
            with stopped(r.api):
                r.await_probe(503)
            r.await_probe(200)
        assert "LOOP WAITS" not in r.gate.log()

        old = r.gate.pid
        os.kill(old, signal.SIGHUP)
        assert r.gate.wait() == 0
        assert status(r.direct()) == 200


@pytest.mark.parametrize(
    "sent", [b"cgateway.gate.report\nFromTheFuture\n.", b"cno_such_module\nA\n.", b"?", b""]
)
def test_a_message_that_cannot_be_read_ends_only_the_channel(sent):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(pickle.dumps("first") + sent)
    channel = WorkerChannel(ours.detach())
    assert channel.receive() == "first"
    with pytest.raises(ConnectionAbortedError):
        channel.receive()
    channel.close()

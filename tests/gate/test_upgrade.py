"""A running gate whose installed code is replaced by another release's, in both directions."""

import os
import signal
import subprocess
import sys

import pytest

from demo.stack import OUTSIDER
from gateway.tickets import configmap
from gateway.tickets.policy import Policy
from kubegate.link.messages import Hello, Renewal, Role, encode
from tests.gate.rig import rig, status
from tests.gate.test_restart import await_workers, steady_traffic
from tests.gate.wire import client_hello
from tests.support import REPOSITORY, eventually, gone, is_closed
from tests.tickets.test_issued import URL, issuer

RELEASE = "7d25795"


@pytest.fixture
def released(tmp_path):
    """A folder with the source of release 0.1.0."""
    command = ["git", "-c", "safe.directory=*", "archive", RELEASE]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.fail(f"this needs commit {RELEASE}; run `git fetch --unshallow`: {archive.stderr}")
    (folder := tmp_path / "released").mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def replace_the_worker(r):
    """The new one runs the installed code. It must serve, and its counts must reach the page."""
    main, old = await_workers(r, 2)
    os.kill(old, signal.SIGKILL)
    await_workers(r, 2, without=[old])
    relayed = r.count(path="relay", reason="inside")
    os.kill(main, signal.SIGSTOP)
    try:
        assert status(r.direct()) == status(r.client(OUTSIDER)) == 200
        assert is_closed(r.from_balancer(client_hello()))
        r.door(r.ticket(client_key="k" * 43)).close()  # For a reason that the release lacks.
        held = r.door(r.ticket("holder"))
    finally:
        os.kill(main, signal.SIGCONT)
    # A report from before the last connection can show one that is open, too.
    eventually(lambda: "holder" in [row["subject"] for row in r.table("tickets")], "its report")
    eventually(lambda: r.table("workers")[1]["open_connections"] == 1, "the others to close")
    assert [row["subject"] for row in r.table("tickets")] == ["holder"]
    assert [row["source"] for row in r.table("audit")] == [OUTSIDER]
    assert r.count(reason="bad_proxy_header") == 1
    assert r.count(path="relay", reason="inside") == relayed + 1
    assert r.gate.metric("kubegate_gate_bytes_total", direction="in") > 0
    assert r.gate.metric("kubegate_gate_worker_restarts_total") == 1
    held.close()


def reload(r):
    """No connection is refused, and an open one stays."""
    old = await_workers(r, 2)
    with r.holder(r.ticket()) as client, steady_traffic(r):
        assert client.get("/version").status == 200
        os.kill(old[0], signal.SIGHUP)
        await_workers(r, 2, without=old)
        assert (client.get("/version").status, client.connections) == (200, 1)
    eventually(lambda: all(map(gone, old)), "the old processes to exit")


def test_workers_and_reloads_cross_an_upgrade_and_a_rollback(released, tmp_path):
    installed = tmp_path / "installed"

    def install(source):
        (link := tmp_path / "next").symlink_to(source)
        link.replace(installed)

    def runs_the_release():
        return "peers" not in r.gate.status()["tables"]

    with rig("--workers=2", "--mode=audit", autostart=False) as r:
        install(released)
        r.gate.env["PYTHONPATH"] = str(installed)
        r.change_policy(
            lambda policy: policy.trust_issuer(issuer()).revoke_subject(f"{URL}#a", 2**32)
        )
        r.gate.start().wait_ready()
        await_workers(r, 2)
        eventually(lambda: r.events("ticket policy changed", revocations=1), "the policy")

        install(REPOSITORY)
        replace_the_worker(r)
        assert runs_the_release()
        reload(r)
        assert not runs_the_release()

        install(released)
        replace_the_worker(r)
        reload(r)
        assert runs_the_release()


def test_the_release_reads_a_policy_that_is_larger_than_it_would_write(released):
    revoked = {f"{number:024x}": 9_000_000_000 for number in range(17_500)}
    text = configmap.encode(Policy(revoked_tickets=revoked))
    assert len(text) > configmap.MAX_POLICY_BYTES
    program = (
        "import sys; from gateway.tickets import configmap as c;"
        "print(c.__file__, len(c.decode(sys.stdin.read()).revoked_tickets))"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", program], cwd=released, input=text, text=True
    )
    assert said.split() == [str(released / "gateway/tickets/configmap.py"), "17500"]


def test_the_release_ignores_a_proof_and_a_renewal_on_a_link(released):
    lines = map(encode, (Hello("w1", Role.PROXY, ticket="t", proof="p"), Renewal("newer")))
    program = (
        "import sys; from kubegate.cluster import messages as m;"
        "hello, renewal = map(m.decode, sys.stdin.buffer); print(m.__file__, hello.ticket, renewal)"
    )
    command = [sys.executable, "-c", program]
    said = subprocess.check_output(command, cwd=released, input=b"\n".join(lines)).decode()
    assert said.split() == [str(released / "kubegate/cluster/messages.py"), "t", "None"]

"""Agents and tunnels that stop, freeze, restart and change their certificates."""

import json
import os
import select
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from demo.authority import Authority, Identity
from demo.client import TIMEOUT
from demo.daemon import KUBEGATE, DaemonProcess
from demo.stack import Stack
from kubegate.wire.address import HostPort
from tests.support import (
    assert_echoes,
    assert_no_defect,
    echo_server,
    eventually,
    frozen,
    is_closed,
    server,
    stopped,
)
from tests.tunnel.helpers import (
    PARTS,
    assert_is_kubelet,
    await_links,
    await_state,
    dials,
    refusal,
    states,
)

# A ping may go unanswered for half the silence timeout, which must outlast a stall of 3 s.
PATIENT = ["--drain-timeout=60s", "--silence-timeout=7s"]


@pytest.fixture(scope="module")
def running():
    flags = {"agent": PATIENT, "tunnel": [*PATIENT, "--agent-wait=20s"]}
    with Stack(control_planes=1, workers=1, parts=PARTS, flags=flags) as stack:
        yield stack
        assert_no_defect(*stack.daemons)


@pytest.fixture
def stack(running):
    for daemon in running.daemons:
        if not daemon.running:
            daemon.start()
    await_links(running)
    return running


@pytest.fixture
def cp(stack):
    return stack.control_planes[0]


@pytest.fixture
def worker(stack):
    return stack.workers[0]


@pytest.fixture
def pod(worker):
    with echo_server(worker.pod_ip(1)) as target:
        yield target


def test_a_stopping_agent_finishes_its_streams_and_takes_no_more(cp, worker, pod):
    with cp.dial(pod.address) as connection:
        worker.agent.terminate()
        await_state(cp, "draining", worker)
        before = dials(cp.agent, route="pod")
        with cp.dial(pod.address) as carried_by_another:
            assert_echoes(carried_by_another)
        assert dials(cp.agent, route="pod") == before + 1
        assert worker.agent.get("/readyz").status == 503
        assert_echoes(connection)
    assert worker.agent.wait() == 0


def test_a_dial_waits_for_an_agent_that_is_coming_back(stack, cp, worker):
    worker.agent.kill()
    with ThreadPoolExecutor() as pool:
        dial = pool.submit(cp.dial, worker.kubelet.address)
        eventually(lambda: cp.tunnel.metric("kubegate_tunnel_pending_dials") == 1)
        worker.agent.start()
        assert_is_kubelet(stack, dial.result(), worker)


def test_a_stopping_tunnel_finishes_its_streams_and_takes_no_more(cp, worker, pod):
    with cp.dial(pod.address) as connection:
        cp.tunnel.terminate()
        eventually(
            lambda: "draining" in [r["state"] for r in worker.agent.status()["tables"]["tunnels"]]
        )
        assert "tunnel on this control plane is stopping" in refusal(cp.dial, pod.address)
        assert_echoes(connection)
    assert cp.tunnel.wait() == 0
    assert not cp.socket.exists()


def test_a_successor_takes_over_while_the_old_tunnel_drains(stack, cp, worker, pod):
    admin = HostPort(cp.ip, stack.workspace.free_port())
    successor = DaemonProcess(
        stack.workspace, "successor", cp.tunnel.command[len(KUBEGATE) : -2], admin
    )
    successor.start().wait_live()
    try:
        assert b"address already in use" in successor.get("/readyz?verbose").body
        with cp.dial(pod.address) as old:
            cp.tunnel.terminate()
            successor.wait_ready()
            assert_is_kubelet(stack, cp.dial(worker.kubelet.address), worker)
            assert_echoes(old)
        assert cp.tunnel.wait() == 0
        assert_is_kubelet(stack, cp.dial(worker.kubelet.address), worker)
    finally:
        successor.kill()


def test_dials_wait_in_the_socket_that_systemd_holds_across_a_restart(stack, cp, worker, pod):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, ThreadPoolExecutor() as pool:
        systemd.bind(str(stack.dir / "notify"))
        systemd.settimeout(TIMEOUT)
        cp.tunnel.kill()
        cp.tunnel.env["NOTIFY_SOCKET"] = systemd.getsockname()
        cp.tunnel.start().wait_ready()
        del cp.tunnel.env["NOTIFY_SOCKET"]
        with cp.dial(pod.address) as old:
            cp.tunnel.terminate()
            while not (stored := socket.recv_fds(systemd, 4096, 1)[1]):
                pass
            dial = pool.submit(cp.dial, worker.kubelet.address, 4 * TIMEOUT)
            assert select.select(stored, [], [], TIMEOUT)[0], "the dial is not in the queue"
            assert_echoes(old)
        assert cp.tunnel.wait() == 0

        as_systemd = 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null'
        command = ["sh", "-c", as_systemd, "sh", *cp.tunnel.command]
        with subprocess.Popen(command, stdin=stored[0], env=cp.tunnel.env) as successor:
            os.close(stored[0])
            try:
                assert_is_kubelet(stack, dial.result(), worker)
                assert_is_kubelet(stack, cp.dial(worker.kubelet.address), worker)
            finally:
                successor.kill()


def test_the_port_opens_before_the_slow_imports(cp):
    cp.tunnel.kill()
    earlier = len(cp.tunnel.log())
    cp.tunnel.env["PYTHONPROFILEIMPORTTIME"] = "1"
    cp.tunnel.start().wait_ready()
    del cp.tunnel.env["PYTHONPROFILEIMPORTTIME"]
    before, _, after = cp.tunnel.log()[earlier:].partition("listening for agents")
    for library in ("OpenSSL", "flask", "google.protobuf"):
        assert (library in before, library in after) == (False, True)


@pytest.mark.parametrize("flag", ["--node-ip=0.0.0.0", f"--socket=/tmp/{'x' * 110}"])
def test_a_setting_that_cannot_work_is_named(running, flag):
    with pytest.raises(ChildProcessError, match=flag.partition("=")[0]):
        running.kubegate(*running.hosts[0].tunnel.command[len(KUBEGATE) :], flag)


def test_a_pod_dial_tries_another_agent_when_its_own_is_frozen(cp, worker, pod):
    with cp.dial(pod.address) as stranded, frozen(worker.agent):
        with cp.dial(pod.address) as connection:
            assert_echoes(connection)
        assert is_closed(stranded)
        row = cp.tunnel.status()["tables"]["nodes"][0]
        assert (row["node"], row["state"]) == (worker.name, "no agent")
        assert "silent" in row["detail"]


def test_an_agent_notices_a_silent_tunnel_behind_full_buffers(cp, worker):
    sending = threading.Event()

    def flood(connection):
        for _ in range(4096):
            connection.sendall(bytes(1 << 18))
            sending.set()

    with server(flood, worker.pod_ip(2)) as source, cp.dial(source.address) as connection:
        connection.sendall(b"?")
        while not sending.is_set():
            connection.recv(1 << 20)
        with frozen(cp.tunnel):
            eventually(lambda: source.open_connections == 0)
            eventually(lambda: "silent" in worker.agent.log())


@pytest.mark.parametrize("saved", [True, False], ids=["saved state", "no state"])
def test_a_tunnel_reaches_kubelets_while_no_api_server_answers(stack, cp, worker, saved):
    state = cp.state_dir("tunnel") / "tunnel-topology.json"
    eventually(state.exists)
    cp.tunnel.kill()
    if not saved:
        state.unlink()
    with stopped(cp.api):
        worker.agent.restart()  # It has only its saved list.
        cp.tunnel.start().wait_live()
        target = f"{worker.ip if saved else worker.name}:{worker.kubelet.address.port}"
        assert_is_kubelet(stack, cp.dial(target), worker)
        assert cp.tunnel.get("/readyz").status == (200 if saved else 503)


def test_a_deleted_node_carries_nothing(stack, cp, worker):
    stack.store.delete("nodes", cp.name)
    try:
        await_state(cp, "no such Node", cp)
        with echo_server(stack.plan.service_ip(1)) as service:
            cp.dial(service.address).close()
        assert (dials(cp.agent, route="service"), dials(worker.agent, route="service")) == (0, 1)
    finally:
        stack.store.put(cp.node)


def test_a_node_is_reached_after_it_is_deleted_and_registered_again(stack, cp, worker, pod):
    with cp.dial(pod.address) as connection:
        stack.store.delete("nodes", worker.name)
        await_state(cp, "no such Node", worker)
        assert "no Node has that name" in refusal(cp.dial, f"{worker.name}:10250")
        stack.authority.node(worker.name)
        stack.store.put(worker.node)
        await_state(cp, "linked", worker)
        assert_is_kubelet(stack, cp.dial(worker.kubelet.address), worker)
        assert_echoes(connection)


def test_an_agent_links_again_when_its_host_joins_under_another_name(stack, cp, worker, pod):
    def join_as(name):
        stack.authority.issue(f"node-{worker.name}", f"system:node:{name}", groups=["system:nodes"])

    with cp.dial(pod.address) as connection:
        join_as("renamed")
        eventually(lambda: "renamed" in states(cp))
        await_state(cp, "draining", worker)
        assert_echoes(connection)
    await_state(cp, "no agent", worker)
    join_as(worker.name)
    eventually(lambda: states(cp) == {cp.name: "linked", worker.name: "linked"})


def test_the_drain_timeout_ends_streams_that_outlast_it(cp, worker, pod):
    worker.agent.command.append("--drain-timeout=100ms")
    worker.agent.restart().wait_ready()
    await_state(cp, "linked", worker)
    with cp.dial(pod.address) as connection:
        assert worker.agent.stop() == 0
        assert is_closed(connection)


def test_the_whole_pki_rotates_with_no_restart_and_no_cut_stream():
    with Stack(control_planes=1, workers=2, parts=PARTS, autostart=False) as stack:
        (cp,), (steady, late) = stack.control_planes, stack.workers
        bundle, current = stack.dir / "bundle.crt", stack.dir / "kubelet-client-current.pem"
        bundle.write_bytes(stack.authority.cert.read_bytes())
        symlinked = Identity(current, current)
        configs = {
            cp.tunnel: stack.authority.kubeconfig("tunnel", cp.credential, "https://unused"),
            late.agent: stack.authority.kubeconfig("late", symlinked, "https://unused"),
        }
        for daemon, path in configs.items():
            trust_by_path(path, bundle)
            daemon.command += ["--kubeconfig", str(path)]
        late.agent.command += ["--server", str(cp.tunnel_address)]
        for daemon in (cp.tunnel, steady.agent, late.agent):
            daemon.start()
        await_state(cp, "linked", steady)
        eventually(lambda: "waiting for a certificate" in late.agent.log())

        with echo_server(steady.pod_ip(1)) as pod, cp.dial(pod.address) as connection:
            successor = Authority(stack.dir / "successor")
            bundle.write_bytes(bundle.read_bytes() + successor.cert.read_bytes())
            serving = successor.api_server(cp.name, cp.ip)
            cp.serving.cert.write_bytes(serving.cert.read_bytes())
            cp.serving.key.write_bytes(serving.key.read_bytes())
            swap_symlink(current, stack.authority.node("retired").combined(stack.dir / "1.pem"))
            eventually(lambda: late.agent.status()["figures"]["links"] == 1)
            assert_echoes(connection)

        swap_symlink(current, successor.node(late.name).combined(stack.dir / "2.pem"))
        cp.tunnel.restart()
        await_state(cp, "linked", late)
        eventually(lambda: "not signed by a trusted CA" in steady.agent.log())


def trust_by_path(kubeconfig, bundle):
    config = json.loads(kubeconfig.read_text())
    cluster = config["clusters"][0]["cluster"]
    del cluster["certificate-authority-data"]
    cluster["certificate-authority"] = str(bundle)
    kubeconfig.write_text(json.dumps(config))


def swap_symlink(link, identity):
    scratch = link.with_suffix(".new")
    scratch.symlink_to(identity.cert)
    scratch.replace(link)

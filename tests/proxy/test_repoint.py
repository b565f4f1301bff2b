"""`kubegate repoint` as a process, with a real proxy and a file for a kubelet."""

import itertools
import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demo import objects
from demo.daemon import KUBEGATE, DaemonProcess
from demo.store import StatusError
from kubegate.cluster.identity import Credentials
from kubegate.runtime.state import decode_state
from kubegate.wire.address import HostPort
from proxy.balancer import SavedBalancer
from proxy.repoint import probe
from proxy.repoint.edit import ServerConfig
from proxy.repoint.record import VERSION, Record, RecordFile
from tests.proxy.scene import scene
from tests.support import REPOSITORY, eventually, stopped

SAMPLE = REPOSITORY / "tests/samples/repoint-v1.json"


class Node:
    def __init__(self, s, kubeconfig):
        self.s, self.kubeconfig = s, kubeconfig
        self.original = self.kubeconfig.read_bytes()
        self._restarts = kubeconfig.with_name("restarts")
        self._restarts.touch()
        self.restart = f"echo >> {shlex.quote(str(self._restarts))}"
        self.arguments = ["repoint", "--kubeconfig", self.kubeconfig, "--state-dir", s.state_dir]
        self.arguments += ["--proxy", s.address, "--interval", "100ms"]

    @property
    def restarts(self):
        return len(self._restarts.read_text())

    @property
    def cluster(self):
        return json.loads(self.kubeconfig.read_text())["clusters"][0]["cluster"]

    @property
    def on_proxy(self):
        return self.cluster["server"] == f"https://{self.s.address}"

    def run(self, flag="--once", *flags, restart=None):
        command = [
            *KUBEGATE,
            *self.arguments,
            flag,
            *flags,
            "--restart-command",
            restart or self.restart,
        ]
        return subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=100, check=False
        )


@contextmanager
def running():
    with scene(control_planes=1) as s:
        s.boot()
        s.await_state("ready")
        yield s


@pytest.fixture
def node():
    with running() as s:
        yield Node(s, s.worker.kubeconfig)


@pytest.fixture(scope="module")
def shared():
    with running() as s:
        yield s


@pytest.fixture
def copied(shared, tmp_path):
    """A kubeconfig of its own, for a test that leaves the proxy running."""
    yield Node(shared, Path(shutil.copy(shared.worker.kubeconfig, tmp_path)))
    shared.stack.control_planes[0].api.unauthorized.clear()
    shared.stack.store.put(shared.worker.node)


HOLD = """
import pathlib, sys
from proxy.repoint import hold
while not hold.take(pathlib.Path(sys.argv[1])):
    pass
print("held", flush=True)
sys.stdin.read()
"""


@contextmanager
def held(node):
    eventually(Path(node.s.state_dir).exists, "the proxy's state folder")
    command = [sys.executable, "-c", HOLD, node.s.state_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        yield


def test_a_hold_bars_only_the_way_onto_the_proxy_and_ends_with_its_holder(node):
    with held(node):
        assert "setup is removing the proxy" in node.run().stdout
        assert (node.on_proxy, node.restarts) == (False, 0)
    node.run()
    assert node.on_proxy
    with held(node):
        node.s.reset()
        node.run()
        assert not node.on_proxy


def test_it_moves_the_kubelet_once_and_can_be_undone(node):
    target = node.kubeconfig.rename(node.kubeconfig.with_name("elsewhere"))
    node.kubeconfig.symlink_to(target)
    target.chmod(0o640)
    for _ in range(2):
        assert node.run().returncode == 0
    assert (node.on_proxy, node.cluster["tls-server-name"], node.restarts) == (
        True,
        "kubernetes",
        1,
    )
    assert node.kubeconfig.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640

    # The original outlives the state folder, for the proxy as well as for --undo.
    node.s.reset()
    node.s.boot()
    node.s.await_state("ready")
    node.s.reset()
    for _ in range(2):
        assert node.run("--undo").returncode == 0
    assert (node.kubeconfig.read_bytes(), node.restarts) == (node.original, 2)
    assert not RecordFile(node.kubeconfig).path.exists()


def test_the_service_follows_the_proxy_and_repairs_a_rewritten_file(node):
    workspace = node.s.stack.workspace
    admin = HostPort(node.s.worker.ip, workspace.free_port())
    arguments = [*node.arguments, "--restart-command", node.restart]
    service = DaemonProcess(workspace, "repoint", arguments, admin).start()
    eventually(lambda: node.on_proxy and node.restarts == 1, "the move")
    node.s.proxy.kill()
    eventually(lambda: node.restarts == 2, "the way back")
    assert node.kubeconfig.read_bytes() == node.original
    node.s.boot()
    eventually(lambda: node.on_proxy and node.restarts == 3, "the return")
    node.kubeconfig.write_bytes(node.original)
    eventually(lambda: node.on_proxy and node.restarts == 4, "the repair")

    rounds = ("kubegate_repoint_rounds_total",)
    seen = service.metric(*rounds)
    eventually(lambda: service.metric(*rounds) > seen + 3, "more rounds")
    assert node.restarts == 4
    assert service.stop() == 0


def test_nothing_changes_while_both_paths_are_down(node):
    node.run()
    node.s.proxy.kill()
    with stopped(node.s.stack.balancer):
        result = node.run()
    assert (result.returncode, node.on_proxy, node.restarts) == (1, True, 1)
    assert "connection refused" in result.stdout


def test_a_path_that_rejects_the_kubelet_does_not_work(copied):
    copied.s.stack.control_planes[0].api.unauthorized.add(f"system:node:{copied.s.worker.name}")
    assert "401" in copied.run().stdout
    assert (copied.on_proxy, copied.restarts) == (False, 0)


@pytest.mark.parametrize("accident", ["kill -9 $PPID", "echo no such unit; exit 5"])
def test_an_interrupted_change_is_finished(copied, accident):
    result = copied.run(restart=accident)
    assert result.returncode == -9 or "exited with 5: no such unit" in result.stderr
    assert (copied.on_proxy, copied.restarts) == (True, 0)
    for _ in range(2):
        assert copied.run().returncode == 0
    assert (copied.on_proxy, copied.restarts) == (True, 1)


def test_a_node_that_joined_through_the_proxy_gets_its_name_and_a_way_back(node):
    s = node.s
    eventually(SavedBalancer(s.state_dir).load, "the saved balancer, which is the way back")
    s.stack.authority.kubeconfig(
        f"kubelet-{s.worker.name}", s.worker.identity, f"https://{s.address}"
    )
    node.run()
    assert (node.on_proxy, node.cluster["tls-server-name"]) == (True, "kubernetes")
    s.proxy.kill()
    node.run()
    assert node.kubeconfig.read_bytes() == node.original


@pytest.mark.parametrize("sign", ["manifest", "label"])
def test_a_control_plane_is_left_alone(copied, sign):
    worker = copied.s.worker
    if sign == "label":
        copied.s.stack.store.put(objects.node(worker.name, worker.ip, control_plane=True))
    else:
        (manifests := copied.kubeconfig.parent / "manifests").mkdir()
        (manifests / "kube-apiserver.yaml").touch()
    assert "control plane" in copied.run().stdout
    assert (copied.kubeconfig.read_bytes(), copied.restarts) == (copied.original, 0)


def test_nothing_is_edited_if_the_original_cannot_be_kept(copied):
    RecordFile(copied.kubeconfig).path.mkdir()
    result = copied.run()
    assert result.returncode == 1
    assert "cannot write" in result.stderr
    assert (copied.kubeconfig.read_bytes(), copied.restarts) == (copied.original, 0)


@contextmanager
def answering(node, status, when=lambda: True):
    """Have the API server refuse reads of Nodes with this status."""
    api = node.s.stack.control_planes[0].api
    serve = api._serve_objects

    def overloaded(request, query):
        if query.resource == "nodes" and when():
            raise StatusError(status, "Overloaded", "try again later")
        serve(request, query)

    api._serve_objects = overloaded
    try:
        yield
    finally:
        del api._serve_objects


@pytest.mark.parametrize("status", [429, 503])
def test_an_overloaded_api_server_moves_nothing(copied, status):
    with answering(copied, status):
        assert "too busy to tell" in copied.run().stdout
    assert (copied.on_proxy, copied.restarts) == (False, 0)
    copied.run()
    # Every request through the proxy is refused, and every one to the original would succeed.
    with answering(copied, status, itertools.cycle([True, False]).__next__):
        assert str(status) in copied.run().stdout
    assert (copied.on_proxy, copied.restarts) == (True, 1)


def test_a_slow_api_server_says_nothing_of_the_path(copied, monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT", 1)
    path = ServerConfig(f"https://{copied.s.address}", "kubernetes")
    credentials = Credentials(copied.kubeconfig)
    with answering(copied, 504, lambda: time.sleep(2)):
        eventually(lambda: probe.PathProbe(credentials).works(path) is None)


def test_one_busy_answer_does_not_put_off_a_rescue(node):
    node.run()
    node.s.proxy.kill()
    with answering(node, 429, iter([False, True, True]).__next__):
        node.run()
    assert (node.kubeconfig.read_bytes(), node.restarts) == (node.original, 2)


def test_a_kubelet_that_sends_no_heartbeat_through_the_proxy_is_put_back_and_left_there(copied):
    store, name = copied.s.stack.store, copied.s.worker.name
    metadata = {"name": name, "namespace": "kube-node-lease"}
    store.put({"kind": "Lease", "metadata": metadata, "spec": {"renewTime": "2026-01-01T00:00Z"}})
    try:
        for _ in range(2):
            result = copied.run("--once", "--confirm-within=300ms")
            assert (result.returncode, "no heartbeat through" in result.stdout) == (1, True)
            assert (copied.kubeconfig.read_bytes(), copied.restarts) == (copied.original, 2)
    finally:
        store.delete("leases", name, "kube-node-lease")


def test_a_hold_ends_the_wait_for_a_heartbeat(node):
    metadata = {"name": node.s.worker.name, "namespace": "kube-node-lease"}
    lease = {"kind": "Lease", "metadata": metadata, "spec": {"renewTime": "2026-01-01T00:00Z"}}
    node.s.stack.store.put(lease)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(node.run, "--once", "--confirm-within=5m")
        eventually(lambda: node.restarts, "the move")
        with held(node):
            assert "setup is removing the proxy" in waiting.result().stdout


def test_the_service_answers_while_a_read_from_disk_hangs(copied):
    workspace = copied.s.stack.workspace
    admin = HostPort(copied.s.worker.ip, workspace.free_port())
    arguments = [*copied.arguments, "--restart-command", copied.restart]
    record = RecordFile(copied.kubeconfig).path
    os.mkfifo(record)  # Opening it hangs, as on a disk that has stalled.
    service = DaemonProcess(workspace, "repoint", arguments, admin).start()
    try:
        service.wait_live()
        writer = eventually(lambda: os.open(record, os.O_WRONLY | os.O_NONBLOCK), "a stuck read")
        assert (service.status()["daemon"], copied.restarts) == ("repoint", 0)
        record.unlink()
        os.close(writer)
        eventually(lambda: copied.on_proxy and copied.restarts == 1, "the move")
    finally:
        service.kill()


def test_the_first_record_is_still_read(tmp_path):
    file = RecordFile(tmp_path / "kubelet.conf")
    shutil.copy(SAMPLE, file.path)
    proxy = ServerConfig("https://127.0.0.1:7443", "kubernetes")
    original = ServerConfig("https://lb.example.com:6443")
    assert file.load() == Record(original, proxy.server, proxy, (1790000000.0,))


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=8) | st.just("https://a"),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["server", "server_name", "proxy_url"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(
    st.sampled_from(["version", "original", "proxy", "pending", "restarts", "reverted_at"]), JSON
)
def test_a_damaged_record_is_read_or_rejected(key, value):
    damaged = json.dumps(json.loads(SAMPLE.read_text()) | {key: value}).encode()
    with suppress(ValueError):
        record = decode_state(damaged, VERSION, Record.parse)
        assert record.original is None or isinstance(record.original.server, str)

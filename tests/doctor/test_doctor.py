"""`kubegate doctor` beside real daemons: quiet when all is well, and each fault makes it speak."""

import json
import os
import socket
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest
import yaml

from cli import procfs, status
from cli.main import main
from cli.setup import api_server
from cli.setup.api_server import ClusterConfiguration, Pod
from demo import objects
from demo.authority import Authority
from demo.stack import PARTS, Stack
from gateway.tickets.kubeconfig import with_ticket
from kubegate.cluster.kubeconfig import Kubeconfig
from tests.setup.test_certificates import without_key_identifier
from tests.support import eventually, stopped


@pytest.fixture(scope="module")
def stack():
    stack = Stack(control_planes=1, workers=1)
    (config := stack.dir / "config.yaml").write_text(f"pod-cidr: {stack.plan.pod_cidr}")
    config.chmod(0o644)
    stack.control_planes[0].gate.command += ["--config", str(config)]
    with stack:
        yield stack


@pytest.fixture
def cp(stack):
    return stack.control_planes[0]


@pytest.fixture
def worker(stack):
    return stack.workers[0]


class Doctor:
    def __init__(self, stack, capsys, folder):
        self._stack, self._capsys = stack, capsys
        self.manifest = folder / "manifests/kube-apiserver.yaml"

    def run(self, host, *flags):
        arguments = [f"--manifest={self.manifest}", f"--kubeconfig={self._stack.kubeconfig}"]
        arguments += [f"--admin={daemon.admin}" for daemon in host.daemons.values()]
        code = main(["doctor", f"--config={os.devnull}", "--timeout=30s", *arguments, *flags])
        return code, self._capsys.readouterr().out

    def says(self, host, check, *flags, verdict="problem"):
        """What one check, or with None any, says with this verdict, cures included."""
        code, output = self.run(host, "--json", *flags, *(["--check", check] if check else []))
        results = json.loads(output)
        assert code == any(result["verdict"] == "problem" for result in results)
        return "\n".join(
            f"{result['text']} | {result['cure']}"
            for result in results
            if result["verdict"] == verdict
        )


@pytest.fixture
def doctor(stack, capsys, tmp_path):
    return Doctor(stack, capsys, tmp_path)


@contextmanager
def replaced(*pairs):
    """Files with other contents for a while."""
    originals = [(path, path.read_bytes()) for path, _ in pairs]
    for path, source in pairs:
        path.write_bytes(source.read_bytes())
    try:
        yield
    finally:
        for path, data in originals:
            path.write_bytes(data)


def test_a_healthy_control_plane_has_every_path_proved(doctor, cp):
    def healthy():
        code, output = doctor.run(cp)
        assert code == 0, output
        return output

    output = eventually(healthy, interval=0.5)
    assert output.endswith("\nNo problems found.\n")
    for proof in (
        f"this host > the gate at {cp.address} > the API server",
        f"this host > the probe port at {cp.probe} > its /readyz",
        f"this host > the socket {cp.socket} > worker1's kubelet",
        f"this host > the kubelet at {cp.kubelet.address}",
        "all 2 Nodes have one",
    ):
        assert proof in output


def test_a_worker_is_told_to_repoint_its_kubelet_and_then_is_healthy(doctor, stack, worker):
    assert "not the proxy, so it depends on the balancer" in doctor.says(worker, "proxy-path")
    server = f"https://{worker.proxy_address}"
    repointed = json.loads(worker.kubeconfig.read_text())
    repointed["clusters"][0]["cluster"] |= {"server": server, "tls-server-name": "kubernetes"}
    (draft := stack.dir / "repointed").write_text(json.dumps(repointed))

    def healthy():
        assert not doctor.says(worker, None)
        return True

    with replaced((worker.kubeconfig, draft)):
        eventually(healthy, interval=0.5)  # One late probe is a problem for as long as it is late.


def test_a_dead_balancer_is_the_broken_hop(doctor, stack, worker):
    with stopped(stack.balancer):
        said = doctor.says(worker, "kubeconfig-path", f"--kubeconfig={worker.kubeconfig}")
    assert f"BROKEN at the server at {stack.balancer.address}: connection refused" in said


def test_an_outsider_is_told_of_the_ticket(doctor, stack, cp, tmp_path):
    server = f"https://{stack.balancer.address_for('203.0.113.7')}"
    plain = stack.authority.kubeconfig("outsider", stack.operator, server)
    eventually(lambda: stack.balancer.backends[0].healthy)
    assert "a ticket is needed" in doctor.says(cp, "kubeconfig-path", f"--kubeconfig={plain}")

    def holding(ticket, **verdict):
        (path := tmp_path / "ticket.conf").write_text(with_ticket(Kubeconfig.load(plain), ticket))
        return doctor.says(cp, "kubeconfig-path", f"--kubeconfig={path}", **verdict)

    assert "the ticket door > the API server" in holding(stack.ticket(), verdict="ok")
    refused = holding(ticket := stack.ticket("operator", "--cluster-name", "other"))
    assert "BROKEN at the ticket door: kubegate: ticket is for the cluster 'other'" in refused
    assert ticket not in refused


def test_credentials_that_the_api_server_refuses(doctor, cp):
    cp.api.unauthorized |= {"operator", "kubegate"}
    try:
        said = doctor.says(cp, None)
    finally:
        cp.api.unauthorized.clear()
    assert "BROKEN at its authentication" in said
    assert "the tunnel may not list nodes, ciliumnodes, endpoints, servicecidrs, services" in said


def test_an_unready_api_server_is_named_from_both_sides(doctor, cp, worker):
    cp.api.ready = False
    try:
        eventually(lambda: "it answers 503" in doctor.says(cp, "gate-path"))
        assert "at its /readyz: it is not ready: [-]etcd failed" in doctor.says(cp, "gate-path")
        eventually(lambda: "at its readiness: unready" in doctor.says(worker, "proxy-path"))
    finally:
        cp.api.ready = True
    cp.gate.wait_ready()


def test_a_dead_kubelet_is_named_from_both_sides(doctor, cp, worker):
    with stopped(worker.kubelet):
        assert "BROKEN at worker1's kubelet: kubegate: node" in doctor.says(cp, "tunnel-path")
        assert f"at the kubelet at {worker.kubelet.address}" in doctor.says(worker, "agent-path")


def test_a_dead_tunnel_is_named_from_both_sides(doctor, cp, worker):
    cp.tunnel.kill()
    try:
        assert f"at {cp.tunnel.admin}: not running" in doctor.says(cp, "daemons")
        broken = f"BROKEN at the tunnel at {cp.tunnel_address}: connection refused"
        eventually(lambda: broken in doctor.says(worker, "agent-path"))
        assert "the agent: not ready" in doctor.says(worker, "daemons")
    finally:
        cp.tunnel.start().wait_ready()
    eventually(lambda: cp.tunnel.metric("kubegate_tunnel_links") == 2)


def test_an_installed_daemon_that_a_bad_setting_keeps_down(stack, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(status, "UNIT_FOLDER", tmp_path)
    (tmp_path / "kubegate-proxy.service").touch()
    host = stack.workers[0].ip
    settings = {name: {"admin": f"{host}:{stack.workspace.free_port()}"} for name in PARTS}
    settings["proxy"]["listen"] = "no where"
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    flags = [f"--config={file}", f"--kubeconfig={stack.kubeconfig}", "--check=daemons"]
    assert main(["doctor", *flags]) == 1
    said = capsys.readouterr().out
    assert f"the proxy cannot start with its settings: proxy.listen in {file}" in said
    assert "`systemctl restart kubegate-proxy`" in said


def test_a_serving_certificate_that_strict_clients_refuse(doctor, stack, cp, tmp_path):
    serving = stack.authority.dir / f"apiserver-{cp.name}.crt"
    (lax := tmp_path / "lax.crt").write_bytes(without_key_identifier(serving, stack.authority.key))
    with replaced((serving, lax)):
        assert "has no Authority Key Identifier" in doctor.says(cp, "certificates")


def test_a_node_without_an_agent(doctor, stack, cp):
    stack.store.put(objects.node("bare"))
    try:
        eventually(lambda: "no agent on bare" in doctor.says(cp, "agents"))
    finally:
        stack.store.delete("nodes", "bare")


def test_a_pod_outside_every_known_range(doctor, stack, cp):
    stack.store.put(objects.pod("stray", "worker1", address="198.51.100.9"))
    stack.store.put(objects.pod("host", "worker1", address="198.51.100.1", host_network=True))
    try:
        said = doctor.says(cp, "pod-ranges")
    finally:
        stack.store.delete("pods", "stray", "default")
    assert "the tunnel knows no range for the pods at 198.51.100.9, so it refuses" in said


SERVING = {
    "expires in": lambda ca: ca.api_server("soon", lifetime=timedelta(minutes=2)),
    "expired": lambda ca: ca.api_server("late", lifetime=timedelta(days=-1)),
    "is not the cluster CA's": lambda ca: Authority(ca.dir / "other").api_server("cp1"),
    "not valid for the name kubernetes": lambda ca: ca.issue("web", "web", serves=["web"]),
}


@pytest.mark.parametrize("cause", SERVING)
def test_a_bad_serving_certificate(doctor, stack, cp, cause):
    bad = SERVING[cause](stack.authority)
    with replaced((cp.serving.cert, bad.cert), (cp.serving.key, bad.key)):
        assert cause in doctor.says(cp, "certificates")


def test_a_mismatched_key_and_identities_of_the_wrong_kind(doctor, stack, cp, worker):
    admin = stack.operator
    with replaced((worker.identity.key, admin.key)):
        assert "the key does not belong" in doctor.says(worker, "certificates")
    with replaced((worker.identity.cert, admin.cert), (worker.identity.key, admin.key)):
        assert "operator, is no node's and no relay's" in doctor.says(worker, "certificates")
    with replaced((cp.credential.cert, admin.cert), (cp.credential.key, admin.key)):
        assert "the gate runs as an administrator" in doctor.says(cp, "api-permissions")


def test_files_that_others_can_use(doctor, stack, cp):
    public_key = stack.plan.ticket_key.with_suffix(".pub")
    loose = {cp.serving.key: 0o644, cp.socket: 0o666, cp.state_dir("gate"): 0o777}
    loose |= {public_key: 0o666, cp.identity.key: 0o640, stack.dir / "config.yaml": 0o664}
    modes = {path: path.stat().st_mode for path in loose}
    for path, mode in loose.items():
        path.chmod(mode)
    said = doctor.says(cp, "file-permissions")
    for path, mode in modes.items():
        path.chmod(mode)
    assert all(f"{path} (mode {mode:04o})" in said for path, mode in loose.items())
    assert len(said.splitlines()) == len(loose)


def test_wildcard_listeners(doctor, cp, monkeypatch):
    """Binding the wildcard address would open this machine, so the kernel's table is added to."""
    ports = (cp.agent.admin.port, cp.tunnel_address.port, cp.api.address.port)
    extra = [procfs.Listening(procfs.parse_ip("::"), port, 0) for port in ports]
    monkeypatch.setattr(procfs, "listening", partial(list, procfs.listening() + extra))
    said = doctor.says(cp, None)
    assert f"the agent's admin port is open on [::]:{ports[0]}, and belongs on loopback" in said
    assert f"the tunnel's port is open on [::]:{ports[1]}, and belongs on one address" in said
    assert f"the API server listens on [::]:{ports[2]}, around the gate" in said


class Kubeadm:
    """A node as `kubeadm init` leaves it, with /etc/kubernetes in a folder of the test's."""

    def __init__(self, doctor, stack):
        self._doctor, self._store = doctor, stack.store
        self.root = doctor.manifest.parent.parent
        probe = {"httpGet": {"host": "192.0.2.1"}}
        command = ["kube-apiserver", "--advertise-address=192.0.2.1"]
        container = {"name": "kube-apiserver", "command": command, "livenessProbe": probe}
        self.pod = Pod({"spec": {"containers": [container]}})
        self.shared = ClusterConfiguration({"apiVersion": "kubeadm.k8s.io/v1beta4"})
        self.selector = self.root / "egress/egress-selector.yaml"
        self.patch = self.root / "patches" / os.path.basename(api_server.PROBE_PATCH)
        self._socket = stack.control_planes[0].socket

    def set_up(self):
        """What `kubegate setup control-plane` does to it."""
        for description in (self.pod, self.shared):
            description.attach(["gate", "tunnel"])
        egress, sockets = (volume["hostPath"] for volume in self.pod.document["spec"]["volumes"])
        egress["path"], sockets["path"] = str(self.selector.parent), str(self._socket.parent)
        name = os.path.basename(api_server.SOCKET)
        self._write(self.selector, api_server.egress_selector().replace(name, self._socket.name))
        self._write(self.patch, api_server.probe_patch())
        return self

    def save(self):
        self._write(self._doctor.manifest, yaml.safe_dump(self.pod.document))
        data = {"ClusterConfiguration": yaml.safe_dump(self.shared.document)}
        self._store.put(objects.config_map("kubeadm-config", data))

    def _write(self, path, text):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


@pytest.fixture
def kubeadm(doctor, stack):
    return Kubeadm(doctor, stack)


def test_a_stock_api_server_bypasses_gate_and_tunnel(doctor, cp, kubeadm):
    kubeadm.save()
    said = doctor.says(cp, None)
    assert "binds the API server to 0.0.0.0, around the gate" in said
    assert "a stopped gate would get it killed" in said
    assert "has no --egress-selector-config-file" in said


def test_what_setup_wrote_outlasts_an_upgrade_and_edits_by_hand_do_not(doctor, stack, cp, kubeadm):
    kubeadm.set_up().save()
    fine = doctor.says(cp, None, verdict="ok")
    assert "will outlast it, if it is given --patches" in fine
    assert f"sends the cluster's traffic to {cp.socket}" in fine

    kubeadm.shared.detach(["gate", "tunnel"], None)
    kubeadm.save()
    kubeadm.patch.unlink()
    stack.store.put(objects.config_map("kube-proxy", {"kubeconfig.conf": "https://127.0.0.1:7443"}))
    said = doctor.says(cp, "kubeadm-upgrade")
    for lost in ("--bind-address", "--egress-selector", "mount of /etc/kubernetes/konn", "probes"):
        assert lost in said
    assert "kube-proxy back" in doctor.says(cp, "kubeadm-upgrade", verdict="note")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("cp1.socket", "other.socket", "and the tunnel listens on"),
        ("/etc/kubernetes/konnectivity-server", "/run", "does not mount the folder"),
        ("name: cluster", "name: etcd", "does not send `cluster` traffic"),
        ("kind:", "kind: [", "cannot start again"),
    ],
)
def test_a_wrong_egress_selector(doctor, cp, kubeadm, old, new, cause):
    kubeadm.set_up().save()
    kubeadm.selector.write_text(kubeadm.selector.read_text().replace(old, new))
    assert cause in doctor.says(cp, "egress")


def test_an_egress_socket_that_nobody_serves(doctor, worker, cp, kubeadm):
    kubeadm.set_up().save()
    kubeadm.selector.write_text(kubeadm.selector.read_text().replace("cp1.socket", "left.socket"))
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(str(cp.socket.with_name("left.socket")))
    kubeadm.pod.set_flag("bind-address", cp.api.address.host)
    kubeadm.pod.set_flag("secure-port", str(cp.api.address.port))
    kubeadm.save()
    assert "logs, exec and webhooks fail" in doctor.says(worker, "egress")

"""The proxy before real API servers, bare and behind enforcing gates, while things break."""

import http.client
import json
import signal
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.cluster.failover import SERVICES, Worker, await_closed
from tests.lab import deploy, wait_for

API_SERVER_FLAGS = ["--goaway-chance=0.02", "--shutdown-delay-duration=1m"]
FIRST_PORT = 8001


@pytest.fixture(scope="module", params=[["proxy"], ["gate", "proxy"]], ids=["bare", "gates"])
def lab(request):
    with deploy(
        request.param,
        flags={"proxy": ["--move-within=1s"]},
        control_planes=3,
        workers=1,
        autostart_kubelets=False,
        extra_args={"kube-apiserver": API_SERVER_FLAGS},
    ) as lab:
        yield lab


@pytest.fixture
def worker(lab):
    """A fresh proxy, which remembers no failure from the test before."""
    worker = Worker(lab, "w1")
    worker.proxy.restart()
    worker.await_state("ready")
    yield worker
    lab.cluster.heal()


@contextmanager
def blackholed(cluster, name):
    cluster.blackhole(name)
    yield
    cluster.heal()


@contextmanager
def frozen(cluster, cp):
    process = cluster.host(cp).processes["kube-apiserver"]
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def cut_off_from_etcd(cluster, cp):
    cluster.partition(cp, "etcd")
    yield
    cluster.heal()


@contextmanager
def killed(cluster, cp):
    cluster.host(cp).kill("kube-apiserver")
    try:
        yield
    finally:
        cluster.start_apiserver(cp)


@pytest.mark.parametrize("fault", [blackholed, frozen, cut_off_from_etcd, killed])
def test_clients_leave_a_broken_control_plane(worker, fault):
    held = worker.connect_to("cp1")
    with fault(worker.cluster, "cp1"):
        await_closed(held)
        assert "cp1" not in {worker.ask() for _ in range(10)}


def test_a_boot_with_the_balancer_and_a_control_plane_dark(worker):
    worker.cluster.blackhole("lb")
    worker.cluster.blackhole("cp1")
    worker.proxy.restart()
    assert worker.ask() in ("cp2", "cp3")


def test_the_balancer_serves_a_node_that_reaches_no_control_plane(worker):
    for cp in worker.cluster.cp_names:
        worker.cluster.partition("w1", cp)
    worker.await_state("ready", "lb")
    assert worker.ask()


def relay_routes(worker):
    return {worker.row(cp)["route"] for cp in worker.cluster.cp_names}


@pytest.fixture
def relaying(worker):
    if worker.row("cp1")["kind"] != "gate":
        pytest.skip("Only a gate has a link to fall back on")
    assert relay_routes(worker) == {"relay"}
    return worker


@pytest.mark.parametrize(
    "rule",
    [
        "filter hook output priority 0; tcp dport 6443 tcp flags syn drop",
        "nat hook postrouting priority 0; tcp dport 6443 tcp flags syn snat to {other}",
    ],
    ids=["new connections are dropped", "they come from an unknown address"],
)
def test_clients_fall_back_on_the_link_when_plain_relays_fail(relaying, rule):
    host, held = relaying.cluster.host("w1"), relaying.connect()
    other = host.ip.rpartition(".")[0] + ".201"
    table = f"table ip fault {{ chain c {{ type {rule.format(other=other)}; }}; }}"
    with ExitStack() as undo:
        undo.callback(held.close)
        host.run(["ip", "address", "add", f"{other}/32", "dev", "eth0"])
        undo.callback(host.run, ["ip", "address", "del", f"{other}/32", "dev", "eth0"])
        host.run(["nft", "-f", "-"], input=table)
        undo.callback(host.run, ["nft", "delete", "table", "ip", "fault"])
        routes = set()
        for _ in range(5):
            assert relaying.ask()
            routes |= relay_routes(relaying)  # Plain relays are tried again after a few seconds.
        assert "link" in routes
        assert relaying.server_of(held)


def test_the_balancer_is_looked_up_afresh(worker):
    cluster, proxy = worker.cluster, worker.proxy
    host = cluster.host("w1")
    hosts, flags = host.path("/etc/hosts").read_text(), proxy.flags
    host.write("/etc/hosts", f"{hosts}{cluster.host('client').ip} api.test\n")
    proxy.flags = ["--balancer=api.test", "--state-dir=/run/empty"]
    proxy.restart()
    proxy.flags = flags
    wait_for("refusal", lambda: "connection refused" in proxy.get("/readyz?verbose")[1])
    host.write("/etc/hosts", f"{hosts}{cluster.host('lb').ip} api.test\n")
    worker.await_state("ready")


class GoClients:
    """Each `kubectl proxy` holds one HTTP/2 connection through the proxy, as a kubelet does."""

    def __init__(self, host, count, stack):
        self._host, self._stack = host, stack
        self.ports = range(FIRST_PORT, FIRST_PORT + count)
        for port in self.ports:
            command = ["kubectl", "--kubeconfig=/etc/kubernetes/kubelet.conf", "proxy"]
            host.spawn([*command, f"--port={port}"], name=f"kubectl-{port}")
            stack.callback(host.kill, f"kubectl-{port}")
        for port in self.ports:
            wait_for("kubectl proxy", lambda port=port: self.open(port, "/api").status == 200)

    def open(self, port, path):
        connection = self._stack.enter_context(closing(http.client.HTTPConnection("localhost")))
        connection.sock = self._host.connect("127.0.0.1", port, timeout=30)
        connection.request("GET", path, headers={"Connection": "close"})
        return connection.getresponse()

    def load(self, rounds):
        """How many of these requests each API server answered."""
        answers = (json.load(self.open(port, "/api")) for port in list(self.ports) * rounds)
        return Counter(a["serverAddressByClientCIDRs"][0]["serverAddress"] for a in answers)


def test_load_evens_out_after_a_rolling_restart_and_no_watch_is_cut(worker):
    cluster = worker.cluster
    worker.proxy.flags.append("--silence-timeout=30s")  # A busy machine must not cut a watch.
    worker.proxy.restart()
    with ExitStack() as stack:
        stack.callback(worker.proxy.flags.pop)
        clients = GoClients(cluster.host("w1"), 6, stack)
        for cp in cluster.cp_names:
            held, server = worker.connect_to(cp), cluster.host(cp).processes["kube-apiserver"]
            server.terminate()
            await_closed(held)
            wait_for("empty server", lambda cp=cp: not worker.row(cp)["connections"])
            assert server.poll() is None, "its clients left before it stopped"
            assert f"{cluster.host(cp).ip}:6443" not in clients.load(rounds=1)
            cluster.host(cp).kill("kube-apiserver")
            cluster.start_apiserver(cp)
            worker.await_state("ready")
        assert worker.proxy.metric("kubegate_proxy_moved_clients_total", state="stopping")

        watches = [
            clients.open(port, f"{SERVICES}?watch=1&resourceVersion=0") for port in clients.ports
        ]
        wait_for("load on every server", lambda: len(clients.load(rounds=20)) == 3)
        cluster.api(SERVICES, {"metadata": {"name": "late"}, "spec": {"ports": [{"port": 80}]}})
        for watch in watches:
            while b'"late"' not in (line := watch.readline()):
                assert line, "the watch was cut"
            watch.close()
        wait_for("even load", lambda: max(clients.load(rounds=20).values()) <= 48)

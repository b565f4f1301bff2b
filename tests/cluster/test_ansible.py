"""The playbooks under real ansible-core, with the .deb on the control planes and the .rpm on w1.

Ansible runs on the client's network, logs in by SSH and becomes root with sudo.
The tests are the chapters of one story, so they run in order on one cluster.
"""

import json
import signal
import ssl
from base64 import b64encode
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest
import yaml
from urllib3.util.ssltransport import SSLTransport

from gateway.tickets.kubeconfig import DOOR_NAME
from kubegate import __version__
from kubegate.wire.http_connect import ESTABLISHED
from tests.ansible.playbooks import FOLDER, RUN_SECONDS, Run, write_inventory
from tests.cluster.rollout import (
    TICKETS,
    api_server,
    asking,
    assert_answers,
    assert_only_tickets_get_in,
    configuration,
    give_client_admin_conf,
    state_of,
)
from tests.lab import packages, ssh, wait_for
from tests.lab.balancer import PORT
from tests.lab.control_plane import PKI, POD_CIDR
from tests.lab.kubeadm import KubeadmCluster
from tests.packaging.builds import NEXT_VERSION, built

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * RUN_SECONDS)]

CONTROL_PLANES, NODES = ("cp1", "cp2"), ("cp1", "cp2", "w1")
HAPROXY = "/etc/haproxy/haproxy.cfg"
BARE = "check port 6443 check-ssl verify none"
GATED = f"{BARE} send-proxy-v2 port 9443"
ANSWER_SECONDS = 30
CLOSED_PORT = 1
CLEAN_DOCTOR = "if kubegate doctor >/dev/null; then echo clean; fi"

# What our package requires, for an rpm database that is otherwise empty.
RPM_DATABASE = """
mkdir -p /etc/rpm; echo '%_dbpath /var/lib/rpm' >/etc/rpm/macros
test "$(rpm --eval %_dbpath)" = /var/lib/rpm
printf '%s\\n' 'Name: glibc' 'Version: 2.36' 'Release: 1' 'Summary: libc' 'License: LGPL' \\
    'Provides: /bin/sh' %description %files >glibc.spec
rpmbuild --quiet -bb --define '_topdir /run/rpmbuild' glibc.spec
rpm --install /run/rpmbuild/RPMS/*/*.rpm
"""


@pytest.fixture(scope="module")
def cluster():
    with KubeadmCluster(control_planes=2, workers=1) as cluster:
        prepare(cluster)
        yield cluster


def prepare(cluster):
    lb, client = cluster.host("lb"), cluster.host("client")
    keys = ssh.SshKeys(cluster.dir / "ssh")
    for name in (*NODES, "lb"):
        packages.make_installable(cluster.host(name))
        ssh.start_sshd(cluster.host(name), keys)
    cluster.shell("w1", RPM_DATABASE)
    # With a master process, HAProxy reloads without dropping a connection.
    lb.kill("haproxy")
    lb.spawn(["haproxy", "-W", "-db", "-f", HAPROXY])
    lb.await_daemon("haproxy", lambda: lb.accepts(PORT))
    cluster.init(configuration())
    cluster.join("cp2", "w1")
    cluster.run_pod("web", "w1")
    wait_for("API server", lambda: cluster.is_ready("-nkube-system", "pod", "kube-apiserver-cp2"))
    give_client_admin_conf(cluster)
    cluster.copy(f"{PKI}/ca.crt", "cp1", "client")
    cluster.shell("client", "\n".join(x for x in TICKETS.splitlines() if " trust " not in x))
    (cluster.dir / "signing.key.pub").write_text(client.path("/run/signing.key.pub").read_text())


def start(cluster, playbook, *flags, down=(), version=__version__, **variables):
    def hosts(*names):
        ports = {name: CLOSED_PORT if name in down else ssh.PORT for name in names}
        return {n: {"ansible_host": cluster.host(n).ip, "ansible_port": ports[n]} for n in names}

    settings = {
        "ansible_ssh_common_args": f"-F {cluster.dir / 'ssh/config'}",
        "haproxy_backend": "api",
        "kubegate_deb": str(built("deb", version)),
        "kubegate_rpm": str(built("rpm", version)),
        "kubegate_load_balancers": cluster.host("lb").ip,
        "kubegate_pod_cidrs": [POD_CIDR],
        "kubegate_public_key": "signing.key.pub",
    } | {f"kubegate_{name}": value for name, value in variables.items()}
    workers = {"w1": hosts("w1")["w1"] | {"kubegate_package_format": "rpm"}}
    groups = hosts(*CONTROL_PLANES), workers
    inventory = write_inventory(cluster.dir, *groups, settings, balancers=hosts("lb"))
    with cluster.host("client").network():
        return Run(playbook, inventory, *flags)


def balancer_tasks(cluster):
    """The example's, with a signal in place of systemd, which the balancer's host does not run."""
    edit, reload = yaml.safe_load((FOLDER / "example/haproxy.yml").read_text())
    del reload["ansible.builtin.systemd"]
    pid = cluster.host("lb").processes["haproxy"].pid
    with open(f"/proc/{pid}/status") as status:
        inner_pid = next(line for line in status if line.startswith("NSpid")).split()[-1]
    reload["ansible.builtin.shell"] = f"kill -USR2 {inner_pid}"
    (cluster.dir / "haproxy.yml").write_text(yaml.safe_dump([edit, reload]))
    return "haproxy.yml"


def is_switched(cluster):
    return "send-proxy" in cluster.host("lb").path(HAPROXY).read_text()


def ask(cluster, ticket):
    """GET /version through the balancer, as kubectl sends it with or without a ticket."""
    client, lb = cluster.host("client"), cluster.host("lb")
    context = ssl.create_default_context(cafile=client.path(f"{PKI}/ca.crt"))
    sock = client.connect(lb.ip, PORT, ANSWER_SECONDS)
    with context.wrap_socket(sock, server_hostname=DOOR_NAME if ticket else lb.ip) as tls:
        if ticket:
            secret = b64encode(f"ticket:{ticket}".encode()).decode()
            head = f"CONNECT {cluster.endpoint} HTTP/1.1\r\nProxy-Authorization: Basic {secret}"
            tls.sendall(f"{head}\r\n\r\n".encode())
            assert tls.recv(4096) == ESTABLISHED
        http = HTTPConnection(lb.ip)
        http.sock = SSLTransport(tls, context, DOOR_NAME) if ticket else tls
        http.request("GET", "/version")
        assert b"gitVersion" in http.getresponse().read()


@contextmanager
def steady_client(cluster, restarts=0):
    """One request after another, none repeated. Each must get its answer.

    But an API server that has no gate yet drops the request that it is reading when it is told to
    stop, as in any `kubeadm upgrade`. Each of these `restarts` may therefore cost one.
    """
    ticket = cluster.host("client").path("/run/operator.ticket").read_text().strip()
    with asking(lambda: ask(cluster, ticket if is_switched(cluster) else None), 0.25) as failures:
        yield
    counts = [count for count, *_ in failures]
    assert len(counts) <= restarts, failures
    assert not any(count + 1 in counts for count in counts), failures


def sh(cluster, name, script, **options):
    return cluster.shell(name, script, env=packages.without_checkout(), **options).stdout


def state(cluster):
    """Setup's files and objects, the package, what is left in /var/cache, and each process."""
    node = """
        ls /var/cache; cat /opt/kubegate/lib/*/site-packages/kubegate/__init__.py || true
        find /etc/kubegate /etc/systemd/system -type f -exec md5sum {} + || true
        systemctl show --property=MainPID kubelet 'kubegate-*.service' | sort
    """
    maps = cluster.get("-nkube-system", "configmaps", "--field-selector=metadata.name=kubegate")
    return (
        [state_of(cluster, cp) for cp in CONTROL_PLANES],
        [sh(cluster, name, node) for name in NODES],
        [each["metadata"]["resourceVersion"] for each in maps["items"]],
        is_switched(cluster),
    )


def reports(cluster, name):
    return {r["daemon"]: r for r in json.loads(sh(cluster, name, "kubegate status --json"))}


def modes(cluster):
    return [reports(cluster, cp)["gate"]["figures"]["mode"] for cp in CONTROL_PLANES]


def has_package(cluster, name):
    return cluster.host(name).path("/opt/kubegate").exists()


def test_check_mode_shows_the_whole_rollout_on_a_stock_cluster(cluster):
    before, tasks = state(cluster), balancer_tasks(cluster)
    run = start(cluster, "install.yml", "--check", "--diff", lockdown=True, balancer_tasks=tasks)
    assert run.ends(0).changed == set(NODES)
    for text in (
        f"install {built('deb').name}",
        f"install {built('rpm').name}",
        "signing.key.pub in the ConfigMap",
        "+ExecStart=/opt/kubegate/bin/kubegate worker",
        "--bind-address=127.0.0.1",
        "mode: enforce",
        "start kubegate-lockdown.service",
        GATED,
    ):
        assert run.says(text), text
    assert state(cluster) == before


def test_a_wrong_balancer_address_is_named_before_any_change(cluster):
    before = state(cluster)
    run = start(cluster, "install.yml", load_balancers="10.77.0.99").ends(2)
    assert run.says(f"the balancer connects from {cluster.host('lb').ip}")
    assert state(cluster) == before


def test_no_api_server_is_touched_while_a_control_plane_is_down(cluster):
    run = start(cluster, "install.yml", down=["cp2", "w1"]).ends(2, 4)
    assert run.says("this run lacks cp2")
    assert [has_package(cluster, name) for name in NODES] == [True, False, False]
    assert api_server(cluster, "cp1").uses() == set()


def test_a_ready_worker_that_ansible_cannot_reach_stops_the_tunnel(cluster):
    with steady_client(cluster):
        run = start(cluster, "install.yml", down=["w1"], control_plane_flags=["--timeout=20s"])
        assert run.ends(2, 4).says("no agent has linked from w1")
    assert [api_server(cluster, cp).uses() for cp in CONTROL_PLANES] == [set(), set()]
    assert cluster.logs("web", through="cp1") == "hello from web\n"


def test_one_run_waits_for_the_balancer_and_enforces_while_a_worker_is_down(cluster):
    lb = cluster.host("lb")
    cluster.blackhole("w1")
    wait_for("NotReady worker", lambda: not cluster.is_ready("node", "w1"), 180)
    with steady_client(cluster, restarts=2):
        run = start(cluster, "install.yml", down=["w1"])
        wait_for("wait", lambda: run.says("RETRYING: [cp2]") or not run.is_running, RUN_SECONDS)
        assert run.says("Now turn on the balancer's PROXY protocol"), run.output[-6000:]
        assert modes(cluster) == ["audit", "audit"]
        lb.write(HAPROXY, lb.path(HAPROXY).read_text().replace(BARE, GATED))
        lb.processes["haproxy"].send_signal(signal.SIGUSR2)
        run.ends(4)
    assert modes(cluster) == ["enforce", "enforce"]
    assert_only_tickets_get_in(cluster)


def test_the_next_run_catches_the_worker_up_and_locks_down(cluster):
    cluster.heal()
    wait_for("Ready worker", lambda: cluster.is_ready("node", "w1"), 180)
    with steady_client(cluster):
        start(cluster, "install.yml", lockdown=True).ends(0)
    assert {"agent", "proxy"} <= reports(cluster, "w1").keys()
    assert sh(cluster, "w1", "systemctl is-active kubegate-repoint") == "active\n"
    assert cluster.logs("web", through="cp2") == "hello from web\n"
    for name in NODES:
        wait_for("table", lambda name=name: "kubegate" in sh(cluster, name, "nft list tables"))


def test_a_second_run_changes_nothing_and_opens_nothing(cluster):
    wait_for("repointing", lambda: ":7443" in sh(cluster, "w1", "cat /etc/kubernetes/kubelet.conf"))
    cluster.wait_for_heartbeat("w1")
    before, tasks = state(cluster), balancer_tasks(cluster)
    for flags, variables in [
        ((), {"lockdown": True}),
        (("--check", "--diff"), {"lockdown": True}),
        ((), {"enforce": False}),
    ]:
        run = start(cluster, "install.yml", *flags, balancer_tasks=tasks, **variables)
        assert run.ends(0).changed == set()
    assert state(cluster) == before


def test_an_upgrade_reaches_a_control_plane_that_was_down_in_the_next_run(cluster):
    def versions():
        return [{each["version"] for each in reports(cluster, name).values()} for name in NODES]

    with steady_client(cluster):
        start(cluster, "install.yml", version=NEXT_VERSION, down=["cp2"]).ends(4)
        assert versions() == [{NEXT_VERSION}, {__version__}, {NEXT_VERSION}]
        assert start(cluster, "install.yml", "--check", version=NEXT_VERSION).ends(0).changed == {
            "cp2"
        }
        assert start(cluster, "install.yml", version=NEXT_VERSION).ends(0).changed == {"cp2"}
    assert versions() == [{NEXT_VERSION}] * 3
    assert modes(cluster) == ["enforce", "enforce"]


def test_a_bare_control_plane_joins_enforcing_ones_without_passing_through_audit(cluster):
    sh(cluster, "cp2", "kubegate setup control-plane --undo --force --no-rollback --apply || true")
    assert api_server(cluster, "cp2").uses() == set()
    with steady_client(cluster):
        run = start(cluster, "install.yml", "--diff", version=NEXT_VERSION).ends(0)
    assert run.changed == {"cp2"}
    assert run.says("mode: enforce")
    assert not run.says("mode: audit")
    assert modes(cluster) == ["enforce", "enforce"]


def test_removal_changes_nothing_in_check_mode_or_without_a_control_plane(cluster):
    before = state(cluster)
    run = start(cluster, "remove.yml", "--check", "--diff").ends(0)
    assert run.changed == set(NODES)
    assert run.says("stop and disable kubegate-gate.service")
    assert start(cluster, "remove.yml", down=["cp2"]).ends(2, 4).says("this run lacks cp2")
    assert state(cluster) == before


def test_removal_stops_at_a_balancer_that_is_not_switched_back(cluster):
    with steady_client(cluster):
        run = start(cluster, "remove.yml", balancer_timeout=1).ends(2)
    assert run.says("switch the balancer back first")
    assert modes(cluster) == ["audit", "audit"]


def test_removal_switches_the_balancer_back_and_leaves_a_stock_cluster(cluster):
    tasks = balancer_tasks(cluster)
    with steady_client(cluster):
        start(cluster, "remove.yml", balancer_tasks=tasks).ends(0)
    assert not any(has_package(cluster, name) for name in NODES)
    assert [api_server(cluster, cp).uses() for cp in CONTROL_PLANES] == [set(), set()]
    assert_answers(cluster, "admin.conf")
    assert cluster.logs("web", through="cp1") == "hello from web\n"
    cluster.wait_for_heartbeat("w1")
    assert start(cluster, "remove.yml", balancer_tasks=tasks).ends(0).changed == set()


def test_one_run_with_the_operators_tasks_takes_a_stock_cluster_to_enforcing_gates(cluster):
    with steady_client(cluster, restarts=2):
        start(cluster, "install.yml", balancer_tasks=balancer_tasks(cluster)).ends(0)
    assert modes(cluster) == ["enforce", "enforce"]
    assert_only_tickets_get_in(cluster)
    for name in NODES:
        wait_for("clean doctor", lambda name=name: sh(cluster, name, CLEAN_DOCTOR), 120)

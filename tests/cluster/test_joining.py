"""A new cluster behind enforcing gates, as docs/install.md and docs/joining.md describe it.

The tests are the chapters of one story, so they run in order on one cluster.
"""

import json
import re

import pytest
import yaml

from cli.join.grant import Grant
from cli.setup.settings import FILE as CONFIG
from tests.cluster.rollout import give_client_admin_conf
from tests.lab import wait_for
from tests.lab.control_plane import ADMIN_CONF, PKI
from tests.lab.kubeadm import API, KubeadmCluster
from tests.lab.manual import LAB_FLAG, Manual
from tests.lab.node import KUBELET_CONF

pytestmark = pytest.mark.timeout(600)

AUTOSCALER = "Machines that an autoscaler makes"
OPERATOR = """\
kubegate ticket issue --key signing.key --subject operator > operator.ticket
kubegate ticket kubeconfig --ticket-file operator.ticket --kubeconfig admin.conf > gated.conf
"""


@pytest.fixture(scope="module")
def cluster():
    with KubeadmCluster(control_planes=2, workers=2) as cluster:
        cluster.balance(gates=True)
        yield cluster


@pytest.fixture(scope="module")
def joining(cluster):
    return Manual(cluster, "joining.md")


def rendered(cluster, on, name):
    return list(yaml.safe_load_all(cluster.host(on).path(f"/run/files/{name}").read_text()))


def answer_to(cluster, machine):
    """What a machine without a ticket gets from the balancer."""
    url = f"https://{cluster.endpoint}/version"
    return cluster.shell(machine, f"curl --silent --cacert ca.crt {url}", check=False).stdout


def test_kubeadm_init_works_behind_a_gate_that_already_enforces(cluster):
    install = Manual(cluster, "install.md")
    install.follow("A new cluster", "1. Start the daemons")
    cluster.init(*rendered(cluster, "cp1", "kubeadm-init.yaml"))
    finished = install.follow("A new cluster", "3. Finish")

    assert "issue /etc/kubernetes/kubegate.conf" in finished
    assert "kube-apiserver.yaml" not in finished
    assert "kubeadm-config" not in finished
    wait_for("ready node", lambda: cluster.is_ready("node", "cp1"))
    ca = cluster.host("cp1").path(f"{PKI}/ca.crt").read_bytes()
    for machine in ("w1", "cp2"):
        cluster.host(machine).write("/run/ca.crt", ca)
        assert "ticket" in answer_to(cluster, machine)


@pytest.fixture(scope="module")
def line(cluster, joining):
    """A worker's line, printed on a machine that itself needs a ticket."""
    cluster.copy("/run/signing.key", "cp1", "client")
    give_client_admin_conf(cluster)
    cluster.shell("client", OPERATOR)
    return joining.follow("A worker", "1. Print the line").strip()


def failure(cluster, on, command):
    result = cluster.shell(on, command, check=False)
    assert result.returncode, result.stdout
    return result.stderr.splitlines()[-1]


def files_with_secrets(cluster, on, printed):
    grant = Grant.unpack(re.search(r"kubegate1\.[\w-]+", printed)[0])
    secrets = filter(None, [grant.pack(), grant.token, grant.ticket, grant.certificate_key])
    search = "grep -rlsF -f- -D skip --exclude-dir={containerd,systemd,.etc} /etc /run /var/lib"
    search += " /tmp/kubegate-join-*"
    return cluster.shell(on, search, input="\n".join(secrets), check=False).stdout.split()


def test_a_line_whose_token_is_gone_leaves_the_machine_untouched(cluster, line):
    printed = cluster.shell(
        "client", "kubegate join print --key signing.key --kubeconfig gated.conf"
    )
    delete = re.search(r"kubectl (.*)", printed.stderr)[1]
    cluster.kubectl(*delete.split())

    assert "has been deleted" in failure(cluster, "w1", printed.stdout)
    assert cluster.shell("w1", "find /etc -name '*kubegate*'").stdout == ""


def test_a_worker_joins_with_its_line_after_a_failed_try(cluster, line):
    # kubeadm gets as far as writing the CA, and gives up on a kubelet that cannot start.
    broken = {
        "apiVersion": f"kubeadm.k8s.io/{API}",
        "kind": "JoinConfiguration",
        "nodeRegistration": {"kubeletExtraArgs": [{"name": "no-such-flag", "value": "1"}]},
        "timeouts": {"kubeletHealthCheck": "2s"},
    }
    cluster.host("w1").write("/run/broken.yaml", json.dumps(broken))
    assert "kubeadm failed" in failure(cluster, "w1", f"{line} {LAB_FLAG} --config broken.yaml")
    assert cluster.host("w1").path(f"{PKI}/ca.crt").exists()
    assert files_with_secrets(cluster, "w1", line) == []

    joined = cluster.shell("w1", f"{line} {LAB_FLAG}")

    assert joined.stdout.endswith("This machine has joined as w1.\n")
    assert files_with_secrets(cluster, "w1", line) == []
    assert "server: https://127.0.0.1:7443" in cluster.host("w1").path(KUBELET_CONF).read_text()
    assert "already joined" in failure(cluster, "w1", line)
    cluster.shell("w1", "systemctl restart kubegate-proxy kubelet")
    cluster.refuse_inbound("w1")
    cluster.run_pod("web", "w1")
    assert cluster.logs("web", through="cp1") == "hello from web\n"


def test_a_worker_joins_with_the_user_data(cluster, joining, line):
    host = cluster.host("w2")
    joining.follow(AUTOSCALER, "1. Print the user-data", NETWORK=f"{host.ip}/32")
    text = cluster.host("client").path("/run/user-data").read_text()
    (file,), (command,) = (yaml.safe_load(text)[key] for key in ("write_files", "runcmd"))
    host.write(file["path"], file["content"], int(file["permissions"], 8))
    assert files_with_secrets(cluster, "w2", text) == [file["path"]]

    host.run(["sh", "-c", command.replace(" < ", f" {LAB_FLAG} < ")], timeout=400)

    wait_for("ready node", lambda: cluster.is_ready("node", "w2"))
    assert files_with_secrets(cluster, "w2", text) == []


def test_a_control_plane_joins_with_its_line_and_enforces_like_the_first(cluster, joining):
    first, address = cluster.host("cp1"), cluster.host("cp2").ip
    by_hand = first.path(CONFIG).read_text().replace("gate:\n", "gate:\n  inside: 192.0.2.0/24\n")
    first.write(CONFIG, by_hand)
    assert "ticket" in answer_to(cluster, "cp2")
    line = joining.follow("A control plane", "1. Print the line", ADDRESS=address).strip()

    joined = cluster.shell("cp2", f"{line} {LAB_FLAG}").stdout

    assert joined.endswith("This machine has joined as cp2.\n")
    assert "wait for the API server to restart" not in joined
    assert files_with_secrets(cluster, "cp2", line) == []
    token_id = Grant.unpack(line.split()[-1]).token_id
    assert token_id not in cluster.kubectl("get", "secrets", "-nkube-system").stdout
    settings = yaml.safe_load(cluster.host("cp2").path(CONFIG).read_text())["gate"]
    assert settings == yaml.safe_load(by_hand)["gate"] | {"node-ip": address}
    assert settings["mode"] == "enforce"
    cluster.shell("cp1", f"kubegate admit {address} --remove")
    cluster.wait_for_heartbeat("cp2")
    assert cluster.logs("web", through="cp2") == "hello from web\n"
    assert cluster.kubectl("get", "--raw=/readyz", on="cp2").stdout == "ok"


@pytest.mark.slow
def test_a_control_plane_joins_by_hand(cluster, joining):
    runbooks, address = Manual(cluster, "operations.md"), cluster.host("cp2").ip
    runbooks.variables |= {"KUBECONFIG": ADMIN_CONF, "NODE": "cp2"}
    for step in ("2. Reset it", "3. Delete its Node"):
        runbooks.follow("Retire a control plane", step)

    joining.follow("A control plane, by hand", "1. Admit its address", ADDRESS=address)
    joining.follow("A control plane, by hand", "2. Start its daemons")
    (configuration,) = rendered(cluster, "cp2", "kubeadm-join.yaml")
    cluster.join("cp2", configuration=configuration)
    finished = joining.follow("A control plane, by hand", "4. Finish")

    assert "kube-apiserver.yaml" not in finished
    assert cluster.logs("web", through="cp2") == "hello from web\n"

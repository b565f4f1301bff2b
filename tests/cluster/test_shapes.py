"""Less common kubeadm clusters, each of which goes to enforcing gates or is refused untouched."""

import json
import posixpath

import pytest
import yaml

from cli.setup.api_server import MANIFEST
from tests.cluster import audit
from tests.cluster.rollout import (
    HOOK_SERVICE,
    SETUP,
    TICKETS,
    assert_answers,
    assert_healthy,
    assert_only_tickets_get_in,
    configuration,
    give_client_admin_conf,
    outside,
    put_back,
    refused,
    state_of,
    strict_handshake,
    webhook,
)
from tests.lab import wait_for
from tests.lab.control_plane import PKI, POD_CIDR
from tests.lab.kubeadm import KubeadmCluster
from tests.setup.test_certificates import without_key_identifier

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

INSTALL = f"{SETUP} --load-balancer none --pod-cidr {POD_CIDR} --apply"
PUBLIC = "10.77.0.61"


@pytest.fixture
def cluster():
    with KubeadmCluster(control_planes=1, workers=0) as cluster:
        cluster.endpoint = f"{cluster.host('cp1').ip}:6443"
        yield cluster


def init(cluster, *documents):
    cluster.init(*documents)
    give_client_admin_conf(cluster)
    wait_for("mirror pod", lambda: cluster.get("-nkube-system", "pod", "kube-apiserver-cp1"), 120)


def advertising(address):
    return {"kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": address}}


def goes_to_enforce(cluster, flags=""):
    cluster.shell("cp1", f"{INSTALL} {flags}")
    assert_answers(cluster, "admin.conf")
    cluster.shell("client", TICKETS)
    cluster.shell("cp1", f"{SETUP} --mode enforce --apply")
    assert_only_tickets_get_in(cluster)
    assert_healthy(cluster, "cp1")
    assert cluster.shell("cp1", SETUP).stdout == "Nothing to change.\n"


def gate_settings(cluster):
    return yaml.safe_load(cluster.host("cp1").path("/etc/kubegate/config.yaml").read_text())["gate"]


@pytest.mark.parametrize("loopback", ["127.0.0.1", "::1"])
def test_ipv6_only(cluster, loopback):
    cp1, client = cluster.host("cp1"), cluster.host("client")
    cluster.endpoint = f"[{cp1.ip6}]:6443"
    cluster.shell("cp1", "sysctl -w net.ipv6.conf.default.forwarding=1")
    cp1.write(audit.POLICY, audit.policy())
    node_ip = {"nodeRegistration": {"kubeletExtraArgs": [{"name": "node-ip", "value": cp1.ip6}]}}
    folder = posixpath.dirname(audit.LOG)
    mount = {"name": "audit", "hostPath": folder, "mountPath": folder}
    settings = configuration(
        *audit.FLAGS.items(),
        api_server={"extraVolumes": [mount | {"pathType": "DirectoryOrCreate"}]},
        networking={"serviceSubnet": "fd77:96::/112"},
    )
    init(cluster, advertising(cp1.ip6) | node_ip, settings)
    before = state_of(cluster, "cp1")

    goes_to_enforce(cluster, f"--loopback {loopback}")

    seen = audit.source_of(cp1, lambda path: outside(cluster, "gated.conf", "get", "--raw", path))
    translated = cluster.shell("cp1", f"kubegate client-ip translate {client.ip6}").stdout.strip()
    assert seen == (client.ip6 if loopback == "::1" else translated)
    cluster.shell("cp1", f"{SETUP} --undo --apply")
    assert_answers(cluster, "admin.conf")
    after = state_of(cluster, "cp1")
    assert (after["kubeadm-config"], after["units"]) == (before["kubeadm-config"], [])
    left = cluster.shell("cp1", "nft list tables; ip -4 rule; ip -6 rule").stdout
    assert "kubegate" not in left
    assert "6443" not in left


def test_an_advertised_address_that_the_cloud_maps_onto_the_host(cluster):
    """The host `lb` plays the cloud: it holds the public address, and translates both ways."""
    private = cluster.host("cp1").ip
    cluster.shell("lb", f"ip address add {PUBLIC}/24 dev eth0; sysctl -w net.ipv4.ip_forward=1")
    cluster.shell("lb", "sysctl -w net.ipv4.conf.{all,eth0}.send_redirects=0")
    cluster.shell("cp1", f"ip route add {cluster.host('client').ip} via {cluster.host('lb').ip}")
    mapping = f"""
        table ip cloud {{
            chain inbound {{
                type nat hook prerouting priority dstnat
                ip daddr {PUBLIC} dnat to {private}
            }}
            chain hairpin {{
                type nat hook postrouting priority srcnat
                ip saddr {private} ip daddr {private} snat to {PUBLIC}
            }}
        }}
    """
    cluster.host("lb").run(["nft", "-f-"], input=mapping)
    cluster.endpoint = f"{PUBLIC}:6443"
    init(cluster, advertising(PUBLIC), configuration())
    goes_to_enforce(cluster)
    assert (gate_settings(cluster)["node-ip"], gate_settings(cluster)["bind"]) == (PUBLIC, private)


def test_an_api_server_bound_to_one_address_that_refuses_the_anonymous(cluster):
    cp1 = cluster.host("cp1")
    init(cluster, configuration(("bind-address", cp1.ip)))
    # kubeadm's own wait and probes are anonymous, so operators add this flag by hand.
    pod = yaml.safe_load(cp1.path(MANIFEST).read_text())
    container = pod["spec"]["containers"][0]
    container["command"].append("--anonymous-auth=false")
    for kind in ("startup", "liveness", "readiness"):
        container[f"{kind}Probe"] = {"tcpSocket": {"host": "127.0.0.1", "port": 10250}}
    cp1.write(MANIFEST, yaml.safe_dump(pod), 0o600)
    wait_for(
        "restart",
        lambda: "anonymous-auth" in str(cluster.get("-nkube-system", "pod", "kube-apiserver-cp1")),
        180,
    )
    before = state_of(cluster, "cp1")

    goes_to_enforce(cluster)

    assert "floating-ip" not in gate_settings(cluster)
    cluster.shell("cp1", f"{SETUP} --undo --apply")
    assert_answers(cluster, "admin.conf")
    assert state_of(cluster, "cp1")["kubeadm-config"] == before["kubeadm-config"]


def test_another_certificates_folder_with_rsa_keys_and_no_endpoint(cluster):
    cluster.endpoint, folder = "", "/etc/cluster-pki"
    init(cluster, configuration(certificatesDir=folder, encryptionAlgorithm="RSA-2048"))
    goes_to_enforce(cluster)
    assert ("IP Address", "127.0.0.1") in strict_handshake(cluster, "cp1", f"{folder}/ca.crt")[
        "subjectAltName"
    ]


def test_a_webhook_is_proved_at_its_cluster_ip_and_lockdown_asks_about_clients(cluster):
    """One NAT rule stands in for kube-proxy, and leads the Service to a port that is open."""
    init(cluster, configuration())
    cluster.kubectl("create", "service", "clusterip", "hook", "--tcp=443", "--clusterip=10.96.0.9")
    nat = f"ip daddr 10.96.0.9 tcp dport 443 dnat to {cluster.host('cp1').ip}:10250"
    rule = f"chain output {{ type nat hook output priority -100; {nat}; }}"
    cluster.host("cp1").run(["nft", "-f-"], input=f"table ip services {{ {rule}; }}")
    cluster.kubectl("create", "-f-", input=json.dumps(webhook(service=HOOK_SERVICE)))

    outcome = json.loads(cluster.shell("cp1", f"{INSTALL} --json").stdout)

    assert "a dial to the webhook default/hook" in outcome["proved"]
    assert_answers(cluster, "admin.conf")
    assert "add `allow: [6443]`" in refused(cluster, "cp1", f"{SETUP} --part lockdown --apply")


def test_an_external_ca(cluster):
    init(cluster, configuration(api_server={"certSANs": ["127.0.0.1"]}))
    user = "kubeadm kubeconfig user --client-name kubegate:cp1 --org kubegate:control-planes"
    cluster.shell("cp1", f"{user} > issued.conf; mv {PKI}/ca.key .")
    assert "have your CA issue" in cluster.shell("cp1", INSTALL, check=False).stderr
    cluster.shell("cp1", "install -m 600 issued.conf /etc/kubernetes/kubegate.conf")
    goes_to_enforce(cluster)


def test_a_rootless_control_plane_is_refused(cluster):
    init(cluster, configuration(featureGates={"RootlessControlPlane": True}))
    assert "feature gate RootlessControlPlane" in refused(cluster, "cp1", INSTALL)


def test_a_web_proxy_that_covers_the_nodes_is_refused(cluster):
    proxy = {"name": "HTTPS_PROXY", "value": f"http://{cluster.host('client').ip}:3128"}
    exempt = {"name": "NO_PROXY", "value": cluster.host("etcd").ip}
    init(cluster, configuration(api_server={"extraEnvs": [proxy, exempt]}))
    assert "add the node, pod and Service ranges to NO_PROXY" in refused(cluster, "cp1", INSTALL)


def test_a_backup_among_the_manifests_is_refused(cluster):
    init(cluster, configuration())
    cluster.shell("cp1", f"cp {MANIFEST} {MANIFEST}.bak")

    def sentence():
        """The kubelet may restart the API server over the second file."""
        said = cluster.shell("cp1", INSTALL, check=False).stderr
        return "--force overrules this" in said and said

    assert f"{MANIFEST}.bak describes the API server too" in wait_for("refusal", sentence, 180)
    assert cluster.shell("cp1", "find /etc -name '*kubegate*'").stdout == ""


def test_what_an_earlier_version_and_an_operator_left_behind(cluster):
    init(cluster, configuration())
    cp1 = cluster.host("cp1")

    cluster.shell("cp1", "systemctl mask kubegate-gate")
    assert "systemctl unmask" in cluster.shell("cp1", INSTALL, check=False).stderr
    cluster.shell("cp1", "systemctl unmask kubegate-gate")

    cluster.shell("cp1", f"chown 1000 {PKI}/apiserver.key")
    assert "make root its owner" in refused(cluster, "cp1", INSTALL)
    cluster.shell("cp1", f"chown 0 {PKI}/apiserver.key")

    cp1.spawn(["/lib/systemd/systemd-journald"])
    cp1.await_daemon("systemd-journald", cp1.path("/run/systemd/journal/stdout").exists)
    drop_in = "[Service]\nStandardOutput=journal\nEnvironment=KUBEGATE_PROBE_PORT=6443\n"
    cp1.write("/etc/systemd/system/kubegate-gate.service.d/own.conf", drop_in)
    assert "--port and --probe-port are both 6443" in put_back(cluster, "cp1", INSTALL)
    cluster.shell("cp1", "rm -r /etc/systemd/system/kubegate-gate.service.d")

    cluster.shell("cp1", INSTALL)
    lax = without_key_identifier(*(cp1.path(f"{PKI}/{f}") for f in ("apiserver.crt", "ca.key")))
    cp1.write(f"{PKI}/apiserver.crt", lax)
    assert "Authority Key Identifier" in cluster.shell("cp1", "kubegate doctor", check=False).stdout
    assert "add the Authority Key Identifier" in cluster.shell("cp1", INSTALL).stdout
    wait_for("strict handshake", lambda: strict_handshake(cluster, "cp1"), 120)

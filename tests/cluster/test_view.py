"""The cluster view on a real cluster: from a laptop, behind RBAC, and in a Prometheus in a pod."""

import json
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
import yaml

from tests.admin.monitored import DEPLOY, dashboard_queries
from tests.lab import deploy, node, wait_for
from tests.lab.tools import PROMETHEUS_WITH_DISCOVERY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EGRESS = {"cp1": "HTTPConnect", "cp2": "GRPC", "cp3": "HTTPConnect"}
PARTS = {
    **{name: {"gate", "tunnel", "agent", "lockdown"} for name in EGRESS},
    "w1": {"agent", "proxy", "repoint", "lockdown"},
}


@pytest.fixture(scope="module")
def lab():
    shape = {"control_plane_nodes": True, "egress": EGRESS, "kube_proxy": "nftables"}
    with deploy(control_planes=3, workers=1, **shape) as lab:
        lab.add("repoint", "w1", "--restart-command=true", "--confirm-within=0").start()
        for name in EGRESS:
            lab.add("lockdown", name).start(wait=False)
        lab.cluster.kubectl("create", "namespace", "monitoring", on="cp3")
        lab.cluster.kubectl("create", "serviceaccount", "-nmonitoring", "prometheus", on="cp3")
        lab.cluster.kubectl("apply", "-f", str(DEPLOY / "rbac.yaml"), on="cp3")
        yield lab


@pytest.fixture(scope="module")
def token(lab):
    made = lab.cluster.kubectl("create", "token", "-nmonitoring", "prometheus", on="cp3")
    return made.stdout.strip()


@pytest.fixture(scope="module")
def viewer(lab, token):
    """A kubeconfig with a ticket, whose user has the view's role and no other."""
    config = yaml.safe_load(lab.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": token}
    (path := lab.cluster.dir / "viewer.kubeconfig").write_text(json.dumps(config))
    return path


def status(lab, kubeconfig, *flags):
    command = ["kubegate", "status", f"--kubeconfig={kubeconfig}", "--timeout=30s", *flags]
    return lab.cluster.host("client").run(command, check=False, timeout=200)


def view_when(lab, kubeconfig, holds):
    def look():
        result = status(lab, kubeconfig, "--cluster", "--json")
        view = json.loads(result.stdout)
        assert result.returncode == (not view["ok"])
        if not holds(view):
            raise OSError(json.dumps([view[key] for key in ("findings", "drift", "unseen")]))
        return view

    view = wait_for("the view", look, 120)
    print(status(lab, kubeconfig, "--cluster").stdout)
    return view


def down(view):
    found = (each for each in view["findings"] if each["state"] == "down")
    return {(name, each["part"]) for each in found for name in each["nodes"]}


def test_the_role_shows_every_node_and_a_lockdown_that_one_lacks(lab, viewer):
    view = view_when(lab, viewer, lambda view: view["drift"] and not view["findings"])
    assert [(each["setting"], each["values"]["missing"]) for each in view["drift"]] == [
        ("lockdown", ["w1"])
    ]
    lab.add("lockdown", "w1", "--pod-cidr=10.244.0.0/16").start(wait=False)
    view = view_when(lab, viewer, lambda view: view["ok"])
    assert {each["name"]: set(each["parts"]) for each in view["nodes"]} == PARTS
    assert view["balancer"]["state"] == "ready"
    shipped = next(yaml.safe_load_all((DEPLOY / "rbac.yaml").read_text()))
    assert yaml.safe_load(status(lab, viewer, "--print-rbac").stdout) == shipped


def test_the_role_opens_nothing_else(lab, viewer):
    def refusal(*arguments):
        return lab.cluster.kubectl(*arguments, kubeconfig=viewer, check=False).stderr

    for path in ("cp1/proxy/pods", "cp1:10250/proxy/pods", "cp1:8181/proxy/", "w1:0/proxy/cluster"):
        assert "Forbidden" in refusal("get", f"--raw=/api/v1/nodes/{path}")
    assert "Forbidden" in refusal("delete", "--raw=/api/v1/nodes/cp1:0/proxy/cluster")
    kubelet = lab.cluster.host("w1").run(
        ["kubegate", "status", "--cluster", "--node=cp1", f"--kubeconfig={node.KUBELET_CONF}"],
        check=False,
    )
    assert (kubelet.returncode, "kubegate:view" in kubelet.stdout) == (1, True)


def test_a_pods_proxy_cannot_read_the_view_whatever_it_sends(lab):
    cluster = lab.cluster
    cluster.run_pod("web", "w1")
    pod, wanted = "/api/v1/namespaces/default/pods/web:0/proxy", "/api/v1/nodes/cp1:0/proxy/cluster"

    def answer(cp, path, **headers):
        with closing(HTTPConnection("kubernetes")) as http:
            sock = cluster.host(cp).connect("127.0.0.1", 6443, timeout=30)
            http.sock = cluster.client_context().wrap_socket(sock, server_hostname="kubernetes")
            http.request("GET", path, headers={"X-Forwarded-Uri": wanted, **headers})
            response = http.getresponse()
            return response.status, response.read()

    for cp in ("cp1", "cp2"):
        assert b'"reports"' in answer(cp, wanted)[1]
        for path, headers in (
            (f"{pod}/cluster", {}),
            (f"{pod}/cluster", {"Connection": "Upgrade", "Upgrade": "websocket"}),
            (f"{pod}/cluster", {"Connection": "Upgrade"}),
            (f"{pod}/../../../../../nodes/cp1:0/proxy/cluster", {}),
        ):
            code, body = answer(cp, path, **headers)
            assert code in (301, 403), (path, headers, body)
            assert b'"reports"' not in body

    # Nothing else that the API server dials can name the port.
    hook = {"name": "a.b.c", "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    hook["clientConfig"] = {"service": {"namespace": "default", "name": "web", "port": 0}}
    subset = {"addresses": [{"ip": cluster.host("cp1").ip}], "ports": [{"port": 0}]}
    for path, fields in {
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations": {
            "webhooks": [hook]
        },
        "/api/v1/namespaces/default/endpoints": {"subsets": [subset]},
        "/api/v1/namespaces/default/services": {"spec": {"ports": [{"port": 0}]}},
    }.items():
        with pytest.raises(OSError, match="between 1 and 65535"):
            cluster.api(path, {"metadata": {"name": "web"}, **fields})


@pytest.fixture(scope="module")
def query(lab):
    """Asks a Prometheus that runs in a pod with the shipped files, and only shorter intervals."""
    cluster, folder = lab.cluster, lab.cluster.dir / "prometheus"
    config = yaml.safe_load((DEPLOY / "scrape-cluster.yaml").read_text())
    config["scrape_configs"][0] |= {"scrape_interval": "10s", "scrape_timeout": "10s"}
    config |= {"global": {"evaluation_interval": "5s"}, "rule_files": ["/deploy/alerts.yaml"]}
    folder.mkdir()
    (folder / "config.yaml").write_text(json.dumps(config))
    mounts = {"/usr": "/usr", "/lib": "/usr/lib", "/lib64": "/usr/lib64", "/config": folder}
    mounts |= {"/deploy": DEPLOY, "/programs": PROMETHEUS_WITH_DISCOVERY.parent}
    script = "exec /programs/prometheus --config.file=/config/config.yaml --storage.tsdb.path=/tmp"
    pod = node.pod_manifest("prometheus", "w1", script, serviceAccountName="prometheus")
    numbered = list(enumerate(mounts.items()))
    pod["spec"]["volumes"] = [
        {"name": f"v{n}", "hostPath": {"path": str(source)}} for n, (_, source) in numbered
    ]
    pod["spec"]["containers"][0]["volumeMounts"] = [
        {"name": f"v{n}", "mountPath": at, "readOnly": True} for n, (at, _) in numbered
    ]
    pods = "/api/v1/namespaces/monitoring/pods"
    cluster.api(pods, pod)
    wait_for("Prometheus", lambda: cluster.is_ready(f"{pods}/prometheus"), 120)
    address = cluster.api(f"{pods}/prometheus")["status"]["podIP"]

    def query(expression, *labels):
        with closing(HTTPConnection(address)) as http:
            http.sock = cluster.host("w1").connect(address, 9090, timeout=30)
            http.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
            response = http.getresponse()
            if response.status != 200:
                raise OSError(response.read())
            found = json.load(response)["data"]["result"]
        return sorted(tuple(each["metric"].get(label) for label in labels) for each in found)

    return query


def await_result(query, expression, labels, expected):
    def look():
        if (found := query(expression, *labels)) != sorted(expected):
            raise OSError(f"{expression} gives {found}")
        return True

    wait_for(expression, look, 180)


def await_alerts(query, *expected):
    """Pending alerts count, since the rules wait for minutes."""
    alerts = 'ALERTS{alertname!="KubeGateProxyFailsClients"}'  # The start's are in its rate.
    await_result(query, alerts, ["alertname", "node"], expected)


def test_prometheus_has_every_daemon_from_three_targets_and_no_alert(lab, query):
    everything = [(f"{name}/{part}",) for name, parts in PARTS.items() for part in parts]
    await_result(query, "up == 1", ["instance"], [(name,) for name in EGRESS])
    await_result(query, "kubegate_ready == 1", ["instance"], everything)
    await_result(query, 'sum(kubegate_scrape_nodes{result="collected"}) == 4', [], [()])
    assert lab.kubectl("logs", "-nmonitoring", "prometheus").stdout
    for expression in dashboard_queries():
        expression = expression.replace("$instance", ".*").replace("$__rate_interval", "5m")
        wait_for(expression, lambda expression=expression: query(expression))
    await_alerts(query)


def test_a_gate_in_audit_is_drift_for_status_and_doctor(lab, viewer):
    gate = lab.daemon("gate", "cp2")
    gate.flags.append("--mode=audit")
    gate.restart()
    try:
        view = view_when(lab, viewer, lambda view: view["drift"])
        doctor = ["kubegate", "doctor", "--check=drift", "--timeout=30s"]
        # The view may have asked cp2's own tunnel. The one on cp1 has to wait for cp2's report.
        run = partial(lab.cluster.host("cp1").run, doctor, check=False)
        result = wait_for("doctor's finding", lambda: (said := run()).returncode and said)
    finally:
        gate.flags.pop()
        gate.restart()
    assert view["drift"][0]["values"] == {"enforce": ["cp1", "cp3"], "audit": ["cp2"]}
    assert view["drift"][0]["text"] in result.stdout
    assert result.returncode == 1


def test_one_gate_one_tunnel_and_one_proxy_dead(lab, viewer, query):
    dead = [lab.daemon("gate", "cp1"), lab.daemon("tunnel", "cp2"), lab.daemon("proxy", "w1")]
    for daemon in dead:
        daemon.kill()
    expected = {(daemon.host.name, daemon.part) for daemon in dead}
    view = view_when(lab, viewer, lambda view: down(view) == expected)
    assert (view["unseen"], len(view["nodes"])) == ([], 4)
    broken = [("KubeGateControlPlaneBroken", name) for name in ("cp1", "cp2")]
    alerts = 'ALERTS{alertname=~"KubeGate(Down|ControlPlaneBroken)"}'
    await_result(query, alerts, ["alertname", "node"], [*broken, ("KubeGateDown", "w1")])
    for daemon in dead:
        daemon.start()
    view_when(lab, viewer, lambda view: view["ok"])


def test_a_dark_control_plane_raises_one_alert_and_the_rest_is_still_seen(lab, viewer, query):
    lab.cluster.blackhole("cp1")
    expected = {("cp1", part) for part in ("gate", "tunnel", "agent")}
    view = view_when(lab, viewer, lambda view: down(view) == expected)
    assert "cp1" in view["unseen"][0]["text"]
    await_result(
        query, "kubegate_agent_tunnels_missing == 1", ["node"], [("cp2",), ("cp3",), ("w1",)]
    )
    await_alerts(query, ("KubeGateControlPlaneBroken", "cp1"))

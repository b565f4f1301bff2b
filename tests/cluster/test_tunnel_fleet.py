"""Agents and tunnels on a real cluster: finding each other, rotating, and remote control planes."""

from contextlib import ExitStack, contextmanager

import pytest
import yaml

from demo.client import dial_egress
from tests.lab import deploy, wait_for
from tests.lab.control_plane import ADMIN_CONF, EGRESS_SOCKET
from tests.support import assert_echoes, echo_server, server

HELLO = "hello from web\n"
POD_PROXY = "/api/v1/namespaces/default/pods/web:8080/proxy/"

MASQUERADE = """\
table ip nat {
    chain outbound {
        type nat hook postrouting priority 100
        masquerade
    }
}
"""

TUNNEL_BALANCER = """\
defaults
    mode tcp
    timeout connect 2s
    timeout client 1h
    timeout server 1h
listen tunnels
    bind :8180
    balance roundrobin
"""


@pytest.fixture(scope="module")
def lab():
    shape = {"control_planes": 2, "workers": 2, "control_plane_nodes": True}
    egress = {"cp1": "HTTPConnect", "cp2": "GRPC"}
    with deploy(
        ("tunnel", "agent"), {"tunnel": ["--accept-relays"]}, egress=egress, **shape
    ) as lab:
        lab.cluster.run_pod("web", "w1")
        yield lab


def linked(tunnel):
    """Where each linked node's link comes from."""
    rows = tunnel.status()["tables"]["nodes"]
    return {row["node"]: row["source"] for row in rows if row["state"] == "linked"}


def await_links(lab, *nodes):
    for tunnel in lab.all("tunnel"):
        wait_for(f"links at {tunnel}", lambda tunnel=tunnel: linked(tunnel).keys() >= set(nodes))


def assert_reachable(cluster):
    for cp in cluster.cp_names:
        assert cluster.kubectl("exec", "web", "--", "cat", "/tmp/index.html", on=cp).stdout == HELLO
        assert cluster.api(POD_PROXY, on=cp) == HELLO


@contextmanager
def restarted(daemon, *flags):
    usual = daemon.flags
    daemon.flags = [*usual, *flags]
    daemon.restart()
    try:
        yield
    finally:
        daemon.flags = usual
        daemon.restart()


@contextmanager
def following_a_counter(cluster, name):
    """Follow a pod's log from every control plane. Yields a check that no line has been lost."""
    cluster.run_pod(name, "w1", "n=0; while sleep 0.2; do echo $n; n=$((n+1)); done")
    command = ["kubectl", f"--kubeconfig={ADMIN_CONF}", "logs", "-f", name]
    hosts = [cluster.host(cp) for cp in cluster.cp_names]
    processes = [host.spawn(command, name=name) for host in hosts]

    def assert_flowing():
        for host in hosts:
            wanted = host.read_log(name).count("\n") + 3
            wait_for("lines", lambda h=host, n=wanted: h.read_log(name).count("\n") >= n)
            lines = host.read_log(name).split("\n")[:-1]
            assert lines == [str(number) for number in range(len(lines))]

    assert_flowing()
    yield assert_flowing
    for process in processes:
        process.kill()
    cluster.api(f"/api/v1/namespaces/default/pods/{name}", method="DELETE")


def test_every_agent_links_to_every_control_plane_unasked(lab):
    await_links(lab, "w1", "w2", "cp1", "cp2")
    for tunnel in lab.all("tunnel"):
        assert linked(tunnel) == {
            name: lab.cluster.host(name).ip for name in lab.cluster.node_names
        }
    assert lab.cluster.api("/api/v1/nodes/cp2/proxy/healthz", on="cp1") == "ok"
    assert_reachable(lab.cluster)


def test_an_agent_boots_from_its_saved_list_while_the_balancer_is_dark(lab):
    lab.cluster.partition("w1", "lb")
    try:
        with restarted(lab.daemon("agent", "w1")):
            lab.daemon("agent", "w1").wait_ready()
            await_links(lab, "w1")
            for cp in lab.cluster.cp_names:
                assert lab.cluster.api(POD_PROXY, on=cp) == HELLO
    finally:
        lab.cluster.heal()


def test_certificates_rotate_under_open_streams(lab):
    cluster, agent = lab.cluster, lab.daemon("agent", "w1")
    await_links(lab, "w1")
    with following_a_counter(cluster, "counter") as assert_flowing:
        renewed = cluster.issue_node_certificate("w1").certificate.not_valid_after_utc.timestamp()
        for cp in cluster.cp_names:
            cluster.issue_apiserver_certificate(cp)
        wait_for(
            "the new certificate",
            lambda: renewed in [entry["not_after"] for entry in agent.status()["certificates"]],
        )
        lab.daemon("agent", "w2").restart()  # Its handshakes meet the tunnels' new certificates.
        lab.daemon("agent", "w2").wait_ready()
        assert_flowing()


def test_a_restarted_tunnel_reaches_nodes_while_its_api_server_is_down(lab):
    cluster, tunnel = lab.cluster, lab.daemon("tunnel", "cp1")
    tunnel.kill()
    cluster.host("cp1").kill("kube-apiserver")
    try:
        tunnel.start()
        await_links(lab, *cluster.node_names)
    finally:
        cluster.start_apiserver("cp1")
    assert_reachable(cluster)


def test_a_node_that_claims_anothers_address_gets_none_of_its_traffic(lab):
    cluster, liar = lab.cluster, lab.add("agent", "client")
    pod_ip = cluster.api("/api/v1/namespaces/default/pods/web")["status"]["podIP"]
    claims = [{"type": "InternalIP", "address": ip} for ip in (cluster.host("w1").ip, pod_ip)]
    claims.append({"type": "Hostname", "address": "w1"})
    cluster.api("/api/v1/nodes", {"metadata": {"name": "liar"}, "status": {"addresses": claims}})
    kubeconfig = cluster.ca.kubeconfig("liar", cluster.ca.node("liar"), cluster.lb_url)
    liar.flags.append(f"--kubeconfig={kubeconfig}")
    liar.start()
    try:
        await_links(lab, "liar", "w1")
        assert_reachable(cluster)
        assert liar.metric("kubegate_agent_dials_total") == 0
    finally:
        liar.kill()
        cluster.api("/api/v1/nodes/liar", method="DELETE")


def serve_hello(sock):
    sock.recv(4096)
    sock.sendall(f"HTTP/1.0 200 OK\r\n\r\n{HELLO}".encode())


def test_ipv6_links_nodes_and_pods_with_the_hosts_own_ports_guarded(lab):
    cluster, tunnel = lab.cluster, lab.daemon("tunnel", "cp1")
    node, pod = cluster.add_host("six", 66), cluster.add_host("pod", 67)
    addresses = [{"type": "InternalIP", "address": node.ip6}]
    manifest = {"metadata": {"name": "six"}, "status": {"addresses": addresses}}
    cluster.api("/api/v1/nodes", manifest | {"spec": {"podCIDR": "fd77::60/124"}})
    node.run(["ip", "address", "add", "fd77::61/64", "dev", "eth0", "nodad"])
    kubeconfig = cluster.ca.kubeconfig("six", cluster.ca.node("six"), cluster.lb_url)
    flags = (f"--kubeconfig={kubeconfig}", f"--server=[{tunnel.host.ip6}]")
    flags += ("--node-port=8080", "--node-port=8081")
    node.run(["ip", "route", "add", "unreachable", tunnel.host.ip])
    with ExitStack() as cleanup:
        with node.network():
            cleanup.enter_context(echo_server("::", 8080))
            guarded = cleanup.enter_context(echo_server("::", 22))
            cleanup.enter_context(server(serve_hello, "::", 8081))
        with pod.network():
            cleanup.enter_context(echo_server("::", 8080))
        cleanup.enter_context(restarted(tunnel, "--bind=::"))
        agent = lab.add("agent", "six", *flags)
        agent.start()
        cleanup.callback(cluster.api, "/api/v1/nodes/six", method="DELETE")
        cleanup.callback(agent.kill)
        wait_for("link over IPv6", lambda: ":" in linked(tunnel).get("six", ""))
        egress = tunnel.host.path(EGRESS_SOCKET)
        for address in (node.ip6, pod.ip6):
            with dial_egress(egress, f"[{address}]:8080") as connection:
                assert_echoes(connection)
        for address in (node.ip6, "fd77::61"):
            with pytest.raises(ConnectionError, match="node six: port 22 is refused"):
                dial_egress(egress, f"[{address}]:22")
        assert guarded.accepted == 0
        await_links(lab, "six")
        for cp in cluster.cp_names:
            assert cluster.api("/api/v1/nodes/six:8081/proxy/", on=cp) == HELLO


def test_an_agent_behind_nat(lab):
    cluster, worker = lab.cluster, lab.cluster.host("w1")
    nat = cluster.add_host("nat")
    for setting in ("ip_forward=1", "conf.all.send_redirects=0", "conf.eth0.send_redirects=0"):
        nat.run(["sysctl", "-w", f"net.ipv4.{setting}"])
    nat.run(["nft", "-f", "-"], input=MASQUERADE)
    routes = [f"{cluster.host(cp).ip} via {nat.ip}" for cp in cluster.cp_names]
    worker.run(["ip", "-batch", "-"], input="".join(f"route add {route}\n" for route in routes))
    with restarted(lab.daemon("agent", "w1")):
        for tunnel in lab.all("tunnel"):
            wait_for("link from the NAT", lambda tunnel=tunnel: linked(tunnel).get("w1") == nat.ip)
        assert_reachable(cluster)
        worker.run(["ip", "-batch", "-"], input="".join(f"route del {route}\n" for route in routes))


def test_tunnels_behind_one_balancer_address(lab):
    cluster, lb = lab.cluster, lab.cluster.host("lb")
    servers = "".join(f"    server {cp} {cluster.host(cp).ip}:8180\n" for cp in cluster.cp_names)
    config = lb.write("/etc/haproxy/tunnels.cfg", TUNNEL_BALANCER + servers)
    lb.spawn(["haproxy", "-db", "-f", config], name="tunnel-balancer")
    for cp in cluster.cp_names:
        cluster.partition("w1", cp)
    with restarted(lab.daemon("agent", "w1"), f"--server={lb.ip}:8180"):
        try:
            for tunnel in lab.all("tunnel"):
                wait_for("link from the balancer", lambda t=tunnel: linked(t).get("w1") == lb.ip)
            assert_reachable(cluster)
            lab.daemon("tunnel", "cp1").restart()
            await_links(lab, "w1")
            assert_reachable(cluster)
        finally:
            cluster.heal()


def relay_kubeconfig(cluster, name):
    """As docs/tunnel.md has it. The settings keep kubeadm from looking up a version or a route."""
    cp = cluster.host("cp1")
    version = cp.run(["kubeadm", "version", "-oshort"]).stdout.strip()
    documents = [
        {"kind": "ClusterConfiguration", "kubernetesVersion": version},
        {"kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": cp.ip}},
    ]
    settings = yaml.safe_dump_all({"apiVersion": "kubeadm.k8s.io/v1beta4"} | d for d in documents)
    command = ["kubeadm", "kubeconfig", "user", f"--client-name=relay-{name}"]
    flags = ["--org=kubegate:relays", f"--config={cp.write('/run/kubeadm.yaml', settings)}"]
    return cp.run([*command, *flags]).stdout


def test_two_relays_carry_a_cluster_without_agents(lab):
    cluster = lab.cluster
    for agent in lab.all("agent"):
        agent.kill()
    cluster.host("w1").run(["nft", "delete", "table", "inet", "no_inbound"])
    relays = []
    for host in ("client", "etcd"):
        kubeconfig = cluster.host(host).write("/run/relay.conf", relay_kubeconfig(cluster, host))
        flags = (f"--kubeconfig={kubeconfig}", f"--server={cluster.host('cp1').ip}")
        relays.append(lab.add("agent", host, *flags))
        relays[-1].start()
    for tunnel in lab.all("tunnel"):
        wait_for("both relays", lambda t=tunnel: len(t.status()["tables"].get("relays", ())) == 2)
    assert_reachable(cluster)
    relays[0].kill()
    assert_reachable(cluster)
    refused = cluster.kubectl("get", "--raw", "/api/v1/nodes/w1:22/proxy/", on="cp1", check=False)
    assert "relay relay-etcd, dialling for node w1: port 22 is refused" in refused.stderr

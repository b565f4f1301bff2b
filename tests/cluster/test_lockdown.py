"""`kubegate lockdown` under real packets, in IPv4 and IPv6, following a real API server.

The table goes on hosts that run nothing but listeners, so a port's silence is the table's doing.
"""

import json
import socket
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_address, ip_network

import pytest

from gateway.lockdown.plan import (
    AllowRule,
    DefaultDeny,
    Group,
    LockdownSettings,
    NodeRole,
    Peers,
    PortRange,
)
from gateway.lockdown.ruleset import render
from gateway.tickets.policy import Admission
from tests.cluster.lockdown_site import (
    BGP,
    DNS,
    ETCD,
    ETCD_PEERS,
    FOR_NODES,
    GATE,
    GUARDED,
    KUBE_PROXY,
    KUBELET,
    NODE_PORT,
    OTHERS,
    PROBE,
    PUBLIC,
    SSH,
    TUNNEL,
    VXLAN,
    WEB,
    Site,
    changed,
    datagram_arrives,
    expect,
    expect_at,
    holding,
    listen,
    open_ports,
    register,
)
from tests.lab import deploy, tools, wait_for
from tests.lab.control_plane import ADMIN_CONF


@pytest.fixture(scope="module")
def whole_site():
    with deploy(parts=(), control_planes=1, workers=0) as lab, ExitStack() as stack:
        yield Site(lab, stack)


@pytest.fixture
def site(whole_site):
    yield whole_site
    if "kubegate" in whole_site.target.processes:
        whole_site.target.kill("kubegate")
    for host in (whole_site.target, whole_site.worker):
        files = f"/var/lib/kubegate /etc/kubegate {ADMIN_CONF}"
        host.run(["sh", "-c", f"nft flush ruleset; rm -rf {files}"])


def test_a_control_plane_opens_each_port_to_its_own_callers_and_touches_no_other_table(site):
    site.nft(
        "add table inet theirs; add chain inet theirs in { type filter hook input priority 5; }"
    )
    theirs = site.nft("list", "ruleset")
    flags = [*site.flags, f"--link-source={site.nat.ip}", f"--link-source={site.nat.ip6}"]
    flags += ["--inside=10.77.0.2/31", "--inside=fd77::2/127"]  # The balancer and the lab's etcd.
    site.target.write("/run/printed.nft", site.lockdown("print", *flags).stdout)
    assert site.nft("list", "ruleset") == theirs
    expect(site.outsider, site.target, GUARDED | OTHERS)

    site.lockdown("apply", *flags)
    for source, ports in (
        (site.outsider, set()),
        (site.lb, {GATE, PROBE}),
        (site.nat, {GATE, TUNNEL}),
        (site.pod, {GATE, KUBELET}),
        (site.cluster.host("etcd"), {GATE, KUBELET}),
        (site.worker, FOR_NODES),
        (site.peer, GUARDED),
        (site.target, GUARDED),
    ):
        expect(source, site.target, ports | OTHERS)

    applied = site.nft("--stateless", "list", "ruleset")
    site.nft("--file", "/run/printed.nft")
    assert site.nft("--stateless", "list", "ruleset") == applied

    site.lockdown("remove")
    assert site.nft("list", "ruleset") == theirs


def test_a_worker_closes_its_kubelet_with_only_the_kubelets_credential(site):
    unguarded = (GUARDED | OTHERS) - {KUBELET}
    assert site.doctor() == []
    assert "--node-range" in site.lockdown("apply", on=site.worker).stderr
    expect(site.joiner, site.worker, GUARDED | OTHERS)  # It could be another worker.
    with holding(site.outsider, PUBLIC, site.worker):
        expect_at(site.outsider, site.worker, site.worker.ip, unguarded, sender=PUBLIC)
    assert site.doctor() == ["note: every private address may reach this kubelet"]

    assert not site.lockdown("apply", "--node-cidr=10.77.0.192/26", on=site.worker).stderr
    expect(site.outsider, site.worker, unguarded)
    expect(site.joiner, site.worker, GUARDED | OTHERS, ["ip"])
    expect(site.pod, site.worker, GUARDED | OTHERS)
    expect(site.cluster.host("cp1"), site.worker, GUARDED | OTHERS, ["ip"])
    assert site.doctor() == ["ok: other workers may reach this kubelet from 10.77.0.192/26"]

    refused = site.lockdown("apply", "--default-deny", on=site.worker, check=False)
    assert (refused.returncode, "cut the CNI off" in refused.stderr) == (2, True)
    ranges = [f"--node-range={ip}" for ip in (site.peer.ip, site.peer.ip6)]
    site.lockdown("apply", "--default-deny", *ranges, on=site.worker)
    expect(site.peer, site.worker, {KUBELET, SSH, BGP})
    expect(site.outsider, site.worker, {SSH})


def test_doctor_finds_a_table_that_shuts_out_the_other_workers(site):
    own = [f"--node-range={ip}" for ip in (site.worker.ip, site.worker.ip6)]
    site.lockdown("apply", *own, on=site.worker)
    expect(site.peer, site.worker, (GUARDED | OTHERS) - {KUBELET})
    assert site.doctor() == ["problem: no other worker can reach this kubelet"]
    (found,) = site.doctor(f"--kubeconfig={site.cluster.admin_kubeconfig}")
    assert found.startswith("problem: the nodes at")
    assert site.peer.ip in found

    # A Node's second address of a family may be one that it never sends from.
    listed = [{"type": "InternalIP", "address": site.nat.ip}]
    listed += [{"type": "ExternalIP", "address": PUBLIC}]
    site.cluster.api("/api/v1/nodes", {"metadata": {"name": "a"}, "status": {"addresses": listed}})
    try:
        site.lockdown("apply", on=site.worker)
        found = site.doctor(f"--kubeconfig={site.cluster.admin_kubeconfig}")
    finally:
        site.cluster.api("/api/v1/nodes/a", method="DELETE")
    assert found == ["ok: all 4 Nodes may reach this kubelet"]


def test_a_worker_learns_the_pod_network_from_kubeadm(site):
    pod, nodes = "10.244.7.7", "--node-range=10.77.0.192/26"
    site.lockdown("apply", nodes, on=site.worker)
    configuration = "ClusterConfiguration=networking: {podSubnet: '10.244.0.0/16,fd44::/56'}"
    role = ["--verb=get", "--resource=configmaps", "--resource-name=kubeadm-config"]
    for what in (  # As `kubeadm init` leaves them.
        ["configmap", "kubeadm-config", f"--from-literal={configuration}"],
        ["role", "nodes-kubeadm-config", *role],
        ["rolebinding", "nodes", "--role=nodes-kubeadm-config", "--group=system:nodes"],
    ):
        site.cluster.kubectl("create", "-nkube-system", *what)
    may_read = ["auth", "can-i", "get", "configmaps/kubeadm-config", "-nkube-system"]
    may_read += ["--as=system:node:worker", "--as-group=system:nodes"]
    try:
        wait_for("the role", lambda: not site.cluster.kubectl(*may_read, check=False).returncode)
        with holding(site.outsider, pod, site.worker):
            expect_at(site.outsider, site.worker, site.worker.ip, set(), {KUBELET}, pod)
            assert "problem: the pods in 10.244.0.0/16" in site.doctor()[-1]
            site.lockdown("apply", nodes, on=site.worker)
            expect_at(site.outsider, site.worker, site.worker.ip, {KUBELET}, {KUBELET}, pod)
            assert [found[:3] for found in site.doctor()] == ["ok:"]
    finally:
        site.cluster.kubectl("delete", "-nkube-system", "configmap", "kubeadm-config")


# Counts and takes the packets of its Services, at the hook and priority where IPVS does.
IPVS_STAND_IN = """\
table ip ipvs {{
    set taken {{ type inet_service; flags dynamic; }}
    chain input {{
        type filter hook input priority 99
        ip daddr {cluster_ip} tcp dport {{ 443, 2379, 9443 }} add @taken {{ tcp dport }} drop
        tcp dport {node_port} add @taken {{ tcp dport }} drop
    }}
}}
"""


def test_packets_for_services_reach_ipvs_and_a_cluster_ip_is_no_way_to_the_hosts_ports(site):
    cluster_ip, served = "10.96.0.50", {443, ETCD, PROBE}
    stand_in = IPVS_STAND_IN.format(cluster_ip=cluster_ip, node_port=NODE_PORT)
    site.nft("--file", site.target.write("/run/ipvs.nft", stand_in))
    site.lockdown("apply", *site.flags, "--default-deny", "--ssh-port=2222")

    def taken():
        open_ports(site.pod, site.target, cluster_ip, served)
        open_ports(site.outsider, site.target, site.target.ip, {NODE_PORT})
        listing = json.loads(site.nft("--json", "list", "set", "ip", "ipvs", "taken"))
        return set(listing["nftables"][1]["set"].get("elem", ()))

    device = ["link add kube-ipvs0 type bridge", f"address add {cluster_ip}/32 dev kube-ipvs0"]
    route = f"route add {cluster_ip} via {site.target.ip}"
    with changed(site.target, *device), changed(site.pod, route), changed(site.outsider, route):
        wait_for("every Service's packets", lambda: taken() == served | {NODE_PORT}, 20)
        expect_at(site.outsider, site.target, cluster_ip, set())


# What Cilium installs to divert a pod's packets to its proxies on the host.
CILIUM_DIVERSION = """\
table ip cilium {{
    chain prerouting {{
        type filter hook prerouting priority mangle
        ip saddr {pod} meta l4proto {{ tcp, udp }} meta mark set 0x12340200 tproxy to :{proxy}
    }}
}}
"""


def test_what_cilium_diverts_reaches_its_proxies_but_not_the_hosts_own_etcd(site):
    other_pod, proxy_port = "10.244.9.9", 15001
    diversion = CILIUM_DIVERSION.format(pod=site.pod.ip, proxy=proxy_port)
    site.nft("--file", site.target.write("/run/cilium.nft", diversion))
    site.lockdown("apply", *site.flags, "--default-deny")
    local = ["rule add fwmark 0x200/0xf00 lookup 2004", "route add local default dev lo table 2004"]
    with (
        changed(site.target, *local),
        changed(site.pod, f"route add {other_pod} via {site.target.ip}"),
        site.target.network(),
        socket.socket() as l7_proxy,
        socket.socket(type=socket.SOCK_DGRAM) as dns_proxy,
    ):
        for proxy in (l7_proxy, dns_proxy):
            proxy.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            proxy.bind(("0.0.0.0", proxy_port))
        l7_proxy.listen(128)
        expect_at(site.pod, site.target, other_pod, {WEB, ETCD, PROBE}, {WEB, ETCD, PROBE})
        wait_for("query", lambda: datagram_arrives(site.pod, other_pod, dns_proxy, 5353), 20)
        expect_at(site.pod, site.target, site.target.ip, {WEB}, {WEB, ETCD})


KEEPALIVED = """\
global_defs {{
    vrrp_version 3
}}
vrrp_instance ip{number} {{
    interface eth0
    virtual_router_id {number}
    priority {priority}
    advert_int 0.1
    virtual_ipaddress {{
        {address}
    }}
}}
"""


def test_keepalived_keeps_one_holder_and_the_floating_address_serves_as_the_endpoint(site):
    floating = ("10.77.0.100", "fd77::100")
    site.target.write(
        "/etc/kubegate/config.yaml", json.dumps({"lockdown": {"floating-ip": floating}})
    )
    site.lockdown("apply", "--load-balancer=none", "--default-deny", "--ssh-port=2222")

    def start(host, priority):
        config = "".join(
            KEEPALIVED.format(number=number, priority=priority, address=address)
            for number, address in enumerate(floating, 1)
        )
        file = host.write("/etc/keepalived.conf", config)
        return host.spawn([tools.KEEPALIVED, "--dont-fork", "--log-console", "--vrrp", "-f", file])

    def held_by(host):
        addresses = host.run(["ip", "-brief", "address"]).stdout
        return sum(f"{address}/" in addresses for address in floating)

    with ExitStack() as stack:
        for host, priority in ((site.target, 100), (site.peer, 200)):
            process = start(host, priority)
            stack.callback(process.wait, 30)
            stack.callback(process.terminate)
            wait_for(f"addresses on {host.name}", lambda host=host: held_by(host) == 2)
            if host is site.target:
                for address in floating:
                    expect_at(site.outsider, site.target, address, {GATE, PROBE})
                expect(site.outsider, site.target, {PROBE})
        # The target gives them up only if it hears the peer's advertisements.
        wait_for("release of the addresses", lambda: held_by(site.target) == 0)
        expect_at(site.peer, site.target, site.target.ip, {ETCD_PEERS}, {ETCD_PEERS}, floating[0])


def test_ip_protocols_are_open_to_those_named_and_vrrp_to_nodes_alone(site):
    allowed = [f"--allow=gre@{site.nat.ip}", "--allow=253/ip"]
    site.lockdown("apply", *site.flags, "--default-deny", *allowed)
    sources = (site.outsider, site.nat, site.worker)
    for protocol, expected in (
        (112, [site.worker]),
        (47, [site.nat]),
        (253, list(sources)),
        (254, []),
    ):
        with site.target.network():
            receiver = socket.socket(socket.AF_INET, socket.SOCK_RAW, protocol)
        with receiver:
            wait_for(
                f"protocol {protocol} from just {[host.name for host in expected]}",
                lambda receiver=receiver, protocol=protocol, expected=expected: (
                    expected
                    == [
                        s
                        for s in sources
                        if datagram_arrives(s, site.target.ip, receiver, 0, protocol)
                    ]
                ),
                20,
            )


def test_health_checks_pass_from_a_balancer_that_keeps_its_clients_addresses(site):
    # Only ever a source here: a host of the lab's holds it, and the lab has no way out.
    azure, checked = "168.63.129.16", {GATE, PROBE, KUBELET, KUBE_PROXY, NODE_PORT}

    def expect_from(sender, ports):
        expect_at(site.lb, site.target, site.target.ip, ports, checked, sender)

    with (
        holding(site.lb, azure, site.target),
        holding(site.lb, PUBLIC, site.target),
        listen(site.target, KUBE_PROXY),
        listen(site.target, NODE_PORT),
    ):
        site.lockdown("apply", "--load-balancer=none", "--default-deny")
        expect_from(azure, checked - {KUBELET})
        expect_from(site.lb.ip, {PROBE})  # As an AWS NLB, from its private address.
        expect_from(PUBLIC, set())

        named = f"--health-check-source={PUBLIC}"
        site.lockdown("apply", "--load-balancer=none", "--default-deny", named)
        expect_from(PUBLIC, checked - {KUBELET})
        expect_from(site.lb.ip, set())
        expect_from(azure, set())


def test_default_deny_leaves_a_stacked_balancer_and_a_node_local_dns_cache(site):
    endpoint, cache, frontend = "10.77.0.100", "169.254.20.10", 8443
    server = f"https://{endpoint}:{frontend}"
    site.cluster.write_kubeconfig(site.target, ADMIN_CONF, site.cluster.admin, server)
    site.lockdown("apply", "--load-balancer=none", "--default-deny")
    with (
        holding(site.target, endpoint, site.outsider),
        holding(site.target, cache, site.pod, site.outsider),
        listen(site.target, frontend),
        listen(site.target, DNS),
        listen(site.target, DNS, socket.SOCK_DGRAM) as resolver,
    ):
        expect_at(site.outsider, site.target, endpoint, {frontend}, {frontend, GATE, ETCD})
        expect_at(site.outsider, site.target, site.target.ip, set(), {frontend})
        expect_at(site.pod, site.target, cache, {DNS}, {DNS})
        wait_for("query", lambda: datagram_arrives(site.pod, cache, resolver, DNS), 20)
        assert not datagram_arrives(site.outsider, cache, resolver, DNS)


def test_default_deny_leaves_ssh_the_cni_what_is_allowed_and_the_hosts_own_calls(site):
    ssh = [f"--ssh-source={ip}" for ip in (site.nat.ip, site.nat.ip6)]
    site.lockdown("apply", *site.flags, *ssh, "--default-deny", "--cni=cilium", "--allow=80@inside")
    site.target.run(["ip", "neighbour", "flush", "all"])
    expect(site.outsider, site.target, set())
    expect(site.nat, site.target, {SSH})
    expect(site.lb, site.target, {GATE, PROBE})
    expect(site.worker, site.target, FOR_NODES | {WEB})
    expect(site.target, site.worker, GUARDED | OTHERS)

    with listen(site.target, VXLAN, socket.SOCK_DGRAM) as overlay:
        for family, address in (
            (socket.AF_INET, site.target.ip),
            (socket.AF_INET6, site.target.ip6),
        ):
            for source in (site.outsider, site.worker):
                with source.network(), socket.socket(family, socket.SOCK_DGRAM) as sock:
                    sock.sendto(source.name.encode(), (address, VXLAN))
            assert overlay.recv(100) == b"worker"


def test_a_change_on_trial_is_undone_unless_confirmed(site):
    closing_ssh = [*site.flags, "--default-deny", "--ssh-port=2222"]
    site.admit(site.nat.ip, "--ttl=29d")
    site.lockdown("apply", *site.flags)
    site.admit(site.nat.ip, "--remove")
    site.lockdown("apply", *closing_ssh, "--confirm-within=4s")
    expect(site.outsider, site.target, OTHERS)
    expect(site.nat, site.target, FOR_NODES | OTHERS, ["ip"])
    assert "has been undone" in site.lockdown("confirm", check=False).stderr

    site.lockdown("apply", *closing_ssh, "--confirm-within=1h")
    expect(site.outsider, site.target, set())
    assert "on trial" in site.lockdown("apply", *site.flags, check=False).stderr
    site.lockdown("confirm")
    wake_the_undo(site.target)
    expect(site.outsider, site.target, set())

    site.lockdown("remove")
    site.lockdown("apply", *closing_ssh, "--confirm-within=1h")
    wake_the_undo(site.target)
    wait_for("removal of the table", lambda: site.nft("list", "ruleset") == "")


def wake_the_undo(host):
    """End its wait early, and wait until it has done what it will do."""

    def processes(mark):
        found = []
        for entry in host.path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found += [entry.name] if mark in (entry / "cmdline").read_bytes() else []
        return found

    (sleeper,) = wait_for("waiting undo", lambda: processes(b"sleep\x003600"))
    host.run(["sh", "-c", f"kill {sleeper}"])
    wait_for(
        "end of the undo", lambda: not processes(b"kubegate-lockdown-undo") + processes(b"nft")
    )


def test_an_admission_ends_by_itself_with_nothing_running(site):
    now, addresses = time.time(), (site.joiner.ip, site.joiner.ip6)
    ends = (Admission(now + 3600), Admission(now + 1))
    peers = Peers(admitted=dict(zip(map(ip_address, addresses), ends, strict=True)))
    script = render(LockdownSettings(NodeRole.CONTROL_PLANE, (ip_network(site.lb.ip),)), peers, now)
    assert site.joiner.ip6 in script
    site.nft("--file", site.target.write("/run/admitting.nft", script))
    expect(site.joiner, site.target, OTHERS, ["ip6"])
    expect(site.joiner, site.target, FOR_NODES | OTHERS, ["ip"])


def test_watch_follows_the_cluster_and_puts_a_flushed_table_back(site):
    site.watch()
    expect(site.joiner, site.target, OTHERS)
    assert "stop it first" in site.lockdown("remove", check=False).stderr

    site.admit(site.joiner.ip)
    site.admit(site.joiner.ip6, "--control-plane")
    expect(site.joiner, site.target, FOR_NODES | OTHERS, ["ip"])
    expect(site.joiner, site.target, GUARDED | OTHERS, ["ip6"])
    site.admit(site.joiner.ip, "--remove")
    site.admit(site.joiner.ip6, "--remove")
    expect(site.joiner, site.target, OTHERS)

    register(site.cluster, site.joiner)
    expect(site.joiner, site.target, FOR_NODES | OTHERS)
    site.cluster.api("/api/v1/nodes/joiner", method="DELETE")
    expect(site.joiner, site.target, OTHERS)

    site.nft("flush", "ruleset")
    expect(site.outsider, site.target, OTHERS)


def test_watch_restores_the_table_after_a_reboot_without_the_api_server(site):
    process = site.watch()
    wait_for("saved members", site.target.path("/var/lib/kubegate/lockdown.json").exists)
    process.terminate()
    assert process.wait(60) == 0
    expect(site.outsider, site.target, OTHERS)

    site.nft("flush", "ruleset")
    site.cluster.partition("target", "cp1")
    try:
        site.watch()
        expect(site.outsider, site.target, OTHERS)
        expect(site.peer, site.target, GUARDED | OTHERS)
    finally:
        site.cluster.heal()


def test_reloading_a_table_for_5000_nodes_opens_no_port_and_keeps_none_closed(site):
    nodes = [site.worker.ip, *(f"198.18.{n // 100}.{n % 100 * 2}" for n in range(5000))]
    pod_ranges = [f"fd00:{n * 2:x}::/64" for n in range(5000)]
    peers = Peers(
        frozenset(), frozenset(map(ip_address, nodes)), frozenset(map(ip_network, pod_ranges))
    )
    settings = LockdownSettings(
        NodeRole.CONTROL_PLANE,
        allowed=(AllowRule(PortRange.parse("6443/udp"), Group.NODES),),
        default_deny=DefaultDeny((), (), ()),
    )
    script = site.target.write("/run/large.nft", render(settings, peers, time.time()))
    site.nft("--file", script)

    reloads = site.target.spawn(["sh", "-ec", f"for n in 1 2 3 4 5; do nft --file {script}; done"])
    with ExitStack() as stack:
        receiver = stack.enter_context(listen(site.target, GATE, socket.SOCK_DGRAM))
        senders = {}
        for host in (site.outsider, site.worker):
            with host.network():
                senders[host.name] = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        receiver.settimeout(0.2)

        def worker_gets_through():  # By UDP, since TCP would hide an outsider's packet.
            for name, sock in senders.items():
                sock.sendto(name.encode(), (site.target.ip, GATE))
            with suppress(TimeoutError):
                assert receiver.recv(100) == b"worker"
                return True
            return False

        while reloads.poll() is None:
            # Linux 6.18 fills a new set just after the swap, so a packet may need sending again.
            assert any(worker_gets_through() for _ in range(5))
    assert reloads.returncode == 0

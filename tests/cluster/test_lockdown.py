"""`kubegate lockdown` under real packets, in IPv4 and IPv6, following a real API server.

The table goes on hosts that run nothing but listeners, so a port's silence is the table's doing.
"""

import selectors
import socket
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_address, ip_network

import pytest

from cli.setup import identity
from gateway.lockdown.plan import Group, HostPolicy, Opening, Peers, Port, Role, Settings
from gateway.lockdown.ruleset import render
from gateway.tickets.policy import Admission
from tests.lab import deploy, wait_for
from tests.lab.node import KUBELET_CONF

GATE, PROBE, TUNNEL, KUBELET, ETCD, ETCD_PEERS, SSH, WEB = (
    6443,
    9443,
    8180,
    10250,
    2379,
    2380,
    22,
    80,
)
VXLAN, BGP = 8472, 179
GUARDED = {GATE, PROBE, TUNNEL, KUBELET, ETCD, ETCD_PEERS}
OTHERS = {SSH, WEB, BGP}
FOR_NODES = {GATE, TUNNEL, KUBELET}
# The kernel answers a SYN within the call that sends it, unless the machine is very busy.
PATIENCE_SECONDS = 0.15


def open_ports(source, target, address, ports=GUARDED | OTHERS):
    """Which ports accept. Every other one must stay silent: a reset or an ICMP error fails."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for port in ports:
            with source.network():
                sock = stack.enter_context(socket.socket(family))
            sock.setblocking(False)
            sock.connect_ex((address, port))
            selector.register(sock, selectors.EVENT_WRITE, port)
        time.sleep(PATIENCE_SECONDS)
        answered = [key for key, _ in selector.select(0)]
        errors = [key.fileobj.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for key in answered]
        assert not any(errors), f"{target.name} answered {source.name} with an error"
        return {key.data for key in answered}


def expect(source, target, ports, versions=("ip", "ip6")):
    """The wait covers a table that is still on its way, and a late answer."""
    for address in (getattr(target, version) for version in versions):
        deadline = time.monotonic() + 60
        while (found := open_ports(source, target, address)) != ports:
            assert time.monotonic() < deadline, f"{source.name} reaches {found} at {address}"


def listen(host, port, kind=socket.SOCK_STREAM):
    with host.network():
        sock = socket.socket(socket.AF_INET6, kind)
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    sock.bind(("::", port))
    sock.settimeout(30)
    if kind == socket.SOCK_STREAM:
        sock.listen(4096)
    return sock


def register(cluster, host, control_plane=False, **spec):
    role = {"node-role.kubernetes.io/control-plane": ""} if control_plane else {}
    listed = [{"type": "InternalIP", "address": ip} for ip in (host.ip, host.ip6)]
    node = {"metadata": {"name": host.name, "labels": role}, "spec": spec}
    cluster.api("/api/v1/nodes", node | {"status": {"addresses": listed}})


class Site:
    def __init__(self, lab, stack):
        self.lab, self.cluster, cp1 = lab, lab.cluster, lab.cluster.host("cp1")
        add = self.cluster.add_host
        self.target, self.peer, self.worker = add("target"), add("peer"), add("worker")
        self.pod, self.nat, self.joiner = add("pod", 250), add("nat"), add("joiner")
        self.lb, self.outsider = self.cluster.host("lb"), self.cluster.host("client")
        register(self.cluster, self.target, control_plane=True)
        register(self.cluster, self.peer, control_plane=True)
        register(self.cluster, self.worker, podCIDRs=["10.77.0.248/29", "fd77::250/124"])
        for host in (self.target, self.worker):
            for port in GUARDED | OTHERS:
                stack.enter_context(listen(host, port))

        own = cp1.path(identity.KUBECONFIG).read_text().replace("127.0.0.1", cp1.ip)
        self.target.write(identity.KUBECONFIG, own)
        self.target.write("/etc/kubernetes/pki/apiserver.crt", "")
        node = self.cluster.ca.node("worker")
        self.cluster.write_kubeconfig(self.worker, KUBELET_CONF, node, f"https://{cp1.ip}:6443")
        self.flags = [f"--load-balancer={ip}" for ip in (self.lb.ip, self.lb.ip6)]

    def lockdown(self, *arguments, on=None, check=True):
        return (on or self.target).run(["kubegate", "lockdown", *arguments], check=check)

    def watch(self):
        return self.target.spawn(["kubegate", "lockdown", "watch", *self.flags], name="kubegate")

    def admit(self, address, *flags):
        self.lab.kubegate("admit", address, *flags, on="cp1")

    def nft(self, *arguments):
        return self.target.run(["nft", *arguments]).stdout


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
        host.run(["sh", "-c", "nft flush ruleset; rm -rf /var/lib/kubegate"])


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
        (site.peer, FOR_NODES | {ETCD, ETCD_PEERS}),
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
    assert "--node-range" in site.lockdown("apply", on=site.worker).stderr
    expect(site.outsider, site.worker, unguarded)
    expect(site.pod, site.worker, GUARDED | OTHERS)
    expect(site.cluster.host("cp1"), site.worker, GUARDED | OTHERS, ["ip"])

    refused = site.lockdown("apply", "--default-deny", on=site.worker, check=False)
    assert (refused.returncode, "cut the CNI off" in refused.stderr) == (2, True)
    ranges = [f"--node-range={ip}" for ip in (site.peer.ip, site.peer.ip6)]
    site.lockdown("apply", "--default-deny", *ranges, on=site.worker)
    expect(site.peer, site.worker, {KUBELET, SSH, BGP})
    expect(site.outsider, site.worker, {SSH})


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
    assert site.nft("list", "ruleset") == ""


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
    script = render(Settings(Role.CONTROL_PLANE), peers, now)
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
    expect(site.joiner, site.target, FOR_NODES | {ETCD, ETCD_PEERS} | OTHERS, ["ip6"])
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
        expect(site.peer, site.target, FOR_NODES | {ETCD, ETCD_PEERS} | OTHERS)
    finally:
        site.cluster.heal()


def test_reloading_a_table_for_5000_nodes_neither_opens_nor_closes_a_port_meanwhile(site):
    nodes = [site.worker.ip, *(f"198.18.{n // 100}.{n % 100 * 2}" for n in range(5000))]
    pod_ranges = [f"fd00:{n * 2:x}::/64" for n in range(5000)]
    peers = Peers(
        frozenset(), frozenset(map(ip_address, nodes)), frozenset(map(ip_network, pod_ranges))
    )
    settings = Settings(
        Role.CONTROL_PLANE,
        allowed=(Opening(Port.parse("6443/udp"), Group.NODES),),
        default_deny=HostPolicy((), (), ()),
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
        while reloads.poll() is None:  # UDP, since TCP would hide a lost packet.
            for name, sock in senders.items():
                sock.sendto(name.encode(), (site.target.ip, GATE))
            assert receiver.recv(100) == b"worker"
    assert reloads.returncode == 0

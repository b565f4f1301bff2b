"""Hosts that run nothing but listeners, and ways to see which of their ports a packet reaches."""

import json
import selectors
import socket
import time
from contextlib import ExitStack, contextmanager, suppress

from cli.setup import identity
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
VXLAN, BGP, DNS, KUBE_PROXY, NODE_PORT = 8472, 179, 53, 10256, 31000
PUBLIC = "203.0.113.9"
GUARDED = {GATE, PROBE, TUNNEL, KUBELET, ETCD, ETCD_PEERS}
OTHERS = {SSH, WEB, BGP}
FOR_NODES = {GATE, TUNNEL, KUBELET}
# The kernel answers a SYN within the call that sends it, unless the machine is very busy.
PATIENCE_SECONDS = 0.15


def open_ports(source, target, address, ports=GUARDED | OTHERS, sender=None):
    """Which ports accept. Every other one must stay silent: a reset or an ICMP error fails."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for port in ports:
            with source.network():
                sock = stack.enter_context(socket.socket(family))
            sock.setblocking(False)
            sock.bind((sender or "", 0))
            sock.connect_ex((address, port))
            selector.register(sock, selectors.EVENT_WRITE, port)
        time.sleep(PATIENCE_SECONDS)
        answered = [key for key, _ in selector.select(0)]
        errors = [key.fileobj.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for key in answered]
        assert not any(errors), f"{target.name} answered {source.name} with an error"
        return {key.data for key in answered}


def expect(source, target, ports, versions=("ip", "ip6")):
    """The wait covers a table that is still on its way, and a late answer."""
    for version in versions:
        expect_at(source, target, getattr(target, version), ports)


def expect_at(source, target, address, ports, among=GUARDED | OTHERS, sender=None):
    deadline = time.monotonic() + 60
    while (found := open_ports(source, target, address, among, sender)) != ports:
        assert time.monotonic() < deadline, f"{sender or source.name} reaches {found} at {address}"


@contextmanager
def changed(host, *changes):
    """Run `ip OBJECT add ...` for each change, and `ip OBJECT del ...` afterwards."""
    with ExitStack() as stack:
        for change in changes:
            host.run(["ip", *change.split()])
            stack.callback(host.run, ["ip", *change.replace(" add ", " del ").split()])
        yield


@contextmanager
def holding(host, address, *neighbours):
    """Give a host one more address, which its neighbours route to it."""
    with ExitStack() as stack:
        stack.enter_context(changed(host, f"address add {address}/32 dev eth0"))
        for neighbour in neighbours:
            stack.enter_context(changed(neighbour, f"route add {address} via {host.ip}"))
        yield


def datagram_arrives(source, address, receiver, port=0, protocol=0):
    """Send a UDP datagram, or a packet of this IP protocol, and see whether `receiver` gets it."""
    kind = socket.SOCK_RAW if protocol else socket.SOCK_DGRAM
    with source.network(), socket.socket(socket.AF_INET, kind, protocol) as sock:
        sock.sendto(b"from " + source.name.encode(), (address, port))
    receiver.settimeout(PATIENCE_SECONDS)
    with suppress(TimeoutError):
        while not receiver.recv(100).endswith(source.name.encode()):
            pass  # An earlier call's, which came late.
        return True
    return False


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

    def doctor(self, *flags):
        """The verdicts and texts of the lockdown check on the worker."""
        command = ["kubegate", "doctor", "--check=lockdown", "--json", *flags]
        rows = json.loads(self.worker.run(command, check=False).stdout)
        return [f"{row['verdict']}: {row['text']}" for row in rows]

    def nft(self, *arguments):
        return self.target.run(["nft", *arguments]).stdout

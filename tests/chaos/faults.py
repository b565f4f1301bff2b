"""The faults. Each is a context manager that begins it on entry and ends it on exit.

Ending a fault only removes its cause. A dead program is started again, as systemd would, and
a cable is plugged back in. Everything else is up to the daemons.
"""

import os
import resource
import signal
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cli.options import STATE_DIR
from tests.chaos import authorities
from tests.chaos.traffic import TUNNEL_PORT, answers
from tests.lab import wait_for
from tests.lab.node import KUBELET_CONF
from tests.repeating import Repeating

# How long a daemon has to do what a fault calls for.
REACTION_SECONDS = 120
LOSS_PERCENT = 10
# A slow API server is stopped for the first of these, then runs for the second, over and over.
SLOW_CYCLE_SECONDS = (1.2, 0.4)

_PROCESS_NAMES = {"apiserver": "kube-apiserver", "balancer": "haproxy"}
_STATE_BYTES = 1 << 20

# The packets, of either direction, that are a program's own.
_PACKETS = {
    "gate": ('iifname "eth0" tcp dport { 6443, 9443 }', 'oifname "eth0" tcp sport { 6443, 9443 }'),
    "tunnel": ("tcp dport 8180", "tcp sport 8180"),
    "apiserver": ("ip daddr 127.0.0.1 tcp dport 6443", "ip saddr 127.0.0.1 tcp sport 6443"),
    "agent": ("tcp sport 8180", "tcp dport 8180"),
    "proxy": ("tcp sport 6443", "tcp dport 6443"),
    "balancer": ("meta l4proto tcp", "meta l4proto tcp"),
}


def mount_state_folder(host):
    """Give the state folder a small disk of its own, which a fault can fill."""
    host.run(["mkdir", "-p", STATE_DIR])
    host.run(["mount", "-t", "tmpfs", "-o", f"size={_STATE_BYTES},mode=700", "tmpfs", STATE_DIR])


def _process(lab, fault):
    name = _PROCESS_NAMES.get(fault.subject, f"kubegate-{fault.subject}")
    return lab.cluster.host(fault.host).processes[name]


def _start(lab, fault):
    if fault.subject == "apiserver":
        lab.cluster.start_apiserver(fault.host, wait=False)
    elif fault.subject == "balancer":
        lab.cluster.start_lb()
    else:
        lab.daemon(fault.subject, fault.host).start(wait=False)


def _end(process):
    process.kill()
    process.wait()


@contextmanager
def kill(lab, fault):
    _end(_process(lab, fault))
    yield
    _start(lab, fault)


@contextmanager
def restart(lab, fault):
    """SIGTERM. A daemon must drain and exit cleanly; the others get the round to do so."""
    process = _process(lab, fault)
    process.terminate()
    yield
    if fault.subject in _PROCESS_NAMES:
        _end(process)
    elif code := process.wait(120):
        raise AssertionError(f"{fault.subject} on {fault.host} exited with {code} after SIGTERM")
    _start(lab, fault)


@contextmanager
def freeze(lab, fault):
    _process(lab, fault).send_signal(signal.SIGSTOP)
    yield
    _process(lab, fault).send_signal(signal.SIGCONT)


@contextmanager
def blackhole(lab, fault):
    host = lab.cluster.host(fault.host)
    # Both ways are dropped on arrival or after routing, so that no sender hears of it.
    chains = zip(("input", "postrouting"), _PACKETS[fault.subject], strict=True)
    rules = "".join(
        f"chain {hook} {{ type filter hook {hook} priority 0; {packets} drop; }}\n"
        for hook, packets in chains
    )
    host.run(["nft", "-f", "-"], input=f"table inet chaos {{\n{rules}}}\n")
    yield
    host.run(["nft", "delete", "table", "inet", "chaos"])


@contextmanager
def unplug(lab, fault):
    lab.cluster.blackhole(fault.host)
    yield
    lab.cluster.heal(fault.host)


@contextmanager
def partition(lab, fault):
    lab.cluster.partition(fault.host, fault.subject)
    yield
    lab.cluster.heal(fault.host)


@contextmanager
def mute(lab, fault):
    """A partition one way: nothing that the host sends reaches the other."""
    lab.cluster.partition(fault.host, fault.subject, one_way=True)
    yield
    lab.cluster.heal(fault.host)


@contextmanager
def starve(lab, fault):
    """Leave the daemon the descriptors that it holds, and let it open no other."""
    pid = _process(lab, fault).pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def _lose_state(lab, fault):
    """Stop the daemon and empty its folder, so that it has something to write when it starts."""
    _end(_process(lab, fault))
    host = lab.cluster.host(fault.host)
    host.run(["find", STATE_DIR, "-name", "*.json", "-delete"])
    return host


def _start_and_serve(lab, fault):
    _start(lab, fault)
    daemon = lab.daemon(fault.subject, fault.host)
    daemon.host.await_daemon(f"kubegate-{daemon.part}", lambda: daemon.get("/healthz")[0] == 200)


@contextmanager
def fill_state(lab, fault):
    host = _lose_state(lab, fault)
    filler = f"{STATE_DIR}/filler"
    assert host.run(["cp", "/dev/zero", filler], check=False).returncode
    _start_and_serve(lab, fault)
    yield
    host.path(filler).unlink()


@contextmanager
def protect_state(lab, fault):
    host = _lose_state(lab, fault)
    host.run(["mount", "--bind", "-o", "ro", STATE_DIR, STATE_DIR])
    _start_and_serve(lab, fault)
    yield
    host.run(["umount", "--lazy", STATE_DIR])


@contextmanager
def rotate_node_certificate(lab, fault):
    lab.cluster.issue_node_certificate(fault.host)
    yield


@contextmanager
def rotate_serving_certificate(lab, fault):
    lab.cluster.issue_apiserver_certificate(fault.host)
    yield


@contextmanager
def rotate_identity(lab, fault):
    authorities.issue_identity(lab.cluster, fault.host)
    yield


@contextmanager
def rotate_ticket_key(lab, fault):
    lab.keyring.rotate(on=fault.host)
    yield


@contextmanager
def rotate_ca(lab, _fault):
    authorities.rotate(lab)
    yield


def slow_down(lab, _fault):
    """Make every API server answer about a second late."""
    return _stop_and_go(lab, lab.cluster.cp_names)


def slow_down_one(lab, fault):
    """Make one API server answer late, so that its clients have somewhere better to go."""
    return _stop_and_go(lab, [fault.host])


def _stop_and_go(lab, control_planes):
    servers = [lab.cluster.host(cp).processes["kube-apiserver"] for cp in control_planes]
    stopped_seconds, running_seconds = SLOW_CYCLE_SECONDS

    def cycle():
        for number, seconds in (signal.SIGSTOP, stopped_seconds), (signal.SIGCONT, running_seconds):
            for server in servers:
                server.send_signal(number)
            time.sleep(seconds)

    return Repeating(cycle, 0)


@contextmanager
def lose_packets(lab, fault):
    lab.cluster.lose_packets(fault.host, LOSS_PERCENT)
    yield
    lab.cluster.lose_packets(fault.host, 0)


@contextmanager
def stall_logs(lab, _fault):
    """Stop the reader of every daemon's log, and fill its pipe so that the next line blocks."""
    with ExitStack() as stack:
        for daemon in lab.daemons.values():
            daemon.log_reader.send_signal(signal.SIGSTOP)
            stack.callback(daemon.log_reader.send_signal, signal.SIGCONT)
            os.waitid(os.P_PID, daemon.log_reader.pid, os.WSTOPPED)
            pipe = os.open(daemon.host.path(daemon.log_pipe), os.O_WRONLY | os.O_NONBLOCK)
            stack.callback(os.close, pipe)
            with suppress(BlockingIOError):
                while os.write(pipe, b" " * 4095 + b"\n"):
                    pass
        yield


@contextmanager
def stall_disks(lab, _fault):
    """Make every access to the state folders hang, by mounting a FUSE server that never answers."""
    with ExitStack() as stack:
        for host in {daemon.host for daemon in lab.daemons.values()}:
            options = "fd=3,rootmode=40000,user_id=0,group_id=0"
            mount = (
                f"mount --internal-only --no-canonicalize -t fuse -o {options} stall {STATE_DIR}"
            )
            script = f"exec 3<>/dev/fuse; {mount} && exec sleep infinity"
            stack.callback(_end, host.spawn(["sh", "-c", script], name="stalled-disk"))
            mounts = Path(f"/proc/{host.pid}/mounts")
            host.await_daemon("stalled-disk", lambda mounts=mounts: "stall " in mounts.read_text())
            stack.callback(host.run, ["umount", "--lazy", "--no-canonicalize", "-i", STATE_DIR])
        yield


@contextmanager
def reload(lab, fault):
    lab.daemon(fault.subject, fault.host).reload()
    yield


@contextmanager
def kill_until_rescued(lab, fault):
    """Leave a proxy dead until repoint has the kubelet renewing its lease without it."""
    cluster = lab.cluster
    with kill(lab, fault):
        kubeconfig = cluster.host(fault.host).path(KUBELET_CONF)
        what = f"rescue of the kubelet on {fault.host}"
        wait_for(what, lambda: cluster.lb_url in kubeconfig.read_text(), REACTION_SECONDS)
        before = cluster.lease_renewed(fault.host)
        wait_for(what, lambda: cluster.lease_renewed(fault.host) != before, REACTION_SECONDS)
        yield


@contextmanager
def flush_table(lab, fault):
    """Remove lockdown's table, as another firewall's reload would. It must come back by itself."""
    with lab.port_scan.excusing(fault.host):
        lab.cluster.host(fault.host).run(["nft", "delete", "table", "inet", "kubegate"])
        await_tunnel_port(lab, "client", fault.host, is_open=False)
    yield


@contextmanager
def add_node(lab, _fault):
    """Register a Node and remove it. Every lockdown must open the tunnel to it, and close it."""
    cluster = lab.cluster
    addresses = [{"type": "InternalIP", "address": cluster.host("joiner").ip}]
    cluster.api(
        "/api/v1/nodes", {"metadata": {"name": "joiner"}, "status": {"addresses": addresses}}
    )
    for cp in cluster.cp_names:
        await_tunnel_port(lab, "joiner", cp, is_open=True)
    yield
    cluster.api("/api/v1/nodes/joiner", method="DELETE")
    for cp in cluster.cp_names:
        await_tunnel_port(lab, "joiner", cp, is_open=False)


def await_tunnel_port(lab, source, cp, *, is_open):
    host, ip = lab.cluster.host(source), lab.cluster.host(cp).ip
    what = f"{'opening' if is_open else 'closing'} of the tunnel's port on {cp} to {source}"
    wait_for(what, lambda: answers(host, ip, TUNNEL_PORT) is is_open, REACTION_SECONDS)

"""Each fault is a context manager: it strikes on entry, and is lifted on exit.

Lifting does only what the world would do. A dead program is started again, as systemd would, and
a cable is plugged back in. Everything else is up to the daemons.
"""

import resource
import signal
from contextlib import contextmanager
from datetime import UTC, datetime

from cli.options import STATE_DIR
from cli.setup import identity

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
    """A polite stop. A daemon must drain and exit cleanly; the others get the round to do so."""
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
    ca = lab.cluster.ca
    signer = identity.Signer.parse(ca.cert.read_bytes(), ca.key.read_bytes())
    kubeconfig = identity.issue(signer, fault.host, datetime.now(UTC))
    lab.cluster.host(fault.host).write(identity.KUBECONFIG, kubeconfig, 0o600)
    yield


@contextmanager
def rotate_ticket_key(lab, fault):
    lab.keyring.rotate(on=fault.host)
    yield

"""KubeGate's daemons on the lab cluster, each a real `kubegate` process with its default paths."""

import http.client
import json
import os
import re
import secrets
import signal
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from cli.setup import identity
from tests.lab.cluster import Cluster
from tests.lab.hosts import Host, LabError, Process, wait_for

PARTS = ("gate", "tunnel", "agent", "proxy")
PROXY_URL = "https://127.0.0.1:7443"
ADMIN_PORTS = {"gate": 8081, "tunnel": 8181, "agent": 8182, "proxy": 9587, "repoint": 9588}
_GATE_METRICS_PORT = 8080


class Successor:
    """The process that a reload started, with what the lab uses of a `Popen`.

    It is no child of ours, so its exit code is unknown and reads as 0.
    """

    def __init__(self, host: Host, pid_on_host: int) -> None:
        namespace = os.readlink(f"/proc/{host.pid}/ns/pid")
        for pid in psutil.pids():
            with suppress(OSError):
                status = Path(f"/proc/{pid}/status").read_text()
                if (
                    re.search(rf"^NSpid:.*\t{pid_on_host}$", status, re.MULTILINE)
                    and os.readlink(f"/proc/{pid}/ns/pid") == namespace
                ):
                    self.pid, self._process = pid, psutil.Process(pid)
                    return
        raise LabError(f"{host.name} has no process {pid_on_host}")

    def poll(self) -> int | None:
        return None if self._process.is_running() else 0

    def wait(self, timeout: float = 60) -> int:
        wait_for(f"end of process {self.pid}", lambda: self.poll() is not None, timeout)
        return 0

    def send_signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class Daemon:
    """One part on one host. Change `flags` and `restart` to reconfigure it."""

    def __init__(self, part: str, host: Host, flags: Sequence[str] = ()) -> None:
        self.part, self.host, self.flags = part, host, list(flags)
        self._name = f"kubegate-{part}"
        self.log_pipe: str | None = None

    def __repr__(self) -> str:
        return f"<{self.part} on {self.host.name}>"

    @property
    def process(self) -> Process:
        return self.host.processes[self._name]

    def start(self, *, wait: bool = True) -> None:
        """Start it, and wait until its admin port answers, ready or not."""
        command = ["kubegate", self.part, *self.flags]
        if self.log_pipe:
            command = ["sh", "-c", f'exec "$@" >{self.log_pipe} 2>&1', "sh", *command]
        self.host.spawn(command, name=self._name)
        if wait:
            self.host.await_daemon(self._name, lambda: self.get("/healthz")[0] == 200)

    def pipe_log(self) -> None:
        """From its next start, log through `log_pipe` to `log_reader`, as to a journal."""
        self.log_pipe = f"/run/{self._name}.pipe"
        os.mkfifo(self.host.path(self.log_pipe))
        copy = f"exec cat <>{self.log_pipe} >>{self.host.log(self._name)}"
        self.log_reader = self.host.spawn(["sh", "-c", copy], name=f"log-reader-{self.part}")

    def reload(self) -> None:
        """Send a gate SIGHUP, and follow its successor from then on."""
        seen = len(self.log())
        self.process.send_signal(signal.SIGHUP)
        handed_over = re.compile(r"handed the ports over.* pid=(\d+)")
        found = wait_for(f"successor of {self}", lambda: handed_over.search(self.log(), seen), 120)
        self.host.processes[self._name] = Successor(self.host, int(found[1]))

    def wait_ready(self) -> None:
        self.host.await_daemon(self._name, self.ready)

    def stop(self, timeout: float = 90) -> int:
        """Let it drain, and return its exit code."""
        self.process.terminate()
        return self.process.wait(timeout)

    def kill(self) -> None:
        self.host.kill(self._name)

    def restart(self) -> None:
        self.kill()
        self.start()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def get(self, path: str) -> tuple[int, str]:
        """The status and body of a page on its admin port."""
        is_apart = (self.part, path) == ("gate", "/metrics")
        port = _GATE_METRICS_PORT if is_apart else ADMIN_PORTS[self.part]
        link = http.client.HTTPConnection("127.0.0.1", port)
        try:
            link.sock = self.host.connect("127.0.0.1", port, timeout=20)
            link.request("GET", path)
            response = link.getresponse()
            return response.status, response.read().decode()
        finally:
            link.close()

    def ready(self) -> bool:
        return self.get("/readyz")[0] == 200

    def status(self) -> dict[str, Any]:
        return json.loads(self.get("/status")[1])

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples with this full name and at least these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def log(self) -> str:
        return self.host.read_log(self._name)


class Deployment:
    """Gates enforce and trust `ticket_key`. Gates and tunnels hold `kubegate setup`'s identity."""

    def __init__(self, cluster: Cluster, flags: Mapping[str, Sequence[str]] | None = None) -> None:
        self.cluster = cluster
        self.daemons: dict[tuple[str, str], Daemon] = {}
        self._flags = flags or {}
        roles = {"apiVersion": "v1", "kind": "List", "items": identity.rbac()}
        cluster.kubectl("create", "-f-", input=json.dumps(roles), on=cluster.cp_names[-1])
        signer = identity.Signer.parse(cluster.ca.cert.read_bytes(), cluster.ca.key.read_bytes())
        for cp in cluster.cp_names:
            kubeconfig = identity.issue(signer, cp, datetime.now(UTC))
            cluster.host(cp).write(identity.KUBECONFIG, kubeconfig, 0o600)

    def daemon(self, part: str, on: str) -> Daemon:
        return self.daemons[part, on]

    def all(self, part: str) -> list[Daemon]:
        return [daemon for daemon in self.daemons.values() if daemon.part == part]

    def add(self, part: str, on: str, *flags: str) -> Daemon:
        """Configure a daemon without starting it."""
        host = self.cluster.host(on)
        flags = (*self._usual_flags(part, host), *self._flags.get(part, ()), *flags)
        daemon = self.daemons[part, on] = Daemon(part, host, flags)
        return daemon

    def start(self, *parts: str, pipe_logs: bool = False) -> None:
        """Start these parts on every host where they belong, and wait until all are ready."""
        c = self.cluster
        gated = [cp for cp in c.cp_names if c.bind_address(cp) == "127.0.0.1"]
        homes = {
            "gate": gated,
            "tunnel": c.cp_names,
            "agent": c.node_names,
            "proxy": c.worker_names,
            "repoint": c.worker_names,
        }
        started = [self.add(part, on) for part in parts for on in homes[part]]
        for daemon in started if pipe_logs else ():
            daemon.pipe_log()
        for daemon in started:
            daemon.start(wait=False)
        for daemon in started:
            daemon.wait_ready()

    def wait_linked(self) -> None:
        """Wait for every link, since a node's daemons are ready as soon as they have one."""
        for tunnel in self.all("tunnel"):
            wait_for(
                f"links at {tunnel}",
                lambda t=tunnel: t.metric("kubegate_tunnel_links") >= len(self.all("agent")),
            )
        for proxy in self.all("proxy"):
            wait_for(
                f"control planes at {proxy}",
                lambda p=proxy: (
                    p.metric("kubegate_proxy_control_planes_serving") >= self.cluster.control_planes
                ),
            )

    def kubegate(self, *args: str | Path, on: str = "client", **options: Any) -> str:
        """Run a command to its end and return what it printed."""
        return self.cluster.host(on).run(["kubegate", *args], **options).stdout

    @cached_property
    def ticket_key(self) -> Path:
        self.kubegate("ticket", "keygen", path := self.cluster.dir / "ticket-key")
        return path

    def ticket(self, subject: str = "operator", *flags: str) -> Path:
        """Issue a ticket into a file."""
        path = self.cluster.dir / f"ticket-{secrets.token_hex(4)}"
        key = f"--key={self.ticket_key}"
        path.write_text(self.kubegate("ticket", "issue", key, f"--subject={subject}", *flags))
        return path

    def ticket_kubeconfig(self, ticket: Path | None = None) -> Path:
        """The admin's kubeconfig for the balancer, with a ticket in it (default: a new one)."""
        ticket = ticket or self.ticket()
        flags = [f"--ticket-file={ticket}", f"--kubeconfig={self.cluster.admin_kubeconfig}"]
        path = ticket.with_suffix(".kubeconfig")
        path.write_text(self.kubegate("ticket", "kubeconfig", *flags))
        return path

    @cached_property
    def kubeconfig(self) -> Path:
        """One that gets the client host in, with a ticket if there are gates."""
        return self.ticket_kubeconfig() if self.all("gate") else self.cluster.admin_kubeconfig

    def kubectl(self, *args: str, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run on the client host, through the balancer."""
        return self.cluster.kubectl(*args, kubeconfig=self.kubeconfig, **options)

    def _usual_flags(self, part: str, host: Host) -> list[str]:
        c, lb = self.cluster, self.cluster.host("lb")
        if part == "gate":
            return [
                f"--node-ip={host.ip}",
                f"--load-balancer={lb.ip}/32",
                "--proxy-protocol=required" if c.lb_send_proxy else "--cluster-bypasses-balancer",
                f"--ticket-key={self.ticket_key}.pub",
            ]
        if part == "tunnel":
            return [f"--node-ip={host.ip}", f"--api-server={c.bind_address(host.name)}:6443"]
        if part == "repoint":
            return [f"--admin=127.0.0.1:{ADMIN_PORTS[part]}"]
        if part == "lockdown":  # It has no admin port: start it with wait=False.
            return ["watch", f"--load-balancer={lb.ip}"]
        if part == "proxy" and c.kubelet_server == PROXY_URL:
            return [f"--balancer={lb.ip}:6443"]
        return []


@contextmanager
def deploy(
    parts: Collection[str] = PARTS,
    flags: Mapping[str, Sequence[str]] | None = None,
    **options: Any,
) -> Iterator[Deployment]:
    """A ready cluster in the shape that these parts call for.

    `flags` adds flags by part. `options` are those of `Cluster`, and overrule that shape.
    """
    shape: dict[str, Any] = {}
    if "gate" in parts:
        shape |= {"bind": "loopback", "lb_send_proxy": True, "lb_readyz_port": 9443}
    if "tunnel" in parts:
        shape |= {"egress": "HTTPConnect", "isolate_workers": True}
    if "proxy" in parts:
        shape |= {"kubelet_server": PROXY_URL}
    start_kubelets = options.pop("autostart_kubelets", True)
    with Cluster(**shape | options, autostart_kubelets=False) as cluster:
        deployment = Deployment(cluster, flags)
        deployment.start(*(part for part in PARTS if part in parts))
        if start_kubelets:
            cluster.start_kubelets()
        if "gate" in parts:
            readyz = ("get", "--raw=/readyz", "--request-timeout=10s")
            wait_for("way in", lambda: deployment.kubectl(*readyz, check=False).stdout == "ok")
        yield deployment

"""HAProxy and konnectivity, started beside KubeGate with every port on loopback."""

import os
import shutil
from pathlib import Path

from demo.client import dial
from demo.stack import Stack
from demo.waiting import eventually
from demo.workspace import Process
from kubegate.wire.address import HostPort

KONNECTIVITY_PROGRAMS = ("proxy-server", "proxy-agent")

_HAPROXY = """\
global
    nbthread 1
    maxconn 400
defaults
    mode tcp
    timeout connect 5s
    timeout client 1m
    timeout server 1m
listen relay
    bind {bind}
    {options}
    server target {target}
"""


def find_haproxy() -> str | None:
    """Debian puts it in /usr/sbin, which only root has on the PATH."""
    return shutil.which("haproxy", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")


def start_haproxy(
    stack: Stack, target: HostPort, *, splice: bool = False, tls: bool = False
) -> tuple[HostPort, Process]:
    """One thread, default buffers, and no log."""
    address = HostPort(target.host, stack.workspace.free_port())
    bind, name = str(address), f"haproxy-{address.port}"
    if tls:
        serving = stack.control_planes[0].serving.combined(stack.dir / f"{name}.pem")
        bind += f" ssl crt {serving.cert} no-tls-tickets"
    config = stack.dir / f"{name}.cfg"
    options = "option splice-auto" if splice else ""
    config.write_text(_HAPROXY.format(bind=bind, options=options, target=target))
    process = Process(stack.workspace, name, [find_haproxy(), "-db", "-f", config]).start()
    eventually(lambda: dial(address), "HAProxy to listen").close()
    return address, process


def start_konnectivity(stack: Stack, programs: Path, mode: str) -> tuple[Path, list[Process]]:
    """A server and an agent with mutual TLS and default settings. Returns the server's socket."""
    host, port = stack.control_planes[0], stack.workspace.free_port
    socket, agent_port = stack.dir / f"konnectivity-{mode}.socket", port()
    server = {
        "mode": mode,
        "uds-name": socket,
        "server-port": 0,
        "server-bind-address": host.ip,
        "agent-bind-address": host.ip,
        "agent-port": agent_port,
        "admin-bind-address": host.ip,
        "admin-port": port(),
        "health-bind-address": host.ip,
        "health-port": port(),
        "cluster-cert": host.serving.cert,
        "cluster-key": host.serving.key,
        "cluster-ca-cert": stack.authority.cert,
    }
    agent = {
        "proxy-server-host": host.ip,
        "proxy-server-port": agent_port,
        "admin-bind-address": host.ip,
        "admin-server-port": port(),
        "health-server-host": host.ip,
        "health-server-port": port(),
        "agent-cert": host.identity.cert,
        "agent-key": host.identity.key,
        "ca-cert": stack.authority.cert,
    }
    processes = []
    for program, flags in zip(KONNECTIVITY_PROGRAMS, (server, agent), strict=True):
        command = [programs / program, *(f"--{flag}={value}" for flag, value in flags.items())]
        processes.append(Process(stack.workspace, f"{program}-{mode}", command).start())
    return socket, processes

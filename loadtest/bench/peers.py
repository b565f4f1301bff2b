"""HAProxy and konnectivity: their settings, and starting them beside a stack on loopback."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from demo.authority import Identity
from demo.client import dial
from demo.stack import Stack
from demo.waiting import eventually
from demo.workspace import Process
from kubegate.wire.address import HostPort
from kubegate.wire.socket_end import PIPE_SIZE

KONNECTIVITY_PROGRAMS = ("proxy-server", "proxy-agent")

_HAPROXY = """\
global
    nbthread 1
    maxconn 400
    tune.pipesize {pipe_size}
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


def haproxy_config(bind: object, target: HostPort, *, splice: bool) -> str:
    """One thread, default buffers, and no log. It splices through pipes as large as ours."""
    options = "option splice-request\n    option splice-response" if splice else ""
    return _HAPROXY.format(bind=bind, options=options, target=target, pipe_size=PIPE_SIZE)


def start_haproxy(
    stack: Stack, target: HostPort, *, splice: bool = False, tls: bool = False
) -> tuple[HostPort, Process]:
    address = HostPort(target.host, stack.workspace.free_port())
    bind, name = str(address), f"haproxy-{address.port}"
    if tls:
        serving = stack.control_planes[0].serving.combined(stack.dir / f"{name}.pem")
        bind += f" ssl crt {serving.cert} no-tls-tickets"
    config = stack.dir / f"{name}.cfg"
    config.write_text(haproxy_config(bind, target, splice=splice))
    process = Process(stack.workspace, name, [find_haproxy(), "-db", "-f", config]).start()
    eventually(lambda: dial(address), "HAProxy to listen").close()
    return address, process


def konnectivity_commands(
    programs: Path,
    mode: str,
    socket: Path,
    ca: Path,
    server: tuple[str, Identity],
    agent: tuple[str, Identity],
    port: Callable[[], int],
) -> list[list[str]]:
    """A server's and an agent's, each at its address, with mutual TLS and default settings."""
    (server_ip, serving), (agent_ip, identity), agent_port = server, agent, port()
    of_server = {
        "mode": mode,
        "uds-name": socket,
        "server-port": 0,
        "server-bind-address": server_ip,
        "agent-bind-address": server_ip,
        "agent-port": agent_port,
        "admin-bind-address": server_ip,
        "admin-port": port(),
        "health-bind-address": server_ip,
        "health-port": port(),
        "cluster-cert": serving.cert,
        "cluster-key": serving.key,
        "cluster-ca-cert": ca,
    }
    of_agent = {
        "proxy-server-host": server_ip,
        "proxy-server-port": agent_port,
        "admin-bind-address": agent_ip,
        "admin-server-port": port(),
        "health-server-host": agent_ip,
        "health-server-port": port(),
        "agent-cert": identity.cert,
        "agent-key": identity.key,
        "ca-cert": ca,
    }
    return [
        [str(programs / program), *(f"--{flag}={value}" for flag, value in flags.items())]
        for program, flags in zip(KONNECTIVITY_PROGRAMS, (of_server, of_agent), strict=True)
    ]


def start_konnectivity(stack: Stack, programs: Path, mode: str) -> tuple[Path, list[Process]]:
    """Returns the server's socket, and both processes."""
    host, socket = stack.control_planes[0], stack.dir / f"konnectivity-{mode}.socket"
    ends = (host.ip, host.serving), (host.ip, host.identity)
    commands = konnectivity_commands(
        programs, mode, socket, stack.authority.cert, *ends, stack.workspace.free_port
    )
    names = (f"{program}-{mode}" for program in KONNECTIVITY_PROGRAMS)
    return socket, [
        Process(stack.workspace, name, command).start()
        for name, command in zip(names, commands, strict=True)
    ]

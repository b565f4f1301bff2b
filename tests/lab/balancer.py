"""HAProxy as the cluster's load balancer."""

from collections.abc import Sequence

from tests.lab.hosts import Host, Process

PORT = 6443

_PREAMBLE = f"""\
global
    nbthread 1
    maxconn 4000
    log stdout format raw local0
defaults
    mode tcp
    log global
    option tcplog
    timeout connect 2s
    timeout client 1h
    timeout server 1h
    default-server inter 1s fall 2 rise 1
listen api
    bind :{PORT}
    bind :::{PORT} v6only
    balance roundrobin
    option redispatch 1
"""


def start_balancer(
    host: Host,
    targets: Sequence[Host],
    *,
    send_proxy: bool,
    readyz_port: int | None,
    source: str = "",
) -> Process:
    """Start HAProxy, in place of the one that runs. A `readyz_port` of 6443 is asked over TLS."""
    config, options = _PREAMBLE, "check send-proxy-v2" if send_proxy else "check"
    if source:
        options += f" source {source}"
    if readyz_port:
        config += "    option httpchk GET /readyz\n    timeout check 10s\n"
        options += f" port {readyz_port}"
    if readyz_port == PORT:
        options += " check-ssl verify none"
    config += "".join(f"    server {t.name} {t.ip}:{PORT} {options}\n" for t in targets)
    if "haproxy" in host.processes:
        host.kill("haproxy")
    process = host.spawn(["haproxy", "-db", "-f", host.write("/etc/haproxy/haproxy.cfg", config)])
    host.await_daemon("haproxy", lambda: host.accepts(PORT))
    return process

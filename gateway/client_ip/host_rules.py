"""The routing and firewall rules that let the gate dial the API server from any address."""

import socket
from contextlib import closing
from dataclasses import dataclass

from gevent import subprocess

from gateway.client_ip.dialer import TEST_CLIENTS, TRANSPARENT
from gateway.lockdown import nft
from gateway.lockdown.nft import FirewallError
from kubegate.runtime.errors import describe
from kubegate.wire.address import HostPort, parse_ip
from kubegate.wire.sockets import dial_plain, listen_tcp

IP_SECONDS = 30
TRIAL_SECONDS = 2.0
_PREFERENCE = "5"  # Before the rules of CNI plugins and VPNs.
_NO_FAMILY = ("not supported",)  # On a host without IPv6.
_PLACEHOLDER = "192.0.0.8"  # The dummy address of RFC 7600.

# The kubelet's chain KUBE-FIREWALL, at priority 0 of both hooks, drops a first packet to
# 127.0.0.0/8 from any other source. Ours passes it under another destination. DNAT would do too,
# but then every later packet would need this table, and `nft flush ruleset` would reset them all.
_PAST_THE_KUBELETS_CHAIN = """\
    chain output {{
        type filter hook output priority -1
        oif "lo" ip saddr != 127.0.0.0/8 ip daddr {host} tcp dport {port} ct state new \
ip daddr set {placeholder}
    }}
    chain input {{
        type filter hook input priority 1
        iif "lo" ip daddr {placeholder} tcp dport {port} ip daddr set {host}
    }}
"""
# The first NAT rule that matches decides. This one changes nothing, and keeps a CNI plugin from
# masquerading a pod's address.
_NO_MASQUERADING = """\
    chain postrouting {{
        type nat hook postrouting priority 90
        oif "lo" {ip} daddr {destination} tcp dport {port} snat {ip} to {ip} saddr
    }}
"""


@dataclass(frozen=True)
class HostRules:
    """An nftables table and a routing table. Each method raises FirewallError."""

    name: str = "kubegate_client_ip"
    routing_table: int = 6443

    def apply(self, server: HostPort) -> None:
        """Load the rules for a server on loopback. Those that are in force never lapse."""
        family, table = f"-{parse_ip(server.host).version}", str(self.routing_table)
        # The server's replies stay on this host, whoever they are addressed to.
        _ip(family, "route", "replace", "local", "default", "dev", "lo", "table", table)
        replies = ("from", server.host, "iif", "lo", "ipproto", "tcp", "sport", str(server.port))
        # systemd-networkd deletes every rule that it did not make, unless it is the kernel's.
        rule = ("preference", _PREFERENCE, *replies, "table", table, "protocol", "kernel")
        _ip(family, "rule", "add", *rule, done_if=("File exists",))
        nft.load(self.script(server))

    def remove(self) -> None:
        table = str(self.routing_table)
        for family in ("-4", "-6"):
            listed = _ip(family, "rule", "list", "table", table, done_if=_NO_FAMILY)
            for _ in listed.splitlines():
                _ip(family, "rule", "delete", "table", table)
            _ip(family, "route", "flush", "table", table, done_if=(*_NO_FAMILY, "does not exist"))
        nft.load(self._removal())

    def script(self, server: HostPort) -> str:
        """A script for `nft -f` that replaces the table in one step."""
        host, port = parse_ip(server.host), server.port
        if host.version == 6:
            chains = _NO_MASQUERADING.format(ip="ip6", destination=host, port=port)
        else:
            chains = _PAST_THE_KUBELETS_CHAIN.format(host=host, port=port, placeholder=_PLACEHOLDER)
            chains += _NO_MASQUERADING.format(ip="ip", destination=_PLACEHOLDER, port=port)
        return f"{self._removal()}table inet {self.name} {{\n{chains}}}\n"

    def _removal(self) -> str:
        return f"add table inet {self.name}\ndelete table inet {self.name}\n"


def find_obstacle(loopback: str) -> str | None:
    """Try the whole path on a port of our own, and say why it does not work. Leaves no rule."""
    rules, client = HostRules("kubegate_client_ip_trial", 6444), _test_client(loopback)
    try:
        with closing(listen_tcp(HostPort(loopback, 0))) as listener:
            try:
                rules.apply(HostPort(loopback, listener.getsockname()[1]))
                seen = _seen_by(listener, client)
            finally:
                rules.remove()
    except FirewallError as error:
        return str(error)
    except OSError as error:
        return f"a dial to loopback from another address fails ({describe(error)})"
    return None if seen == client else f"a dial to loopback from {client} arrives from {seen}"


def _test_client(loopback: str) -> str:
    return str(TEST_CLIENTS[parse_ip(loopback).version])


def _seen_by(listener: socket.socket, client: str) -> str:
    server = HostPort(*listener.getsockname()[:2])
    listener.settimeout(TRIAL_SECONDS)
    with closing(dial_plain(server, TRIAL_SECONDS, source=client, options=TRANSPARENT)):
        accepted, peer = listener.accept()
        accepted.close()
    return str(peer[0])


def _ip(*arguments: str, done_if: tuple[str, ...] = ()) -> str:
    """Run iproute2. A failure whose message holds any of `done_if` leaves nothing to do."""
    try:
        done = subprocess.run(["ip", *arguments], capture_output=True, timeout=IP_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FirewallError(f"cannot run ip: {describe(error)}") from None
    complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    if done.returncode and not any(words in complaint for words in done_if):
        hint = "; run this as root" if "not permitted" in complaint else ""
        raise FirewallError(f"`ip {' '.join(arguments[:3])}` failed: {complaint}{hint}")
    return str(done.stdout.decode())

"""Hosts on one bridge that has no way out, and the faults between them."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self

from tests.lab import tools
from tests.lab.hosts import Host, wait_for

NODE_CIDR = "10.77.0.0/24"
NODE_CIDR6 = "fd77::/64"
_ANY = "*"
_FIRST_SPARE = 200

_NO_INBOUND = """\
table inet no_inbound {
    chain inbound {
        type filter hook prerouting priority -150
        icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
        iifname "eth0" ct state != { established, related } drop
    }
}
"""

# Neighbour discovery always passes. Otherwise peers would get "no route to host", not silence.
_CUTS = """\
flush ruleset
add table bridge lab
add chain bridge lab cuts { type filter hook forward priority 0; }
add rule bridge lab cuts ether type arp accept
add rule bridge lab cuts icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
"""

# There is no journal here, and the checkout may lie in /tmp. Without a /tmp of its own a daemon
# can write to none, and repoint needs a temporary file to restart the kubelet.
_EVERY_SERVICE = """\
[Service]
StandardOutput=append:{logs}/%N.log
StandardError=inherit
PrivateTmp=no
Environment=TMPDIR=/var/lib/kubegate
"""


class Network:
    """A context manager. `dir` holds the hosts' logs, and is kept after an exception."""

    recent: ClassVar[list["Network"]] = []
    """Those that are open or have just failed: a failing test shows their logs."""

    def __enter__(self) -> Self:
        self.dir = Path(tempfile.mkdtemp(prefix="kube-lab-"))
        self.hosts: dict[str, Host] = {}
        self._env = tools.environment() | {"KUBECACHEDIR": str(self.dir / "kubectl-cache")}
        self._cuts: set[tuple[str, str]] = set()
        self._losses: dict[str, int] = {}
        self._open = True
        Network.recent[:] = [*(other for other in Network.recent if other._open), self]
        with ExitStack() as self._stack:
            self._stack.push(self._finish)
            self._switch = Host("switch", self.dir / "switch", self._env)
            self._stack.callback(self._switch.close)
            self._switch.run(["ip", "link", "add", "br0", "up", "type", "bridge"])
            self._populate()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _populate(self) -> None:
        """Where a subclass adds its hosts and starts their daemons."""

    def _finish(self, failure: type[BaseException] | None, *_: object) -> None:
        self._open = False
        if failure:
            print(f"lab logs are in {self.dir}", file=sys.stderr)
        else:
            shutil.rmtree(self.dir)

    def host(self, name: str) -> Host:
        return self.hosts[name]

    def add_host(self, name: str, number: int | None = None, **kind: bool) -> Host:
        """Plug in a host at 10.77.0.NUMBER and fd77::NUMBER. All hosts know it by name."""
        number = number or _FIRST_SPARE + len(self.hosts)
        ip, ip6 = f"10.77.0.{number}", f"fd77::{number}"
        host = self.hosts[name] = Host(name, self.dir / name, self._env, ip=ip, ip6=ip6, **kind)
        self._stack.callback(host.close)
        # Our pid numbers mean nothing on the switch, so `ip` joins its network only.
        link = f"link add name {name} up master br0 type veth peer name eth0 netns {host.pid}"
        with self._switch.network():
            subprocess.run(["ip", *link.split()], env=self._env, check=True)
        script = f"address add {ip}/24 dev eth0\naddress add {ip6}/64 dev eth0 nodad\n"
        host.run(["ip", "-batch", "-"], input=script + "link set eth0 up\n")
        names = "".join(f"{other.ip} {other.name}\n" for other in self.hosts.values())
        for other in self.hosts.values():
            other.write("/etc/hosts", "127.0.0.1 localhost\n" + names)
        if kind.get("systemd"):
            host.write(
                "/etc/systemd/system/service.d/lab.conf", _EVERY_SERVICE.format(logs=host.dir)
            )
            reload = ["systemctl", "daemon-reload"]
            wait_for(f"systemd on {name}", lambda: not host.run(reload, check=False).returncode)
        return host

    def log_tails(self) -> Iterator[tuple[str, str]]:
        """The end of each daemon's log, with more of KubeGate's own."""
        for log in sorted(self.dir.glob("*/*.log")):
            count = 25 if log.name.startswith("kubegate") else 4
            lines = log.read_text(errors="replace").splitlines()[-count:]
            if lines:
                yield f"{log.stem} on {log.parent.name}", "\n".join(line[:300] for line in lines)

    # Faults. To end a daemon, signal `host(name).processes[program]`.

    def refuse_inbound(self, name: str) -> None:
        """Drop every connection that another host opens to this one or its pods, as NAT would."""
        self.host(name).run(["nft", "-f", "-"], input=_NO_INBOUND)

    def blackhole(self, name: str) -> None:
        """Silently drop everything to and from a host."""
        port = self.host(name).name
        self._set_cuts(self._cuts | {(port, _ANY), (_ANY, port)})

    def partition(self, one: str, other: str, *, one_way: bool = False) -> None:
        """Silently drop everything between two hosts, or only what `one` sends to `other`."""
        cut = (self.host(one).name, self.host(other).name)
        self._set_cuts(self._cuts | ({cut} if one_way else {cut, cut[::-1]}))

    def lose_packets(self, name: str, percent: int) -> None:
        """Silently drop this share of a host's packets, in each direction. 0 ends the loss."""
        self._losses[self.host(name).name] = percent
        self._set_cuts(self._cuts)

    def heal(self, name: str | None = None) -> None:
        """Undo the blackhole and partitions that name this host, or all of them."""
        self._set_cuts({cut for cut in self._cuts if name and self.host(name).name not in cut})

    def _set_cuts(self, cuts: set[tuple[str, str]]) -> None:
        self._cuts = cuts
        rules = _CUTS
        for cut in sorted(cuts):
            ends = zip(("iifname", "oifname"), cut, strict=True)
            match = " ".join(f'{key} "{port}"' for key, port in ends if port != _ANY)
            rules += f"add rule bridge lab cuts {match} drop\n"
        for port, percent in self._losses.items():
            for key in ("iifname", "oifname") if percent else ():
                chance = f"numgen random mod 100 < {percent}"
                rules += f'add rule bridge lab cuts {key} "{port}" {chance} drop\n'
        self._switch.run(["nft", "-f", "-"], input=rules)

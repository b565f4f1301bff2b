"""The text of the systemd units."""

import re
from collections.abc import Iterable

from kubegate.runtime.errors import SettingError
from kubegate.runtime.unit_names import IN_WORKER, service_name
from kubegate.wire.address import HostPort

FOLDER = "/etc/systemd/system"
RENEWAL = "kubegate-renew"
CLIENT_IP = "kubegate-client-ip"
RESCUE = "kubegate-rescue.service"
TRIGGERED = (f"{RENEWAL}.service", f"{CLIENT_IP}.service", RESCUE)
"""The services that other units start."""
SEPARATE = "# Kept apart by `kubegate setup worker --separate`.\n"
HIDDEN_FOLDERS = ("/tmp", "/var/tmp")  # By PrivateTmp.

_STORED_SOCKETS = 16
_HEAD = "# Written by `kubegate setup`. Put changes in a drop-in: systemctl edit {unit}\n"
_DESCRIPTIONS = {
    "gate": "admits ticket holders and the cluster to the API server",
    "tunnel": "carries the API server's connections to nodes",
    "agent": "holds this node's end of the tunnel",
    "proxy": "keeps this node connected to a healthy control plane",
    "repoint": "keeps the kubelet on the proxy while that works",
    "worker": "runs the agent, the proxy and repoint",
    "lockdown": "keeps this host's firewall table in step with the cluster",
}

_DAEMON = """\
[Unit]
Description=KubeGate {name}: {description}
Wants=network-online.target
After=network-online.target
{ordering}StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={executable} {arguments}
Restart=always
RestartSec=1
WatchdogSec={watchdog}
TimeoutStopSec=60
LimitNOFILE=1048576
# A core dump would hold keys and tickets.
LimitCORE=0
OOMScoreAdjust=-999
StateDirectory=kubegate
StateDirectoryMode=0700
{own}
{sandbox}RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK

[Install]
WantedBy=multi-user.target
{aliases}"""

# MemoryDenyWriteExecute is left out: pyOpenSSL's callbacks need executable memory.
_SANDBOX = """\
# The user is root because only root may read kubeadm's keys. Root's powers are dropped.
CapabilityBoundingSet={capabilities}
NoNewPrivileges=yes
UMask=0077
ProtectSystem=strict
ProtectHome=read-only
ProtectProc=invisible
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
PrivateDevices=yes
PrivateTmp=yes
LockPersonality=yes
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
"""

_GATE = """\
# On a reload the gate hands its sockets to a successor, which becomes the main process.
# Across a restart systemd holds them. Either way no connection is refused.
ExecReload=/bin/kill -HUP $MAINPID
FileDescriptorStoreMax={sockets}
KillMode=mixed
"""

_TUNNEL = """\
# Across a restart systemd holds the egress socket, so the API server's dials wait and do not fail.
FileDescriptorStoreMax=1
"""

_WORKER = f"""\
# Repoint ends with this process, so another one checks the kubelet's path whenever it has.
ExecStopPost=-+/bin/systemctl --no-block start {RESCUE}
"""

_RESCUE = """\
[Unit]
Description=KubeGate: moves the kubelet back if the proxy has not returned
ConditionPathExists={kubeconfig}
StartLimitIntervalSec=0

[Service]
ExecStartPre=/bin/sleep 5
# 2 is a slip in the settings. It may be what stopped the proxy, so the defaults then get a try.
ExecStart=/bin/sh -c '{once}; c=$$?; [ $$c = 2 ] || exit $$c; exec {once} --config=/dev/null'
Restart=on-failure
RestartSec=10
LimitCORE=0
StateDirectory=kubegate
StateDirectoryMode=0700
{own}
{sandbox}RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
"""

_RENEWAL_SERVICE = """\
[Unit]
Description=KubeGate: renews the certificate of the gate and the tunnel

[Service]
Type=oneshot
ExecStart={executable} setup renew
ReadWritePaths=/etc/kubernetes

{sandbox}RestrictAddressFamilies=AF_UNIX
"""

_RENEWAL_TIMER = """\
[Unit]
Description=KubeGate: checks daily whether the certificate of the gate and the tunnel is due

[Timer]
OnBootSec=1min
OnCalendar=daily
RandomizedDelaySec=10min

[Install]
WantedBy=timers.target
"""

_CLIENT_IP_SERVICE = """\
[Unit]
Description=KubeGate: loads the rules with which the API server sees clients' addresses
StartLimitIntervalSec=0

[Service]
Type=oneshot
ExecStart={executable} client-ip apply --api-server={server}
TimeoutStartSec=30

{sandbox}RestrictAddressFamilies=AF_UNIX AF_NETLINK
"""

_CLIENT_IP_PATH = """\
[Unit]
Description=KubeGate: loads the rules for clients' addresses again when the gate misses them

[Path]
PathChanged={file}

[Install]
WantedBy=multi-user.target
"""


def daemon(
    name: str,
    executable: str,
    *writes_to: str,
    low_port: bool = False,
    addresses: int = 0,
    preserves_client_ip: bool | None = None,
) -> str:
    """The text of a daemon's unit.

    `low_port` lets it listen below port 1024. `addresses` is how many a gate serves.
    """
    gate = _GATE.format(sockets=max(_STORED_SOCKETS, addresses))
    own = {"gate": gate, "tunnel": _TUNNEL, "worker": _WORKER}.get(name, "")
    needs = {
        "CAP_NET_ADMIN": name == "lockdown",
        "CAP_NET_BIND_SERVICE": low_port,
        "CAP_NET_RAW": bool(preserves_client_ip),
    }
    ordering = "Before=kubelet.service\n" if name in ("gate", "proxy", "worker") else ""
    if preserves_client_ip is not None:
        own += client_ip_setting(preserves_client_ip)
    if preserves_client_ip:
        ordering += f"Wants={CLIENT_IP}.service\nAfter={CLIENT_IP}.service\n"
    aliases = " ".join(map(service_name, IN_WORKER))
    return _HEAD.format(unit=service_name(name)) + _DAEMON.format(
        name=name,
        description=_DESCRIPTIONS[name],
        ordering=ordering,
        executable=_word(executable),
        arguments="lockdown watch" if name == "lockdown" else name,
        # A hung worker must be serving again before its node is NotReady, after 40 s at the least.
        watchdog=20 if name == "worker" else 30,
        own=own + _writable(writes_to),
        aliases=f"Alias={aliases}\n" if name == "worker" else "",
        sandbox=_SANDBOX.format(capabilities=" ".join(each for each in needs if needs[each])),
    )


def rescue(executable: str, kubeconfig: str, *writes_to: str) -> dict[str, str]:
    """The service that the worker's unit starts when it ends, by unit name."""
    text = _RESCUE.format(
        once=f"{_word(executable)} repoint --once",
        kubeconfig=_word(kubeconfig),
        own=_writable(writes_to),
        sandbox=_SANDBOX.format(capabilities=""),
    )
    return _headed({RESCUE: text})


def renewal(executable: str) -> dict[str, str]:
    """The timer and its service, by unit name."""
    texts = {
        f"{RENEWAL}.service": _RENEWAL_SERVICE.format(
            executable=_word(executable), sandbox=_SANDBOX.format(capabilities="")
        ),
        f"{RENEWAL}.timer": _RENEWAL_TIMER,
    }
    return _headed(texts)


def client_ip_setting(preserve: bool) -> str:
    """The line of the gate's unit that turns --preserve-client-ip on or off."""
    return f"Environment=KUBEGATE_PRESERVE_CLIENT_IP={str(preserve).lower()}\n"


def client_ip(executable: str, server: HostPort, repair_file: str) -> dict[str, str]:
    """The service that loads the rules, and the unit that starts it when that file is written."""
    sandbox = _SANDBOX.format(capabilities="CAP_NET_ADMIN")
    service = _CLIENT_IP_SERVICE.format(
        executable=_word(executable), server=server, sandbox=sandbox
    )
    path = _CLIENT_IP_PATH.format(file=_word(repair_file))
    return _headed({f"{CLIENT_IP}.service": service, f"{CLIENT_IP}.path": path})


def _writable(folders: Iterable[str]) -> str:
    return "".join(
        f"ExecStartPre=+/bin/mkdir -p {folder}\nReadWritePaths=-{folder}\n"
        for folder in map(_word, dict.fromkeys(folders))
    )


def _headed(texts: dict[str, str]) -> dict[str, str]:
    return {unit: _HEAD.format(unit=unit) + text for unit, text in texts.items()}


def _word(path: str) -> str:
    """A path that systemd reads as it stands, with nothing in it to split or expand."""
    if not re.fullmatch(r"/[\w@+=.,/-]*", path):
        raise SettingError(
            f"{path!r} cannot stand in a systemd unit: "
            "it must be absolute, with no spaces, quotes, % or $"
        )
    return path

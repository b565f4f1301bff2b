"""Value types and the options that several commands share.

`config` adds the environment, the config file and the log options to every command by itself.
"""

import ipaddress
import json
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import click

from kubegate.cluster.kubeconfig import KUBEADM_ADMIN_CONF
from kubegate.runtime.durations import parse_duration
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort, IPAddress, IPNetwork, parse_ip

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., Any])

KUBELET_KUBECONFIG = "/etc/kubernetes/kubelet.conf"
CONTROL_PLANE_KUBECONFIG = "/etc/kubernetes/kubegate.conf"
ADMIN_KUBECONFIG = KUBEADM_ADMIN_CONF
STATE_DIR = "/var/lib/kubegate"

ADMIN_ADDRESSES = {
    "gate": ("127.0.0.1:8080", "127.0.0.1:8081"),
    "tunnel": ("127.0.0.1:8181",),
    "agent": ("127.0.0.1:8182",),
    "proxy": ("127.0.0.1:9587",),
}


class Parsed(click.ParamType[T, Any], Generic[T]):
    """A click type made of a function that raises ValueError with a sentence for the user."""

    def __init__(self, name: str, parse: Callable[[str], T]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> T:
        if not isinstance(value, str):
            converted: T = value
            return converted
        try:
            return self._parse(value.strip())
        except (ValueError, SettingError) as error:
            listed = "," in value and param is not None and param.multiple
            self.fail(f"{error}{'; repeat the flag for each value' if listed else ''}", param, ctx)


def _parse_positive_duration(text: str) -> float:
    if seconds := parse_duration(text):
        return seconds
    raise ValueError(f"{text!r} is too short: the duration must be more than zero")


def balancer_ranges(given: tuple[tuple[IPNetwork, ...], ...]) -> tuple[IPNetwork, ...]:
    """The values of a repeatable BALANCER flag."""
    ranges = tuple(network for value in given for network in value)
    if ranges and () in given:
        raise SettingError("--load-balancer is either `none` or addresses, not both")
    return ranges


def parse_cidr(text: str) -> IPNetwork:
    """Parse a range, or one address as a range. Host bits are refused as a likely mistake."""
    try:
        written = ipaddress.ip_interface(text)
    except ValueError:
        raise ValueError(f"{text!r} is not an address range such as 10.0.0.0/16") from None
    network = written.network
    if int(written.ip) != int(network.network_address):
        raise ValueError(f"{text!r} has host bits set; write {network} or {written.ip}")
    # Sources are unmapped before they are matched, so a mapped range would match nothing.
    if isinstance(network, ipaddress.IPv6Network) and network.network_address.ipv4_mapped:
        return ipaddress.IPv4Network((network.network_address.ipv4_mapped, network.prefixlen - 96))
    return network


def _parse_address(text: str) -> IPAddress:
    try:
        return parse_ip(text)
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address") from None


def _parse_port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise ValueError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def host_port(default_port: int | None = None) -> Parsed[HostPort]:
    name = "host:port" if default_port is None else "host[:port]"
    return Parsed(name, lambda text: HostPort.parse(text, default_port))


DURATION = Parsed("duration", _parse_positive_duration)
DURATION_OR_ZERO = Parsed("duration", parse_duration)
CIDR = Parsed("cidr", parse_cidr)
BALANCER = Parsed("cidr|none", lambda text: () if text == "none" else (parse_cidr(text),))
IP = Parsed("ip", _parse_address)
HOST_PORT = host_port()
PORT = Parsed("port", _parse_port)
# Neither has to exist: daemons start before kubeadm has written their files.
FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, readable=False, path_type=Path)


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator, listed in this order."""

    def decorate(function: Command) -> Command:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def kubeconfig(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--kubeconfig",
        type=FILE,
        default=default,
        help="The cluster's CA and this command's credentials.",
    )


def admin(daemon: str) -> Callable[[Command], Command]:
    """The --admin option. The command gets `admin: tuple[HostPort, ...]`."""
    return click.option(
        "--admin",
        type=HOST_PORT,
        multiple=True,
        default=ADMIN_ADDRESSES[daemon],
        help="Where to serve health, metrics and the status page. Repeatable.",
    )


def probe(port: int) -> Callable[[Command], Command]:
    """The options for a kubelet's probes. The command gets `probe_ip` and `probe_port`."""
    return together(
        click.option(
            "--probe-ip",
            type=IP,
            help="In a pod, its address: answer /livez and /readyz there, and nothing else.",
        ),
        click.option("--probe-port", type=PORT, default=port, help="The port for --probe-ip."),
    )


def _parse_dns_name(text: str) -> str:
    name = text.lower().strip(".")
    if len(name) > 253 or not re.fullmatch(r"[a-z0-9-]{1,63}(\.[a-z0-9-]{1,63})*", name):
        raise ValueError(f"{text!r} is not a DNS name")
    return name


DNS_NAME = Parsed("name", _parse_dns_name)


def is_default(name: str) -> bool:
    """Whether no flag, variable or file has set this option of the running command."""
    source = click.get_current_context().get_parameter_source(name)
    return source is click.core.ParameterSource.DEFAULT


def cidrs(flag: str, name: str, help: str) -> Callable[[Command], Command]:
    """A repeatable option of ranges. The command gets `name: tuple[IPNetwork, ...]`."""
    return click.option(flag, name, type=CIDR, multiple=True, help=f"{help} Repeatable.")


def node_ip(*, multiple: bool = False) -> Callable[[Command], Command]:
    """Gives the command `node_ip`: one address, or with `multiple` a tuple of at least one."""

    def fill(ctx: click.Context, param: click.Parameter, value: object) -> object:
        if value or ctx.resilient_parsing:
            return value
        return (default_node_ip(),) if multiple else default_node_ip()

    repeats = " Repeatable, for dual stack." if multiple else ""
    return click.option(
        "--node-ip",
        type=IP,
        multiple=multiple,
        callback=fill,
        help=f"This control plane's address.{repeats}  [default: that of the default route]",
    )


def default_node_ip() -> IPAddress:
    """The address of the default route's interface, which is also kubeadm's choice."""
    for family in ("-4", "-6"):
        for route in ip_json(family, "route", "show", "default"):
            if "prefsrc" in route:
                return parse_ip(route["prefsrc"])
            device = route.get("nexthops", [route])[0].get("dev", "lo")
            for link in ip_json(family, "address", "show", "dev", device, "scope", "global"):
                for address in filter(None, link["addr_info"]):
                    return parse_ip(address["local"])
    raise SettingError("`ip route` shows no default route to take an address from; pass --node-ip")


def ip_json(*arguments: str) -> list[dict[str, Any]]:
    """Ask iproute2, which kubeadm requires on every node."""
    try:
        return list(json.loads(subprocess.check_output(["ip", "-json", *arguments], timeout=10)))
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


state_dir = click.option(
    "--state-dir",
    type=DIRECTORY,
    default=STATE_DIR,
    help="Where to keep what must outlast a restart.",
)
api_server = click.option(
    "--api-server",
    type=host_port(6443),
    default="127.0.0.1:6443",
    help="This control plane's own API server.",
)
cert = click.option(
    "--cert",
    type=FILE,
    default="/etc/kubernetes/pki/apiserver.crt",
    help="The serving certificate: from the cluster CA, valid for the name `kubernetes`.",
)
key = click.option(
    "--key",
    type=FILE,
    default="/etc/kubernetes/pki/apiserver.key",
    help="The key of --cert.",
)

"""The parts and settings that a new control plane takes over from one that runs."""

from collections.abc import Mapping
from typing import Any

from cli import config
from cli.setup import control_plane, gate, live, services, settings
from cli.setup.addresses import HostAddresses
from cli.setup.settings import Config
from cli.setup.steps import Machine
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort

Settings = dict[str, dict[str, Any]]

_OF_ONE_HOST = frozenset({"node-ip", "bind", "announce", "kubelet"})
_FILES = ("ticket-key", "ca-file")


def collect(machine: Machine) -> tuple[list[str], Settings]:
    """This control plane's parts, and their keys without those that name this host."""
    parts = [part for part in control_plane.PARTS if services.is_installed(machine, part)]
    if "gate" not in parts:
        raise SettingError(
            "--control-plane copies a gate's settings, so run it on a control plane that has one"
        )
    services.check_settings(machine, parts)
    file = Config(machine.read(settings.FILE))
    found = {part: _shared(part, file.effective(part)) for part in parts}
    report = live.daemon_report("gate")
    if report is None:
        raise SettingError("this node's gate does not answer, so its mode is not known")
    # The file may lag behind a drop-in, or be ahead of a reload.
    figures = report["figures"]
    found["gate"] |= {"mode": figures["mode"], "proxy-protocol": figures["proxy_protocol"]}
    if floating := gate.addresses(found["gate"].pop("floating-ip", None)):
        held = HostAddresses.read().assigned  # Setup finds the endpoint among these by itself.
        if others := [str(address) for address in floating if address not in held]:
            found["gate"]["floating-ip"] = others
    return parts, {part: keys for part, keys in found.items() if keys}


def needed_files(carried: Settings) -> list[str]:
    """The files that the settings name, which neither kubeadm nor setup will make."""
    folder = settings.FILE.rpartition("/")[0]
    names = (
        name
        for keys in carried.values()
        for key in _FILES
        for name in gate.texts(keys.get(key) or [])
    )
    return sorted({name if name.startswith("/") else f"{folder}/{name}" for name in names})


def _shared(part: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The file's top level also has keys for other daemons, which this one's section refuses."""
    known = config.keys_of(part) - _OF_ONE_HOST
    shared = {key: value for key, value in values.items() if key in known}
    if admin := list(filter(_fits_any_host, gate.texts(shared.pop("admin", None) or []))):
        shared["admin"] = admin
    return shared


def _fits_any_host(address: str) -> bool:
    ip = HostPort.parse(address).ip
    return ip is not None and (ip.is_loopback or ip.is_unspecified)

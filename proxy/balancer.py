"""Which address is the balancer's, once the kubeconfig no longer says."""

from pathlib import Path
from typing import Any

from kubegate.cluster.kubeconfig import Kubeconfig, url_address
from kubegate.runtime.state import StateFile
from kubegate.wire.address import HostPort
from proxy.repoint.record import RecordFile

VERSION = 1
_LOCALHOST = ("127.0.0.1", "::1")


def is_proxy(address: HostPort, listen: HostPort) -> bool:
    """Whether `address` is a way to write the proxy's own."""
    if address.port != listen.port:
        return False
    if (ip := address.ip) is not None and not ip.is_unspecified:
        return ip == listen.ip
    means_here = ip is not None or address.host.lower().rstrip(".") == "localhost"
    return means_here and listen.host in _LOCALHOST


def named_balancer(config: Kubeconfig, listen: HostPort) -> HostPort | None:
    """The kubeconfig's server, or the one that it had before it was pointed at the proxy."""
    record = RecordFile(config.path).load()
    if not is_proxy(config.address, listen) and config.server != record.proxy:
        return config.address
    if record.original is None:
        return None
    original = url_address(record.original.server, "server")
    return None if is_proxy(original, listen) else original


class SavedBalancer:
    """The last balancer in use. A node that joined through the proxy has no other trace of it."""

    def __init__(self, state_dir: Path) -> None:
        self.file = StateFile(state_dir / "proxy-balancer.json", VERSION)

    def load(self) -> HostPort | None:
        return self.file.load(_parse)

    def save(self, address: HostPort) -> None:
        self.file.save_soon({"address": str(address)})


def _parse(document: dict[str, Any]) -> HostPort:
    return HostPort.parse(document["address"])

"""Repoint's state file. It lies beside the kubeconfig, so that it outlives the state folder."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from kubegate.cluster.kubeconfig import url_address
from kubegate.runtime.errors import SettingError
from kubegate.runtime.state import StateFile
from proxy.repoint.edit import ServerConfig

VERSION = 1


@dataclass(frozen=True)
class Record:
    """What repoint knows that the kubeconfig does not say."""

    original: ServerConfig | None = None
    proxy: str | None = None
    """The proxy's URL as last written, so that it is not taken for an original if it moves."""
    pending: ServerConfig | None = None
    """A change that has begun: set before the edit, cleared after the restart."""
    restarts: tuple[float, ...] = ()
    unconfirmed: bool = False
    """The kubelet was restarted, and no heartbeat has been seen since."""
    reverted_at: float | None = None
    """When the kubelet was last taken off the proxy for sending no heartbeat through it."""

    @classmethod
    def parse(cls, document: dict[str, Any]) -> Self:
        original, proxy, pending = (document.get(key) for key in ("original", "proxy", "pending"))
        reverted_at = document.get("reverted_at")
        return cls(
            original=None if original is None else _endpoint(original),
            proxy=None if proxy is None else str(proxy),
            pending=None if pending is None else _endpoint(pending),
            restarts=tuple(float(at) for at in document.get("restarts", ())),
            unconfirmed=document.get("unconfirmed") is True,
            reverted_at=None if reverted_at is None else float(reverted_at),
        )


def _endpoint(entry: dict[str, Any]) -> ServerConfig:
    server, name, via = entry["server"], entry.get("server_name"), entry.get("proxy_url")
    if not (isinstance(server, str) and all(isinstance(v, str | None) for v in (name, via))):
        raise ValueError("a server, its name or its proxy is not text")
    try:
        url_address(server, "a server")
    except SettingError as error:
        raise ValueError(str(error)) from None
    return ServerConfig(server, name, via)


class RecordFile:
    """The record of one kubeconfig. Unlike a cache, it raises OSError if it cannot be saved."""

    def __init__(self, kubeconfig: Path) -> None:
        self.path = kubeconfig.with_name(f"{kubeconfig.name}.kubegate")
        self._file = StateFile(self.path, VERSION)

    def load(self) -> Record:
        return self._file.load(Record.parse) or Record()

    def save(self, record: Record) -> None:
        # A StateFile skips what it wrote last, but another run may have changed the file since.
        file = StateFile(self.path, VERSION)
        if not file.save(asdict(record)):
            raise OSError(file.problem)

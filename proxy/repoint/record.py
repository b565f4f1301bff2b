"""What repoint remembers. It lies beside the kubeconfig, where a lost cache cannot take it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from kubegate.cluster.kubeconfig import url_address
from kubegate.runtime.errors import SettingError
from kubegate.runtime.state import StateFile
from proxy.repoint.edit import Endpoint

VERSION = 1


@dataclass(frozen=True)
class Record:
    original: Endpoint | None = None
    proxy: str | None = None
    """The proxy's URL as last written, so that it is not taken for an original if it moves."""
    pending: Endpoint | None = None
    """A change that has begun: set before the edit, cleared after the restart."""
    restarts: tuple[float, ...] = ()

    @classmethod
    def parse(cls, document: dict[str, Any]) -> Self:
        original, proxy, pending = (document.get(key) for key in ("original", "proxy", "pending"))
        return cls(
            original=None if original is None else _endpoint(original),
            proxy=None if proxy is None else str(proxy),
            pending=None if pending is None else _endpoint(pending),
            restarts=tuple(float(at) for at in document.get("restarts", ())),
        )


def _endpoint(entry: dict[str, Any]) -> Endpoint:
    server, name = entry["server"], entry.get("server_name")
    if not isinstance(server, str) or not isinstance(name, str | None):
        raise ValueError("a server or its name is not text")
    try:
        url_address(server, "a server")
    except SettingError as error:
        raise ValueError(str(error)) from None
    return Endpoint(server, name)


class RecordFile:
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

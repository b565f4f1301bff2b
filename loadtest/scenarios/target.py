"""What the load is aimed at. The launcher writes it down and the Locust process reads it."""

import json
import ssl
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from demo.stack import OUTSIDER, Stack
from kubegate.cluster.kubeconfig import DataOrPath, Kubeconfig
from kubegate.runtime.documents import read_text
from kubegate.runtime.errors import SettingError

FOLDER_VARIABLE = "LOADTEST_FOLDER"
TARGET_FILE, JOURNAL_FILE, STOP_FILE = "target.json", "journal", "stop"


@dataclass(frozen=True)
class Login:
    """A kubeconfig's credentials. The standard library's TLS takes a key only from a file."""

    ca: str
    pair_file: str | None
    token: str | None = field(repr=False)

    @classmethod
    def of(cls, config: Kubeconfig, folder: Path) -> Self:
        if config.ca is None:
            raise SettingError(f"{config.path} names no certificate authority")
        pair_file = None
        if config.certificate and config.key:
            pair_file = folder / "client.pem"
            pair_file.write_text(f"{_text(config.certificate)}\n{_text(config.key)}")
        token = _text(config.token).strip() if config.token else None
        return cls(_text(config.ca), str(pair_file) if pair_file else None, token)

    def context(self, *, verify: bool = True) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.ca)
        if self.pair_file:
            context.load_cert_chain(self.pair_file)
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _text(source: DataOrPath) -> str:
    return source.decode() if isinstance(source, bytes) else read_text(source)


@dataclass(frozen=True)
class Target:
    login: Login
    gate: str
    ticket: str | None = field(repr=False)
    proxies: list[str]
    sockets: list[str]
    kubelets: list[str]

    @classmethod
    def of_stack(cls, stack: Stack, folder: Path) -> Self:
        return cls(
            login=Login.of(Kubeconfig.load(stack.kubeconfig), folder),
            gate=str(stack.balancer.address_for(OUTSIDER)),
            ticket=stack.ticket("loadtest"),
            proxies=[str(worker.proxy_address) for worker in stack.workers],
            sockets=[str(host.socket) for host in stack.control_planes],
            kubelets=[str(host.kubelet.address) for host in stack.hosts],
        )

    def save(self, folder: Path) -> None:
        (folder / TARGET_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / TARGET_FILE).read_text())
        return cls(**{**saved, "login": Login(**saved["login"])})

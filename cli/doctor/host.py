"""The facts that the checks share: which daemons run here and how, and their API server."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cli import config, options, procfs, status
from cli.procfs import Listening, ProcessInfo
from cli.setup.api_server import Pod
from kubegate.cluster.api import Api
from kubegate.cluster.identity import Credentials
from kubegate.cluster.kubeconfig_files import default_paths, load_kubeconfig
from kubegate.runtime.documents import read_bytes
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort


@dataclass(frozen=True)
class LocalDaemon:
    """A daemon that runs here, or should."""

    name: str
    report: status.Report
    settings: Mapping[str, Any]  # by the names of its command's parameters

    @cached_property
    def credentials(self) -> Credentials:
        """What it presents to the API server, or to a control plane."""
        return Credentials(self.settings["kubeconfig"], ca_file=self.settings.get("ca_file"))

    def table(self, name: str) -> list[dict[str, Any]]:
        return list(self.report.get("tables", {}).get(name, ()))


@dataclass(frozen=True)
class LocalHost:
    reports: Sequence[status.Report]
    parts: Mapping[str, LocalDaemon]
    bad_settings: Mapping[str, str]  # of the daemons that would not start with them
    sockets: list[Listening]
    manifest: Path
    kubeconfig: Path
    credentials: Credentials
    timeout: float

    @property
    def serving(self) -> list[LocalDaemon]:
        """The daemons that stand beside an API server."""
        return [self.parts[name] for name in ("gate", "tunnel") if name in self.parts]

    @cached_property
    def static_pod(self) -> Pod | None:
        return Pod.parse(read_bytes(self.manifest)) if self.manifest.exists() else None

    @cached_property
    def api_address(self) -> HostPort | None:
        """Where this host's own API server is, if it has one."""
        if self.serving:
            address: HostPort = self.serving[0].settings["api_server"]
            return address
        return self.static_pod.address if self.static_pod else None

    @cached_property
    def api_server(self) -> Pod | None:
        """Its static pod, or where it has none the command line of its process."""
        if self.static_pod or self.api_address is None:
            return self.static_pod
        process = procfs.owner(self.sockets, self.api_address)
        if process is None or Path(process.arguments[0]).name != "kube-apiserver":
            return None
        container = {"name": "kube-apiserver", "command": process.arguments}
        return Pod({"spec": {"containers": [container]}})

    @property
    def api(self) -> Api:
        """A client with the operator's credentials that dials the local API server if there is one.

        A broken balancer then does not keep the checks from running.
        """
        return Api(self.credentials, self.api_address, timeout=self.timeout)


def examine(
    kubeconfig: Path | None, admin: Sequence[HostPort], manifest: Path, timeout: float
) -> LocalHost:
    reports = status.gather(admin, timeout)
    sockets = procfs.listening()
    parts, bad_settings = {}, {}
    for report in reports:
        if (name := report["daemon"]) in status.DAEMONS:
            process = procfs.owner(sockets, HostPort.parse(report["admin"]))
            try:
                parts[name] = LocalDaemon(name, report, _settings(name, process))
            except SettingError as error:
                bad_settings[name] = str(error)
    named = kubeconfig or _node_kubeconfig(parts)
    path = named or default_paths()[0]
    try:
        if named:
            credentials = Credentials.for_command(named)
        else:
            personal = load_kubeconfig(None)
            path, credentials = personal.path, Credentials.of(personal)
    except SettingError:
        if not reports:
            raise
        # The checks will say what is wrong with it, and the daemons are still worth a look.
        proxy = parts.get("proxy")
        credentials = Credentials(path, ca_file=proxy.settings["ca_file"] if proxy else None)
    return LocalHost(reports, parts, bad_settings, sockets, manifest, path, credentials, timeout)


def _node_kubeconfig(parts: Mapping[str, LocalDaemon]) -> Path | None:
    own = (parts[name].settings["kubeconfig"] for name in ("agent", "proxy") if name in parts)
    candidates = [Path(options.ADMIN_KUBECONFIG), *own, Path(options.KUBELET_KUBECONFIG)]
    readable = (path for path in candidates if os.access(path, os.R_OK))
    return next(readable, None)


def _settings(name: str, process: ProcessInfo | None) -> dict[str, Any]:
    """What the daemon was started with, or if it does not run, what it would be."""
    words = process.arguments if process else []
    at = next((at for at, word in enumerate(words) if word in (name, "worker")), None)
    if process is None or at is None:
        return config.settings_of(name, strict=True)
    arguments = words[at + 1 :]
    with _started_like(process):
        found = config.settings_of(name, arguments, strict=True)
    return {key: _anchored(value, process.folder) for key, value in found.items()}


@contextmanager
def _started_like(process: ProcessInfo) -> Iterator[None]:
    ours = dict(os.environ)
    os.environ.clear()
    os.environ.update({k: v for k, v in process.environment.items() if k.startswith("KUBEGATE_")})
    os.environ["PATH"] = ours.get("PATH", os.defpath)
    try:
        with chdir(process.folder):
            yield
    finally:
        os.environ.clear()
        os.environ.update(ours)


def _anchored(value: object, folder: Path) -> object:
    if type(value) is tuple:
        return tuple(_anchored(item, folder) for item in value)
    return folder / value if isinstance(value, Path) else value

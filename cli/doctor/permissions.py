"""Who may read the secrets on this host, and what the daemons may do in the API."""

import stat
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from cli.doctor.host import LocalDaemon, LocalHost
from cli.doctor.results import Result, ok, problem
from gateway.tickets import configmap
from kubegate.cluster import topology_sync
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import groups
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.text import short_list

_ADMINISTRATORS = {"system:masters", "kubeadm:cluster-admins"}
_SETUP = "`kubegate setup control-plane --apply` makes its identity and its RBAC"

# What each lists, as a path and the one name that it asks for.
_SHARED_READS = {
    topology_sync.NODES_PATH: None,
    topology_sync.CILIUM_NODES_PATH: None,
    "/api/v1/namespaces/default/endpoints": "kubernetes",
}
_READS = {
    "gate": _SHARED_READS | {configmap.COLLECTION: configmap.NAME},
    "tunnel": _SHARED_READS
    | {topology_sync.SERVICE_CIDRS_PATH: None, topology_sync.SERVICES_PATH: None},
}


@dataclass(frozen=True)
class Rule:
    forbidden: int
    risk: str
    chmod: str


_SECRET = Rule(0o066, "holds a secret that other users can read or replace", "go-rw")
_TRUSTED = Rule(0o022, "decides who gets in, and other users can change it", "go-w")
_SOCKET = Rule(0o022, "lets other users reach every node and pod", "go-rw")


def of_files(host: LocalHost) -> Iterator[Result]:
    files = [*_of_kubeconfig(host.credentials.kubeconfig())]
    files += [file for part in host.parts.values() for file in _of_part(part)]
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path, _ in files if path.exists()}
    found = [
        problem(f"{path} (mode {modes[path]:04o}) {rule.risk}", f"`chmod {rule.chmod} {path}`")
        for path, rule in files
        if modes.get(path, 0) & rule.forbidden
    ]
    yield from found or [ok(f"{len(modes)} keys, settings, folders and sockets are private")]


def _of_part(part: LocalDaemon) -> Iterator[tuple[Path, Rule]]:
    yield from _of_kubeconfig(part.credentials.kubeconfig())
    settings = part.settings
    named = {
        "key": _SECRET,
        "ticket_file": _SECRET,
        "ticket_client_key": _SECRET,
        "socket": _SOCKET,
    }
    for name, rule in (named | {"state_dir": _TRUSTED, "ca_file": _TRUSTED}).items():
        if settings.get(name):
            yield settings[name], rule
    yield from ((path, _TRUSTED) for path in settings.get("ticket_keys", ()))
    if settings["config"].is_file():  # /dev/null is everyone's, and safe.
        yield settings["config"], _TRUSTED


def _of_kubeconfig(kubeconfig: Kubeconfig | None) -> Iterator[tuple[Path, Rule]]:
    if kubeconfig is None:
        return
    secrets = (kubeconfig.key, kubeconfig.token)
    embeds = any(isinstance(secret, bytes) for secret in secrets)
    yield kubeconfig.path, _SECRET if embeds or "@" in (kubeconfig.proxy_url or "") else _TRUSTED
    yield from ((secret, _SECRET) for secret in secrets if isinstance(secret, Path))


def in_the_api(host: LocalHost) -> Iterator[Result]:
    for part in host.serving:
        certificate = part.credentials.certificate()
        if certificate and (held := _ADMINISTRATORS.intersection(groups(certificate))):
            yield problem(f"the {part.name} runs as an administrator ({short_list(held)})", _SETUP)
        api = Api(part.credentials, part.settings["api_server"], timeout=host.timeout)
        reads = _READS[part.name].items()
        if denied := [path.rpartition("/")[2] for path, name in reads if _denied(api, path, name)]:
            yield problem(f"the {part.name} may not list {short_list(denied)}", _SETUP)
        else:
            yield ok(f"the {part.name} may read all that it needs")


def _denied(api: Api, path: str, name: str | None) -> bool:
    try:
        api.get(path, {"fieldSelector": f"metadata.name={name}"} if name else {"limit": "1"})
    except ApiError as error:
        if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return True
        if error.status != HTTPStatus.NOT_FOUND:
            raise
    return False

"""Whether the API server is set up for the gate and the tunnel, and will be after an upgrade."""

from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path, PurePath

from cli.doctor.host import LocalHost
from cli.doctor.results import Result, note, ok, problem, skipped
from cli.egress import open_unix
from cli.setup.api_server import (
    BIND,
    EGRESS,
    LOOPBACK,
    LOOPBACKS,
    PROBE_PATCH,
    SHARED_SELECTION_CURE,
    ClusterConfiguration,
    Pod,
    shared_selections,
    socket_of,
)
from kubegate.cluster import objects
from kubegate.cluster.api import ApiError
from kubegate.cluster.identity import Credentials
from kubegate.runtime.documents import parse_document, read_document
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.text import short_list
from kubegate.wire.certificates import is_valid_for

_SETUP = "`kubegate setup control-plane --apply`"
_CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"
_CONFIGURATION = "ClusterConfiguration"
_KUBEADM_MOUNTS = ["/etc/kubernetes/pki"]


def egress(host: LocalHost) -> Iterator[Result]:
    tunnel, pod = host.parts.get("tunnel"), host.api_server
    selector = pod.flag(EGRESS) if pod else None
    if pod is None or selector is None:
        if tunnel and pod:
            yield problem(f"the API server has no --{EGRESS}, so it bypasses the tunnel", _SETUP)
        elif tunnel:
            yield skipped(f"there is neither {host.manifest} nor a kube-apiserver process")
        return
    file = Path(pod.host_path(selector))
    try:
        document = read_document(file)
    except SettingError as error:
        yield problem(f"the API server cannot start again: {error}", _SETUP)
        return
    if (socket := socket_of(document)) is not None:
        yield _socket(host, pod, socket)
        for kind in shared_selections(document) if tunnel else ():
            yield problem(
                f"{file} sends `{kind}` traffic to the tunnel's socket too, which refuses it",
                SHARED_SELECTION_CURE,
            )
    elif tunnel:
        yield problem(
            f"{file} does not send `cluster` traffic to a Unix socket",
            f"give its `cluster` selection `transport.uds.udsName: {tunnel.settings['socket']}`",
        )


def _socket(host: LocalHost, pod: Pod, socket: str) -> Result:
    path, tunnel = Path(pod.host_path(socket)), host.parts.get("tunnel")
    if host.static_pod and not _covered(PurePath(socket).parent, _mounts(pod)):
        return problem(f"the API server's pod does not mount the folder of {socket}", _SETUP)
    if tunnel and path.resolve() != tunnel.settings["socket"].resolve():
        return problem(
            f"the API server dials {path}, and the tunnel listens on {tunnel.settings['socket']}",
            f"give the tunnel --socket {path}",
        )
    try:
        open_unix(path).close()
    except OSError as error:
        return problem(
            f"logs, exec and webhooks fail: the API server dials {path}: {describe(error)}",
            "`systemctl restart kubegate-tunnel`",
        )
    return ok(f"the API server sends the cluster's traffic to {path}")


def bind_address(host: LocalHost) -> Iterator[Result]:
    if "gate" not in host.parts:
        return
    own, pod = host.parts["gate"].settings["api_server"], host.static_pod
    exposed = [s for s in host.sockets if s.serves(own) and not s.ip.is_loopback]
    bind = (pod.flag(BIND) or "0.0.0.0") if pod else LOOPBACK
    if exposed:
        yield problem(f"the API server listens on {short_list(exposed)}, around the gate", _SETUP)
    elif bind not in LOOPBACKS:
        yield problem(f"{host.manifest} binds the API server to {bind}, around the gate", _SETUP)
    elif any(sock.serves(own) for sock in host.sockets):
        yield ok("it listens on loopback only")
    if pod and set(pod.probe_hosts) - set(LOOPBACKS):
        yield problem(
            "its probes go through the gate, so a stopped gate would get it killed", _SETUP
        )


def upgrade(host: LocalHost) -> Iterator[Result]:
    """Check that an upgrade would keep the API server's settings.

    `kubeadm upgrade` writes a new manifest from kubeadm-config and the patches alone.
    """
    pod = host.static_pod
    if pod is None or not host.serving:
        return
    text = objects.text(host.api.get(f"{_CONFIG_MAPS}/kubeadm-config"), "data", _CONFIGURATION)
    document = parse_document(text.encode(), "the ConfigMap kubeadm-config")
    try:
        lost = list(_lost_in_upgrade(host, pod, ClusterConfiguration(document)))
    except (LookupError, TypeError, AttributeError):
        raise SettingError(f"kubeadm-config holds no {_CONFIGURATION} of kubeadm's") from None
    yield from (problem(f"the next one would drop {what}", _SETUP) for what in lost)
    patch = host.manifest.parent.parent / PurePath(PROBE_PATCH).relative_to("/etc/kubernetes")
    if set(LOOPBACKS) & set(pod.probe_hosts) and not patch.exists():
        yield problem(f"the next one would aim the probes at the gate: {patch} is missing", _SETUP)
    elif not lost:
        given = f", if it is given --patches {patch.parent}" if patch.exists() else ""
        yield ok(f"the API server's settings will outlast it{given}")
    if _kube_proxy_uses_loopback(host):
        yield note(
            "the next one will point kube-proxy back at the balancer",
            "edit the ConfigMap kube-proxy again afterwards, as docs/failover.md describes",
        )


def _lost_in_upgrade(host: LocalHost, pod: Pod, shared: ClusterConfiguration) -> Iterator[str]:
    for flag in (BIND, EGRESS):
        if pod.flag(flag) not in (None, shared.flag(flag)):
            yield f"--{flag}={pod.flag(flag)}"
    if selector := pod.flag(EGRESS):
        volumes = objects.items(shared.document, "apiServer", "extraVolumes")
        kept = [objects.text(volume, "mountPath") for volume in volumes] + _KUBEADM_MOUNTS
        socket = socket_of(read_document(Path(pod.host_path(selector))))
        for needed in (PurePath(selector), *([PurePath(socket).parent] if socket else [])):
            if not _covered(needed, kept):
                yield f"the mount of {needed}"
    settings = host.serving[0].settings
    serving = Credentials(None, settings["cert"], settings["key"]).certificate()
    names = objects.items(shared.document, "apiServer", "certSANs")
    named = "gate" in host.parts and serving and is_valid_for(serving, LOOPBACK)
    if named and LOOPBACK not in names:
        yield f"the name {LOOPBACK} from serving certificates that are made anew"


def _kube_proxy_uses_loopback(host: LocalHost) -> bool:
    try:
        config_map = host.api.get(f"{_CONFIG_MAPS}/kube-proxy")
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return False
    return f"//{LOOPBACK}:" in objects.text(config_map, "data", "kubeconfig.conf")


def _mounts(pod: Pod) -> list[str]:
    containers = objects.items(pod.document, "spec", "containers")
    mounts = (mount for each in containers for mount in objects.items(each, "volumeMounts"))
    return [objects.text(mount, "mountPath") for mount in mounts]


def _covered(path: PurePath, mounts: list[str]) -> bool:
    return any(mount and path.is_relative_to(mount) for mount in mounts)

"""What the gate and the tunnel need of the API server, in the two places where kubeadm holds it.

The static pod's manifest is what runs now. `kubeadm upgrade` and `kubeadm join` make a new one
from the ClusterConfiguration, so each change is made to both.
"""

import copy
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import yaml

from cli.setup.steps import Machine
from kubegate.cluster import objects
from kubegate.runtime.documents import parse_document
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort

MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml"
EGRESS_FILE = "/etc/kubernetes/kubegate/egress-selector.yaml"
SOCKET = "/etc/kubernetes/konnectivity-server/konnectivity-server.socket"
PATCHES = "/etc/kubernetes/patches"
PROBE_PATCH = f"{PATCHES}/kube-apiserver-kubegate+strategic.yaml"
LOOPBACK = "127.0.0.1"
LOOPBACKS = (LOOPBACK, "::1")
WILDCARDS = (None, "0.0.0.0", "::")
DEFAULT_PORT = 6443
DEFAULT_ADDRESS = HostPort(LOOPBACK, DEFAULT_PORT)

BIND = "bind-address"
EGRESS = "egress-selector-config-file"
SHARED_SELECTION_CURE = "give that selection `proxyProtocol: Direct`, and restart the API server"
_PROBES = ("startupProbe", "livenessProbe", "readinessProbe")
# Folders, not files: a mounted file would not follow its replacement.
_MOUNTS = {
    "kubegate-egress": posixpath.dirname(EGRESS_FILE),
    "kubegate-socket": posixpath.dirname(SOCKET),
}

Object = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as a block, as a person would."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def dump(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


def egress_selector() -> str:
    connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": SOCKET}}}
    return dump(
        {
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        }
    )


def socket_of(selector: Object) -> str | None:
    """The Unix socket to which an egress selector file sends the cluster's traffic."""
    return _sockets(selector).get("cluster")


def shared_selections(selector: Object) -> list[str]:
    """The other kinds of traffic that a selector sends to that socket. The tunnel refuses them."""
    sockets = _sockets(selector)
    return [kind for kind in sockets if kind != "cluster" and sockets[kind] == socket_of(selector)]


def _sockets(selector: Object) -> dict[str, str]:
    return {
        objects.text(selection, "name").lower(): socket
        for selection in objects.items(selector, "egressSelections")
        if (socket := objects.text(selection, "connection", "transport", "uds", "udsName"))
    }


def probe_patch(loopback: str = LOOPBACK) -> str:
    """The kubeadm patch that aims the API server's probes at loopback.

    kubeadm aims probes at the node's address, where a stopped gate would fail them.
    """
    probes = {probe: {"httpGet": {"host": loopback}} for probe in _PROBES}
    return dump({"spec": {"containers": [{"name": "kube-apiserver", **probes}]}})


class Description(ABC):
    """A description of the API server, edited in place."""

    def __init__(self, document: Object) -> None:
        self.document = copy.deepcopy(document)

    @abstractmethod
    def flag(self, name: str) -> str | None: ...

    @abstractmethod
    def set_flag(self, name: str, value: str | None) -> None: ...

    @abstractmethod
    def _mount(self, name: str, folder: str) -> None: ...

    @abstractmethod
    def _unmount(self, name: str) -> None: ...

    @property
    def loopback(self) -> str | None:
        """The loopback address to which it is bound, if it is."""
        return bind if (bind := self.flag(BIND)) in LOOPBACKS else None

    def uses(self) -> set[str]:
        """The KubeGate parts that the API server depends on."""
        needs = {"gate": self.loopback is not None, "tunnel": self.flag(EGRESS) is not None}
        return {part for part, needed in needs.items() if needed}

    def attach(self, parts: Collection[str], loopback: str = LOOPBACK) -> None:
        """Add the flags and mounts that these parts need.

        An egress selector that is there already, such as konnectivity's, is kept as it is.
        """
        if "gate" in parts and self.loopback is None:
            self.set_flag(BIND, loopback)
        if "tunnel" in parts and self.flag(EGRESS) in (None, EGRESS_FILE):
            if self.flag(EGRESS) is None:
                self.set_flag(EGRESS, EGRESS_FILE)
            for name, folder in _MOUNTS.items():
                self._mount(name, folder)

    def detach(self, parts: Collection[str], bind_address: str | None) -> None:
        if "gate" in parts and self.loopback:
            self.set_flag(BIND, bind_address)
        if "tunnel" in parts and self.flag(EGRESS) == EGRESS_FILE:
            self.set_flag(EGRESS, None)
            for name in _MOUNTS:
                self._unmount(name)


class Pod(Description):
    """The static pod, or its mirror in the API."""

    def __init__(self, document: Object) -> None:
        super().__init__(document)
        self._spec = self.document["spec"]
        self._container = next(c for c in self._spec["containers"] if c["name"] == "kube-apiserver")
        self.command: list[str] = self._container["command"]

    @classmethod
    def parse(cls, content: bytes) -> "Pod":
        try:
            pod = cls(yaml.safe_load(content))
            usable = pod.advertise_address and pod.address and all(pod.probe_hosts)
        except (yaml.YAMLError, StopIteration, LookupError, TypeError, AttributeError, ValueError):
            usable = False
        if not usable:
            raise SettingError(f"{MANIFEST} is not a kube-apiserver pod as kubeadm writes it")
        return pod

    @property
    def advertise_address(self) -> str:
        return self.flag("advertise-address") or ""

    @property
    def bind(self) -> str | None:
        return self.flag(BIND)

    @property
    def address(self) -> HostPort:
        """Where its own host reaches it."""
        host = LOOPBACK if self.bind in WILDCARDS else str(self.bind)
        return HostPort(host, int(self.flag("secure-port") or DEFAULT_PORT))

    @property
    def public_address(self) -> HostPort:
        """Where the rest of the cluster reaches it, or its gate."""
        return HostPort(self.advertise_address, self.address.port)

    @property
    def node_name(self) -> str:
        """The Node that runs it. Only the mirror pod has this; in the manifest it is empty."""
        return objects.text(self._spec, "nodeName")

    @property
    def user(self) -> object:
        """The id under which it runs. Root's is 0 or None."""
        own = objects.field(self._container, "securityContext", "runAsUser")
        return own or objects.field(self._spec, "securityContext", "runAsUser")

    @property
    def environment(self) -> dict[str, str]:
        variables = objects.items(self._container, "env")
        return {objects.text(each, "name"): objects.text(each, "value") for each in variables}

    def is_set(self, name: str) -> bool:
        """Whether a boolean flag is on."""
        return f"--{name}" in self.command or self.flag(name) == "true"

    def is_misplaced(self, name: str) -> bool:
        """Whether a flag is where `flag` does not look: in `args`, or apart from its value."""
        arguments = [str(word).partition("=")[0] for word in objects.items(self._container, "args")]
        return f"--{name}" in (*self.command, *arguments)

    @property
    def probe_hosts(self) -> list[str | None]:
        return [request.get("host") for request in self._probes()]

    def host_path(self, path: str) -> str:
        """Where a file that the container names lies on the host."""
        folders = {v["name"]: v["hostPath"]["path"] for v in self._volumes() if "hostPath" in v}
        mounts = self._container.get("volumeMounts", [])
        for mount in sorted(mounts, key=lambda mount: -len(mount["mountPath"])):
            inside = mount["mountPath"].rstrip("/")
            if mount["name"] in folders and f"{path}/".startswith(f"{inside}/"):
                return str(folders[mount["name"]].rstrip("/") + path.removeprefix(inside))
        return path

    def flag(self, name: str) -> str | None:
        values = [word.partition("=")[2] for word in self.command if word.startswith(f"--{name}=")]
        return values[-1] if values else None

    def set_flag(self, name: str, value: str | None) -> None:
        others = [word for word in self.command if not word.startswith(f"--{name}=")]
        word = f"--{name}={value}"
        # kubeadm sorts the flags. In the same place, ours give an upgrade nothing to reorder.
        at = next((n for n, other in enumerate(others) if n and other > word), len(others))
        self.command[:] = others if value is None else [*others[:at], word, *others[at:]]

    def attach(self, parts: Collection[str], loopback: str = LOOPBACK) -> None:
        super().attach(parts, loopback)
        for request in self._probes() if "gate" in parts else ():
            request["host"] = self.loopback

    def detach(self, parts: Collection[str], bind_address: str | None) -> None:
        super().detach(parts, bind_address)
        for request in self._probes() if "gate" in parts else ():
            if request["host"] in LOOPBACKS:
                request["host"] = self.advertise_address

    def _probes(self) -> list[Object]:
        probes = (self._container.get(probe, {}) for probe in _PROBES)
        return [probe["httpGet"] for probe in probes if "httpGet" in probe]

    def _volumes(self) -> list[Object]:
        return list(self._spec.get("volumes", []))

    def _mount(self, name: str, folder: str) -> None:
        mounts = self._container.setdefault("volumeMounts", [])
        if all(mount["mountPath"].rstrip("/") != folder for mount in mounts):
            mounts.append({"mountPath": folder, "name": name, "readOnly": True})
            volume = {"hostPath": {"path": folder, "type": "DirectoryOrCreate"}, "name": name}
            self._spec.setdefault("volumes", []).append(volume)

    def _unmount(self, name: str) -> None:
        _drop_named(self._container, "volumeMounts", name)
        _drop_named(self._spec, "volumes", name)


def read_pod(machine: Machine) -> Pod | None:
    """The node's API server, or None where kubeadm has not made one."""
    content = machine.read(MANIFEST)
    return None if content is None else Pod.parse(content)


def read_selector(machine: Machine, pod: Pod) -> tuple[str, Object] | None:
    """The file and content of an egress selector that is not setup's, such as konnectivity's."""
    if (selector := pod.flag(EGRESS)) is None or selector == EGRESS_FILE:
        return None
    file = pod.host_path(selector)
    return file, parse_document(machine.read(file) or b"", file)


def egress_socket(machine: Machine) -> str | None:
    """The socket to which the node's API server sends the cluster's traffic, if it has one."""
    pod = read_pod(machine)
    if pod is None or pod.flag(EGRESS) is None:
        return None
    foreign = read_selector(machine, pod)
    socket = socket_of(foreign[1]) if foreign else SOCKET
    return pod.host_path(socket) if socket else None


class ClusterConfiguration(Description):
    """kubeadm's ClusterConfiguration. In v1beta4 extraArgs is a list, in v1beta3 a mapping."""

    def __init__(self, document: Object) -> None:
        super().__init__(document)
        self._server = self.document["apiServer"] = self.document.get("apiServer") or {}
        self._args_are_a_list = not self.document["apiVersion"].endswith("/v1beta3")

    def flag(self, name: str) -> str | None:
        args = self._server.get("extraArgs") or {}
        values = {arg["name"]: arg["value"] for arg in args} if self._args_are_a_list else args
        return values.get(name)

    def set_flag(self, name: str, value: str | None) -> None:
        if self._args_are_a_list:
            _drop_named(self._server, "extraArgs", name)
            if value is not None:
                self._append("extraArgs", {"name": name, "value": value})
        else:
            args = (self._server.get("extraArgs") or {}) | {name: value}
            _assign(self._server, "extraArgs", {k: v for k, v in args.items() if v is not None})

    def name_loopback(self, named: bool) -> None:
        """Add 127.0.0.1 to the names of future serving certificates, or take it out."""
        names = self._server.get("certSANs") or []
        if named and LOOPBACK not in names:
            self._append("certSANs", LOOPBACK)
        elif not named:
            _assign(self._server, "certSANs", [name for name in names if name != LOOPBACK])

    def _mount(self, name: str, folder: str) -> None:
        volumes = self._server.get("extraVolumes") or []
        if all(volume["mountPath"].rstrip("/") != folder for volume in volumes):
            paths = {"hostPath": folder, "mountPath": folder, "pathType": "DirectoryOrCreate"}
            self._append("extraVolumes", {"name": name, **paths, "readOnly": True})

    def _unmount(self, name: str) -> None:
        _drop_named(self._server, "extraVolumes", name)

    def _append(self, key: str, item: object) -> None:
        self._server[key] = [*(self._server.get(key) or []), item]


def _drop_named(parent: Object, key: str, name: str) -> None:
    _assign(parent, key, [item for item in parent.get(key) or [] if item["name"] != name])


def _assign(parent: Object, key: str, items: Collection[object]) -> None:
    if items:
        parent[key] = items
    else:
        parent.pop(key, None)

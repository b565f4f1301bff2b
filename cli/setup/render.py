"""The files of `--render`: a node's own under etc/, and beside them those for its provisioner."""

import shlex
from collections.abc import Collection
from functools import partial

from cli.setup import api_server, identity
from cli.setup.api_server import ClusterConfiguration, Object, dump
from cli.setup.cluster import attach
from cli.setup.services import Installation

KUBEADM_APIS = ("v1beta4", "v1beta3")  # kubeadm reads the first from 1.31 on.
_EXAMPLE = "# An example: merge it into your own {kind}. Its machine image needs {executable}.\n"


def control_plane(
    wanted: Installation,
    parts: Collection[str],
    executable: str,
    node_ip: str | None,
    kubeadm_api: str = KUBEADM_APIS[0],
    loopback: str = api_server.LOOPBACK,
) -> dict[str, str]:
    head = {"apiVersion": f"kubeadm.k8s.io/{kubeadm_api}"}
    cluster = _cluster_configuration(parts, kubeadm_api, loopback)
    # Cluster API has one form for every version of kubeadm, which is that of v1beta4.
    server = _cluster_configuration(parts, "v1beta4", loopback)["apiServer"]
    node = partial(_node_configuration, parts)
    init = head | {"kind": "InitConfiguration"} | node()
    join = head | {"kind": "JoinConfiguration", "controlPlane": {}} | node()
    if node_ip:
        init["localAPIEndpoint"] = {"advertiseAddress": node_ip}
        join["controlPlane"] = {"localAPIEndpoint": {"advertiseAddress": node_ip}}
    finish = [executable, "setup", "control-plane", *(f"--part={part}" for part in parts)]
    spec = _bootstrap(wanted) | {
        "clusterConfiguration": {"apiServer": server},
        "initConfiguration": node(),
        "joinConfiguration": node(),
        "postKubeadmCommands": [shlex.join([*finish, f"--executable={executable}", "--apply"])],
    }
    example = _example(
        "controlplane", "KubeadmControlPlane", {"kubeadmConfigSpec": spec}, executable
    )
    return wanted.all_files() | {
        "kubeadm-init.yaml": dump(init, cluster),
        "kubeadm-join.yaml": dump(join),
        "rbac.yaml": dump(*identity.rbac()),
        "cluster-api.yaml": example,
    }


def worker(wanted: Installation, executable: str) -> dict[str, str]:
    spec = {"template": {"spec": _bootstrap(wanted)}}
    example = _example("bootstrap", "KubeadmConfigTemplate", spec, executable)
    return wanted.all_files() | {"cluster-api.yaml": example}


def _cluster_configuration(parts: Collection[str], kubeadm_api: str, loopback: str) -> Object:
    head = {"apiVersion": f"kubeadm.k8s.io/{kubeadm_api}", "kind": "ClusterConfiguration"}
    attach(parts, cluster := ClusterConfiguration(head), loopback)
    return cluster.document


def _node_configuration(parts: Collection[str]) -> Object:
    if "gate" not in parts:
        return {}
    return {
        "nodeRegistration": {"ignorePreflightErrors": [f"Port-{api_server.DEFAULT_PORT}"]},
        "patches": {"directory": api_server.PATCHES},
    }


def _bootstrap(wanted: Installation) -> Object:
    return {
        "files": [
            {"path": path, "permissions": "0644", "content": text}
            for path, text in wanted.all_files().items()
        ],
        "preKubeadmCommands": [
            "systemctl daemon-reload",
            shlex.join(["systemctl", "enable", "--now", *wanted.started]),
        ],
    }


def _example(group: str, kind: str, spec: Object, executable: str) -> str:
    head = {"apiVersion": f"{group}.cluster.x-k8s.io/v1beta2", "kind": kind}
    document = head | {"metadata": {"name": "kubegate"}, "spec": spec}
    return _EXAMPLE.format(kind=kind, executable=executable) + dump(document)

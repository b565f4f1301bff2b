"""The command lines of etcd, the API server and the controllers, with kubeadm's file names."""

import json
from collections.abc import Mapping

from tests.lab.hosts import Host

SERVICE_CIDR = "10.96.0.0/16"
KUBERNETES_SERVICE_IP = "10.96.0.1"
POD_CIDR = "10.244.0.0/16"
PKI = "/etc/kubernetes/pki"
ADMIN_CONF = "/etc/kubernetes/admin.conf"
EGRESS_SOCKET = "/etc/kubernetes/konnectivity-server/konnectivity-server.socket"


def command(program: str, flags: Mapping[str, object]) -> list[str]:
    return [program, *(f"--{flag}={value}" for flag, value in flags.items())]


def start_etcd(host: Host) -> str:
    """Start a lone etcd and return its URL."""
    url = f"http://{host.ip}:2379"
    flags = {
        "data-dir": "/var/lib/etcd",
        "listen-client-urls": url,
        "advertise-client-urls": url,
        "heartbeat-interval": 10,
        "election-timeout": 100,
    }
    host.spawn(command("etcd", flags))
    host.await_daemon("etcd", lambda: host.accepts(2379))
    return url


def api_server(host: Host, bind_address: str, etcd_url: str) -> list[str]:
    flags = {
        "bind-address": bind_address,
        "advertise-address": host.ip,
        "secure-port": 6443,
        "etcd-servers": etcd_url,
        "service-cluster-ip-range": SERVICE_CIDR,
        "tls-cert-file": f"{PKI}/apiserver.crt",
        "tls-private-key-file": f"{PKI}/apiserver.key",
        "client-ca-file": f"{PKI}/ca.crt",
        "authorization-mode": "Node,RBAC",
        "enable-admission-plugins": "NodeRestriction",
        "enable-bootstrap-token-auth": "true",
        "allow-privileged": "true",
        "kubelet-certificate-authority": f"{PKI}/ca.crt",
        "kubelet-client-certificate": f"{PKI}/apiserver-kubelet-client.crt",
        "kubelet-client-key": f"{PKI}/apiserver-kubelet-client.key",
        "kubelet-preferred-address-types": "InternalIP",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": f"{PKI}/sa.crt",
        "service-account-signing-key-file": f"{PKI}/sa.key",
    }
    return command("kube-apiserver", flags)


def egress_flag(host: Host, protocol: str) -> str:
    """Write an egress selector file for the cluster's traffic, and return its flag."""
    connection = {"proxyProtocol": protocol, "transport": {"uds": {"udsName": EGRESS_SOCKET}}}
    config = {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    }
    path = host.write("/etc/kubernetes/egress.json", json.dumps(config))
    return f"--egress-selector-config-file={path}"


def controllers() -> list[list[str]]:
    common = {"kubeconfig": ADMIN_CONF, "leader-elect": "false", "secure-port": 0}
    manager = {
        "controllers": "*,bootstrapsigner",
        "root-ca-file": f"{PKI}/ca.crt",
        "service-account-private-key-file": f"{PKI}/sa.key",
        "cluster-signing-cert-file": f"{PKI}/ca.crt",
        "cluster-signing-key-file": f"{PKI}/ca.key",
        "flex-volume-plugin-dir": "/var/lib/volume-plugins",
    }
    return [command("kube-controller-manager", common | manager), command("kube-scheduler", common)]

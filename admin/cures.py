"""What to do about a failing check, by daemon and check. A warning brings its own cure."""

from kubegate.runtime.problem import log_command

_CHECKS = {
    ("gate", "listening"): (
        "Free the port: kube-apiserver must listen on loopback only. `kubegate doctor` names "
        "what holds it."
    ),
    ("gate", "api-server"): (
        "Check kube-apiserver and etcd on this control plane: `crictl ps -a`, then `crictl logs`."
    ),
    ("gate", "balancer"): (
        "Make the balancer's PROXY setting agree with --load-balancer and --proxy-protocol."
    ),
    ("tunnel", "port"): "Stop what holds the port, or correct --node-ip and --port.",
    ("tunnel", "socket"): "Stop what holds the socket, such as konnectivity, or correct --socket.",
    ("tunnel", "certificate"): "Correct the files that --cert, --key and --kubeconfig name.",
    ("tunnel", "nodes"): "Check that the API server is up, and accepts the tunnel's --kubeconfig.",
    ("tunnel", "agents"): "Wait: it is ready once they link, or when --await-agents has passed.",
    ("agent", "replicas"): "Wait. If it lasts, check that --server leads to every replica.",
    ("agent", "token"): "Check the projected ServiceAccount token that --token-file names.",
    (
        "lockdown",
        "table",
    ): "Check that `nft` runs there, and read `journalctl -u kubegate-lockdown`.",
    ("agent", "certificate"): (
        "Join the node, or renew the kubelet's certificate. The agent picks it up by itself."
    ),
    ("agent", "link"): (
        "Run `kubegate doctor` on this node. Start the tunnels, and open their port to it."
    ),
    ("proxy", "control-plane"): (
        "Run `kubegate doctor` on this node, and `kubegate status` on a control plane."
    ),
    ("repoint", "kubelet-path"): (
        "Run `kubegate doctor` on this node, and read `journalctl -u kubelet`."
    ),
}
_SHUTDOWN = "Wait for it to stop. If it was not meant to, `systemctl start kubegate-{}`."


def cure_of_check(daemon: str, check: str) -> str:
    if check == "shutdown":
        return _SHUTDOWN.format(daemon)
    return _CHECKS.get((daemon, check)) or general_cure(daemon)


def general_cure(daemon: str) -> str:
    """For a problem that names no cure."""
    return f"Run `kubegate doctor` on that host, and read `{log_command(daemon)}`."

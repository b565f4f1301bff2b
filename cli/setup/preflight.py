"""The checks before a change to a control plane. Each names what would break, and the cure."""

import posixpath
import re
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from cli import config, procfs, status
from cli.setup import api_server, gate, live, services
from cli.setup.api_server import BIND, EGRESS, LOOPBACK, MANIFEST, Pod
from cli.setup.certificates import PkiFiles
from cli.setup.findings import Finding, refusal, warning
from cli.setup.gate import AccessSettings
from cli.setup.live import ANSWER_SECONDS, LiveControlPlane
from cli.setup.steps import Machine, poll_until_clear
from gateway.tickets import configmap
from gateway.tickets.policy import Policy, PolicyError
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.readyz import ReadyzState, read_readyz
from kubegate.runtime.durations import readable_duration
from kubegate.runtime.errors import SettingError
from kubegate.runtime.text import short_list
from kubegate.runtime.unit_names import service_name
from kubegate.wire.address import HostPort, IPAddress, IPNetwork

# An agent that has never seen a tunnel looks for one at least every 30 s.
AGENT_SECONDS = 45.0
# Sources that `enforce` would refuse count as clients for this long after they were last seen.
RECENT_SECONDS = 3600.0
# Each is one request to the API server. A missed pod range shows among the first few.
MAX_SOURCES_LOOKED_UP = 50

_FLAGS_THAT_SETUP_READS = (BIND, EGRESS, "advertise-address", "secure-port", "tls-cert-file")
# The API server's flags for traffic that its egress selector files under `controlplane`.
_CONTROL_PLANE_EGRESS_FLAGS = (
    "authentication-token-webhook-config-file",
    "authorization-webhook-config-file",
    "authorization-config",
    "authentication-config",
    "audit-webhook-config-file",
    "tracing-config-file",
)


def manifest_can_change(node: LiveControlPlane) -> Iterator[Finding]:
    """Check that the kubelet runs the manifest that setup edits, and that setup reads it right."""
    pod = node.pod
    for name in _other_manifests(node.machine):
        yield refusal(
            f"{name} describes the API server too, and the kubelet may run it in place of "
            f"{MANIFEST}: move it out of that folder"
        )
    if misplaced := [flag for flag in _FLAGS_THAT_SETUP_READS if pod.is_misplaced(flag)]:
        yield refusal(
            f"{MANIFEST} does not give --{misplaced[0]} as kubeadm does: write it as "
            f"--{misplaced[0]}=VALUE under `command`"
        )
    twins = [
        each.node_name for each in node.api_servers if each.public_address == pod.public_address
    ]
    if len(twins) > 1:
        yield refusal(
            f"{short_list(twins)} all advertise {pod.advertise_address}, so agents and proxies "
            "would find one control plane only: give each its own --advertise-address"
        )
    if obstacle := node.cluster.obstacle(pod):
        yield refusal(
            f"the API server does not run as {MANIFEST} describes ({obstacle}): wait for it, or "
            "see `journalctl -u kubelet`"
        )


def _other_manifests(machine: Machine) -> Iterator[str]:
    """The other files among the manifests that describe the API server.

    The kubelet reads every file there that is not hidden, a backup too.
    """
    folder = posixpath.dirname(MANIFEST)
    for path in sorted(machine.path(folder).glob("[!.]*")):
        if (name := f"{folder}/{path.name}") != MANIFEST:
            with suppress(OSError, yaml.YAMLError):
                document = yaml.safe_load(path.read_bytes())
                if objects.text(document, "metadata", "name") == "kube-apiserver":
                    yield name


def others_can_serve(node: LiveControlPlane) -> Iterator[Finding]:
    """Check that a restart would not take away the last ready API server of several."""
    if not node.others or _unready(node, node.cluster.address):
        return
    causes = [_unready(node, address) for address in node.others]
    if all(causes):
        yield refusal(
            f"no other control plane is ready ({causes[0]}), so restarting this one would take "
            "the API away: repair that one first"
        )


def _unready(node: LiveControlPlane, address: HostPort) -> str | None:
    try:
        answer = Api(node.credentials, address, timeout=ANSWER_SECONDS).request("GET", "/readyz")
    except ApiError as error:
        return str(error)
    state, detail = read_readyz(answer)
    return f"{address}: {detail}" if state in (ReadyzState.UNREADY, ReadyzState.STOPPING) else None


def ports_are_free(
    machine: Machine, wanted: Mapping[str, Mapping[str, Any]], pod: Pod | None
) -> Iterator[Finding]:
    """Check that no other program holds a port of a daemon that is to start.

    A daemon waits for a port that is taken, and so would leave the API server unserved.
    """
    sockets = procfs.listening()

    def stranger_at(address: HostPort) -> str | None:
        process = procfs.owner(sockets, address)
        known = process is None or process.program in ("kubegate", "kube-apiserver")
        return None if process is None or known else process.program

    for daemon, values in wanted.items():
        if services.is_running(machine, service_name(daemon)):
            continue
        for address, key in _listeners(daemon, values, pod):
            if program := stranger_at(address):
                other = f", or set `{key}` in the {daemon}'s settings" if key else ""
                yield refusal(
                    f"{program} listens on {address}, which the {daemon} needs: move it{other}"
                )
        admin = config.settings_of(daemon).get("admin") or ()
        if admin and all(map(stranger_at, admin)):
            yield refusal(
                f"{stranger_at(admin[0])} listens on {admin[0]}, the {daemon}'s admin address: "
                f"set `admin` in the {daemon}'s settings"
            )


def _listeners(
    daemon: str, values: Mapping[str, Any], pod: Pod | None
) -> Iterator[tuple[HostPort, str | None]]:
    """Each address that must be free, and the setting that moves it."""
    if daemon == "proxy":
        yield HostPort.parse(str(values.get("listen", f"{LOOPBACK}:7443"))), "listen"
    ips = [str(ip) for ip in gate.addresses(values.get("bind") or values.get("node-ip"))]
    if daemon == "tunnel":
        yield from ((HostPort(ip, int(values.get("port", 8180))), "port") for ip in ips)
    if daemon == "gate":
        port = pod.address.port if pod else int(values.get("port", api_server.DEFAULT_PORT))
        server = HostPort.parse(str(values.get("api-server", LOOPBACK)), port)
        yield from ((HostPort(ip, port), None) for ip in (*ips, server.host))
        yield from ((HostPort(ip, int(values.get("probe-port", 9443))), "probe-port") for ip in ips)


def files_can_be_shared(node: LiveControlPlane) -> Iterator[Finding]:
    """Check that the daemons can read the serving key, and the API server open their socket.

    The daemons are root without root's powers, so they read only what root owns.
    """
    key = PkiFiles.of(node.pod).serving_key
    facts = node.machine.path(key).stat() if node.machine.exists(key) else None
    if node.pod.user:
        yield refusal(
            f"the API server runs as user {node.pod.user}, so it could not open the tunnel's "
            "socket, nor the gate its key: turn off kubeadm's feature gate RootlessControlPlane"
        )
    elif facts and facts.st_uid and not facts.st_mode & (stat.S_IRGRP | stat.S_IROTH):
        yield refusal(f"the gate and the tunnel could not read {key}: make root its owner")


def tunnel_can_serve(node: LiveControlPlane) -> Iterator[Finding]:
    """Check for traffic from the API server into the cluster that the tunnel would not carry."""
    if (address := _proxied_node(node)) is not None:
        yield refusal(
            f"the API server would ask the tunnel for its HTTPS_PROXY in place of the kubelet at "
            f"{address}: add the node, pod and Service ranges to NO_PROXY in {MANIFEST}"
        )
    for service in filter(None, (hook.get("service") for hook in node.webhooks)):
        path = f"/api/v1/namespaces/{service['namespace']}/services/{service['name']}"
        with suppress(ApiError):
            if objects.text(node.cluster.api.get(path), "spec", "type") == "ExternalName":
                yield refusal(
                    f"a webhook uses the ExternalName Service {service['namespace']}/"
                    f"{service['name']}, and the tunnel dials nothing outside the cluster: give "
                    "the webhook a `url` in its place"
                )
    yield from _shared_selections(node)


def _proxied_node(node: LiveControlPlane) -> IPAddress | None:
    """A Node's address that Go would send through the web proxy in the pod's environment."""
    variables = {name.upper(): value for name, value in node.pod.environment.items()}
    exempt = [entry.strip() for entry in variables.get("NO_PROXY", "").split(",")]
    if not variables.get("HTTPS_PROXY") or "*" in exempt:
        return None
    direct = objects.networks(exempt)
    firsts = (ip for each in node.nodes for ip in live.addresses_of(each)[:1])
    return next((ip for ip in firsts if not any(ip in network for network in direct)), None)


def _shared_selections(node: LiveControlPlane) -> Iterator[Finding]:
    file, selector = api_server.read_selector(node.machine, node.pod) or ("", {})
    users = [f"--{flag}" for flag in _CONTROL_PLANE_EGRESS_FLAGS if node.pod.flag(flag)]
    users += [
        f"the webhook at {urlsplit(hook['url']).hostname}"
        for hook in node.webhooks
        if "url" in hook
    ]
    for name in api_server.shared_selections(selector):
        in_use = ["etcd"] if name == "etcd" else users
        victim = f"{short_list(in_use)} among it" if in_use else "such as webhooks with a `url`"
        yield Finding(
            f"{file} sends `{name}` traffic to the tunnel's socket too, and the tunnel refuses it, "
            f"{victim}: {api_server.SHARED_SELECTION_CURE}",
            refuses=bool(in_use),
        )


def nodes_without_agent(node: LiveControlPlane, seconds: float) -> Iterator[Finding]:
    """Wait for an agent from every Ready node. The tunnel must be running."""
    ready = {live.name_of(each) for each in node.nodes if live.has_condition(each, "Ready")}

    def missing() -> str | None:
        rows = live.table(live.daemon_report("tunnel"), "nodes")
        # Until an API server with a bind address has moved, the tunnel has links and no Nodes.
        linked = {row["node"] for row in rows if row["ok"] or row["source"]}
        return short_list(sorted(ready - linked)) or None

    if names := poll_until_clear(missing, min(seconds, AGENT_SECONDS)):
        yield refusal(
            f"no agent has linked from {names}, so logs, exec and webhooks would fail there: start "
            "the agents first with `kubegate setup worker --apply` or `kubegate setup "
            f"control-plane --part agent --apply`, and let them reach {node.pod.advertise_address} "
            "on the tunnel's port"
        )


def enforcing_is_safe(node: LiveControlPlane, wanted: AccessSettings) -> Iterator[Finding]:
    """Check whom the gate would refuse once it enforces."""
    try:
        policy = Policy() if wanted.has_own_keys else configmap.read(node.cluster.api)
    except PolicyError as error:
        raise SettingError(str(error)) from None
    report, has_keys = live.daemon_report("gate"), wanted.has_own_keys or policy.keys
    if not has_keys and not policy.issuers:
        yield refusal(
            "no ticket key is trusted, so `enforce` would shut out every client outside the "
            "cluster, you included: run `kubegate ticket trust` and hand out tickets first, or "
            "`kubegate ticket trust-issuer`"
        )
    elif not has_keys and report and not any(row["keys"] for row in live.table(report, "issuers")):
        yield refusal(
            "only issuers are trusted and this gate has the keys of none, so `enforce` would shut "
            "out every client outside the cluster: `kubegate status` says why"
        )
    rows = _recently_audited(report)
    sources = objects.addresses(row["source"].split()[0] for row in rows)
    nodes = {ip for each in node.nodes for ip in live.addresses_of(each)}
    outside = [ip for ip in sources if ip not in nodes and not wanted.is_inside(ip)]
    if pods := [ip for ip in outside[:MAX_SOURCES_LOOKED_UP] if _is_stray_pod(node, ip)]:
        yield refusal(
            f"`enforce` would refuse the pods at {short_list(pods)}, which lie in no range that "
            "the gate knows: pass the pod network as --pod-cidr"
        )
    elif outside:
        yield warning(
            f"`enforce` refuses clients without a ticket, and in the last "
            f"{readable_duration(RECENT_SECONDS)} such came from {short_list(outside)}"
        )


def _recently_audited(report: status.Report | None) -> list[dict[str, Any]]:
    since = time.time() - RECENT_SECONDS
    return [row for row in live.table(report, "audit") if row["last_at"] > since]


def _is_stray_pod(node: LiveControlPlane, ip: IPAddress) -> bool:
    query = {"fieldSelector": f"status.podIP={ip},status.phase=Running"}
    ranges = (objects.networks(objects.items(each, "spec", "podCIDRs")) for each in node.nodes)
    known = any(ip in network for each in ranges for network in each)
    return not known and bool(node.objects_at("/api/v1/pods", query))


def agent_can_go(kubeconfig: Path) -> Iterator[Finding]:
    """Check that no tunnel still needs this node's agent for logs and exec."""
    linked = [row for row in live.table(live.daemon_report("agent"), "tunnels") if row["ok"]]
    own = live.own_node(kubeconfig) if linked else None
    if own and not objects.field(own, "spec", "unschedulable"):
        yield refusal(
            f"the tunnel at {linked[0]['tunnel']} reaches this node through its agent, so logs and "
            "exec would fail here: take the tunnels out first, or drain the node"
        )


def proxy_can_go(listen: HostPort) -> Iterator[Finding]:
    """Check that only the kubelet, which setup moves away, uses the proxy."""
    clients = [each.inode for each in procfs.established() if each.remote == listen]
    programs = {process.program for process in procfs.holders(clients)} - {"kubelet", "kubegate"}
    if programs:
        yield refusal(
            f"{short_list(sorted(programs))} reaches the API server through the proxy at {listen}: "
            "point it at the balancer first"
        )


def lockdown_fits(node: LiveControlPlane, values: Mapping[str, Any]) -> Iterator[Finding]:
    """Check whom lockdown would cut off with these settings."""
    yield from _etcd_members(node, gate.networks(values.get("control-plane-range")))
    port, report = node.pod.address.port, live.daemon_report("gate")
    allowed = {re.split("[/@]", text)[0] for text in gate.texts(values.get("allow", []))}
    has_way_in = gate.networks(values.get("load-balancer")) or values.get("floating-ip")
    if has_way_in or str(port) in allowed:
        return
    clients = [row["subject"] for row in live.table(report, "tickets")]
    if clients := clients or [row["source"] for row in _recently_audited(report)]:
        yield refusal(
            f"with no balancer, lockdown would close port {port} to clients outside the cluster, "
            f"such as {clients[0]}: add `allow: [{port}]` to lockdown's settings, and leave the "
            "decision to the gate"
        )


def _etcd_members(node: LiveControlPlane, ranges: Collection[IPNetwork]) -> Iterator[Finding]:
    """Check that each stacked etcd member has an address to which lockdown opens etcd."""
    query = {"labelSelector": "component=etcd,tier=control-plane"}
    known = {ip for each in node.nodes for ip in live.addresses_of(each)}
    known.update(objects.addresses(each.advertise_address for each in node.api_servers))
    for pod in node.objects_at("/api/v1/namespaces/kube-system/pods", query):
        command = (w for each in objects.items(pod, "spec", "containers") for w in each["command"])
        urls = (
            w.partition("=")[2] for w in command if w.startswith("--initial-advertise-peer-urls=")
        )
        for peer in objects.addresses(urlsplit(url).hostname for url in urls):
            if peer not in known and not any(peer in network for network in ranges):
                yield refusal(
                    f"the etcd member at {peer} is on no Node's address, so lockdown would cut it "
                    "off: set `control-plane-range` in lockdown's settings"
                )

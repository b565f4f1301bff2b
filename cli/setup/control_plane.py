"""The plan for a control plane: its daemons first, then the API server that comes to need them."""

import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cli import options
from cli.setup import (
    addresses,
    api_server,
    certificates,
    client_ip,
    gate,
    identity,
    replaced,
    services,
    settings,
    units,
)
from cli.setup.addresses import Reachability
from cli.setup.api_server import (
    BIND,
    EGRESS_FILE,
    LOOPBACK,
    LOOPBACKS,
    MANIFEST,
    PROBE_PATCH,
    ClusterConfiguration,
    Description,
    Pod,
)
from cli.setup.certificates import PkiFiles
from cli.setup.cluster import Cluster, attach
from cli.setup.findings import UnsafeChangeError
from cli.setup.replaced import Replaced
from cli.setup.services import Installation
from cli.setup.settings import Config
from cli.setup.steps import API_SERVER, Machine, Step, StepError, Steps, diff, poll_until_clear
from kubegate.cluster.api import ApiError
from kubegate.runtime.errors import SettingError
from kubegate.runtime.unit_names import service_name
from kubegate.wire.address import HostPort

USUAL_PARTS = ("gate", "tunnel", "agent")
PARTS = (*USUAL_PARTS, "proxy", "lockdown")
SERVING_PARTS = frozenset({"gate", "tunnel"})
_GATE_UNIT = service_name("gate")
_FIRST_FREE_PORT = 1024  # A lower one needs a capability.


@dataclass(frozen=True)
class Request:
    """The options of `setup control-plane`.

    What is None or empty stays as the config file has it, or else starts safe.
    """

    parts: Collection[str]
    executable: str
    node_ip: str | None = None
    pod_cidrs: tuple[str, ...] = ()
    load_balancers: tuple[str, ...] = ()
    proxy_protocol: str | None = None
    mode: str | None = None
    admin_kubeconfig: Path = Path(options.ADMIN_KUBECONFIG)
    timeout: float = 300
    more_node_ips: tuple[str, ...] = ()
    floating_ips: tuple[str, ...] = ()
    force: bool = False
    reachability: Reachability | None = None
    """What the live host says of its addresses."""
    preserve_client_ip: bool | None = None
    loopback: str | None = None

    @property
    def serving(self) -> frozenset[str]:
        return SERVING_PARTS.intersection(self.parts)


def default_parts(machine: Machine) -> Sequence[str]:
    """The parts of a run without --part: those installed, or at first the usual ones.

    A node that has the gate alone must not get the tunnel from a run that was to repair it.

    An agent alone is the first step of a rollout, and settles nothing.
    """
    present = [
        part
        for part in PARTS
        if services.is_installed(machine, part) or services.is_pending(machine, part)
    ]
    return present if SERVING_PARTS.intersection(present) else USUAL_PARTS


def loopback_for(request: Request, config: Config, *descriptions: Description | None) -> str:
    """The API server's address behind the gate. Whatever has been given one decides."""
    taken = [each.loopback for each in descriptions if each and each.loopback]
    if other := next((each for each in taken if request.loopback not in (None, each)), None):
        raise SettingError(
            f"the API servers are set up to listen on {other}; "
            f"take every gate away with --undo before you pass --loopback {request.loopback}"
        )
    # Before kubeadm has run, only the config file can tell.
    in_file = f"{config.effective('gate').get('api-server')}".startswith("[::1]")
    return next(iter(taken), request.loopback or ("::1" if in_file else LOOPBACK))


def installation(
    request: Request, config: Config, pod: Pod | None = None, foreign_socket: str | None = None
) -> Installation:
    """The units, config and other files that this request gives a node.

    `pod` is the API server as it will be, on a node that has one.
    """
    files, loopback = {}, loopback_for(request, config, pod)
    texts: dict[str, str] = {}
    if "gate" in request.parts:  # First, since no balancer's address is one for the gate to serve.
        config.update("gate", {"load-balancer": _balancers(request, config.effective("gate"))})
    for part in sorted(request.serving):
        config.update(part, _from_node(part, request, config.effective(part), pod, loopback))
    if "gate" in request.parts:
        current = config.effective("gate")
        wanted = gate.changes(
            current, current["load-balancer"], request.proxy_protocol, request.mode
        )
        config.update("gate", wanted)
        files[PROBE_PATCH] = api_server.probe_patch(loopback)
        if request.preserve_client_ip:
            texts |= client_ip.unit_texts(request.executable, config)
    if "lockdown" in request.parts:
        config.update("lockdown", _lockdown(request, config, pod))
    if "tunnel" in request.parts and foreign_socket:
        config.update("tunnel", {"socket": foreign_socket})
    elif "tunnel" in request.parts:
        files[EGRESS_FILE] = api_server.egress_selector()
    texts |= {service_name(part): _unit(part, request, config) for part in request.parts}
    if request.serving:
        texts |= units.renewal(request.executable)
    return Installation(texts, config, files)


def _unit(part: str, request: Request, config: Config) -> str:
    values = config.effective(part)
    socket = values.get("socket", api_server.SOCKET)
    folders = [posixpath.dirname(socket)] if part == "tunnel" else []
    ports = [int(values.get(key, _FIRST_FREE_PORT)) for key in ("port", "probe-port")]
    served = [
        ip for key in ("node-ip", "bind", "floating-ip") for ip in gate.addresses(values.get(key))
    ]
    return units.daemon(
        part,
        request.executable,
        *folders,
        *config.paths(part, "state-dir"),
        low_port=part in SERVING_PARTS and min(ports) < _FIRST_FREE_PORT,
        addresses=len(served),
        preserves_client_ip=request.preserve_client_ip if part == "gate" else None,
    )


def _from_node(
    part: str, request: Request, current: Mapping[str, Any], pod: Pod | None, loopback: str
) -> dict[str, object]:
    """The keys that tell the gate or the tunnel where this node and its API server are."""
    values: dict[str, object] = {"pod-cidr": list(request.pod_cidrs)} if request.pod_cidrs else {}
    if pod and "node-ip" not in current:
        values["node-ip"] = pod.advertise_address
    node_ips = gate.addresses([*filter(None, [request.node_ip]), *request.more_node_ips])
    floating = gate.addresses(list(request.floating_ips))
    values |= addresses.settings(part, current, node_ips, floating, request.reachability, loopback)
    if pod and str(pod.address) != current.get("api-server", str(api_server.DEFAULT_ADDRESS)):
        values["api-server"] = str(pod.address)
        if part == "gate":
            values["port"] = pod.address.port
    elif not pod and loopback != LOOPBACK and "api-server" not in current:
        values["api-server"] = str(HostPort(loopback, api_server.DEFAULT_PORT))
    pki = PkiFiles.of(pod)
    if pki != PkiFiles() and "cert" not in current:
        values |= {"cert": pki.serving_cert, "key": pki.serving_key}
    return values


def _lockdown(request: Request, config: Config, pod: Pod | None) -> dict[str, object]:
    """Lockdown's keys: the gate's and the tunnel's ports and ranges, unless it has its own."""
    own, at_gate = config.effective("lockdown"), config.effective("gate")
    known = at_gate | own
    values = {
        "load-balancer": _balancers(request, known),
        "pod-cidr": list(request.pod_cidrs) or known.get("pod-cidr"),
    }
    # The gate's other addresses are the host's own, and stay closed to outsiders.
    endpoint = request.reachability.endpoint if request.reachability else ()
    floating = [
        *gate.addresses(own.get("floating-ip")),
        *gate.addresses(list(request.floating_ips)),
        *(ip for ip in gate.addresses(at_gate.get("floating-ip")) if ip in endpoint),
    ]
    values["floating-ip"] = [
        str(ip) for ip in dict.fromkeys(floating) if not ip.is_loopback
    ] or None
    port = pod.address.port if pod else at_gate.get("port")
    inherited = {
        "gate-port": None if port == api_server.DEFAULT_PORT else port,
        "tunnel-port": config.effective("tunnel").get("port"),
        **{key: at_gate.get(key) for key in ("probe-port", "inside", "node-cidr")},
    }
    return values | {key: value for key, value in inherited.items() if value and key not in own}


def _balancers(request: Request, current: Mapping[str, Any]) -> object:
    if balancers := list(request.load_balancers) or current.get("load-balancer"):
        return balancers
    raise SettingError("pass --load-balancer: the address that it connects from, or `none`")


class ControlPlanePlanner:
    """Plans the steps for this node. Before `kubeadm init` or `join` it has no `pod`."""

    def __init__(self, machine: Machine, request: Request) -> None:
        if request.preserve_client_ip is None:
            request = replace(request, preserve_client_ip=client_ip.recorded(machine))
        self._machine, self._request = machine, request
        self.pod = api_server.read_pod(machine)
        if self.pod is None and machine.exists(options.KUBELET_KUBECONFIG):
            raise SettingError(f"this node has no {MANIFEST}: run `kubegate setup worker` here")
        if services.is_installed(machine, "worker"):
            raise SettingError(
                "this node is still set up as a worker: run `kubegate setup worker --undo --apply`"
            )

    def target(self) -> tuple[Pod | None, Installation]:
        """The API server and the node's files, as they will be once it is set up."""
        config = Config(self._machine.read(settings.FILE))
        if self.pod is None:
            return None, installation(self._request, config)
        wanted = Pod(self.pod.document)
        wanted.attach(self._request.serving, loopback_for(self._request, config, self.pod))
        return wanted, installation(self._request, config, wanted, self._foreign_socket(wanted))

    def install(self) -> Steps:
        machine, request, parts = self._machine, self._request, self._request.serving
        if "lockdown" in request.parts and not (parts or machine.exists(identity.KUBECONFIG)):
            raise SettingError("lockdown uses the identity of the gate or the tunnel: set one up")
        wanted, files = self.target()
        if self.pod is None or wanted is None or not parts:
            yield from self._install_units(files)
            return
        needs_header = gate.needs_proxy_header(files.config.effective("gate"))
        if "gate" in parts - self.pod.uses() and needs_header and not request.force:
            raise UnsafeChangeError(
                "a balancer that reaches this bare API server sends no PROXY header yet: start "
                "with `--mode audit --proxy-protocol optional`, and switch the balancer after that"
            )
        left_behind = "tunnel" not in parts and services.is_installed(machine, "tunnel")
        if left_behind and wanted.loopback not in (self.pod.loopback, LOOPBACK):
            raise SettingError(
                f"the tunnel must follow the API server to {wanted.loopback}: add --part tunnel"
            )
        cluster = self._cluster()
        yield from cluster.grant()
        if "gate" in parts:
            yield from self._remember(self.pod, cluster)
        yield from self._certify(wanted)
        yield from self._install_units(files)
        yield from self._restart_api_server(self.pod, wanted, cluster, may_retreat=True)
        ours = parts - {"tunnel"} if self._foreign_socket(wanted) else parts
        yield from cluster.configure(partial(attach, ours, loopback=wanted.loopback or LOOPBACK))

    def undo(self) -> Steps:
        machine, parts = self._machine, self._request.serving
        original = Replaced.load(machine)
        others = {*SERVING_PARTS, "lockdown"}.difference(self._request.parts)
        staying = {part for part in others if services.is_installed(machine, part)}
        if "gate" in parts:
            if not self._request.force:
                self._require_plain_balancer()
            # The API server cannot have its port back while the gate holds it.
            yield from services.stop(machine, _GATE_UNIT)
        moved_to = None
        if self.pod and parts:
            wanted, cluster = Pod(self.pod.document), self._cluster()
            wanted.detach(parts, original.bind_address)
            moved_to = None if wanted.address == self.pod.address else wanted.address
            yield from self._restart_api_server(self.pod, wanted, cluster, may_retreat=False)
            yield from _now_or_later(partial(self._leave, cluster, wanted, original, staying))
        for part in self._request.parts:
            if part == "gate":
                yield from services.remove(machine, _GATE_UNIT)
                yield from client_ip.uninstall(machine, self._request.executable)
            else:
                yield from services.uninstall(machine, part, self._request.executable)
        if not staying:
            yield from self._remove_identity()
        own_files = {"gate": (PROBE_PATCH, replaced.FILE), "tunnel": (EGRESS_FILE,)}
        for name in (name for part in sorted(parts) for name in own_files[part]):
            yield from machine.remove(name)
        if moved_to and "tunnel" in staying:
            yield from self._point_tunnel_at(moved_to)
        else:
            yield from services.forget_settings(machine, self._request.parts)

    def _point_tunnel_at(self, address: HostPort) -> Steps:
        """Restart it with the API server's new address, and forget the parts that have gone."""
        config = services.without_settings(self._machine, self._request.parts)
        config.update("tunnel", {"api-server": str(address)})
        unit = {service_name("tunnel"): _unit("tunnel", self._request, config)}
        yield from services.install(self._machine, Installation(unit, config, {}))

    def _install_units(self, wanted: Installation) -> Steps:
        yield from services.install(self._machine, wanted)
        if "gate" in self._request.parts and not self._request.preserve_client_ip:
            yield from client_ip.uninstall(self._machine, self._request.executable)

    def _cluster(self) -> Cluster:
        return Cluster.on(self._machine, self._request.admin_kubeconfig)

    def _foreign_socket(self, pod: Pod) -> str | None:
        """The socket of an egress selector that is not ours, for the tunnel to take over."""
        foreign = "tunnel" in self._request.parts and api_server.read_selector(self._machine, pod)
        if not foreign:
            return None
        file, selector = foreign
        socket = api_server.socket_of(selector)
        if socket is None:
            raise SettingError(
                f"the API server's egress selector, {file}, "
                f"must send `cluster` traffic to a Unix socket such as {api_server.SOCKET}"
            )
        return pod.host_path(socket)

    def _remember(self, pod: Pod, cluster: Cluster) -> Steps:
        if "gate" in pod.uses() or self._machine.exists(replaced.FILE):
            return
        shared = cluster.configuration().flag(BIND)
        named = certificates.names_loopback(self._machine)
        original = Replaced(pod.flag(BIND), None if shared in LOOPBACKS else shared, named)
        yield from self._machine.write(replaced.FILE, original.text())

    def _certify(self, wanted: Pod) -> Steps:
        if signer := certificates.load_signer(self._machine):
            yield from certificates.renew_identity(self._machine, signer, wanted)
            if "gate" in self._request.parts:
                yield from certificates.name_loopback(self._machine, signer)
            else:
                yield from certificates.restore_key_identifier(self._machine, signer)
        elif not self._machine.exists(identity.KUBECONFIG):
            raise SettingError(
                f"there is no {certificates.CA_KEY} to sign with: have your CA issue a client "
                f"certificate with O={identity.GROUP}, and write {identity.KUBECONFIG} for it"
            )

    def _remove_identity(self) -> Steps:
        yield from services.stop(self._machine, f"{units.RENEWAL}.timer")
        for kind in ("timer", "service"):
            yield from services.remove(self._machine, f"{units.RENEWAL}.{kind}")
        yield from certificates.remove_identity(self._machine)

    def _restart_api_server(
        self, old: Pod, new: Pod, cluster: Cluster, *, may_retreat: bool
    ) -> Steps:
        machine, seconds = self._machine, self._request.timeout

        def run() -> None:
            previous = machine.read(MANIFEST) or b""
            machine.store(MANIFEST, api_server.dump(new.document).encode())
            obstacle = poll_until_clear(lambda: cluster.obstacle(new), seconds)
            if obstacle is None:
                return
            failure = f"the API server was not back after {seconds:g} s ({obstacle})"
            if not may_retreat:
                raise StepError(f"{failure}; see `journalctl -u kubelet`")
            machine.store(MANIFEST, previous)
            if "gate" in new.uses() - old.uses():
                machine.run("systemctl", "disable", "--now", _GATE_UNIT)
            raise StepError(f"{failure}, so it has its previous manifest")

        if new.document != old.document:
            change = diff(api_server.dump(old.document), api_server.dump(new.document))
            summary = f"write {MANIFEST} and wait for the API server to restart"
            yield Step(summary, run, change, affects=API_SERVER)

    def _require_plain_balancer(self) -> None:
        config = Config(self._machine.read(settings.FILE))
        if self.pod and gate.needs_proxy_header(config.effective("gate")):
            raise UnsafeChangeError(
                "the balancer sends PROXY headers, which a bare API server cannot read: apply "
                "`--mode audit --proxy-protocol optional` and switch the balancer back first"
            )

    def _leave(self, cluster: Cluster, own: Pod, original: Replaced, staying: set[str]) -> Steps:
        """Plan the removal from kubeadm-config and the RBAC of parts that no control plane uses.

        The last control plane to give up a part takes it out of what they all share.
        """
        in_use = cluster.parts_used_by_others(own) | staying
        unused = self._request.serving - in_use

        def detach(configuration: ClusterConfiguration) -> None:
            if "gate" in unused & configuration.uses() and not original.named_loopback:
                configuration.name_loopback(False)
            configuration.detach(unused, original.cluster_bind_address)

        yield from cluster.configure(detach)
        if not in_use:
            yield from cluster.revoke()


def _now_or_later(plan: Callable[[], Steps]) -> Steps:
    """Make the plan now, or if the API server is down, in a step that runs once it is back.

    Undoing must work while the API server is down, since that may be the reason for it.
    """

    def later() -> None:
        for step in plan():
            step.run()

    try:
        steps = list(plan())
    except ApiError:
        steps = [Step("remove from the cluster what no other control plane uses", later)]
    yield from steps

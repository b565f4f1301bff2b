"""A control plane's and a worker's change: its plan, with the checks and probes that guard it."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import click

from admin import formatting
from cli import config, options
from cli.setup import (
    api_server,
    balancer,
    client_ip,
    control_plane,
    findings,
    gate,
    live,
    preflight,
    proof,
    services,
    settings,
    worker,
)
from cli.setup.api_server import MANIFEST
from cli.setup.certificates import PkiFiles
from cli.setup.control_plane import ControlPlanePlanner
from cli.setup.findings import Finding
from cli.setup.gate import AccessSettings
from cli.setup.lease import TITLE, Lease
from cli.setup.live import LiveControlPlane
from cli.setup.proof import Probes
from cli.setup.settings import Config
from cli.setup.snapshot import NodeSnapshot
from cli.setup.steps import API_SERVER, Machine, Step, StepError, Steps, poll_until_clear
from cli.setup.transaction import SetupChange
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials
from kubegate.runtime.unit_names import IN_WORKER
from kubegate.wire.address import HostPort


class NodeChange(SetupChange):
    """A change to daemons that no API server on this host depends on."""

    def __init__(
        self, machine: Machine, executable: str, daemons: Sequence[str], undo: bool
    ) -> None:
        super().__init__(machine, executable)
        self.daemons, self.undo = daemons, undo
        self.config = Config(machine.read(settings.FILE))

    def check(self, steps: Sequence[Step]) -> Iterator[Finding]:
        affected = {step.affects for step in steps}
        if "worker" in affected:
            affected |= set(IN_WORKER).intersection(self.daemons)
        if not self.undo:
            wanted = self.wanted_config()
            starting = {name: wanted.effective(name) for name in self.daemons if name in affected}
            pod = api_server.read_pod(self.machine)
            yield from preflight.ports_are_free(self.machine, starting, pod)
            return
        # A control plane's own tunnel may go in the same run, and the others' in theirs.
        if "agent" in affected and "tunnel" not in affected:
            yield from preflight.agent_can_go(config.settings_of("agent")["kubeconfig"])
        if "proxy" in affected:
            yield from preflight.proxy_can_go(config.settings_of("proxy")["listen"])

    def wanted_config(self) -> Config:
        return self.config

    def probes(self) -> Probes:
        leaving = set(self.daemons) if self.undo else set()
        # An agent is ready only while there is a tunnel, and this run may remove the last.
        leaving |= {"agent"} if "tunnel" in leaving else set()
        staying = [name for name in ("gate", "tunnel", "agent", "proxy") if name not in leaving]
        table = proof.lockdown_probes(self.machine) if self._loads_table() else {}
        return proof.node_probes(self.machine) | proof.daemon_probes(staying) | table

    def promised(self) -> Sequence[str]:
        return [proof.LOCKDOWN_TABLE] if self._loads_table() else []

    def _loads_table(self) -> bool:
        joined = self.machine.exists(options.KUBELET_KUBECONFIG)
        return joined and "lockdown" in self.daemons and not self.undo


class WorkerChange(NodeChange):
    def __init__(self, machine: Machine, request: worker.Request, undo: bool) -> None:
        super().__init__(machine, request.executable, request.daemons, undo)
        self._request = request

    def plan(self) -> Steps:
        return (worker.undo if self.undo else worker.install)(self.machine, self._request)


class ControlPlaneDaemonsChange(NodeChange):
    """A change before kubeadm has run, or to a control plane's agent and proxy alone."""

    def __init__(self, machine: Machine, request: control_plane.Request, undo: bool) -> None:
        super().__init__(machine, request.executable, list(request.parts), undo)
        self.request = request
        self._client_ip = client_ip.Decision(None)

    def decide_on_client_ip(self, *, may_try: bool) -> None:
        """Settle whether the gate is to preserve clients' addresses. Call it before `plan`."""
        asked = client_ip.asked_for(self.request.preserve_client_ip, self.config.effective("gate"))
        earlier = client_ip.recorded(self.machine)
        self._client_ip = client_ip.decide(asked, earlier, self.loopback(), may_try=may_try)
        self.request = replace(self.request, preserve_client_ip=self._client_ip.preserve)

    def loopback(self) -> str:
        return control_plane.loopback_for(self.request, self.config)

    def plan(self) -> Steps:
        node = ControlPlanePlanner(self.machine, self.request)
        return node.undo() if self.undo else node.install()

    def wanted_config(self) -> Config:
        return ControlPlanePlanner(self.machine, self.request).target()[1].config

    def check(self, steps: Sequence[Step]) -> Iterator[Finding]:
        yield from super().check(steps)
        yield from self._client_ip.findings
        if not self.undo and any(step.affects == "gate" for step in steps):
            yield from self.check_gate(self.wanted_config())

    def check_gate(self, wanted: Config) -> Iterator[Finding]:
        values = wanted.effective("gate")
        own = gate.addresses(values.get("node-ip")) or [options.default_node_ip()]
        nodes = dict.fromkeys(own, "this node")
        return balancer.judge(AccessSettings.of(values), None, balancer.Observation(), nodes)


class ControlPlaneChange(ControlPlaneDaemonsChange):
    """A change that the API server on this host, and so the whole cluster, can feel."""

    def __init__(
        self, machine: Machine, request: control_plane.Request, undo: bool, pod: api_server.Pod
    ) -> None:
        super().__init__(machine, request, undo)
        self._pod = pod

    @cached_property
    def node(self) -> LiveControlPlane:
        kubeconfig = self.request.admin_kubeconfig
        return LiveControlPlane(self.machine, self._pod, kubeconfig, best_effort=self._best_effort)

    @property
    def _best_effort(self) -> bool:
        """Whether to go on without the API server's answers. Only an installation needs them."""
        return self.undo or self.request.force or not self.request.serving

    def loopback(self) -> str:
        shared = None
        with suppress(ApiError):  # Whatever cannot do without kubeadm-config says so later.
            shared = self.node.cluster.configuration()
        return control_plane.loopback_for(self.request, self.config, self._pod, shared)

    def plan(self) -> Steps:
        self.request = replace(self.request, reachability=self.node.reachability)
        if "gate" in self.request.parts and not self.undo:
            self.request = replace(self.request, loopback=self.loopback())
        steps = list(super().plan())
        new_tunnel = "tunnel" in self.request.parts and "tunnel" not in self._pod.uses()
        if new_tunnel and not self.undo and any(step.affects == API_SERVER for step in steps):
            # Before the gate too: once enabled, it would take the API server's port at a boot.
            at = next(n for n, step in enumerate(steps) if step.affects in ("gate", API_SERVER))
            steps.insert(at, Step("wait for an agent from every Ready node", self._await_agents))
        yield from steps

    def _await_agents(self) -> None:
        found = preflight.nodes_without_agent(self.node, self.request.timeout)
        findings.report(found, force=self.request.force)

    def check(self, steps: Sequence[Step]) -> Iterator[Finding]:
        affected = {step.affects for step in steps}
        yield from super().check(steps)
        if API_SERVER in affected:
            yield from preflight.others_can_serve(self.node)
        if self.undo:
            if "gate" in affected and "gate" in self._pod.uses():
                yield from balancer.before_removal(balancer.observe(self.node))
            return
        if API_SERVER in affected:
            yield from preflight.manifest_can_change(self.node)
        if self.request.serving - self._pod.uses():
            yield from preflight.files_can_be_shared(self.node)
        if "tunnel" in affected and not services.is_installed(self.machine, "tunnel"):
            yield from preflight.tunnel_can_serve(self.node)
        if "lockdown" in affected:
            yield from preflight.lockdown_fits(
                self.node, self.wanted_config().effective("lockdown")
            )

    def check_gate(self, wanted: Config) -> Iterator[Finding]:
        access, running = AccessSettings.of(wanted.effective("gate")), None
        if "gate" in self._pod.uses():
            running = AccessSettings.of(self.config.effective("gate"))
            # The file may be ahead of the gate, after an edit by hand or an interrupted run.
            if report := live.daemon_report("gate"):
                running = replace(running, enforces=report["figures"]["mode"] == "enforce")
                if "peers" not in report["tables"]:
                    yield findings.warning(
                        f"the running gate, version {report['version']}, does not show what the "
                        "balancer sends, so only the proof guards this change"
                    )
        nodes = {ip: live.name_of(n) for n in self.node.nodes for ip in live.addresses_of(n)}
        nodes.setdefault(self.node.reachability.advertised, "this node")
        yield from balancer.judge(access, running, balancer.observe(self.node), nodes)
        if access.enforces and not (running and running.enforces):
            yield from preflight.enforcing_is_safe(self.node, access)

    def probes(self) -> Probes:
        values = (self.config if self.undo else self.wanted_config()).effective("gate")
        balancers = gate.networks(values.get("load-balancer"))
        return {**super().probes(), **proof.control_plane_probes(self.node, balancers)}

    def promised(self) -> Sequence[str]:
        new = () if self.undo else self.request.serving - self._pod.uses()
        return [*super().promised(), *map(proof.readiness_of, sorted(new))]

    @contextmanager
    def turn(self) -> Iterator[None]:
        lease = Lease(
            f"{socket.gethostname()} ({self._pod.advertise_address})", self._ways_to_api()
        )
        with ExitStack() as turn:
            try:
                turn.enter_context(lease.held(_announce_wait))
            except ApiError as error:
                text = f"there is no telling whether another control plane is changing: {error}"
                findings.report([Finding(text, refuses=not self._best_effort)], force=False)
            self.__dict__.pop("node", None)  # The cluster may have changed while this node waited.
            yield

    def _ways_to_api(self) -> partial[list[Api]]:
        kubeconfig = self.request.admin_kubeconfig
        others = LiveControlPlane(self.machine, self._pod, kubeconfig).others
        loopback = self.request.loopback or api_server.LOOPBACK
        own = [self._pod.address, HostPort(loopback, self._pod.address.port)]
        addresses = [*dict.fromkeys([*own, self._pod.public_address]), *others, None]
        return partial(_apis, kubeconfig, addresses)

    def snapshot(self) -> NodeSnapshot:
        before = NodeSnapshot.take(self.machine, [PkiFiles.of(self._pod).serving_cert])
        try:
            before.used_by_others = sorted(self.node.cluster.parts_used_by_others(self._pod))
            before.cluster = self.node.cluster.snapshot()
        except ApiError:
            before.cluster = None
        return before

    def is_worth_restoring(self, before: NodeSnapshot) -> bool:
        """Whether to put a failed run back.

        Undoing may be the way out of an outage, and must not lead back into it.
        """
        return not self.undo or before.cluster is not None

    def restore(self, before: NodeSnapshot) -> Steps:
        yield from super().restore(before)
        yield Step("wait for the API server", partial(self._await_api_server, before))
        if before.cluster is not None:
            restore = partial(self._restore_shared, before.cluster, before.used_by_others)
            yield Step("restore kubeadm-config and the RBAC", restore)

    def _restore_shared(self, saved: api_server.Object, used_then: Sequence[str]) -> None:
        # After a run was killed, other control planes may have come to depend on its work.
        if self.node.cluster.parts_used_by_others(self._pod).issubset(used_then):
            self.node.cluster.restore(saved)

    def _await_api_server(self, before: NodeSnapshot) -> None:
        pod = api_server.Pod.parse(before.content(MANIFEST) or b"")
        if obstacle := poll_until_clear(
            lambda: self.node.cluster.obstacle(pod), self.request.timeout
        ):
            raise StepError(f"the API server is not back ({obstacle})")


def for_control_plane(
    machine: Machine, request: control_plane.Request, undo: bool, *, apply: bool = False
) -> SetupChange:
    pod = ControlPlanePlanner(machine, request).pod
    interrupted = NodeSnapshot.of_interrupted_run(machine)
    # This run is to prove the interrupted one too, so it needs that one's probes.
    wants_to_ask = "lockdown" in request.parts or (interrupted and interrupted.cluster)
    can_ask = wants_to_ask and request.admin_kubeconfig.exists()
    change = (
        ControlPlaneChange(machine, request, undo, pod)
        if pod and machine.is_this_host and (request.serving or can_ask)
        else ControlPlaneDaemonsChange(machine, request, undo)
    )
    if machine.is_this_host and "gate" in request.parts and not undo:
        change.decide_on_client_ip(may_try=apply)
    return change


def _announce_wait(holder: str) -> None:
    click.echo(f"wait for {formatting.escaped(holder)} to give up {TITLE}")


def _apis(kubeconfig: Path, addresses: Sequence[HostPort | None]) -> list[Api]:
    credentials = Credentials.for_command(kubeconfig)
    return [Api(credentials, address, timeout=live.ANSWER_SECONDS) for address in addresses]

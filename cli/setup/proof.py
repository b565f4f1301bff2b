"""The paths that a change must not break. Each is tried before the change, and again after it."""

import socket
import ssl
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from itertools import islice
from pathlib import Path

import gevent

from cli import status
from cli.egress import dial_through
from cli.setup import api_server, live
from cli.setup.certificates import PkiFiles
from cli.setup.live import ANSWER_SECONDS, LiveControlPlane
from cli.setup.steps import Machine, StepError
from gateway.lockdown.ruleset import TABLE
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.connect import CONTROL_PLANE_NAME, connect_control_plane
from kubegate.cluster.identity import Credentials
from kubegate.cluster.topology_sync import NODES_PATH
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort, IPNetwork
from kubegate.wire.sockets import dial

# A reload or a firewall table takes effect a moment after its command returns, so paths must pass
# in two rounds this far apart.
SETTLE_SECONDS = 1.5
# Agents return to a restarted tunnel well within this.
PROOF_SECONDS = 30.0
# A balancer spreads connections, so one broken gate fails only some of them.
CONNECTIONS_PER_CONTROL_PLANE = 4
# Some balancers drop a connection that they would send back to the host that it came from. Such a
# path must not pass the baseline by luck.
BASELINE_ROUNDS = 3
# How many kubelets, webhook Services and aggregated APIs are tried. A wrong range breaks them all.
SAMPLE_SIZE = 5
LOCKDOWN_TABLE = "lockdown's table"


@dataclass(frozen=True)
class Probe:
    """One path's test."""

    run: Callable[[], object]
    """Raises OSError or ApiError."""
    via_balancer: bool = False
    """Whether it works only once the balancer has noticed that a restart is over."""
    applies: Callable[[], object] | None = None
    """Raises OSError if this cluster has no such path, even though `run` may pass."""


Probes = Mapping[str, Probe]


def failures(probes: Probes) -> dict[str, str]:
    """Try all paths at once, and return why each broken one is broken."""

    def attempt(probe: Probe) -> str | None:
        try:
            probe.run()
        except (OSError, ApiError, SettingError, StepError) as error:
            return describe(error)
        return None

    jobs = {name: gevent.spawn(attempt, probe) for name, probe in probes.items()}
    return {name: cause for name, job in jobs.items() if (cause := job.get())}


def working(probes: Probes) -> list[str]:
    """The paths that work every time. One that fails now and then could prove nothing."""
    left = {name: Probe(probe.applies or probe.run) for name, probe in probes.items()}
    for round_ in range(BASELINE_ROUNDS):
        again = {name: left[name] for name in left if not round_ or probes[name].via_balancer}
        for name in failures(again):
            del left[name]
    return sorted(left)


def prove(probes: Probes, seconds: float, balancer_seconds: float) -> dict[str, str]:
    """Wait until all paths work twice in a row, or return the broken ones once one is overdue."""
    limits = {name: balancer_seconds if probes[name].via_balancer else seconds for name in probes}
    started = time.monotonic()
    failing_since, passed_before = dict.fromkeys(probes, started), False
    while True:
        broken, now = failures(probes), time.monotonic()
        if not broken and (passed_before or not probes):
            return {}
        failing_since = {name: failing_since.get(name, now) for name in broken}
        overdue = any(now - since > limits[name] for name, since in failing_since.items())
        if broken and (overdue or now - started > seconds + balancer_seconds):
            return broken
        passed_before = not broken
        gevent.sleep(SETTLE_SECONDS)


def daemon_probes(daemons: Collection[str]) -> dict[str, Probe]:
    return {readiness_of(name): Probe(partial(_daemon_is_ready, name)) for name in daemons}


def readiness_of(daemon: str) -> str:
    """The name of the probe of a daemon's own checks."""
    return f"the {daemon}'s readiness"


def lockdown_probes(machine: Machine) -> dict[str, Probe]:
    """The other paths say something about lockdown only once its table is loaded."""

    def is_loaded() -> None:
        if f"table {TABLE}" not in machine.run("nft", "list", "tables", check=False).splitlines():
            raise OSError("it is not loaded; see `journalctl -u kubegate-lockdown`")

    return {LOCKDOWN_TABLE: Probe(is_loaded)}


def node_probes(machine: Machine) -> dict[str, Probe]:
    """The paths from this node's own kubeconfigs."""
    return {
        f"the server in {path}": Probe(partial(_kubeconfig_works, path), via_balancer=True)
        for path in live.kubeconfigs(machine)
    }


def control_plane_probes(
    node: LiveControlPlane, balancers: Sequence[IPNetwork]
) -> dict[str, Probe]:
    """The paths to this control plane's API server, and from it into the cluster."""
    return dict([*_inbound(node, balancers), *_outbound(node)])


def _inbound(node: LiveControlPlane, balancers: Sequence[IPNetwork]) -> Iterator[tuple[str, Probe]]:
    count = CONNECTIONS_PER_CONTROL_PLANE * (1 + len(node.others))
    for endpoint in node.endpoints:
        for version in (4, 6):
            name = f"the endpoint {endpoint} over IPv{version}"
            yield name, Probe(partial(_endpoint_works, node, endpoint, version, count), True)
        # The next control plane must not restart before the balancer has taken this one back.
        # A floating address leads to one control plane only, and need not return.
        leads = partial(_endpoint_leads, node, endpoint, 2 * count)
        spread = Probe(partial(leads, {True}), True, applies=partial(leads, {True, False}))
        yield f"the share of {endpoint} that reaches this control plane", spread
    found = node.reachability
    for ip in dict.fromkeys([found.advertised, *filter(None, [found.bind("gate")])]):
        yield _direct(node, HostPort(str(ip), node.pod.address.port))
    for ip in filter(node.host.holds, found.further(balancers)):
        yield _direct(node, HostPort(str(ip), node.pod.address.port))
    yield "strict certificate verification", Probe(partial(_verifies_strictly, node))


def _direct(node: LiveControlPlane, address: HostPort) -> tuple[str, Probe]:
    api = Api(node.credentials, address, timeout=ANSWER_SECONDS)
    return f"the API server at {address}", Probe(partial(api.get, "/version"))


def _outbound(node: LiveControlPlane) -> Iterator[tuple[str, Probe]]:
    def through_api_server(path: str) -> Probe:
        return Probe(partial(_is_reached, node, path))

    ready = [live.name_of(each) for each in node.nodes if live.has_condition(each, "Ready")]
    ready.sort(key=lambda name: (name != node.node_name, name))
    for name in ready[:: len(ready) // SAMPLE_SIZE + 1]:
        yield (
            f"a dial to {name}'s kubelet",
            through_api_server(f"{NODES_PATH}/{name}/proxy/healthz"),
        )
    services = {
        (service["namespace"], service["name"], service.get("port", 443))
        for hook in node.webhooks
        if (service := hook.get("service"))
    }
    for namespace, name, port in sorted(services)[:SAMPLE_SIZE]:
        services_path = f"/api/v1/namespaces/{namespace}/services"
        # The API server dials a webhook's ClusterIP, or with this flag one of its endpoints.
        if node.pod.is_set("enable-aggregator-routing"):
            probe = through_api_server(f"{services_path}/https:{name}:{port}/proxy/")
        else:
            probe = Probe(partial(_dial_service, node, f"{services_path}/{name}", port))
        yield f"a dial to the webhook {namespace}/{name}", probe
    aggregated = (
        f"{each['spec']['group']}/{each['spec']['version']}"
        for each in node.objects_at("/apis/apiregistration.k8s.io/v1/apiservices")
        if objects.field(each, "spec", "service") and live.has_condition(each, "Available")
    )
    for name in islice(aggregated, SAMPLE_SIZE):
        yield f"the aggregated API {name}", through_api_server(f"/apis/{name}")


def _daemon_is_ready(daemon: str) -> None:
    report = live.daemon_report(daemon)
    if report is None:
        raise OSError("its admin port does not answer")
    # konnectivity may hold the socket still. The dial to a kubelet shows whether anything does.
    checks = [check for check in report["checks"] if check["name"] != "socket"]
    if problems := status.problems(report | {"checks": checks, "warnings": []}):
        raise OSError("; ".join(problems))
    # Such a gate still relays the cluster's own traffic, and so calls itself ready.
    if daemon == "gate" and all(each["name"] != "serving" for each in report["certificates"]):
        raise OSError("it has no serving certificate, so no ticket would get in")


def _kubeconfig_works(path: Path) -> None:
    api = Api(Credentials.for_command(path), timeout=ANSWER_SECONDS)
    for _ in range(CONNECTIONS_PER_CONTROL_PLANE):
        api.get("/version")


def _endpoint_works(node: LiveControlPlane, endpoint: HostPort, version: int, count: int) -> None:
    found = [ip for ip in live.resolve(endpoint.host) if ip.version == version]
    if not found:
        raise OSError(f"it has no IPv{version} address")
    for turn in range(count):
        address = HostPort(str(found[turn % len(found)]), endpoint.port)
        Api(node.credentials, address, timeout=ANSWER_SECONDS).get("/version")


def _endpoint_leads(
    node: LiveControlPlane, endpoint: HostPort, count: int, places: Set[bool]
) -> None:
    """Dial until the endpoint has led to each of `places`: True is here, and False elsewhere."""
    seen = set()
    for _ in range(count):
        with closing(connect_control_plane(endpoint, node.credentials)) as tls:
            seen.add(node.is_own(tls.peer_certificate))
        if seen >= places:
            return
    raise OSError(f"none of {count} connections came here; see the balancer's health check")


def _verifies_strictly(node: LiveControlPlane) -> None:
    """Connect as Python 3.13 does by default."""
    context = ssl.create_default_context(cafile=node.machine.path(PkiFiles.of(node.pod).ca_cert))
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with socket.create_connection(node.cluster.address, ANSWER_SECONDS) as sock:
        context.wrap_socket(sock, server_hostname=CONTROL_PLANE_NAME).close()


def _dial_service(node: LiveControlPlane, path: str, port: int) -> None:
    """Dial a Service as the API server now would: through its egress socket, or directly."""
    address = objects.text(node.cluster.api.get(path), "spec", "clusterIP")
    if not objects.addresses([address]):
        raise OSError("the Service has no ClusterIP")
    if egress_socket := api_server.egress_socket(node.machine):
        dial_through(node.machine.path(egress_socket), HostPort(address, port), 3 * ANSWER_SECONDS)
    else:
        dial(HostPort(address, port), ANSWER_SECONDS).close()


def _is_reached(node: LiveControlPlane, path: str) -> None:
    """Raise OSError unless the API server reaches what lies behind this proxy path.

    Any answer of the target will do. A dial that fails gives a 5xx.
    """
    answer = node.cluster.api.request("GET", path)
    if answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        is_status = answer.headers.get("content-type", "").startswith("application/json")
        said = objects.text(answer.json(), "message") if is_status else answer.reason
        raise OSError(f"the API server answered {answer.status}: {said}")

"""Each path, walked hop by hop with real connections until one fails."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import NoReturn

import gevent

from cli.doctor.host import LocalDaemon, LocalHost
from cli.doctor.results import Result, note, ok, problem, skipped
from cli.egress import dial_through, open_unix
from gateway.tickets.kubeconfig import uses_door
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.connect import connect_control_plane
from kubegate.cluster.http import HttpConnection
from kubegate.cluster.identity import Credentials, node_name
from kubegate.cluster.kubeconfig import url_address
from kubegate.cluster.members import ENDPOINTS_PATH
from kubegate.cluster.readyz import ReadyzState, failed_checks, read_readyz
from kubegate.cluster.topology_sync import NODES_PATH, project_node
from kubegate.runtime.errors import describe
from kubegate.wire.address import HostPort
from kubegate.wire.http_connect import printable
from kubegate.wire.sockets import dial

# The tunnel's own table covers every Node. These few prove that its links carry dials.
KUBELETS_TRIED = 5

_API_SERVER_CURE = "see the API server's log: `crictl logs $(crictl ps -aql --name kube-apiserver)`"


@dataclass(frozen=True)
class Hop:
    to: str
    attempt: Callable[[], object]  # raises OSError or ApiError
    cure: str


def walk(*hops: Hop) -> Result:
    passed = ["this host"]
    for hop in hops:
        try:
            hop.attempt()
        except (OSError, ApiError) as error:
            cause = describe(error.__cause__ or error if isinstance(error, ApiError) else error)
            return problem(f"{' > '.join(passed)} > BROKEN at {hop.to}: {cause}", hop.cure)
        passed.append(hop.to)
    return ok(" > ".join(passed))


def from_kubeconfig(host: LocalHost) -> Iterator[Result]:
    """Walk the path that kubectl or the kubelet takes, which is usually through the balancer."""
    kubeconfig = host.credentials.kubeconfig()
    if kubeconfig is None:
        proxy = host.parts.get("proxy")
        if proxy and proxy.settings["ca_file"] and not host.kubeconfig.exists():
            yield skipped("this node has not joined yet")
        else:
            yield problem(str(host.credentials.problem), "name a kubeconfig with --kubeconfig")
        return
    first = kubeconfig.address
    if kubeconfig.proxy_url:
        first = url_address(kubeconfig.proxy_url, "proxy-url")
    api = Api(host.credentials, timeout=host.timeout)
    yield walk(
        _port(host, "the server", first, f"correct `server` in {host.kubeconfig}, or start it"),
        Hop(
            "the ticket door" if uses_door(kubeconfig) else "a control plane",
            partial(_admitted, api),
            "if the message does not say, check that the balancer has a healthy control plane and "
            "sends PROXY headers exactly if the gates expect them, and the kubeconfig's CA",
        ),
        Hop("the API server", partial(_ready, api), _API_SERVER_CURE),
        Hop("its authentication", partial(_known, api), f"renew the user in {host.kubeconfig}"),
    )


def through_gate(host: LocalHost) -> Iterator[Result]:
    if (gate := host.parts.get("gate")) is None:
        return
    settings = gate.settings
    local = Api(host.credentials, settings["api_server"], timeout=host.timeout)
    behind = walk(
        _port(host, "the API server", settings["api_server"], _API_SERVER_CURE),
        Hop("its /readyz", partial(_ready, local), _API_SERVER_CURE),
    )
    yield behind
    for ip in settings["bind"] or settings["node_ip"]:
        address, probe = (HostPort(str(ip), settings[port]) for port in ("port", "probe_port"))
        api = Api(host.credentials, address, timeout=host.timeout)
        cure = behind.cure or "check --api-server of the gate, and its log"
        yield walk(
            _port(host, "the gate", address, _start("gate")),
            Hop("the API server", partial(_admitted, api), cure),
        )
        yield walk(
            _port(host, "the probe port", probe, _start("gate")),
            Hop("its /readyz", partial(_probe, probe, host.timeout), cure),
        )
    if settings["mode"] == "audit":
        yield note(
            "the gate is in audit mode and lets everyone in",
            "read the audit list on its page, then set `mode: enforce`",
        )


def through_tunnel(host: LocalHost) -> Iterator[Result]:
    if (tunnel := host.parts.get("tunnel")) is None:
        return
    path = tunnel.settings["socket"]
    to_socket = Hop(f"the socket {path}", lambda: open_unix(path).close(), _start("tunnel"))
    rows = [row for row in tunnel.table("nodes") if row["ok"]]
    names = [row["node"] for row in rows[:: len(rows) // KUBELETS_TRIED + 1]]
    if not names:
        yield walk(to_socket)
        return
    api = Api(tunnel.credentials, tunnel.settings["api_server"], timeout=host.timeout)
    walks = []
    for node in (project_node(api.get(f"{NODES_PATH}/{name}")) for name in names):
        target = HostPort(node.name, node.kubelet_port)
        attempt = partial(dial_through, path, target, 3 * host.timeout)
        cure = f"run `kubegate doctor` on {node.name}"
        walks.append(gevent.spawn(walk, to_socket, Hop(f"{node.name}'s kubelet", attempt, cure)))
    yield from (job.get() for job in walks)
    yield _as_kubectl_would(host, names[0])


def _as_kubectl_would(host: LocalHost, node: str) -> Result:
    api = Api(host.credentials, host.api_address, timeout=3 * host.timeout)
    answer = api.request("GET", f"{NODES_PATH}/{node}/proxy/healthz")
    if answer.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return skipped(f"{host.kubeconfig} may not ask the API server to reach a kubelet")
    route = f"this host > the API server > {node}'s kubelet"
    if answer.status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return ok(route)
    return problem(
        f"{route} is BROKEN: {answer.body[:500].decode(errors='replace')}",
        "if the tunnel reaches that kubelet, the API server does not reach the tunnel: see egress",
    )


def from_agent(host: LocalHost) -> Iterator[Result]:
    if (agent := host.parts.get("agent")) is None:
        return
    tunnels = [row for row in agent.table("tunnels") if row["state"] != "retired"]
    yield from _each(partial(_to_tunnel, host), tunnels)
    if name := node_name(agent.credentials.certificate()):
        kubelet = agent.settings["kubelet"] or _kubelet_of(host, agent, name)
        yield walk(_port(host, "the kubelet", kubelet, "`systemctl status kubelet`"))


def _to_tunnel(host: LocalHost, row: dict[str, object]) -> Result:
    if row["state"] == "retired":
        return skipped(f"the control plane at {row['tunnel']} is retired")
    if row["state"] not in ("dialling", "unreachable"):
        return ok(f"this host > the tunnel at {row['tunnel']}")
    address = HostPort.parse(str(row["tunnel"]))
    return walk(
        _port(host, "the tunnel", address, f"on that control plane, {_start('tunnel')}"),
        Hop("its link", partial(_fail, row["detail"]), "run `kubegate doctor` there"),
    )


def _kubelet_of(host: LocalHost, agent: LocalDaemon, name: str) -> HostPort:
    node = project_node(Api(agent.credentials, timeout=host.timeout).get(f"{NODES_PATH}/{name}"))
    return HostPort(str(node.addresses[0]) if node.addresses else name, node.kubelet_port)


def through_proxy(host: LocalHost) -> Iterator[Result]:
    if (proxy := host.parts.get("proxy")) is None:
        return
    listen = proxy.settings["listen"]
    api = Api(proxy.credentials, listen, timeout=host.timeout)
    yield walk(
        _port(host, "the proxy", listen, _start("proxy")),
        Hop("a control plane", partial(_admitted, api), "see its control planes, below"),
    )
    yield from _each(
        partial(_to_control_plane, host, proxy.credentials), proxy.table("control_planes")
    )
    kubeconfig = proxy.credentials.kubeconfig()
    if kubeconfig and host.api_address is None and not _same_port(kubeconfig.address, listen):
        yield problem(
            f"the kubelet uses {kubeconfig.server}, not the proxy, so it depends on the balancer",
            "`kubegate setup worker --apply` runs repoint; `kubegate repoint --once` says why not",
        )


def _to_control_plane(host: LocalHost, credentials: Credentials, row: dict[str, object]) -> Result:
    if row["state"] == "retired":
        return skipped(f"the control plane at {row['address']} is retired")
    address = HostPort.parse(str(row["address"]))
    there = "run `kubegate doctor` on that control plane"
    title = "the balancer" if row["name"] == "balancer" else "the control plane"
    return walk(
        _port(host, title, address, "start it, or if it is gone for good, delete its Node"),
        Hop("its TLS", partial(_handshake, address, credentials, host.timeout), there),
        Hop("its readiness", lambda: row["ok"] or _fail(f"{row['state']}: {row['detail']}"), there),
    )


def _each(
    examine: Callable[[dict[str, object]], Result], rows: list[dict[str, object]]
) -> list[Result]:
    return [job.get() for job in [gevent.spawn(examine, row) for row in rows]]


def _port(host: LocalHost, what: str, address: HostPort, if_refused: str) -> Hop:
    cure = f"if refused: {if_refused}; if timed out: open port {address.port} to this host"
    return Hop(f"{what} at {address}", lambda: dial(address, host.timeout).close(), cure)


def _start(part: str) -> str:
    return f"`systemctl restart kubegate-{part}`"


def _same_port(server: HostPort, listen: HostPort) -> bool:
    return server == listen or server == ("localhost", listen.port)


def _fail(cause: object) -> NoReturn:
    raise OSError(str(cause))


def _handshake(address: HostPort, credentials: Credentials, timeout: float) -> None:
    connect_control_plane(address, credentials, timeout=timeout).close()


def _admitted(api: Api) -> None:
    """Raise ApiError if a gate refuses the client, or nothing answers.

    /version is open to all, so a 403 is a gate's. A 401 is the API server's, and will do.
    """
    try:
        api.get("/version")
    except ApiError as error:
        if error.status != HTTPStatus.UNAUTHORIZED:
            raise


def _ready(api: Api) -> None:
    answer = api.request("GET", "/readyz")
    state, detail = read_readyz(answer)
    if state in (ReadyzState.UNREADY, ReadyzState.STOPPING):
        _fail(f"it is not ready: {printable('; '.join(failed_checks(answer))) or detail}")


def _known(api: Api) -> None:
    if api.request("GET", ENDPOINTS_PATH).status == HTTPStatus.UNAUTHORIZED:
        _fail("the API server does not accept these credentials")


def _probe(address: HostPort, timeout: float) -> None:
    with closing(HttpConnection(dial(address, timeout), str(address))) as connection:
        status = connection.request("GET", "/readyz", timeout=timeout).status
    if status != HTTPStatus.OK:
        _fail(f"it answers {status}, so the balancer sends nobody here")

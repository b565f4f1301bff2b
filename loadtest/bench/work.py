"""What users do, through real API servers that differ only in their way to the node."""

import json
import socket
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from statistics import median, quantiles
from time import perf_counter

from demo.client import TIMEOUT
from demo.waiting import eventually
from loadtest.bench.lab_peers import WORKER, start_konnectivity
from loadtest.bench.report import Row, Settings, Table
from loadtest.bench.webhook import WARNING
from tests.lab import Cluster, deploy
from tests.lab.control_plane import ADMIN_CONF, EGRESS_SOCKET
from tests.lab.webhooks import register_webhook

SIZE = 100_000_000
EXECS, CREATES = 10, 200  # In each round.
POD, WEBHOOK_PORT = "bench", 8443

_DEFAULT = "/api/v1/namespaces/default"
_SCRIPT = (
    f"yes $(printf %0999d 0) | head -c {SIZE} | tee /tmp/file; touch /tmp/done; exec sleep 86400"
)
_OURS = "tunnel and agent"
# By route: the API server's egress protocol, and konnectivity's mode.
_PEERS = {
    "konnectivity, HTTPConnect": ("HTTPConnect", "http-connect"),
    "konnectivity, GRPC": ("GRPC", "grpc"),
}
_HEADER = ["cp s", "logs s", "exec's first byte ms", "create p50 ms", "create p99 ms"]


def work(settings: Settings) -> Iterator[Table]:
    """kubectl cp, logs and exec, and a create that passes a webhook."""
    peers = _PEERS if settings.konnectivity else {}
    routes = {name: f"cp{n + 1}" for n, name in enumerate([_OURS, *peers, "no tunnel"])}
    egress = {routes[name]: protocol for name, (protocol, _) in peers.items()}
    with deploy(
        [],
        control_planes=len(routes),
        egress=egress | {routes[_OURS]: "HTTPConnect"},
        extra_args={"kube-apiserver": ["--enable-aggregator-routing=true"]},
        kubelet_config={"containerLogMaxSize": "1Gi"},
    ) as lab:
        cluster = lab.cluster
        for part, on in (("tunnel", routes[_OURS]), ("agent", WORKER)):
            lab.add(part, on).start()
        for name, (_, mode) in peers.items():
            assert settings.konnectivity
            start_konnectivity(cluster, settings.konnectivity, mode, routes[name], EGRESS_SOCKET)
        cluster.run_pod(POD, WORKER, _SCRIPT)
        _add_webhook(cluster)
        for cp in routes.values():
            eventually(partial(_has_written, cluster, cp), f"the pod from {cp}")
            eventually(partial(_creates, cluster, cp, 1), f"the webhook from {cp}")
        figures = _measure(cluster, routes, settings.rounds)
        carried = lab.daemon("tunnel", routes[_OURS]).metric("kubegate_tunnel_bytes_total")
        if carried < 2 * SIZE * settings.rounds:
            raise RuntimeError(f"the tunnel carried only {carried:g} bytes, so it was bypassed")
    yield Table("Real work", ["", *_HEADER], [[name, *row] for name, row in figures.items()])
    if peers:
        best = map(min, zip(*(figures[name] for name in peers), strict=True))
        ratios: Row = [theirs / ours for theirs, ours in zip(best, figures[_OURS], strict=True)]
        header = ["", *(column.rpartition(" ")[0] for column in _HEADER)]
        note = "Against konnectivity's better mode in each column. Above 1 is better."
        yield Table("Real work: ratios", header, [[_OURS, *ratios]], note)


def _has_written(cluster: Cluster, cp: str) -> bool:
    return not cluster.kubectl("exec", POD, "--", "ls", "/tmp/done", on=cp, check=False).returncode


def _measure(cluster: Cluster, routes: dict[str, str], rounds: int) -> dict[str, list[float]]:
    jobs: Sequence[Callable[[Cluster, str], list[float]]] = (_copy, _logs, _execs, _creates)
    times: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in jobs])
    names = list(routes)
    for turn in range(rounds):
        first = turn % len(names)
        for index, job in enumerate(jobs):
            for name in names[first:] + names[:first]:
                times[name][index] += job(cluster, routes[name])

    def summary(copy: list[float], logs: list[float], *others: list[float]) -> list[float]:
        brief = [*map(median, others), quantiles(others[-1], n=100)[-1]]
        return [median(copy), median(logs), *(1000 * seconds for seconds in brief)]

    return {name: summary(*times[name]) for name in names}


def _timed(cluster: Cluster, cp: str, script: str, expected: object) -> float:
    """The seconds from the start of a shell script on a control plane to its `date`."""
    command = ["sh", "-c", f"date +%s.%N; {script}"]
    output = cluster.host(cp).run(command, env={"KUBECONFIG": ADMIN_CONF}, timeout=120).stdout
    began, ended, result = output.split()
    if result != str(expected):
        raise RuntimeError(f"`{script}` gave {result}, not {expected}")
    return float(ended) - float(began)


def _copy(cluster: Cluster, cp: str) -> list[float]:
    script = (
        f"kubectl cp {POD}:/tmp/file /run/file >&2; date +%s.%N; wc -c </run/file; rm /run/file"
    )
    return [_timed(cluster, cp, script, SIZE)]


def _logs(cluster: Cluster, cp: str) -> list[float]:
    return [_timed(cluster, cp, f"n=$(kubectl logs {POD} | wc -c); date +%s.%N; echo $n", SIZE)]


def _execs(cluster: Cluster, cp: str) -> list[float]:
    script = f"kubectl exec {POD} -- echo x | {{ read first; date +%s.%N; echo $first; }}"
    return [_timed(cluster, cp, script, "x") for _ in range(EXECS)]


def _creates(cluster: Cluster, cp: str, count: int = CREATES) -> list[float]:
    host, times = cluster.host(cp), []
    body = json.dumps({"metadata": {"generateName": "bench-", "labels": {"hook": "yes"}}}).encode()
    with closing(HTTPConnection("kubernetes")) as http:
        sock = host.connect(host.ip, 6443, TIMEOUT)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        http.sock = cluster.client_context().wrap_socket(sock, server_hostname="kubernetes")
        for _ in range(count):
            began = perf_counter()
            http.request(
                "POST", f"{_DEFAULT}/configmaps", body, {"Content-Type": "application/json"}
            )
            answer = http.getresponse()
            text = answer.read()
            times.append(perf_counter() - began)
            if answer.status != HTTPStatus.CREATED or WARNING not in str(answer.headers):
                raise ConnectionError(f"a create did not pass the webhook: {text[:300]!r}")
    return times


def _add_webhook(cluster: Cluster) -> None:
    """Serve it in the network of the one pod, whose image has no TLS server."""
    identity = cluster.ca.issue(POD, POD, serves=[f"{POD}.default.svc"])
    server = [sys.executable, "-m", "loadtest.bench.webhook", str(WEBHOOK_PORT)]
    enter = 'exec nsenter --net="$(echo /run/netns/*)" "$@"'
    cluster.host(WORKER).spawn(["sh", "-c", enter, "sh", *server, identity.cert, identity.key])
    spec = {"selector": {"app": POD}, "ports": [{"port": 443, "targetPort": WEBHOOK_PORT}]}
    cluster.api(f"{_DEFAULT}/services", {"metadata": {"name": POD}, "spec": spec})
    selector = {"matchLabels": {"hook": "yes"}}
    register_webhook(cluster, f"default/{POD}", "configmaps", objectSelector=selector)

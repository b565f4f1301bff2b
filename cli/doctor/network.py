"""Whether every Node has an agent, and every pod lies in a range that the daemons know."""

from collections.abc import Iterator
from http import HTTPStatus
from itertools import islice

from cli.doctor.host import LocalDaemon, LocalHost
from cli.doctor.results import Result, ok, problem
from kubegate.cluster import objects, topology_sync
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.objects import Object
from kubegate.cluster.topology import Bounds, Topology
from kubegate.runtime.text import short_list
from kubegate.wire.address import IPAddress

# A range that is missed shows in the first few pods; a large cluster has 150,000.
PODS_READ = 2000

_CONSEQUENCES = {"gate": "they are outsiders to it", "tunnel": "it refuses dials to them"}


def agents(host: LocalHost) -> Iterator[Result]:
    tunnel = host.parts.get("tunnel")
    if tunnel is None or "error" in tunnel.report:
        return
    rows = tunnel.table("nodes")
    if missing := [row["node"] for row in rows if row["state"] == "no agent"]:
        yield problem(
            f"no agent on {short_list(missing)}, so logs and exec fail there",
            "on each, `kubegate setup worker --part agent --apply` installs one (on a control "
            "plane, `setup control-plane`), and `kubegate doctor` tests it",
        )
    elif rows:
        yield ok(f"all {len(rows)} Nodes have one")


def pod_ranges(host: LocalHost) -> Iterator[Result]:
    if not host.serving:
        return
    api = host.api
    nodes = [topology_sync.project_node(node) for node in api.list(topology_sync.NODES_PATH)]
    cilium = {objects.text(n, "metadata", "name"): n for n in _cilium_nodes(api)}
    pods = list(_pod_addresses(api))
    for part in host.serving:
        settings = part.settings
        topology = Topology(Bounds(settings["pod_cidrs"], settings["node_cidrs"]))
        for node in nodes:
            topology.set_node(node.name, node)
        for name, cilium_node in cilium.items():
            topology.set_cni_ranges(name, topology_sync.project_cilium_node(cilium_node))
        yield _judge(part, topology, pods)


def _judge(part: LocalDaemon, topology: Topology, pods: list[IPAddress]) -> Result:
    inside = part.settings.get("inside", ())
    cure = f"give the {part.name} the pod network as --pod-cidr"
    unknown = [
        pod for pod in pods if not topology.pod_range(pod) and all(pod not in net for net in inside)
    ]
    if unknown:
        return problem(
            f"the {part.name} knows no range for the pods at {short_list(unknown)}, "
            f"so {_CONSEQUENCES[part.name]}",
            cure,
        )
    if not topology.pod_ranges() and not inside:
        return problem(f"the {part.name} knows no pod range", cure)
    return ok(f"the {part.name} knows a range for each of the {len(pods)} pod addresses seen")


def _cilium_nodes(api: Api) -> Iterator[Object]:
    try:
        yield from api.list(topology_sync.CILIUM_NODES_PATH)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _pod_addresses(api: Api) -> Iterator[IPAddress]:
    for pod in islice(api.list("/api/v1/pods"), PODS_READ):
        running = objects.text(pod, "status", "phase") == "Running"
        if running and not objects.field(pod, "spec", "hostNetwork"):
            listed = objects.items(pod, "status", "podIPs")
            yield from objects.addresses(objects.field(entry, "ip") for entry in listed)

"""What one tunnel knows of the cluster, and the JSON in which a client gets it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kubegate.cluster import objects
from kubegate.view.reports import HostReport, name_in, parse_report, text_in

FORMAT = 1
# The port in `nodes/NAME:PORT/proxy` that every tunnel answers itself. Nothing can listen on it and
# no kubelet can claim it, so the right to it opens nothing else, and it takes no workload's port.
VIEW_PORT = 0
RELAY_PREFIX = "relay:"  # No Node's name has a colon.


class NodeRow(NamedTuple):
    """One Node or relay agent. All but its report is the tunnel's own knowledge."""

    name: str
    addresses: tuple[str, ...]
    registered: bool
    """False for an agent whose Node is deleted."""
    release: str | None
    """Of its agent, or None if that has no link."""
    report: int | None
    """A place in `Snapshot.reports`. Without a link it is the last that came, and out of date."""
    lost: str
    """Why its last link ended, if it has none now."""
    lost_at: float


@dataclass(frozen=True)
class Snapshot:
    """One tunnel's answer."""

    control_plane: str
    """The name of the tunnel's own."""
    control_planes: Mapping[str, tuple[str, ...]]
    """The addresses of each, by name."""
    host: HostReport
    """The daemons beside the tunnel."""
    proxies: Mapping[str, str] | None
    """As `Observations.proxies` of the gate beside it. None if no gate answered."""
    has_relay: bool
    reports: tuple[HostReport, ...]
    nodes: Mapping[str, NodeRow]


def encode_snapshot(
    fields: Mapping[str, Any], reports: Iterable[str], nodes: Iterable[NodeRow]
) -> bytes:
    """The document. `reports` are JSON already, and `fields` are Snapshot's others."""
    head = json.dumps({"format": FORMAT, **fields, "nodes": list(nodes)}, separators=(",", ":"))
    return f'{head[:-1]},"reports":[{",".join(reports)}]}}'.encode()


def parse_snapshot(document: object) -> Snapshot:
    """Read a tunnel's answer, or raise ValueError. Fields and columns added later are ignored."""
    planes, proxies = objects.field(document, "control_planes"), objects.field(document, "proxies")
    if objects.field(document, "format") != FORMAT or not isinstance(planes, dict):
        raise ValueError("the answer is not a cluster view that this release can read")
    if objects.text(document, "control_plane") not in planes:
        raise ValueError("the cluster view does not list its own control plane")
    reports = tuple(map(parse_report, objects.items(document, "reports")))
    rows = (_row(row, len(reports)) for row in objects.items(document, "nodes"))
    return Snapshot(
        text_in(document, "control_plane"),
        {text_in(name): tuple(map(text_in, objects.items(planes, name))) for name in planes},
        parse_report(objects.field(document, "host")),
        {node: name_in(release) for node, release in proxies.items()}
        if isinstance(proxies, dict)
        else None,
        objects.field(document, "has_relay") is True,
        reports,
        {row.name: row for row in rows},
    )


def _row(row: object, reports: int) -> NodeRow:
    match row:
        case [name, list(addresses), bool(registered), release, report, lost, float(at), *_] if (
            0 <= at < 2**35
        ):
            return NodeRow(
                text_in(name),
                tuple(map(text_in, addresses)),
                registered,
                None if release is None else name_in(release),
                report if type(report) is int and 0 <= report < reports else None,
                text_in(lost),
                at,
            )
    raise ValueError("a node of the cluster view is malformed")

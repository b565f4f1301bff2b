"""Finds what differs between hosts that should agree: settings, versions, and which parts run."""

from collections.abc import Iterable, Iterator, Mapping

from kubegate.runtime.text import short_list
from kubegate.view.evidence import Evidence
from kubegate.view.model import Drift, NodeView, PartName
from kubegate.view.reports import RELEASES_WITHOUT_REPORTS
from kubegate.view.snapshot import RELAY_PREFIX

VERSION = "version"
_INSTALLED, _MISSING = "installed", "missing"
_ODD_IN_A_TIE = ("audit", _MISSING)
_CURES = {
    "mode": "a client gets in by whichever gate is in audit; give every gate the same `mode`"
    " in /etc/kubegate/config.yaml, and `systemctl reload kubegate-gate`",
    "trusted keys": "a ticket works at some gates only; give each the same `ticket-key` files, or"
    " trust the key in the cluster with `kubegate ticket trust`",
    "trusted issuers": "a gate that differs cannot read the ticket policy; see its warnings",
}


def find_drift(evidence: Evidence, nodes: Mapping[str, NodeView]) -> tuple[Drift, ...]:
    hosts = [node for node in nodes.values() if not node.name.startswith(RELAY_PREFIX)]
    return (*_settings(evidence), *_missing_parts(evidence, hosts), *_versions(nodes.values()))


def _settings(evidence: Evidence) -> Iterator[Drift]:
    """Control planes are compared with each other, and so are workers."""
    values: dict[tuple[PartName, str, bool], dict[str, list[str]]] = {}
    for name, facts in evidence.nodes.items():
        is_plane = name in evidence.control_planes
        for part, report in (facts.report or {}).items():
            # Otherwise a worker could make up settings without end.
            if is_plane or part is PartName.LOCKDOWN:
                for setting, value in report.settings.items():
                    held = values.setdefault((part, setting, is_plane), {})
                    held.setdefault(value, []).append(name)
    for (part, setting, _), held in values.items():
        if len(held) > 1:
            same = f"give each {part} the same `{setting}` in /etc/kubegate/config.yaml"
            yield _drift(f"{part} {setting}", held, _CURES.get(setting, f"{same}, and restart it"))


def _missing_parts(evidence: Evidence, hosts: list[NodeView]) -> Iterator[Drift]:
    planes = [node for node in hosts if node.control_plane]
    workers = [node for node in hosts if not node.control_plane]
    groups = [
        (PartName.GATE, planes),
        (PartName.TUNNEL, planes),
        (PartName.PROXY, workers),
        (PartName.REPOINT, workers),
    ]
    # Locking down only the control planes is a choice. Any other gap is taken for an oversight.
    open_workers = [node for node in workers if PartName.LOCKDOWN not in node.parts]
    groups.append((PartName.LOCKDOWN, planes if len(open_workers) == len(workers) > 1 else hosts))
    for part, group in groups:
        held: dict[str, list[str]] = {}
        for node in group:
            if part in node.parts:
                held.setdefault(_INSTALLED, []).append(node.name)
            elif _would_show(evidence, node, part):
                held.setdefault(_MISSING, []).append(node.name)
        if len(held) > 1:
            yield _drift(
                part, held, f"where it is missing, add `--part {part}` to `kubegate setup`"
            )


def _would_show(evidence: Evidence, node: NodeView, part: PartName) -> bool:
    """Whether the view would know of this part, if the node ran it."""
    if any(each.version in RELEASES_WITHOUT_REPORTS for each in node.parts.values()):
        return part is PartName.PROXY and evidence.knows_proxies
    return evidence.nodes[node.name].report is not None


def _versions(nodes: Iterable[NodeView]) -> Iterator[Drift]:
    held: dict[str, list[str]] = {}
    for node in nodes:
        for version in node.versions:
            held.setdefault(version, []).append(node.name)
    if len(held) > 1:
        yield _drift(VERSION, held, "finish the upgrade, and restart the daemons that lag")


def _drift(setting: str, held: Mapping[str, list[str]], cure: str) -> Drift:
    ordered = sorted(held, key=lambda value: (-len(held[value]), value in _ODD_IN_A_TIE, value))
    values = {value: tuple(held[value]) for value in ordered}
    shown = [f"{value} on {short_list(nodes)}" for value, nodes in list(values.items())[:4]]
    more = [f"{len(values) - 4} more values"] if len(values) > 4 else []
    return Drift(str(setting), values, f"{setting} differs: {'; '.join(shown + more)}", cure)

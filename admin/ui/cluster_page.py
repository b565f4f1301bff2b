"""The cluster's page. What depends on the view alone is worked out once, not for each request."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from admin import formatting, page
from admin.tables import arrange
from kubegate.runtime.status import Row
from kubegate.runtime.text import short_list
from kubegate.view.model import ClusterView, Drift, Finding, NodeView, PartName, State

MAX_NAMES = 4  # Under one hop or problem. The table of nodes has the rest.
MAX_UNSEEN = 10
PROBLEM_ROWS = 8

TONES = {
    State.DOWN: "bad",
    State.NOT_READY: "bad",
    State.ATTENTION: "warn",
    State.UNKNOWN: "unknown",
    State.OLD: "idle",
    State.READY: "good",
    State.ABSENT: "idle",
}
# What stands before a path's first hop, and after its last.
ENDS = {
    "clients": ("kubectl, CI", ""),
    "to-nodes": ("API server", "kubelet, pods"),
    "kubelets": ("kubelet", ""),
}
_HEADLINES = {"bad": "Something is broken", "warn": "Needs attention", "unknown": "Partly unseen"}


@dataclass(frozen=True)
class Entry:
    """A finding or a drift, as the list of problems shows it."""

    state: State
    title: str
    part: str
    nodes: Sequence[str]
    text: str
    cure: str


class ClusterPage:
    """One ClusterView, ready to be searched and rendered. `place` says which cluster it is."""

    def __init__(self, view: ClusterView, place: str) -> None:
        self.view, self._place = view, place
        self.nodes = {node.name: node for node in view.nodes}
        entries = [*map(_of_finding, view.findings), *map(_of_drift, view.drift)]
        self.entries = sorted(entries, key=lambda entry: entry.state.rank)
        self._node_rows = [_node_row(node) for node in view.nodes]
        self._problem_rows: list[Row] = [
            {"index": index, "title": each.title, "text": each.text, "nodes": " ".join(each.nodes)}
            for index, each in enumerate(self.entries)
        ]
        versions = Counter(version for node in view.nodes for version in node.versions)
        self.versions = short_list([each for each, _ in versions.most_common()], 3)
        self.summary = _summary(view)

    def has_page(self, node: str, part: str) -> bool:
        parts = self.nodes[node].parts if node in self.nodes else {}
        return any(name == part and each.has_status for name, each in parts.items())

    def href(self, node: str, part: str) -> str:
        """The address of that daemon's own page, or else of the node's row."""
        if self.has_page(node, part):
            return f"nodes/{quote(node, safe='')}/{part}"
        return f"?{urlencode({'nodes.find': node})}#nodes"

    def render(self, query: Mapping[str, str], age: float, last_seen_at: float | None) -> str:
        """The page. If this view is empty, `last_seen_at` is the time of the last that was not."""
        view, tone = self.view, TONES[self.view.state]
        headline = _HEADLINES.get(tone, "All is well") if view.nodes else "Cannot see the cluster"
        return page.fill(
            "cluster.html",
            query,
            root="",
            age=age,
            past=bool(query.get("last")),
            now=view.taken_at,
            tone="bad" if not view.nodes else "good" if view.ok else tone,
            headline=headline,
            subject="cluster",
            place=self._place,
            source="kubegate ui",
            cluster=self,
            view=view,
            last_seen_at=None if view.nodes else last_seen_at,
            nodes=arrange("nodes", self._node_rows, query),
            problems=arrange("problems", self._problem_rows, query, PROBLEM_ROWS),
            TONES=TONES,
            ENDS=ENDS,
            MAX_NAMES=MAX_NAMES,
            MAX_UNSEEN=MAX_UNSEEN,
        )


def _of_finding(finding: Finding) -> Entry:
    title = f"{formatting.heading(finding.part)}: {finding.state}"
    return Entry(finding.state, title, finding.part, finding.nodes, finding.text, finding.cure)


def _of_drift(drift: Drift) -> Entry:
    """It names the nodes that differ from the most, or all of them if no value has the most."""
    groups = list(drift.values.values())
    tied = len(groups) > 1 and len(groups[0]) == len(groups[1])
    odd = [node for nodes in groups[0 if tied else 1 :] for node in nodes]
    part = next((name for name in PartName if drift.setting.startswith(name)), "")
    return Entry(State.ATTENTION, f"Drift: {drift.setting}", part, odd, drift.text, drift.cure)


def _node_row(node: NodeView) -> Row:
    """What a node is found and sorted by."""
    return {
        "node": node.name,
        "ok": not node.state.is_wrong,
        "rank": node.state.rank,
        "role": "control plane" if node.control_plane else "worker",
        "addresses": " ".join(node.addresses),
        "version": node.version,
        "parts": " ".join(f"{name} {part.state}" for name, part in node.parts.items()),
    }


def _summary(view: ClusterView) -> str:
    if not view.nodes:
        return "No tunnel gave a view, so nothing here says that the cluster is well."
    total, wrong = len(view.nodes), sum(node.state.is_wrong for node in view.nodes)
    hops = (hop for path in view.paths for hop in path.hops)
    broken = ", ".join(dict.fromkeys(hop.name for hop in hops if TONES[hop.state] == "bad"))
    older = sum(any(p.state is State.OLD for p in node.parts.values()) for node in view.nodes)
    sentences = [
        f"Nodes with a problem: {wrong:,} of {total:,}.",
        f"Broken hops: {broken}." if broken else "",
        f"On an older release, which does not report: {older:,}." if older else "",
    ]
    return " ".join(filter(None, sentences))

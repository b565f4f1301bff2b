"""The warnings of the agent's status page."""

import time
from collections.abc import Iterator, Sequence

from agent.tunnel_links import TunnelLinks
from kubegate.runtime.dial_failures import FailureRuns
from kubegate.runtime.problem import Problem, Severity
from kubegate.runtime.status import Row

_REACH_EVERY_REPLICA = (
    "Check that the shared address reaches every replica, also pods that are not ready, with no "
    "affinity."
)


def warnings(
    node: str | None, links: TunnelLinks, missing: Sequence[Row], runs: FailureRuns
) -> Iterator[Problem]:
    """What keeps a control plane from reaching this node. `missing` has the unlinked tunnels."""
    if any(not link.node_exists for link in links.linked().values()):
        yield Problem(
            f"the cluster has no Node {node}, so no tunnel sends this agent a dial",
            "Restart the kubelet, which registers the Node again. If the host has left the "
            "cluster, run `systemctl disable --now kubegate-agent`.",
            Severity.CRITICAL,
        )
    for run in runs.current(time.monotonic()):
        own_kubelet = run.to_kubelet and node is not None
        yield Problem(str(run), run.cure, Severity.CRITICAL if own_kubelet else Severity.WARNING)
    replicas = {str(member.address) for member in links.missing_replicas()}
    for row in missing:
        name = row["control_plane"]
        cure = (
            f"Run `systemctl status kubegate-tunnel` on {name or 'that control plane'}, and open "
            "its port to this node. If it is gone for good, delete its Node."
        )
        yield Problem(
            f"no link to {row['tunnel']}{f' ({name})' if name else ''}: {row['detail']}",
            _REACH_EVERY_REPLICA if row["tunnel"] in replicas else cure,
        )

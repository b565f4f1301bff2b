"""Cluster views made by hand, and a reader that gives them."""

import time

from kubegate.view.client import ViewError
from kubegate.view.model import (
    ClusterView,
    ControlPlane,
    Finding,
    NodeView,
    Part,
    PartName,
    Reach,
    State,
)
from kubegate.view.paths import draw_paths

PLANES = ("cp1", "cp2", "cp3")
WELL = Part(State.READY, "0.2.0", has_status=True)


def fleet_view(size, dead=(), text="it does not run"):
    """Workers worker1 to workerSIZE. Those whose numbers are in `dead` have lost their proxy."""

    def node(number):
        state = State.DOWN if number in dead else State.READY
        parts = {PartName.AGENT: WELL, PartName.PROXY: Part(state) if number in dead else WELL}
        reach = dict.fromkeys(PLANES, Reach(State.READY, state, text))
        address = f"10.1.{number // 250}.{number % 250}"
        return NodeView(f"worker{number}", (address,), False, state, parts, reach)

    nodes = sorted(map(node, range(1, size + 1)), key=lambda node: node.state.rank)
    findings = [Finding(State.DOWN, "proxy", (f"worker{n}",), text, text) for n in dead]
    return ClusterView(
        taken_at=time.time(),
        state=nodes[0].state,
        findings=tuple(findings),
        drift=(),
        unseen=(),
        paths=draw_paths(nodes, {}, WELL),
        balancer=WELL,
        control_planes=tuple(ControlPlane(name, "", State.READY, True) for name in PLANES),
        nodes=tuple(nodes),
    )


class ScriptedReader:
    def __init__(self, view):
        self.current, self.status, self.views, self.asked = view, None, 0, []

    def view(self):
        self.views += 1
        return self.current

    def daemon_status(self, node, part):
        self.asked.append((node, part))
        if self.status is None:
            raise ViewError("its agent has no link")
        return self.status

"""Watches the nodes' leases, what the daemons hold open, and whether the machine keeps up."""

import os
import time
from contextlib import suppress
from datetime import datetime
from http.client import HTTPException
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.repeating import Repeating

# Kubelets renew every 2 s here, so that a fault far shorter than Kubernetes' 50 s of grace can
# show a node left without a control plane.
KUBELET_SETTINGS = {"nodeLeaseDurationSeconds": 8}
LONGEST_LEASE_GAP_SECONDS = 20

# A round in which the run itself went this long without a CPU says nothing about timing.
STARVED_SECONDS = 1.0
_SLEEP_SECONDS = 0.05

_MUST_RETURN = ("links", "agents", "workers")
_COUNTS = (
    "open_fds",
    "greenlets",
    "buffered_bytes",
    "connections",
    "streams",
    "dials",
    *_MUST_RETURN,
)


class NodeWatcher(Repeating):
    """Reads leases and conditions from the control plane named by `source`."""

    def __init__(self, cluster):
        super().__init__(self._poll, 0.5)
        self.source = cluster.cp_names[-1]
        self._cluster = cluster
        self._renewed = dict.fromkeys(cluster.worker_names, 0.0)
        self._gaps, self._not_ready = {}, set()

    def lagging(self, since):
        """The nodes that are not Ready with a lease renewed after that Unix time."""
        self.check()
        return [
            f"node {name}"
            for name, renewed in self._renewed.items()
            if renewed < since or not self._cluster.node_ready(name)
        ]

    def take_findings(self, excused):
        """The longest gap between two renewals since the last call, and what was wrong."""
        gaps, not_ready, self._gaps, self._not_ready = self._gaps, self._not_ready, {}, set()
        gaps = {name: gap for name, gap in gaps.items() if name not in excused}
        wrong = [f"{name} was NotReady" for name in not_ready - excused] + [
            f"{name} went {gap:.0f} s without renewing its lease"
            for name, gap in gaps.items()
            if gap > LONGEST_LEASE_GAP_SECONDS
        ]
        return max(gaps.values(), default=0.0), wrong

    def observe(self, name, renewed, ready):
        if not ready:
            self._not_ready.add(name)
        if self._renewed[name]:
            self._gaps[name] = max(self._gaps.get(name, 0.0), renewed - self._renewed[name])
        self._renewed[name] = max(renewed, self._renewed[name])

    def _poll(self):
        with suppress(OSError, HTTPException):
            self._read(self.source)

    def _read(self, cp):
        leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
        renewed = {
            lease["metadata"]["name"]: datetime.fromisoformat(lease["spec"]["renewTime"])
            for lease in self._cluster.api(leases, on=cp)["items"]
        }
        # A kubelet can be Ready, and run pods, before it has made its lease.
        for name in self._renewed.keys() & renewed:
            conditions = self._cluster.api(f"/api/v1/nodes/{name}", on=cp)["status"]["conditions"]
            ready = any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)
            self.observe(name, renewed[name].timestamp(), ready)


def resource_counts(daemons):
    """Descriptors, greenlets and every gauge that counts something open, by daemon.

    Each is a sum over the daemon's processes, since a link may come back to another worker.
    """
    counts = {}
    for daemon in daemons:
        for family in text_string_to_metric_families(daemon.get("/metrics")[1]):
            if family.type == "gauge" and family.name.endswith(_COUNTS):
                counts[f"{daemon} {family.name}"] = sum(sample.value for sample in family.samples)
        if not counts.get(f"{daemon} kubegate_process_open_fds"):
            raise ConnectionError(f"{daemon} does not report its descriptors")
        counts[f"{daemon} kubegate_process_open_fds"] -= 2 * splice_pipes(daemon.process.pid)
    return counts


def descriptors(pid):
    """What each descriptor of a process leads to, beyond the three standard ones."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found += [os.readlink(link)] if int(link.name) > 2 else []
    return found


def splice_pipes(pid):
    """How many of a daemon's processes hold both ends of a pipe, as each does once it has spliced.

    That pipe is opened at the first bulk transfer and kept, so the baseline may lack it.
    """

    def holds_one(process):
        pipes = [target for target in descriptors(process.pid) if target.startswith("pipe:")]
        return len(set(pipes)) < len(pipes)

    try:
        main = psutil.Process(pid)
        return sum(map(holds_one, [main, *main.children()]))
    except psutil.NoSuchProcess as error:
        raise ProcessLookupError(str(error)) from None


class LeakWatcher:
    """Compares counts with a baseline. Probes come and go, so each is judged by its lowest."""

    def __init__(self, baseline):
        self._baseline, self._lowest = baseline, {}

    def leaks(self, counts):
        # A link or a worker that is away would hide as much as it takes with it.
        if absent := [
            f"{name} is missing, or below its {wanted:g}"
            for name, wanted in self._baseline.items()
            if name not in counts or (name.endswith(_MUST_RETURN) and counts[name] < wanted)
        ]:
            return absent
        for name, count in counts.items():
            self._lowest[name] = min(count, self._lowest.get(name, count))
        return [
            f"{name} stays at {count:g} or more, and was {self._baseline.get(name, 0):g}"
            for name, count in self._lowest.items()
            if count > self._baseline.get(name, 0)
        ]


class StarvationMeter(Repeating):
    """Measures how late a thread that only sleeps wakes up, which no daemon can cause."""

    def __init__(self):
        super().__init__(self._wake, _SLEEP_SECONDS)
        self._longest, self._woke = 0.0, time.monotonic()

    def take_longest_delay(self):
        longest, self._longest = self._longest, 0.0
        return longest

    def _wake(self):
        before, self._woke = self._woke, time.monotonic()
        self._longest = max(self._longest, self._woke - before - _SLEEP_SECONDS)

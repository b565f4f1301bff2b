"""Restarts the workers' kubelets when repoint asks, as systemd would, and counts the restarts."""

import json
import threading
from collections import Counter

from tests.lab.node import KUBELET_CONF
from tests.repeating import Repeating

_REQUEST = "/run/restart-kubelet"
RESTART_COMMAND = f"touch {_REQUEST}; while [ -e {_REQUEST} ]; do sleep 0.1; done"


class Kubelets(Repeating):
    """The workers' kubelets. As a context manager it serves RESTART_COMMAND."""

    def __init__(self, cluster):
        super().__init__(self._serve, 0.1)
        self._cluster = cluster
        self._requested = Counter()
        self._lock = threading.RLock()
        self._running = False

    def start(self):
        with self._lock:
            self._cluster.start_kubelets()
            self._running = True
            self._requested.clear()

    def stop(self):
        with self._lock:
            self._running = False
            for name in self._cluster.worker_names:
                self._cluster.host(name).kill("kubelet")

    def restart(self, name):
        with self._lock:
            self._cluster.host(name).kill("kubelet")
            self._cluster.start_kubelets(name, wait=False)

    def take_restarts(self):
        """How often repoint has restarted each kubelet since the last call."""
        with self._lock:
            requested, self._requested = self._requested, Counter()
        return requested

    def forget_restarts(self, name):
        """Empty repoint's hourly count, since a run packs weeks of faults into an hour."""
        host, path = self._cluster.host(name), f"{KUBELET_CONF}.kubegate"
        record = json.loads(host.path(path).read_text())
        host.write(path, json.dumps(record | {"restarts": []}), 0o600)

    def _serve(self):
        for name in self._cluster.worker_names:
            if (request := self._cluster.host(name).path(_REQUEST)).exists():
                with self._lock:
                    self._requested[name] += 1
                    if self._running:
                        self.restart(name)
                request.unlink()

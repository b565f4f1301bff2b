"""A control plane under a scratch root. tests/cluster/test_install.py has the real one."""

import copy
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import yaml

from cli.setup import cluster as cluster_module
from cli.setup.api_server import MANIFEST, dump
from cli.setup.control_plane import ControlPlanePlanner, Request
from cli.setup.steps import Machine, StepError
from cli.setup.units import FOLDER
from kubegate.cluster.api import ApiError

KUBEADM_CONFIG = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config"


def kubeadm_pod(*flags, address="192.0.2.11"):
    probes = {
        f"{kind}Probe": {"httpGet": {"host": address, "path": "/livez", "port": 6443}}
        for kind in ("startup", "liveness", "readiness")
    }
    command = ["kube-apiserver", *sorted([f"--advertise-address={address}", *flags])]
    mount = {"mountPath": "/etc/kubernetes/pki", "name": "k8s-certs"}
    container = {"name": "kube-apiserver", "command": command, "volumeMounts": [mount], **probes}
    volume = {"hostPath": {"path": "/etc/kubernetes/pki"}, "name": "k8s-certs"}
    return {"kind": "Pod", "spec": {"containers": [container], "volumes": [volume]}}


@dataclass(frozen=True)
class ScratchMachine(Machine):
    """Notes commands in place of running them, and answers for systemd."""

    commands: list = field(default_factory=list)
    failing: set = field(default_factory=set)
    units: dict = field(default_factory=lambda: defaultdict(dict))

    def run(self, *command, check=True):
        unit = self.units[command[-1]]
        if command[1] == "show":
            return unit.get(command[3].removeprefix("--property="), "")
        if shlex.join(command) in self.failing:
            raise StepError("told to fail")
        self.commands.append(shlex.join(command))
        if command[1] in ("enable", "disable"):
            self._link_aliases(command[-1], command[1] == "enable")
        if command[1] == "enable":
            unit["UnitFileState"] = "enabled"
        elif command[1] in ("restart", "reload"):
            unit |= {"ActiveState": "active", "MainPID": str(len(self.commands))}
        elif command[1] == "disable":
            unit.clear()
        return ""

    def _link_aliases(self, unit, enabled):
        assert self.exists(f"{FOLDER}/{unit}"), "systemd would refuse a unit that has no file"
        text = self.read(f"{FOLDER}/{unit}").decode()
        for alias in " ".join(re.findall("^Alias=(.*)", text, re.MULTILINE)).split():
            link = self.path(f"{FOLDER}/{alias}")
            if link.is_symlink():
                link.unlink()
            if enabled:
                assert not link.exists(), "systemd would refuse the alias"
                link.symlink_to(unit)

    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {f"/{path.relative_to(self.root)}": path.read_bytes() for path in found}


class StandInApi:
    """Keeps objects by path. Its kubelet runs whatever the manifest says, unless `stuck`."""

    def __init__(self, machine):
        self.machine, self.other_pods, self.stuck, self.down = machine, [], False, False
        configuration = {"apiVersion": "kubeadm.k8s.io/v1beta4", "apiServer": {}}
        self.objects = {KUBEADM_CONFIG: {"data": {"ClusterConfiguration": dump(configuration)}}}

    @property
    def api_server_settings(self):
        text = self.objects[KUBEADM_CONFIG]["data"]["ClusterConfiguration"]
        return yaml.safe_load(text)["apiServer"]

    def get(self, path):
        self._reach()
        if path not in self.objects:
            raise ApiError(404, "not found")
        return copy.deepcopy(self.objects[path])

    def post(self, path, body):
        self.objects[f"{path}/{body['metadata']['name']}"] = body

    def put(self, path, body):
        self.objects[path] = body

    def patch(self, path, body):
        self.objects[path] |= body

    def delete(self, path):
        del self.objects[path]

    def request(self, method, path):
        self._reach()
        return SimpleNamespace(status=200)

    def list(self, path, query):
        self._reach()
        own = [] if self.stuck else [yaml.safe_load(self.machine.read(MANIFEST))]
        return own + self.other_pods

    def _reach(self):
        if self.down:
            raise ApiError(0, "cannot reach the API server")


def carry_out(plan):
    """Run a plan as --apply does, and return its summaries."""
    steps = list(plan)
    for step in steps:
        step.run()
    return [step.summary for step in steps]


@pytest.fixture
def machine(tmp_path):
    return ScratchMachine(tmp_path / "root")


@pytest.fixture
def api(machine, monkeypatch):
    api = StandInApi(machine)
    monkeypatch.setattr(cluster_module, "Api", lambda credentials, address: api)
    return api


@pytest.fixture
def control_plane(machine, api, authority):
    """Gives `ControlPlanePlanner` for a request, on a machine where kubeadm has run."""
    machine.store(MANIFEST, dump(kubeadm_pod()).encode(), 0o600)
    machine.store("/etc/kubernetes/pki/ca.crt", authority.cert.read_bytes())
    machine.store("/etc/kubernetes/pki/ca.key", authority.key.read_bytes())
    serving = authority.api_server("cp1", "192.0.2.11")
    machine.store("/etc/kubernetes/pki/apiserver.crt", serving.cert.read_bytes())
    usual = {
        "parts": ("gate", "tunnel", "agent"),
        "executable": "/usr/local/bin/kubegate",
        "load_balancers": ("192.0.2.2/32",),
        "admin_kubeconfig": authority.kubeconfig("admin", authority.admin(), "https://192.0.2.2"),
    }
    return lambda **request: ControlPlanePlanner(machine, Request(**usual | request))

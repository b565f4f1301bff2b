"""What all control planes share: KubeGate's RBAC, and kubeadm's ClusterConfiguration."""

from collections.abc import Callable, Collection
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Self

import yaml

from cli.setup import api_server, identity
from cli.setup.api_server import ClusterConfiguration, Object, Pod
from cli.setup.steps import Machine, Step, StepError, Steps, diff
from kubegate.cluster import objects
from kubegate.cluster.api import Api, ApiError
from kubegate.cluster.identity import Credentials
from kubegate.wire.address import HostPort

_KUBEADM_CONFIG = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config"
_KEY = "ClusterConfiguration"
_CONFLICT_ATTEMPTS = 5

Edit = Callable[[ClusterConfiguration], None]


class Cluster:
    """Reads and edits the shared objects, through this node's own API server and no balancer."""

    def __init__(self, credentials: Credentials, address: Callable[[], HostPort]) -> None:
        self.credentials = credentials
        self._address = address  # The address changes in the course of a run.

    @classmethod
    def on(cls, machine: Machine, admin_kubeconfig: Path) -> Self:
        def address() -> HostPort:
            pod = api_server.read_pod(machine)
            return pod.address if pod else api_server.DEFAULT_ADDRESS

        return cls(Credentials.for_command(admin_kubeconfig, None), address)

    @property
    def address(self) -> HostPort:
        return self._address()

    @property
    def api(self) -> Api:
        return Api(self.credentials, self.address)

    def grant(self) -> Steps:
        for wanted in identity.rbac():
            found = self._find(wanted)
            fields = _granted(wanted)
            if found is None:
                create = partial(self._create, wanted)
                yield Step(f"create {_title(wanted)}", create, diff("", api_server.dump(wanted)))
            elif (present := {key: found.get(key) for key in fields}) != fields:
                change = diff(api_server.dump(present), api_server.dump(fields))
                yield Step(
                    f"update {_title(wanted)}", partial(self._update, wanted, fields), change
                )

    def revoke(self) -> Steps:
        for ours in reversed(identity.rbac()):
            if self._find(ours) is not None:
                yield Step(f"delete {_title(ours)}", partial(self._delete, ours))

    def configure(self, edit: Edit) -> Steps:
        _, before, after = self._edited(edit)
        if before != after:
            change = diff(api_server.dump(before), api_server.dump(after))
            yield Step(
                "update ConfigMap kube-system/kubeadm-config", lambda: self._save(edit), change
            )

    def configuration(self) -> ClusterConfiguration:
        return ClusterConfiguration(self._edited(lambda unchanged: None)[1])

    def parts_used_by_others(self, own: Pod) -> set[str]:
        """The parts on which the other control planes' API servers depend."""
        others = [pod for pod in self.pods() if pod.advertise_address != own.advertise_address]
        return {part for pod in others for part in pod.uses()}

    def obstacle(self, wanted: Pod) -> str | None:
        """Why this node's API server cannot be said to run and serve as `wanted` describes."""
        try:
            status = Api(self.credentials, wanted.address).request("GET", "/readyz").status
            if status != HTTPStatus.OK:
                return f"/readyz at {wanted.address} answers {status}"
            running = [(pod.command, pod.probe_hosts) for pod in self.pods()]
        except ApiError as error:
            return str(error)
        if (wanted.command, wanted.probe_hosts) not in running:
            return "the kubelet has not reported the new pod"
        return None

    def snapshot(self) -> Object:
        """All that setup may change here, for `restore`."""
        found = {_path(ours): self._find(ours) for ours in identity.rbac()}
        if not (text := objects.text(self.api.get(_KUBEADM_CONFIG), "data", _KEY)):
            raise ApiError(0, f"kube-system/kubeadm-config holds no {_KEY}")
        return {_KEY: text, "rbac": found}

    def restore(self, before: Object) -> None:
        now = self.snapshot()
        if now[_KEY] != before[_KEY]:
            self.api.patch(_KUBEADM_CONFIG, {"data": {_KEY: before[_KEY]}})
        for ours in identity.rbac():
            old, new = before["rbac"][_path(ours)], now["rbac"][_path(ours)]
            if old and not new:
                self._create(ours | _granted(old))
            elif new and not old:
                self._delete(ours)
            elif old != new:
                self._update(ours, _granted(old))

    def pods(self) -> list[Pod]:
        query = {"labelSelector": "component=kube-apiserver,tier=control-plane"}
        return [Pod(pod) for pod in self.api.list("/api/v1/namespaces/kube-system/pods", query)]

    def _edited(self, edit: Edit) -> tuple[Object, Object, Object]:
        """The ConfigMap, and its ClusterConfiguration before and after the edit."""
        config_map = self.api.get(_KUBEADM_CONFIG)
        try:
            before = ClusterConfiguration(yaml.safe_load(config_map["data"][_KEY])).document
            edit(after := ClusterConfiguration(before))
        except (yaml.YAMLError, LookupError, TypeError, AttributeError):
            raise StepError(
                f"kube-system/kubeadm-config holds no {_KEY} as kubeadm writes it"
            ) from None
        return config_map, before, after.document

    def _save(self, edit: Edit) -> None:
        for attempts_left in reversed(range(_CONFLICT_ATTEMPTS)):
            config_map, _, after = self._edited(edit)
            config_map["data"][_KEY] = api_server.dump(after)
            try:
                self.api.put(_KUBEADM_CONFIG, config_map)
                return
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT or not attempts_left:
                    raise

    def _find(self, wanted: Object) -> Object | None:
        try:
            return self.api.get(_path(wanted))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def _create(self, wanted: Object) -> None:
        try:
            self.api.post(_path(wanted).rpartition("/")[0], wanted)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:  # Another control plane was first.
                raise

    def _update(self, wanted: Object, fields: Object) -> None:
        self.api.patch(_path(wanted), fields)

    def _delete(self, ours: Object) -> None:
        self.api.delete(_path(ours))


def attach(
    parts: Collection[str], configuration: ClusterConfiguration, loopback: str = api_server.LOOPBACK
) -> None:
    configuration.attach(parts, loopback)
    if "gate" in parts:
        configuration.name_loopback(True)


def _granted(rbac: Object) -> Object:
    """A role's rules, or a binding's subjects."""
    return {key: rbac[key] for key in ("rules", "subjects") if key in rbac}


def _path(wanted: Object) -> str:
    namespace = wanted["metadata"].get("namespace")
    scope = f"/namespaces/{namespace}" if namespace else ""
    resource = f"{wanted['kind'].lower()}s"
    return f"/apis/{wanted['apiVersion']}{scope}/{resource}/{wanted['metadata']['name']}"


def _title(wanted: Object) -> str:
    name = "/".join(filter(None, map(wanted["metadata"].get, ("namespace", "name"))))
    return f"{wanted['kind']} {name}"

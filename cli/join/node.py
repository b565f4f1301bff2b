"""The steps on a new node: its daemons, kubeadm, and what is left to do after kubeadm."""

import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from cli import config, options
from cli.join import carried, kubeadm
from cli.join.grant import Grant
from cli.join.printing import SECRETS
from cli.setup import api_server, live, services, settings
from cli.setup.settings import Config
from cli.setup.steps import Machine, StepError, interruptible, poll_until_clear
from cli.ticket import inputs
from kubegate.cluster.api import Api, ApiError
from kubegate.runtime.errors import SettingError
from kubegate.runtime.files import try_lock
from kubegate.runtime.unit_names import service_name
from kubegate.wire.address import HostPort

PROGRESS_FILE = f"{options.STATE_DIR}/join-progress"
TICKET_FILE = "/etc/kubegate/join.ticket"
CA_FILE = "/etc/kubegate/join-ca.crt"
SETUP_TIMEOUT_SECONDS = 1800  # Beyond setup's own deadlines for its turn, a restart and a rollback.
_LOCK = "/run/kubegate-join.lock"
_BOOTSTRAP_KUBECONFIG = "/etc/kubernetes/bootstrap-kubelet.conf"
# The preflight checks that trip over what an unfinished `kubeadm join` leaves on a worker.
_LEFTOVERS = ("FileAvailable--etc-kubernetes-pki-ca.crt", "Port-10250")


class NewNode(ABC):
    """A join. PROGRESS_FILE tells one that broke off from a node that had joined before."""

    def __init__(
        self,
        machine: Machine,
        endpoint: HostPort,
        grant: Grant,
        arguments: kubeadm.Arguments,
        timeout: float,
    ) -> None:
        self.machine, self.endpoint, self.grant = machine, endpoint, grant
        self.arguments, self.timeout = arguments, timeout

    def join(self, discover: Callable[[], bytes]) -> None:
        """`discover` returns the CA, once the cluster has accepted the grant."""
        with _exclusive(self.machine), interruptible():
            if self.has_kubelet_kubeconfig() and not (self.reached("began") or self.reached("ran")):
                raise SettingError(
                    f"this machine has already joined a cluster: it has "
                    f"{options.KUBELET_KUBECONFIG}. To join anew, run `kubeadm reset` first"
                )
            name = self.carry_out(discover)
            self.machine.path(PROGRESS_FILE).unlink()
        click.echo(f"This machine has joined as {name}.")

    @abstractmethod
    def carry_out(self, discover: Callable[[], bytes]) -> str:
        """Do what has not been done yet, and return the Node's name."""

    def has_kubelet_kubeconfig(self) -> bool:
        return self.machine.exists(options.KUBELET_KUBECONFIG)

    def reached(self, stage: str) -> bool:
        """Whether kubeadm last "began", or "ran" to its end, for this cluster and role."""
        return self.machine.read(PROGRESS_FILE) == self._progress(stage)

    def run_kubeadm(
        self,
        server: HostPort,
        ca: bytes,
        ignored: Sequence[str],
        role: kubeadm.ControlPlane | None = None,
    ) -> None:
        self.machine.store(PROGRESS_FILE, self._progress("began"))
        try:
            kubeadm.join(self.arguments, server, ca, self.grant.token, ignored, role)
        finally:  # It holds the token, and a kubeadm that is interrupted leaves it.
            self.machine.discard(_BOOTSTRAP_KUBECONFIG)
        self.machine.store(PROGRESS_FILE, self._progress("ran"))

    def await_node(self) -> str:
        kubeconfig, names = self.machine.path(options.KUBELET_KUBECONFIG), []

        def obstacle() -> str | None:
            if node := live.own_node(kubeconfig):
                names.append(live.name_of(node))
            return None if names else "no Node"

        if poll_until_clear(obstacle, self.timeout):
            raise StepError(
                f"this machine's Node cannot be read after {self.timeout:g} s; see `journalctl -u "
                "kubelet` and `kubegate status`, and run the line again"
            )
        return names[0]

    def set_up(self, role: str, parts: Sequence[str], *flags: str) -> None:
        """`kubegate setup` checks and proves its changes, and says what went wrong."""
        words = ["setup", role, *(f"--part={part}" for part in parts), *flags, "--apply"]
        click.echo(f"Running kubegate {' '.join(words)}")
        try:
            result = subprocess.run([_executable(), *words], timeout=SETUP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise StepError(f"setup has not finished in {SETUP_TIMEOUT_SECONDS} s") from None
        if result.returncode:
            raise StepError("setup failed; mend what it says above, and run the line again")

    def configure(self, changes: Mapping[str, Mapping[str, object]]) -> None:
        file = Config(self.machine.read(settings.FILE))
        before = file.text
        for daemon, values in changes.items():
            file.update(daemon, values)
        if file.text != before:
            self.machine.store(settings.FILE, file.text.encode())

    def _progress(self, stage: str) -> bytes:
        role = "worker" if self.grant.ticket else "control-plane"
        return f"kubeadm {stage} as a {role} of {self.endpoint}\n".encode()


class NewWorker(NewNode):
    """It joins through its proxy, which shows the ticket until the Node exists."""

    def carry_out(self, discover: Callable[[], bytes]) -> str:
        ca = discover()
        ignored = _LEFTOVERS if self.reached("began") else ()
        with self._lent_to_proxy(ca):
            flags = {"balancer": self.endpoint, "ca-file": CA_FILE, "ticket-file": TICKET_FILE}
            self.set_up("worker", self.grant.parts, *(f"--{k}={v}" for k, v in flags.items()))
            if not self.has_kubelet_kubeconfig():
                self.run_kubeadm(config.settings_of("proxy")["listen"], ca, ignored)
            self.await_node()
        return self.await_node()  # This time with the kubelet's certificate alone.

    @contextmanager
    def _lent_to_proxy(self, ca: bytes) -> Iterator[None]:
        """Afterwards the proxy has neither the ticket nor a CA that no rotation would replace."""
        try:
            self.machine.store(TICKET_FILE, self.grant.ticket.encode(), 0o600)
            self.machine.store(CA_FILE, ca)
            yield
        finally:
            self.configure({"proxy": {"ticket-file": None, "ca-file": None}})
            self.machine.discard(TICKET_FILE)
            self.machine.discard(CA_FILE)
            if services.is_installed(self.machine, "proxy"):
                self.machine.run("systemctl", "try-restart", service_name("proxy"))


class NewControlPlane(NewNode):
    """Its address is admitted. Its API server needs the gate and the tunnel from the start."""

    def carry_out(self, discover: Callable[[], bytes]) -> str:
        if not (self.reached("ran") and self.has_kubelet_kubeconfig()):
            self._require_clean_start()
            ca = discover()
            self._start_daemons()
            port = int(self.grant.settings.get("gate", {}).get("port", api_server.DEFAULT_PORT))
            role = kubeadm.ControlPlane(self.grant.certificate_key, port, api_server.PATCHES)
            self.run_kubeadm(self.endpoint, ca, [f"Port-{port}"], role)
        name = self.await_node()
        self.set_up("control-plane", self.grant.parts)
        self._delete_token()
        click.echo("Add this machine to the balancer.")
        return name

    def _require_clean_start(self) -> None:
        if self.machine.exists(api_server.MANIFEST) or self.has_kubelet_kubeconfig():
            raise SettingError(
                "kubeadm broke off after it had begun to make this a control plane, perhaps as a "
                "member of etcd; run `kubeadm reset`, and then the line again"
            )
        needed = carried.needed_files(self.grant.settings)
        if missing := [name for name in needed if not self.machine.exists(name)]:
            raise SettingError(
                f"the other control planes' settings name {', '.join(missing)}; copy that here"
            )

    def _start_daemons(self) -> None:
        self.configure(self.grant.settings)
        for part in self.grant.settings:  # After an earlier try, one may run with other settings.
            if services.is_installed(self.machine, part):
                self.machine.run("systemctl", "stop", service_name(part))
        # Lockdown waits for the identity, which setup can issue only after kubeadm.
        parts = [part for part in self.grant.parts if part != "lockdown"]
        address = self.arguments.advertise_address
        self.set_up("control-plane", parts, *([f"--node-ip={address}"] if address else []))

    def _delete_token(self) -> None:
        """With the certificate key, the token would get the cluster's CAs for the line's holder."""
        try:
            api = Api.from_kubeconfig(self.machine.path(options.ADMIN_KUBECONFIG))
            api.delete(f"{SECRETS}/bootstrap-token-{self.grant.token_id}")
        except ApiError as error:
            inputs.warn(f"cannot delete the bootstrap token {self.grant.token_id}: {error}")


def _executable() -> Path:
    own = Path(sys.argv[0]).absolute()
    return own if own.name == "kubegate" else Path(sys.executable).with_name("kubegate")


@contextmanager
def _exclusive(machine: Machine) -> Iterator[None]:
    descriptor = os.open(machine.path(_LOCK), os.O_CREAT | os.O_RDWR, 0o600)
    try:
        if not try_lock(descriptor):
            raise SettingError("another `kubegate join` is running on this machine")
        yield
    finally:
        os.close(descriptor)

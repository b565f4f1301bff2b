"""The plan for the daemons that dial out: the agent, the proxy and repoint."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from cli import options
from cli.setup import services, settings, units
from cli.setup.services import Installation
from cli.setup.settings import Config
from cli.setup.steps import Machine, Step, StepError, Steps
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.errors import SettingError
from kubegate.wire.address import HostPort
from proxy.repoint.record import RecordFile

USUAL_PARTS = ("agent", "proxy")
PARTS = (*USUAL_PARTS, "lockdown")
_PROXY = "127.0.0.1:7443"


@dataclass(frozen=True)
class Request:
    parts: Collection[str]
    executable: str
    balancer: HostPort | None = None
    ca_file: Path | None = None
    ticket_file: Path | None = None
    pod_cidrs: tuple[str, ...] = ()
    node_ranges: tuple[str, ...] = ()

    @property
    def daemons(self) -> list[str]:
        return [*self.parts, "repoint"] if "proxy" in self.parts else [*self.parts]


def default_parts(machine: Machine) -> Sequence[str]:
    present = [part for part in PARTS if services.is_installed(machine, part)]
    return present if set(USUAL_PARTS).intersection(present) else USUAL_PARTS


def installation(request: Request, config: Config) -> Installation:
    folders = {daemon: config.paths(daemon, "state-dir") for daemon in request.daemons}
    if "proxy" in request.parts:
        kubeconfig = Path(config.effective("repoint").get("kubeconfig", options.KUBELET_KUBECONFIG))
        folders["repoint"].append(str(kubeconfig.parent))
        given = {
            "balancer": request.balancer,
            "ca-file": request.ca_file and request.ca_file.absolute(),
            "ticket-file": request.ticket_file and request.ticket_file.absolute(),
        }
        config.update("proxy", {key: str(value) for key, value in given.items() if value})
    if "lockdown" in request.parts:
        ranges = {"pod-cidr": request.pod_cidrs, "node-range": request.node_ranges}
        config.update("lockdown", {key: list(value) for key, value in ranges.items() if value})
    texts = {
        units.service_name(daemon): units.daemon(daemon, request.executable, *writes_to)
        for daemon, writes_to in folders.items()
    }
    return Installation(texts, config, {})


def install(machine: Machine, request: Request) -> Steps:
    for flag, file in {"--ca-file": request.ca_file, "--ticket-file": request.ticket_file}.items():
        if file:
            _require_in_reach(machine, flag, file.absolute())
    wanted = installation(request, Config(machine.read(settings.FILE)))
    yield from services.install(machine, wanted)


def undo(machine: Machine, request: Request) -> Steps:
    if "proxy" in request.parts and services.is_installed(machine, "proxy"):
        repoint = units.service_name("repoint")
        yield from services.stop(machine, repoint)
        if machine.exists(options.KUBELET_KUBECONFIG):
            yield Step("put the kubelet back on its own server", lambda: _release(machine, request))
        else:  # `kubeadm reset` has run. Its record must not name this cluster to the next one.
            yield from machine.remove(str(RecordFile(Path(options.KUBELET_KUBECONFIG)).path))
        yield from services.remove(machine, repoint)
    for part in request.parts:
        yield from services.uninstall(machine, part, request.executable)
    yield from services.forget_settings(machine, request.parts)


def _require_in_reach(machine: Machine, flag: str, file: Path) -> None:
    """Raise SettingError for a file that the proxy's unit could not read.

    The proxy would start without the file, and the join would hang with no word of why.
    """
    if any(map(file.is_relative_to, units.HIDDEN_FOLDERS)):
        raise SettingError(f"{flag}: the proxy's unit cannot see {file}; move it to /etc/kubegate")
    if not machine.exists(str(file)):
        raise SettingError(f"{flag}: there is no {file}")


def _release(machine: Machine, request: Request) -> None:
    machine.run(request.executable, "repoint", "--undo")
    proxy = Config(machine.read(settings.FILE)).effective("repoint").get("proxy", _PROXY)
    if str(Kubeconfig.load(machine.path(options.KUBELET_KUBECONFIG)).address) == proxy:
        raise StepError(
            f"the proxy stays, because the kubelet knows no other server: name the balancer in "
            f"{options.KUBELET_KUBECONFIG}, restart the kubelet and run this again"
        )

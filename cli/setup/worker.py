"""The plan for the daemons that dial out: the agent, the proxy and repoint.

A node that has all three runs them in one process, unless it is told not to or has customised one.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from cli import options
from cli.setup import services, settings, units
from cli.setup.services import Installation
from cli.setup.settings import Config
from cli.setup.steps import Machine, Step, StepError, Steps, poll_until_clear
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.errors import SettingError
from kubegate.runtime.unit_names import IN_WORKER, WORKER_UNIT, service_name
from kubegate.wire.address import HostPort
from proxy.repoint import hold
from proxy.repoint.record import RecordFile

USUAL_PARTS = ("agent", "proxy")
PARTS = (*USUAL_PARTS, "lockdown")
_PROXY = "127.0.0.1:7443"
_HOLD_SECONDS = 10


@dataclass(frozen=True)
class Request:
    parts: Collection[str]
    executable: str
    balancer: HostPort | None = None
    ca_file: Path | None = None
    ticket_file: Path | None = None
    pod_cidrs: tuple[str, ...] = ()
    node_ranges: tuple[str, ...] = ()
    separate: bool | None = None
    """Whether each daemon gets a process of its own. None leaves that to the node."""
    prefers_one: bool = False
    """Whether a node that is left to decide runs them in one process, where it can."""

    @property
    def daemons(self) -> list[str]:
        return [*self.parts, "repoint"] if "proxy" in self.parts else [*self.parts]


def default_parts(machine: Machine) -> Sequence[str]:
    present = [part for part in PARTS if _has_part(machine, part)]
    return present if set(USUAL_PARTS).intersection(present) else USUAL_PARTS


def kubelet_kubeconfig(machine: Machine) -> str:
    """The file that repoint edits."""
    named = Config(machine.read(settings.FILE)).paths("repoint", "kubeconfig")
    return next(iter(named), options.KUBELET_KUBECONFIG)


def installation(request: Request, config: Config) -> Installation:
    """The units and settings of exactly these parts."""
    folders = {daemon: config.paths(daemon, "state-dir") for daemon in request.daemons}
    kubeconfig = Path(config.effective("repoint").get("kubeconfig", options.KUBELET_KUBECONFIG))
    if "proxy" in request.parts:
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
    texts: dict[str, str] = {}
    combine = request.prefers_one if request.separate is None else not request.separate
    if combine and folders.keys() >= set(IN_WORKER):
        texts |= units.rescue(request.executable, str(kubeconfig), *folders["repoint"])
        folders["worker"] = [each for daemon in IN_WORKER for each in folders.pop(daemon)]
    for daemon, writes_to in folders.items():
        mark = units.SEPARATE if request.separate and daemon in IN_WORKER else ""
        text = units.daemon(daemon, request.executable, *writes_to)
        texts[service_name(daemon)] = mark + text
    return Installation(texts, config, {})


def install(machine: Machine, request: Request) -> Steps:
    for flag, file in {"--ca-file": request.ca_file, "--ticket-file": request.ticket_file}.items():
        if file:
            _require_in_reach(machine, flag, file.absolute())
    config = Config(machine.read(settings.FILE))
    if not set(USUAL_PARTS).intersection(request.parts):
        yield from services.install(machine, installation(request, config))
        return
    if request.separate is None and _was_kept_apart(machine):
        request = replace(request, separate=True)
    obstacle = _why_not_combined(machine, config)
    if obstacle and request.separate is False:
        raise SettingError(f"--combined: {obstacle}")
    parts, prefers_one = list(request.parts), request.prefers_one and not obstacle
    if _is_combined(machine) or (prefers_one and not request.separate):  # They share a process.
        parts += [part for part in USUAL_PARTS if part not in parts and _has_part(machine, part)]
    wanted = installation(replace(request, parts=parts, prefers_one=prefers_one), config)
    if WORKER_UNIT in wanted.units:
        old = (services.uninstall(machine, name, request.executable) for name in IN_WORKER)
        yield from services.install(machine, wanted, make_way=chain.from_iterable(old))
    else:
        rescue = services.uninstall(machine, "rescue", request.executable)
        yield from _replace_combined(machine, services.install(machine, wanted), rescue)


def undo(machine: Machine, request: Request) -> Steps:
    if _is_combined(machine) and set(USUAL_PARTS).intersection(request.parts):
        yield from _undo_combined(machine, request)
    elif "proxy" in request.parts:
        if services.is_installed(machine, "proxy"):
            repoint = service_name("repoint")
            yield from services.stop(machine, repoint)
            yield from _release_kubelet(machine, request)
            yield from services.remove(machine, repoint)
        yield from services.uninstall(machine, "rescue", request.executable)  # If a run was killed.
    for part in request.parts:
        yield from services.uninstall(machine, part, request.executable)
    yield from services.forget_settings(machine, request.parts)


def _undo_combined(machine: Machine, request: Request) -> Steps:
    """Remove the worker's unit. A part that stays gets its own."""
    remove = partial(services.uninstall, machine, executable=request.executable)
    if "proxy" in request.parts:
        yield from remove("repoint")  # It has a unit of its own only if a run was killed.
        yield from _release_kubelet(machine, request)
        yield from remove("rescue")  # The worker's stop would start it.
    staying = Request(
        [part for part in USUAL_PARTS if part not in request.parts], request.executable
    )
    wanted = installation(staying, Config(machine.read(settings.FILE)))
    steps = (replace(step, affects="") for step in services.install(machine, wanted))
    rescue = remove("rescue") if "proxy" in staying.parts else ()
    yield from _replace_combined(machine, steps, rescue)


def _replace_combined(machine: Machine, install: Steps, remove_rescue: Iterable[Step]) -> Steps:
    """Give the daemons units of their own in place of the worker's, if there is one."""
    yield from services.stop(machine, WORKER_UNIT)  # Its aliases hold their names.
    yield from install
    yield from remove_rescue  # Until the proxy is back, the kubelet may need the rescue.
    # While this file is there, a run that follows a killed one knows what is left to do.
    yield from services.remove(machine, WORKER_UNIT)


def _release_kubelet(machine: Machine, request: Request) -> Steps:
    if machine.exists(kubeconfig := kubelet_kubeconfig(machine)):
        yield Step("put the kubelet back on its own server", lambda: _release(machine, request))
    else:  # `kubeadm reset` has run. Its record must not name this cluster to the next one.
        yield from machine.remove(str(RecordFile(Path(kubeconfig)).path))


def _is_combined(machine: Machine) -> bool:
    return services.is_installed(machine, "worker")


def _has_part(machine: Machine, part: str) -> bool:
    """A worker's unit that is disabled has no aliases."""
    has_own = services.is_installed(machine, part) or services.is_pending(machine, part)
    return has_own or (part in USUAL_PARTS and _is_combined(machine))


def _was_kept_apart(machine: Machine) -> bool:
    texts = (machine.read(f"{units.FOLDER}/{service_name(name)}") for name in IN_WORKER)
    return any(text and text.startswith(units.SEPARATE.encode()) for text in texts)


def _why_not_combined(machine: Machine, config: Config) -> str | None:
    """What the operator has set for one daemon, and one process would apply to all or to none."""
    for daemon in IN_WORKER:
        unit = service_name(daemon)
        if services.is_masked(machine, unit):
            return f"{unit} is masked"
        if any(machine.path(f"{units.FOLDER}/{unit}.d").glob("*.conf")):
            return f"the drop-ins in {units.FOLDER}/{unit}.d are for the {daemon} alone"
        for key in ("log-level", "log-format"):
            shared = config.effective("").get(key), config.effective("worker").get(key)
            if config.effective(daemon).get(key) not in shared:
                return f"the {daemon} has a {key} of its own in {settings.FILE}"
    return None


def _require_in_reach(machine: Machine, flag: str, file: Path) -> None:
    """Raise SettingError for a file that the proxy's unit could not read.

    The proxy would start without the file, and the join would hang with no word of why.
    """
    if any(map(file.is_relative_to, units.HIDDEN_FOLDERS)):
        raise SettingError(f"{flag}: the proxy's unit cannot see {file}; move it to /etc/kubegate")
    if not machine.exists(str(file)):
        raise SettingError(f"{flag}: there is no {file}")


def _hold_repoint(machine: Machine, config: Config) -> None:
    """A repoint in the proxy's process cannot be stopped first, and would undo the move."""
    state_dir, *_ = config.paths("repoint", "state-dir") or [options.STATE_DIR]
    folder = machine.path(state_dir)
    locked = f"another program has locked {state_dir}"
    if poll_until_clear(lambda: None if hold.take(folder) else locked, _HOLD_SECONDS):
        raise StepError(locked)


def _release(machine: Machine, request: Request) -> None:
    config, kubeconfig = Config(machine.read(settings.FILE)), kubelet_kubeconfig(machine)
    _hold_repoint(machine, config)
    machine.run(request.executable, "repoint", "--undo")
    proxy = config.effective("repoint").get("proxy", _PROXY)
    if str(Kubeconfig.load(machine.path(kubeconfig)).address) == proxy:
        raise StepError(
            f"the proxy stays, because the kubelet knows no other server: name the balancer in "
            f"{kubeconfig}, restart the kubelet and run this again"
        )

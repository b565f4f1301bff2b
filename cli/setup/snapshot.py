"""All that setup may change on a node, as it was before a run, and the steps that put it back."""

import base64
import json
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Self

from cli.options import ADMIN_KUBECONFIG
from cli.setup import identity, proof, replaced, services, settings, units, worker
from cli.setup.api_server import EGRESS_FILE, MANIFEST, PROBE_PATCH, Object
from cli.setup.certificates import SERVING_KEY
from cli.setup.services import Installation
from cli.setup.settings import Config
from cli.setup.steps import Machine, Step, Steps
from kubegate.runtime.unit_names import IN_WORKER, WORKER_UNIT, service_name
from proxy.repoint import hold

# It outlives a run that is killed, so that the next run can still prove or revert that one's work.
# No daemon may write to /run, and so none can plant files for root to restore.
FILE = f"{services.RUN_FOLDER}/snapshot.json"
# After this long the operator may have edited the files that it would overwrite.
MAX_AGE_SECONDS = 3600
# If one of these is newer, kubeadm has replaced the certificate or the manifest that it holds.
_RENEWED_BY_KUBEADM = (SERVING_KEY, ADMIN_KUBECONFIG)

# In the order in which to stop them: the gate holds the port that the API server needs back, and
# the kubelet must leave the proxy before that goes.
_DAEMONS = ("lockdown", "gate", "tunnel", "worker", *IN_WORKER)
_TRIGGERS = (f"{units.RENEWAL}.timer", f"{units.CLIENT_IP}.path")
_UNITS = (*map(service_name, _DAEMONS), *_TRIGGERS, *units.TRIGGERED)
_OWN_FILES = (settings.FILE, replaced.FILE, identity.KUBECONFIG, EGRESS_FILE, PROBE_PATCH)
_REPOINTING = (service_name("repoint"), WORKER_UNIT)
_LOCKDOWN = service_name("lockdown")
_PROXIES = (service_name("proxy"), WORKER_UNIT)
# What a daemon leaves in force when it stops, and the command that takes it away.
_CLEANUP = {
    _LOCKDOWN: ("lockdown", "remove"),
    **dict.fromkeys(_REPOINTING, ("repoint", "--undo")),
    f"{units.CLIENT_IP}.service": ("client-ip", "remove"),
}


@dataclass
class NodeSnapshot:
    files: dict[str, tuple[str, int] | None]
    """Each file's content in base64 and its mode, or None if there was no such file."""
    running: list[str]
    enabled: list[str]
    working: list[str] = field(default_factory=list)
    """The paths that worked, by the names of their probes."""
    cluster: Object | None = None
    """What `Cluster.snapshot` gave, if the API server answered."""
    used_by_others: list[str] = field(default_factory=list)
    """The parts on which other control planes depended."""
    starting: list[str] = field(default_factory=list)
    """Those of `running` that were not up, as between two crashes. Nothing waits for them."""

    @classmethod
    def take(cls, machine: Machine, more_files: Collection[str] = ()) -> Self:
        def saved(name: str) -> tuple[str, int] | None:
            if (content := machine.read(name)) is None:
                return None
            return base64.b64encode(content).decode(), machine.path(name).stat().st_mode & 0o7777

        names = (*_OWN_FILES, *more_files, *map(_unit_file, _UNITS), MANIFEST)
        present = [unit for unit in _UNITS if services.has_unit(machine, unit)]
        absent = {_unit_file(unit) for unit in _UNITS if unit not in present}
        started = (unit for unit in present if unit not in units.TRIGGERED)
        running = [unit for unit in started if services.is_running(machine, unit)]
        return cls(
            files={name: None if name in absent else saved(name) for name in names},
            running=running,
            starting=[unit for unit in running if services.is_starting(machine, unit)],
            enabled=[unit for unit in present if services.is_enabled(machine, unit)],
        )

    @classmethod
    def of_interrupted_run(cls, machine: Machine) -> Self | None:
        with suppress(OSError, ValueError, TypeError):
            saved_at = machine.path(FILE).stat().st_mtime
            renewed = (machine.path(name) for name in _RENEWED_BY_KUBEADM if machine.exists(name))
            is_current = all(path.stat().st_mtime < saved_at for path in renewed)
            if is_current and time.time() - saved_at < MAX_AGE_SECONDS:
                saved = cls(**json.loads(machine.read(FILE) or b""))
                was_reset = saved.files.get(MANIFEST) and not machine.exists(MANIFEST)
                return None if was_reset else saved
        return None

    def save(self, machine: Machine) -> None:
        machine.store(FILE, json.dumps(asdict(self)).encode(), 0o600)

    def widen(self, now: Self) -> None:
        """Add what an interrupted run did not save, since the one that resumes it may do more."""
        self.files = now.files | self.files
        if self.cluster is None:
            self.cluster, self.used_by_others = now.cluster, now.used_by_others

    def content(self, name: str) -> bytes | None:
        saved = self.files[name]
        return base64.b64decode(saved[0]) if saved else None

    def restore(self, machine: Machine, executable: str) -> Steps:
        """The steps that put the node back.

        Each step is planned after the one before has run, so take them one at a time.
        """
        hold.release()  # The kubelet may need to return to the proxy.
        # The manifest goes first: if it cannot be written, the gate must stay.
        read_by_units = {settings.FILE, *map(_unit_file, _UNITS)}
        yield from self._rewrite(machine, [n for n in self.files if n not in read_by_units])
        for unit in _UNITS:
            if unit not in self.running and services.has_unit(machine, unit):
                needs_cleanup = self._needs_cleanup(machine, unit)
                yield from services.stop(machine, unit)
                if needs_cleanup:
                    cleanup = partial(machine.run, executable, *_CLEANUP[unit])
                    yield Step(f"run `kubegate {' '.join(_CLEANUP[unit])}`", cleanup)
                if self.files[_unit_file(unit)] is None:  # Its name may be due to an alias.
                    yield from machine.remove(_unit_file(unit))
        yield from self._start_again(machine)
        # The identity once more, since its timer ran until now.
        saved_units = [name for name in map(_unit_file, _UNITS) if self.files[name]]
        yield from self._rewrite(machine, [settings.FILE, identity.KUBECONFIG, *saved_units])
        yield Step("reload systemd", partial(machine.run, "systemctl", "daemon-reload"))
        for unit in _UNITS:
            wanted = unit in self.enabled
            if self.files[_unit_file(unit)] and services.is_enabled(machine, unit) != wanted:
                verb = "enable" if wanted else "disable"
                yield Step(f"{verb} {unit}", partial(machine.run, "systemctl", verb, unit))
            services.mark_current(machine, unit)
        for unit in self.starting:
            restart = partial(machine.run, "systemctl", "restart", "--no-block", unit)
            yield Step(f"restart {unit}", restart)

    def _start_again(self, machine: Machine) -> list[Step]:
        # systemd starts no timer or path unit whose service is missing.
        triggered = [unit for unit in units.TRIGGERED if self.files[_unit_file(unit)]]
        texts = {
            unit: (self.content(_unit_file(unit)) or b"").decode()
            for unit in (*triggered, *self.running)
            if unit not in self.starting
        }
        config = Config(self.content(settings.FILE))
        steps = list(services.install(machine, Installation(texts, config, {})))
        # The API server may be back on loopback, so no other unit's failure may keep the gate down.
        at = next((n for n, step in enumerate(steps) if step.affects), len(steps))
        return steps[:at] + sorted(steps[at:], key=lambda step: step.affects != "gate")

    def _needs_cleanup(self, machine: Machine, unit: str) -> bool:
        """Whether this unit, which is about to stop, would leave a change of this run in force."""
        was_started = services.is_running(machine, unit)
        if unit in _REPOINTING:
            is_new = not any(self.files[_unit_file(each)] for each in _REPOINTING)
            proxy_stays = any(each in self.running for each in _PROXIES)
            has_joined = machine.exists(worker.kubelet_kubeconfig(machine))
            return has_joined and (is_new or (was_started and not proxy_stays))
        if unit == _LOCKDOWN and was_started and proof.LOCKDOWN_TABLE not in self.working:
            return True
        return unit in _CLEANUP and not self.files[_unit_file(unit)]

    def _rewrite(self, machine: Machine, names: Collection[str]) -> Steps:
        for name in names:
            saved, content = self.files[name], self.content(name)
            if saved is None or content is None:
                yield from machine.remove(name)
            elif machine.read(name) != content:
                yield Step(f"restore {name}", partial(machine.store, name, content, saved[1]))


def _unit_file(unit: str) -> str:
    return f"{units.FOLDER}/{unit}"

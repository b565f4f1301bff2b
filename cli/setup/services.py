"""Bringing a node's units and config file to a wanted state, and restarting only what changed."""

import os
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cli.config import check_file
from cli.setup import settings, units
from cli.setup.settings import Config
from cli.setup.steps import Machine, Step, StepError, Steps, poll_until_clear
from kubegate.runtime.errors import SettingError
from kubegate.runtime.unit_names import (
    WORKER_UNIT,
    is_worker_alias,
    service_name,
    with_worker_parts,
)

# A file here with a unit's name says that the unit runs with settings older than those on disk, so
# that a run which was interrupted between writing and restarting is finished by the next. A boot
# clears both.
RUN_FOLDER = "/run/kubegate-setup"
HANDOVER_SECONDS = 70  # The gate gives its successor 60 s to start.
_LOG_LINES = 20


@dataclass(frozen=True)
class Installation:
    """What a node gets, apart from its identity."""

    units: Mapping[str, str]
    config: Config
    files: Mapping[str, str]

    @property
    def started(self) -> list[str]:
        """The units to enable: all but those that another starts.

        The proxy comes first, since its kubelet may be waiting for it. The gate comes last: if a
        later unit failed, the gate would be left waiting for the port of an API server that has not
        moved, and would take it at that server's next restart.
        """
        names = [unit for unit in self.units if unit not in units.TRIGGERED]
        first, last = (WORKER_UNIT, service_name("proxy")), service_name("gate")
        return sorted(names, key=lambda unit: (unit not in first, unit == last))

    def all_files(self) -> dict[str, str]:
        config = {} if self.config.is_blank() else {settings.FILE: self.config.text}
        texts = {f"{units.FOLDER}/{unit}": text for unit, text in self.units.items()}
        return {**self.files, **config, **texts}


def is_installed(machine: Machine, daemon: str) -> bool:
    return machine.exists(f"{units.FOLDER}/{service_name(daemon)}")


def is_pending(machine: Machine, daemon: str) -> bool:
    """Whether a run that was interrupted had begun to install the daemon, or to change it."""
    return machine.exists(f"{RUN_FOLDER}/{service_name(daemon)}")


def has_unit(machine: Machine, unit: str) -> bool:
    """Whether the unit has a file of its own."""
    return machine.exists(f"{units.FOLDER}/{unit}") and not is_alias(machine, unit)


def is_alias(machine: Machine, unit: str) -> bool:
    """Whether this is another name of the worker's unit."""
    return is_worker_alias(machine.path(f"{units.FOLDER}/{unit}"))


def is_masked(machine: Machine, unit: str) -> bool:
    return machine.path(f"{units.FOLDER}/{unit}").resolve() == Path(os.devnull)


def is_running(machine: Machine, unit: str) -> bool:
    """Whether systemd runs the unit, or is about to again."""
    return show(machine, unit, "ActiveState") in ("active", "activating", "reloading")


def is_starting(machine: Machine, unit: str) -> bool:
    return show(machine, unit, "ActiveState") == "activating"


def is_enabled(machine: Machine, unit: str) -> bool:
    return show(machine, unit, "UnitFileState") == "enabled"


def check_settings(machine: Machine, daemons: Collection[str]) -> None:
    """Raise SettingError for a slip in the config file, which would stop a daemon at a restart."""
    for daemon in with_worker_parts(*daemons) if machine.exists(settings.FILE) else ():
        check_file(machine.path(settings.FILE), daemon)


def mark_current(machine: Machine, unit: str) -> None:
    """Note that the unit needs no restart to take up its files."""
    machine.discard(f"{RUN_FOLDER}/{unit}")


def install(machine: Machine, wanted: Installation, make_way: Iterable[Step] = ()) -> Steps:
    """`make_way` comes once the files are written, and before any unit starts."""
    for unit in wanted.units:
        if is_masked(machine, unit):
            raise SettingError(f"{unit} is masked: run `systemctl unmask {unit}` first")
    verbs = {unit: verb for unit in wanted.started if (verb := _refresh(machine, wanted, unit))}

    def write(step: Step) -> None:
        for unit, verb in verbs.items():
            machine.store(f"{RUN_FOLDER}/{unit}", verb.encode())
        step.run()

    for name, text in wanted.all_files().items():
        for step in machine.write(name, text):
            yield Step(step.summary, partial(write, step), step.diff)
    yield from make_way
    for unit in wanted.started:
        start, daemon = partial(_start, machine, unit), _daemon_of(unit)
        if show(machine, unit, "ActiveState") != "active":
            yield Step(f"enable and start {unit}", partial(start, "restart"), affects=daemon)
        elif verb := verbs.get(unit):
            yield Step(f"{verb} {unit}", partial(start, verb), affects=daemon)
        elif not is_enabled(machine, unit):
            yield Step(f"enable {unit}", partial(machine.run, "systemctl", "enable", unit))


def stop(machine: Machine, unit: str) -> Steps:
    def run() -> None:
        if _daemon_of(unit) == "gate":
            # No gate follows, so connections must not wait in a port that systemd holds open: a
            # balancer retries a refused one elsewhere. Gates of release 0.1.0 ignore this signal.
            machine.run("systemctl", "kill", "--kill-who=main", "-sWINCH", unit, check=False)
        machine.run("systemctl", "disable", "--now", unit)

    if has_unit(machine, unit):
        yield Step(f"stop and disable {unit}", run, affects=_daemon_of(unit))


def remove(machine: Machine, unit: str) -> Steps:
    def run() -> None:
        machine.discard(f"{units.FOLDER}/{unit}")
        mark_current(machine, unit)
        machine.run("systemctl", "daemon-reload")

    if has_unit(machine, unit):
        yield Step(f"remove {units.FOLDER}/{unit}", run)
    else:
        yield from machine.remove(f"{RUN_FOLDER}/{unit}")


def uninstall(machine: Machine, daemon: str, executable: str) -> Steps:
    yield from stop(machine, service_name(daemon))
    if daemon == "lockdown" and is_installed(machine, daemon):  # Its table outlives it.
        yield Step("remove the firewall table", partial(machine.run, executable, daemon, "remove"))
    yield from remove(machine, service_name(daemon))


def without_settings(machine: Machine, daemons: Collection[str]) -> Config:
    """The config file, less the keys that setup keeps for these daemons."""
    config = Config(machine.read(settings.FILE))
    for daemon in daemons:
        config.update(daemon, dict.fromkeys(settings.MANAGED.get(daemon, ())))
    return config


def forget_settings(machine: Machine, daemons: Collection[str]) -> Steps:
    before, config = Config(machine.read(settings.FILE)).text, without_settings(machine, daemons)
    if config.is_blank():
        yield from machine.remove(settings.FILE)
    elif config.text != before:
        yield from machine.write(settings.FILE, config.text)


def _refresh(machine: Machine, wanted: Installation, unit: str) -> str | None:
    """The systemctl verb that brings a running unit up to date, if it needs one."""
    daemon = _daemon_of(unit)
    pending = machine.read(f"{RUN_FOLDER}/{unit}")
    if (
        pending == b"restart"
        or machine.read(f"{units.FOLDER}/{unit}") != wanted.units[unit].encode()
    ):
        return "restart"
    current = Config(machine.read(settings.FILE))
    readers = with_worker_parts(daemon)
    if pending or any(current.effective(name) != wanted.config.effective(name) for name in readers):
        return "reload" if daemon == "gate" else "restart"
    return None


def _daemon_of(unit: str) -> str:
    return unit.removeprefix("kubegate-").partition(".")[0]


def _start(machine: Machine, unit: str, verb: str) -> None:
    machine.run("systemctl", "daemon-reload")
    machine.run("systemctl", "enable", unit)
    old, since = show(machine, unit, "MainPID"), time.time()

    def failure(what: str) -> StepError:
        cause = _last_error(machine, unit, since)
        return StepError(f"{what}: {cause}" if cause else f"{what}; see `journalctl -u {unit}`")

    try:
        machine.run("systemctl", verb, unit)
    except StepError:
        raise failure(f"{unit} did not {verb}") from None
    if verb == "reload" and not await_successor(machine, unit, old):
        raise failure(f"{unit} still runs with its old settings")
    mark_current(machine, unit)


def _last_error(machine: Machine, unit: str, since: float) -> str | None:
    """The sentence with which the unit's `kubegate` last exited, from the journal."""
    selection = (f"--unit={unit}", f"--since=@{int(since)}", f"--lines={_LOG_LINES}")
    lines = machine.run("journalctl", "--output=cat", *selection, check=False).splitlines()
    errors = (line for line in reversed(lines) if line.startswith("kubegate: "))
    return next(errors, "").removeprefix("kubegate: ") or None


def await_successor(machine: Machine, unit: str, old_pid: str) -> bool:
    """Wait for a reloaded unit to get another main process, and return whether it did."""

    def still_old() -> str | None:
        return old_pid if show(machine, unit, "MainPID") in (old_pid, "0") else None

    return not poll_until_clear(still_old, HANDOVER_SECONDS)


def show(machine: Machine, unit: str, name: str) -> str:
    """One property of a unit, as `systemctl show` gives it."""
    return machine.run("systemctl", "show", "--value", f"--property={name}", unit, check=False)

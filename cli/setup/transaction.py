"""One run of `setup --apply`: check the plan, carry it out, prove it, and else put all back."""

import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import click
import gevent

from admin import formatting
from cli import status
from cli.setup import findings, live, proof, services, snapshot
from cli.setup.findings import Finding, UnsafeChangeError
from cli.setup.proof import Probes
from cli.setup.snapshot import NodeSnapshot
from cli.setup.steps import (
    API_SERVER,
    Machine,
    Step,
    StepError,
    Steps,
    interruptible,
    poll_until_clear,
    run_step,
)
from kubegate.cluster.api import ApiError
from kubegate.runtime.errors import SettingError, describe
from kubegate.runtime.files import try_lock

_LOCK = f"{services.RUN_FOLDER}/lock"
# A key that was trusted a moment ago, or a balancer that is reloading, must not cause a refusal.
SECOND_LOOK_SECONDS = 2.0
_RESUMING = "finish the run that was interrupted"


class _LeftChangedError(StepError):
    """A run failed, and not all of it was put back."""


@dataclass(frozen=True)
class Safety:
    """How the operator wants a run guarded."""

    force: bool = False
    rollback: bool = True
    timeout: float = 300


@dataclass
class RunReport:
    """What a run found and did. It is filled in as the run goes, so a failure leaves it true."""

    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    proved: list[str] = field(default_factory=list)
    changed: bool = False
    """Whether the node differs from before the run, or without --apply, whether it would."""


class SetupChange(ABC):
    """What is asked of a node, and how to tell whether it is safe and whether it worked."""

    def __init__(self, machine: Machine, executable: str) -> None:
        self.machine, self.executable = machine, executable

    @abstractmethod
    def plan(self) -> Steps: ...

    @abstractmethod
    def check(self, steps: Sequence[Step]) -> Iterable[Finding]:
        """Ask the live cluster whether these steps are safe now."""

    @abstractmethod
    def probes(self) -> Probes:
        """The paths that must outlast the change, if they work before it."""

    def promised(self) -> Sequence[str]:
        """The probes that must pass afterwards, whether or not they did before."""
        return ()

    def turn(self) -> AbstractContextManager[None]:
        """Keep other nodes from changing meanwhile."""
        return nullcontext()

    def snapshot(self) -> NodeSnapshot:
        return NodeSnapshot.take(self.machine)

    def restore(self, before: NodeSnapshot) -> Steps:
        return before.restore(self.machine, self.executable)

    def is_worth_restoring(self, before: NodeSnapshot) -> bool:
        return True


@contextmanager
def _changing_nothing() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise StepError(f"nothing was changed: {error}") from None


@_changing_nothing()
def _plan(change: SetupChange) -> list[Step]:
    """Make the whole plan, so that a bad setting is found before anything changes."""
    return list(change.plan())


@_changing_nothing()
def _check(change: SetupChange, steps: Sequence[Step]) -> list[Finding]:
    found = list(change.check(steps))
    if any(finding.refuses for finding in found):
        gevent.sleep(SECOND_LOOK_SECONDS)
        found = list(change.check(steps))
    return found


def preview(change: SetupChange, safety: Safety, outcome: RunReport) -> None:
    """Show the steps, and what the checks say of them."""
    outcome.steps = _plan(change)
    interrupted = NodeSnapshot.of_interrupted_run(change.machine)
    outcome.changed = bool(outcome.steps or interrupted)
    if interrupted:
        click.secho(_RESUMING, bold=True)
    for step in outcome.steps:
        click.secho(step.summary, bold=True)
        click.echo(textwrap.indent(step.diff, "    "), nl=bool(step.diff))
    if outcome.steps and change.machine.is_this_host:
        outcome.findings = _check(change, outcome.steps)
        findings.report(outcome.findings, force=safety.force, apply=False)


def apply(change: SetupChange, safety: Safety, outcome: RunReport) -> None:
    """Make the change. Call it within `exclusive`."""
    machine = change.machine
    before = NodeSnapshot.of_interrupted_run(machine)
    if not before and not _plan(change):
        return
    probes: Probes = {}
    with change.turn(), interruptible():
        try:
            if before:
                _say(_RESUMING)
                before.widen(change.snapshot())
            try:
                outcome.steps = _plan(change)  # Another control plane may have done a shared part.
                with _changing_nothing():
                    probes = change.probes()
                outcome.findings = _check(change, outcome.steps)
                findings.report(outcome.findings, force=safety.force)
            except SettingError:
                if before:  # That this run is refused is no reason to take back one that works.
                    _prove_interrupted(probes, before, safety)
                before = None
                raise
            outcome.changed = bool(outcome.steps or before)
            working = proof.working(probes)
            before = before or _save_snapshot(change, working)
            working += before.working
            outcome.proved = _run_and_prove(change, outcome.steps, probes, working, safety)
        except (Exception, KeyboardInterrupt) as failure:
            outcome.changed = before is not None
            if before is None:
                raise
            verdict = _recover(change, failure, probes, before, safety)
            outcome.changed = isinstance(verdict, _LeftChangedError)
            raise verdict from None
        machine.discard(snapshot.FILE)


def _prove_interrupted(probes: Probes, before: NodeSnapshot, safety: Safety) -> None:
    seconds = min(proof.PROOF_SECONDS, safety.timeout)
    if broken := proof.prove(_worked(probes, before), seconds, safety.timeout):
        raise StepError(f"the run that was interrupted broke {_listed(broken)}")


def _worked(probes: Probes, before: NodeSnapshot) -> Probes:
    return {name: probes[name] for name in before.working if name in probes}


def _save_snapshot(change: SetupChange, working: Sequence[str]) -> NodeSnapshot:
    before = change.snapshot()
    before.working = list(working)
    run_step(Step(f"write {snapshot.FILE}", partial(before.save, change.machine)))
    return before


def _run_and_prove(
    change: SetupChange, steps: Sequence[Step], probes: Probes, working: list[str], safety: Safety
) -> list[str]:
    for step in steps:
        _say(step.summary)
        run_step(step)
    needed = {n: probes[n] for n in (*working, *change.promised()) if n in probes}
    if needed:
        _say(f"prove {len(needed)} path{'s' * (len(needed) > 1)}")
    seconds = min(proof.PROOF_SECONDS, safety.timeout)
    restarted = any(step.affects == API_SERVER for step in steps)
    if broken := proof.prove(needed, seconds, safety.timeout if restarted else seconds):
        raise StepError(f"the change broke {_listed(broken)}")
    return list(needed)


def _recover(
    change: SetupChange,
    failure: BaseException,
    probes: Probes,
    before: NodeSnapshot,
    safety: Safety,
) -> Exception:
    """Put the node back, and return the error that tells the whole story."""
    story = _story(change.machine, failure)
    if not (safety.rollback and change.is_worth_restoring(before)):
        change.machine.discard(snapshot.FILE)
        return _LeftChangedError(f"{story}. The changes so far stay")
    _say("put everything back")
    try:
        # Later steps rely on earlier ones: the proxy may stop only once the kubelet has left it.
        for step in change.restore(before):
            _say(f"  {step.summary}")
            run_step(step)
        change.machine.discard(snapshot.FILE)
        seconds = proof.PROOF_SECONDS
        if broken := proof.prove(_worked(probes, before), seconds, max(seconds, safety.timeout)):
            raise StepError(f"still broken: {_listed(broken)}")
    except (StepError, SettingError) as error:
        return _LeftChangedError(
            f"{story}. Putting it back failed: {formatting.escaped(str(error))}"
        )
    if isinstance(failure, UnsafeChangeError):
        return failure
    return StepError(f"{story}. Everything was put back")


def _story(machine: Machine, failure: BaseException) -> str:
    """The failure, with whatever the daemons say that it does not."""
    if isinstance(failure, KeyboardInterrupt):
        return "the run was interrupted"
    story = describe(failure).removeprefix("nothing was changed: ")
    if not isinstance(failure, UnsafeChangeError):
        for daemon, problem in _problems(machine):
            story += "" if problem in story else f"; the {daemon} says: {problem}"
    return formatting.escaped(story)


def _say(line: str) -> None:
    """Print progress. A terminal that has gone must not stop a change or its rollback."""
    with suppress(OSError):
        click.echo(line)


def _problems(machine: Machine) -> Iterator[tuple[str, str]]:
    for daemon in status.DAEMONS:
        if services.is_installed(machine, daemon) and (report := live.daemon_report(daemon)):
            yield from ((daemon, problem) for problem in status.problems(report))


def _listed(broken: dict[str, str]) -> str:
    """The paths, with those that share a cause named together."""
    by_cause: dict[str, list[str]] = {}
    for name, cause in broken.items():
        by_cause.setdefault(cause, []).append(name)
    return "; ".join(f"{', '.join(names)} ({cause})" for cause, names in by_cause.items())


@contextmanager
def exclusive(machine: Machine, seconds: float) -> Iterator[None]:
    """Wait for any other run on this host. The kernel frees the lock of one that dies."""
    path = machine.path(_LOCK)
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise SettingError(f"cannot write {describe(error)}; run this as root") from None
    try:
        if poll_until_clear(lambda: None if try_lock(descriptor) else "held", seconds):
            raise StepError("nothing was changed: another `kubegate setup` still runs on this host")
        yield
    finally:
        os.close(descriptor)

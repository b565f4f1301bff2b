"""Chooses the target, runs each scenario, and fails if one is over its budget."""

import math
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click

from cli import options
from demo.stack import Stack
from gateway.tickets.kubeconfig import ticket_in
from kubegate.cluster.kubeconfig import Kubeconfig
from kubegate.runtime.documents import read_text
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort
from loadtest.scenarios.drill import command_faults, drill, stack_faults
from loadtest.scenarios.outcome import WATCH_SECONDS, LoadResult, Phase
from loadtest.scenarios.runner import Runner
from loadtest.scenarios.target import Login, Target

USER_CLASSES = {
    "gate": "TicketHolder",
    "proxy": "Kubelet",
    "tunnel": "ApiServer",
    "failover": "Heartbeat",
}


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.argument("scenarios", nargs=-1, type=click.Choice(list(USER_CLASSES)))
@click.option("--users", type=click.IntRange(1), default=20, help="How many at once.")
@click.option("--duration", type=options.DURATION, default="15s", help="Of each steady scenario.")
@click.option("--hold", type=options.DURATION, default="5s", help="How long each fault lasts.")
@click.option("--gap", type=options.DURATION, default="3s", help="The longest stall allowed.")
@click.option("--reports", type=options.DIRECTORY, default="reports", help="For the HTML.")
@click.option("--web", type=options.PORT, help="Serve Locust's page on this loopback port.")
@click.option("--kubeconfig", type=options.FILE, help="Load this deployment, not the demo stack.")
@click.option("--ticket-file", type=options.FILE, help="For a kubeconfig that holds no ticket.")
@click.option("--proxy", "proxies", type=options.HOST_PORT, multiple=True, help="A proxy.")
@click.option("--socket", "sockets", type=options.FILE, multiple=True, help="A tunnel's socket.")
@click.option(
    "--kubelet", "kubelets", type=options.host_port(10250), multiple=True, help="A dial's target."
)
@click.option(
    "--fault",
    "commands",
    nargs=2,
    multiple=True,
    metavar="BREAK MEND",
    help="Two shell commands for the drill.",
)
def main(
    scenarios: Sequence[str],
    users: int,
    duration: float,
    hold: float,
    gap: float,
    reports: Path,
    web: int | None,
    kubeconfig: Path | None,
    commands: Sequence[tuple[str, str]],
    **deployment: Any,
) -> None:
    """Run Locust scenarios; by default, all that the target has the parts for."""
    if not kubeconfig and (commands or any(deployment.values())):
        raise click.UsageError("a deployment's flags need --kubeconfig")
    _end_as_on_ctrl_c(signal.SIGTERM, signal.SIGHUP)
    with ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="kubegate-")))
        if kubeconfig:
            target, faults = _deployment(folder, kubeconfig, **deployment), command_faults(commands)
        else:
            click.echo("Starting the demo stack: real daemons around stand-ins.")
            stack = resources.enter_context(Stack())
            stack.wait_linked()
            target, faults = Target.of_stack(stack, folder), stack_faults(stack)
        chosen = _choose(scenarios, target, bool(faults))
        target.save(folder)
        reports.mkdir(parents=True, exist_ok=True)
        runner, results = Runner(folder, reports, users, web), []
        for name in chosen:
            click.echo(
                f"\n{name}: {users} users" + (f", at http://127.0.0.1:{web}/" if web else "")
            )
            steady, broken = (
                partial(_steady, name, duration, gap),
                partial(drill, faults, hold, gap),
            )
            results += runner.run(
                name, USER_CLASSES[name], broken if name == "failover" else steady
            )
    click.echo("\n".join(["", *_table(results), "", f"Locust's reports are in {reports}."]))
    if any(result.breach for result in results):
        raise click.ClickException("over budget")


def _end_as_on_ctrl_c(*numbers: signal.Signals) -> None:
    """Only the first counts: they often come twice, and the second would cut the clearing up."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, interrupt)


def _deployment(
    folder: Path,
    kubeconfig: Path,
    ticket_file: Path | None,
    proxies: Sequence[HostPort],
    sockets: Sequence[Path],
    kubelets: Sequence[HostPort],
) -> Target:
    try:
        config = Kubeconfig.load(kubeconfig)
        return Target(
            login=Login.of(config, folder),
            gate=str(config.address),
            ticket=read_text(ticket_file).strip() if ticket_file else ticket_in(config),
            proxies=list(map(str, proxies)),
            sockets=list(map(str, sockets)),
            kubelets=list(map(str, kubelets)),
        )
    except (SettingError, OSError) as error:
        raise click.UsageError(describe(error)) from None


def _choose(asked: Sequence[str], target: Target, has_faults: bool) -> Sequence[str]:
    needs = {
        "gate": (target.ticket, "a ticket, in the kubeconfig or --ticket-file"),
        "proxy": (target.proxies, "--proxy"),
        "tunnel": (target.sockets and target.kubelets, "--socket and --kubelet"),
        "failover": (target.proxies and has_faults, "--proxy and --fault"),
    }
    possible = [name for name, (present, _) in needs.items() if present]
    for name in asked or possible or needs:
        if name not in possible:
            raise click.UsageError(f"the {name} scenario needs {needs[name][1]}")
    return asked or possible


def _steady(name: str, duration: float, gap: float) -> Iterator[Phase]:
    time.sleep(duration)
    yield Phase(name, -math.inf, math.inf, gap_allowed=gap + WATCH_SECONDS)


def _table(results: Sequence[LoadResult]) -> Iterator[str]:
    width = max(len(result.phase.name) for result in results)
    yield f"{'':{width}}  requests  failed  worst user  allowed  longest gap"
    for result in results:
        phase = result.phase
        gap = "-" if phase.gap_allowed is None else f"{result.longest_gap:.2f} s"
        yield (
            f"{phase.name:{width}}  {result.requests:8}  {result.failed:6}  {result.worst_user:10}"
            f"  {phase.failures_per_user:7}  {gap:>11}  {result.breach or 'ok'}"
        )


if __name__ == "__main__":
    main(prog_name="python -m loadtest.scenarios")

"""`kubegate doctor`: prove each path from this host, and name what is wrong and its cure."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import click
import gevent

from admin import formatting
from cli import options
from cli.doctor import (
    api_server,
    certificates,
    cluster,
    daemons,
    listeners,
    lockdown,
    network,
    paths,
    permissions,
)
from cli.doctor.host import LocalHost, examine
from cli.doctor.results import Result, Verdict, skipped
from cli.setup.api_server import MANIFEST
from kubegate.cluster.api import ApiError
from kubegate.runtime.errors import SettingError, describe
from kubegate.wire.address import HostPort

Check = Callable[[LocalHost], Iterable[Result]]

CHECKS: dict[str, Check] = {
    "daemons": daemons.check,
    "kubeconfig-path": paths.from_kubeconfig,
    "gate-path": paths.through_gate,
    "tunnel-path": paths.through_tunnel,
    "agent-path": paths.from_agent,
    "proxy-path": paths.through_proxy,
    "certificates": certificates.check,
    "file-permissions": permissions.of_files,
    "api-permissions": permissions.in_the_api,
    "egress": api_server.egress,
    "api-server-address": api_server.bind_address,
    "kubeadm-upgrade": api_server.upgrade,
    "agents": network.agents,
    "pod-ranges": network.pod_ranges,
    "listeners": listeners.check,
    "lockdown": lockdown.check,
    "drift": cluster.drift,
}
_COLOURS = {Verdict.OK: "green", Verdict.NOTE: "yellow", Verdict.PROBLEM: "red"}


@click.command("doctor")
@click.option(
    "--kubeconfig",
    type=options.FILE,
    help="The cluster, and your credentials there."
    "  [default: admin.conf, else kubelet.conf, else $KUBECONFIG or ~/.kube/config]",
)
@click.option(
    "--admin",
    type=options.HOST_PORT,
    multiple=True,
    help="Examine the daemon at this admin address. Repeatable."
    "  [default: each daemon's own, from the config file]",
)
@click.option(
    "--manifest", type=options.FILE, default=MANIFEST, help="The API server's static pod."
)
@click.option(
    "--check",
    "chosen",
    type=click.Choice(list(CHECKS)),
    metavar="NAME",
    multiple=True,
    help="Run only this check, named as in the output. Repeatable.",
)
@click.option("--timeout", type=options.DURATION, default="5s", help="How long each hop may take.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def command(
    kubeconfig: Path | None,
    admin: tuple[HostPort, ...],
    manifest: Path,
    chosen: tuple[str, ...],
    timeout: float,
    as_json: bool,
) -> None:
    """Prove each path from this host and name the broken hop.

    Examines the daemons that run here with the settings that they were started with, changes
    nothing, and exits 1 on a problem. On a node, run it as root.

    \b
    Examples:
      kubegate doctor
      kubegate doctor --kubeconfig with-ticket.kubeconfig
      kubegate doctor --check certificates --check listeners
      kubegate doctor --json | jq '.[] | select(.verdict == "problem")'
    """
    host = examine(kubeconfig, admin, manifest, timeout)
    running = {name: gevent.spawn(_run, CHECKS[name], host) for name in chosen or CHECKS}
    results = [(name, result) for name, job in running.items() for result in job.get()]
    if as_json:
        rows = [{"check": name, **asdict(result)} for name, result in results]
        click.echo(json.dumps(rows, indent=2))
    else:
        click.echo("\n".join(_lines(results)))
    if any(result.verdict is Verdict.PROBLEM for _, result in results):
        raise click.exceptions.Exit(1)


def _run(check: Check, host: LocalHost) -> list[Result]:
    """Run one check. If it cannot get its facts, the result is `skipped` with the cause."""
    results: list[Result] = []
    try:
        results.extend(check(host))
    except (ApiError, OSError, SettingError) as error:
        results.append(skipped(describe(error)))
    return list(dict.fromkeys(results))


def _lines(results: list[tuple[str, Result]]) -> Iterator[str]:
    for name, result in results:
        mark = click.style(f"{result.verdict:8}", fg=_COLOURS.get(result.verdict))
        yield f"{mark} {name}: {formatting.escaped(result.text)}"
        if result.cure:
            yield f"{'':8} cure: {formatting.escaped(result.cure)}"
    count = sum(result.verdict is Verdict.PROBLEM for _, result in results)
    yield f"\n{count or 'No'} problem{'s' * (count != 1)} found."

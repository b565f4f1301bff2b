"""The command behind `make bench`."""

import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from kubegate.runtime.daemon import raise_descriptor_limit
from loadtest.bench import (
    failover,
    flood,
    gate,
    hosts,
    lab,
    lab_stampede,
    latency,
    links,
    page,
    plugin,
    scale,
    stampede,
    throughput,
    view,
    work,
)
from loadtest.bench.peers import KONNECTIVITY_PROGRAMS, find_haproxy
from loadtest.bench.report import Settings, Table
from tests.lab import tools

Section = Callable[[Settings], Iterator[Table]]

GROUPS: dict[str, list[Section]] = {
    "hosts": [hosts.tunnels, hosts.relays, work.work, hosts.worker],
    "throughput": [
        throughput.relay,
        throughput.tunnel,
        throughput.grpc,
        throughput.door,
        throughput.variants,
        latency.fairness,
        latency.distance,
        plugin.plugin,
    ],
    "recovery": [
        links.links,
        failover.failover,
        stampede.stampede,
        failover.calm,
        gate.gate,
        flood.flood,
    ],
    "scale": [scale.fleet, scale.idle, scale.burst, scale.rest, view.view, page.page],
    "lab": [lab.blackhole, lab.kubelet, lab_stampede.stress],
}
SECTIONS = {section.__name__: section for group in GROUPS.values() for section in group}


def _catalogue() -> str:
    lines = ["\b", "Groups and their sections:"]
    for name, group in GROUPS.items():
        lines += [f"  {name}", *(f"    {each.__name__:<10} {each.__doc__}" for each in group)]
    return "\n".join(lines)


@click.command(epilog=_catalogue(), context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *SECTIONS]), metavar="[SECTION]...")
@click.option(
    "--konnectivity",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A folder with konnectivity's programs, proxy-server and proxy-agent.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.01, 60),
    default=1.0,
    help="Of one workload. What is at rest is watched 20 times as long.",
)
@click.option("--rounds", type=click.IntRange(1, 99), default=3, help="Runs behind each median.")
@click.option(
    "--links",
    "sizes",
    type=click.IntRange(1, 8000),
    multiple=True,
    default=(500, 5000),
    help="A size of the simulated fleet. Repeatable.",
)
@click.option(
    "--connections", type=click.IntRange(1, 25000), default=8000, help="Idle ones, at the gate."
)
def main(
    names: tuple[str, ...],
    konnectivity: Path | None,
    seconds: float,
    rounds: int,
    sizes: tuple[int, ...],
    connections: int,
) -> None:
    """Measure KubeGate on this machine, and print Markdown tables.

    Without a section or a group, run every one but `lab`, and `hosts` only where the lab can run.
    """
    for program in KONNECTIVITY_PROGRAMS:
        if konnectivity and not os.access(konnectivity / program, os.X_OK):
            raise click.BadParameter(f"it has no program {program}", param_hint="--konnectivity")
    raise_descriptor_limit()
    settings = Settings(seconds, rounds, sizes, connections, konnectivity)
    click.echo(_preamble(settings))
    for section in _chosen(names):
        for table in section(settings):
            click.echo(table)


def _chosen(names: Sequence[str]) -> list[Section]:
    needing_lab, obstacle = [*GROUPS["hosts"], *GROUPS["lab"]], tools.obstacle()
    if not names and obstacle:
        click.echo(f"Nothing is measured between hosts: {obstacle}.\n")
    usual = [group for group in GROUPS if group != "lab" and not (obstacle and group == "hosts")]
    chosen = [each for name in names or usual for each in GROUPS.get(name) or [SECTIONS[name]]]
    if obstacle and any(section in needing_lab for section in chosen):
        raise click.ClickException(f"the lab cannot run here: {obstacle}")
    return chosen


def _preamble(settings: Settings) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    lines = [
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()},"
        f" Linux {platform.release()}, Python {platform.python_version()},"
        f" load {os.getloadavg()[0]:.1f} at the start.",
        f"Each median is of {settings.rounds} rounds, and a workload runs {settings.seconds:g} s.",
    ]
    if not find_haproxy():
        lines.append("HAProxy is left out on loopback: install the package haproxy.")
    if not settings.konnectivity:
        lines.append("konnectivity is left out: pass --konnectivity.")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main(prog_name="python -m loadtest.bench")

"""`kubegate restart`: take this node's running daemons to the code that is installed now."""

import re
import sys
from pathlib import Path

import click

from cli.setup import services
from cli.setup.steps import Machine, StepError
from kubegate.runtime.unit_names import service_name

# The gate goes first: if the new code cannot start, its reload fails and nothing has stopped.
# repoint follows the proxy, so that it does not take the proxy's restart for a failure.
DAEMONS = ("gate", "tunnel", "agent", "proxy", "repoint", "worker", "lockdown")


@click.command("restart")
def command() -> None:
    """Take this node's running daemons to the installed version.

    The gate hands its sockets to a successor, so it refuses no connection and lets the open ones
    finish. The others restart one after another. A daemon that is stopped stays so, and one whose
    unit runs another installation of KubeGate is left alone. The .deb and the .rpm run this.

    \b
    Examples:
      kubegate restart
    """
    machine = Machine()
    daemons = [daemon for daemon in DAEMONS if _runs_this_installation(machine, daemon)]
    services.check_settings(machine, daemons)
    for daemon in daemons:
        unit = service_name(daemon)
        if daemon == "gate" and _runs_this_python(services.show(machine, unit, "MainPID")):
            _reload(machine, unit)
            click.echo(f"reloaded {unit}")
        else:
            machine.run("systemctl", "restart", unit)
            click.echo(f"restarted {unit}")


def _runs_this_installation(machine: Machine, daemon: str) -> bool:
    unit, ours = service_name(daemon), Path(sys.argv[0]).absolute()
    if services.is_alias(machine, unit) or not services.is_running(machine, unit):
        return False
    program = re.findall(r"path=(\S+)", services.show(machine, unit, "ExecStart"))[0]
    if Path(program).resolve() == ours.resolve():
        return True
    click.echo(
        f"{unit} runs {program}, and is left alone; "
        f"`{ours} setup control-plane --apply` (or `worker`) moves it to this installation"
    )
    return False


def _runs_this_python(pid: str) -> bool:
    """A gate starts its successor on its own Python, whatever its unit says by now."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[0] == sys.executable
    except FileNotFoundError:
        return False


def _reload(machine: Machine, unit: str) -> None:
    old = services.show(machine, unit, "MainPID")
    machine.run("systemctl", "reload", unit)
    if not services.await_successor(machine, unit, old):
        raise StepError(
            f"{unit} got no successor, so every daemon still runs its old code; "
            f"see `journalctl -u {unit}`, and then run `kubegate restart`"
        )

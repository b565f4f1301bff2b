"""What the exec plugin adds to a kubectl call while its ticket is cached."""

import json
import math
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from cli.plugin.sources import LoginSource
from demo.stack import OUTSIDER, Stack
from kubegate.cluster.kubeconfig import Kubeconfig
from loadtest.bench.report import Row, Settings, Table

CALLS_PER_SECOND = 10  # Of --seconds, in each round.
_LOGIN = {"issuer": "https://issuer.invalid", "client-id": "bench"}


class Call(NamedTuple):
    command: Sequence[str]
    variables: Mapping[str, str]


def plugin(settings: Settings) -> Iterator[Table]:
    """The exec plugin with a cached ticket, alone and under kubectl."""
    search = f"{os.environ['PATH']}{os.pathsep}{Path(sys.executable).parent}"
    with Stack(1, 0, parts=["gate"]) as stack:
        env = stack.workspace.env
        env |= {"PATH": search, "XDG_CACHE_HOME": str(stack.dir), "HOME": str(stack.dir)}
        calls = _calls(stack)
        for call in calls.values():
            _time(call, env)
        # In turns, so that each gets the same share of the machine's other work.
        rounds = range(settings.rounds * math.ceil(settings.seconds * CALLS_PER_SECOND))
        taken = [[_time(call, env) for call in calls.values()] for _ in rounds]
    rows: list[Row] = [
        [name, *(1000 * median(part) for part in zip(*times, strict=True))]
        for name, times in zip(calls, zip(*taken, strict=True), strict=True)
    ]
    note = f"Medians of {len(rounds)} calls of {shutil.which('kubegate', path=search)}."
    yield Table("The exec plugin", ["one call of", "wall ms", "CPU ms"], rows, note)


def _calls(stack: Stack) -> dict[str, Call]:
    ticket = stack.dir / "ticket"
    ticket.write_text(stack.ticket())
    server = f"https://{stack.balancer.address_for(OUTSIDER)}"
    own = stack.authority.kubeconfig("outside", stack.operator, server)

    def kubeconfig(name: str, *flags: str) -> Path:
        path = stack.dir / f"{name}.conf"
        stack.kubegate("ticket", "kubeconfig", f"--kubeconfig={own}", f"--output={path}", *flags)
        return path

    # The cache as a login leaves it. The gate takes this ticket as it would the provider's.
    folder = stack.dir / "kubegate"
    folder.mkdir(mode=0o700)
    entry = json.dumps({"ticket": ticket.read_text()})
    (folder / f"{LoginSource(_LOGIN).id}.ticket").write_text(entry)
    sources = {
        "file": [f"--ticket-file={ticket}"],
        "command": [f"--ticket-command=cat {ticket}"],
        "login": [f"--{flag}={value}" for flag, value in _LOGIN.items()],
    }
    files = {name: kubeconfig(name, "--plugin", *flags) for name, flags in sources.items()}
    calls = {"Python, doing nothing": Call([sys.executable, "-c", ""], {})}
    calls |= {f"plugin, {name}": _alone(path) for name, path in files.items()}
    if kubectl := shutil.which("kubectl"):
        fixed = kubeconfig("fixed", f"--ticket-file={ticket}")
        for name, path in (("ticket in proxy-url", fixed), ("plugin, login", files["login"])):
            command = [kubectl, f"--kubeconfig={path}", "get", "--raw=/version"]
            calls[f"kubectl, {name}"] = Call(command, {})
    return calls


def _alone(kubeconfig: Path) -> Call:
    entry = Kubeconfig.load(kubeconfig).user["exec"]
    variables = {each["name"]: each["value"] for each in entry["env"]}
    return Call([entry["command"], *entry["args"]], variables)


def _time(call: Call, env: Mapping[str, str]) -> tuple[float, float]:
    """The seconds on the clock, and those of user and system time."""
    cpu, began = _children_cpu(), time.monotonic()
    subprocess.run(call.command, env={**env, **call.variables}, check=True, stdout=subprocess.PIPE)
    return time.monotonic() - began, _children_cpu() - cpu


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime

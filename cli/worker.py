"""`kubegate worker`."""

import sys
from functools import partial
from typing import TYPE_CHECKING

import click

from cli import agent, config, proxy, repoint

if TYPE_CHECKING:
    from kubegate.runtime.daemon import Daemon

_PARTS = {"proxy": proxy.make_daemon, "agent": agent.make_daemon, "repoint": repoint.make_daemon}


@click.command("worker")
def command() -> None:
    """Run the agent, the proxy and repoint in one process.

    That takes about a third of the memory of three. Each keeps its admin port, and takes its
    settings from its own section of the config file and its own variables. A slip in the
    agent's or repoint's is logged, and the proxy runs without that one.

    Repoint cannot outlive this process, so whatever restarts it should also run `kubegate repoint
    --once` when it ends. The units of `kubegate setup worker` do.

    \b
    Examples:
      kubegate worker
      KUBEGATE_PROXY_BALANCER=lb.example.com:6443 kubegate worker
    """
    from cli.daemon import DaemonGroup
    from kubegate.runtime.daemon import run

    # The proxy is the last to drain, so the kubelet keeps its way while the agent's streams end.
    others = {name: partial(_make, name) for name in ("agent", "repoint")}
    sys.exit(run(DaemonGroup("worker", _make("proxy"), others)))


def _make(name: str) -> "Daemon":
    with config.context_of(name, strict=True) as ctx:
        return _PARTS[name](**config.own_options(ctx))

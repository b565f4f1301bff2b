"""`kubegate worker`."""

import sys

import click

from cli import agent, config, proxy, repoint

# The proxy is the last to drain, so the kubelet keeps its way while the agent's streams end.
_PARTS = {"proxy": proxy.make_daemon, "agent": agent.make_daemon, "repoint": repoint.make_daemon}


@click.command("worker")
def command() -> None:
    """Run the agent, the proxy and repoint in one process.

    That takes about a third of the memory of three. Each keeps its admin port, and takes its
    settings from its own section of the config file and its own variables.

    Repoint cannot outlive this process, so whatever restarts it should also run `kubegate repoint
    --once` when it ends. The units of `kubegate setup worker` do.

    \b
    Examples:
      kubegate worker
      KUBEGATE_PROXY_BALANCER=lb.example.com:6443 kubegate worker
    """
    from cli.daemon import DaemonGroup
    from kubegate.runtime.daemon import run

    daemons = []
    for name, make_daemon in _PARTS.items():
        with config.context_of(name, strict=True) as ctx:
            daemons.append(make_daemon(**config.own_options(ctx)))
    sys.exit(run(DaemonGroup("worker", daemons)))

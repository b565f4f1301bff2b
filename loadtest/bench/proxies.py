"""Many whole proxies in one process, each with its default settings and a port of its own.

    python -m loadtest.bench.proxies KUBECONFIG BALANCER HOST:FIRST_PORT FOLDER COUNT

It prints LINKED once each has found three ready control planes.
"""

import sys
from dataclasses import fields, replace
from pathlib import Path

import gevent

import cli.proxy
from kubegate.runtime import log
from kubegate.runtime.daemon import raise_descriptor_limit
from kubegate.runtime.tasks import Tasks
from kubegate.wire.address import HostPort
from proxy.daemon import ProxyDaemon
from proxy.settings import ProxySettings

LINKED = "every proxy is linked"
CONTROL_PLANES = 3
# Real nodes are not in step, so their probes must not be either.
START_INTERVAL = 0.025


def main(kubeconfig: Path, balancer: HostPort, first: HostPort, folder: Path, count: int) -> None:
    log.configure(level="warning")
    raise_descriptor_limit()
    defaults = cli.proxy.command.make_context("proxy", []).params
    shared = ProxySettings(**{field.name: defaults[field.name] for field in fields(ProxySettings)})
    shared = replace(shared, kubeconfig=kubeconfig, balancer=balancer)
    proxies, tasks = [], Tasks()
    for number in range(count):
        listen = HostPort(first.host, first.port + number)
        proxies.append(ProxyDaemon(replace(shared, listen=listen, state_dir=folder / str(number))))
        proxies[-1].start(tasks)
        gevent.sleep(START_INTERVAL)
    while any(proxy.status().figures["serving"] != CONTROL_PLANES for proxy in proxies):
        gevent.sleep(0.1)
    print(LINKED, flush=True)
    sys.exit(tasks.failure.get())


if __name__ == "__main__":
    file, server, port, state, size = sys.argv[1:]
    main(Path(file), HostPort.parse(server), HostPort.parse(port), Path(state), int(size))

"""The gate's own unit under real systemd."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event

import pytest

from cli.setup import units
from gateway.tickets import configmap
from kubegate.runtime.unit_names import service_name
from tests.gate.wire import client_hello
from tests.lab import Network, wait_for
from tests.oidc.provider import provider
from tests.support import echo_server, read_exactly

UNIT = service_name("gate")
HELLO = client_hello()


@pytest.fixture(scope="module")
def host():
    with Network() as network:
        host = network.add_host("cp1", systemd=True)
        executable = str(Path(sys.executable).with_name("kubegate"))
        host.write(f"{units.FOLDER}/{UNIT}", units.daemon("gate", executable))
        log = f"StandardOutput=append:{host.log('kubegate-gate')}\nStandardError=inherit\n"
        host.write(f"{units.FOLDER}/{UNIT}.d/lab.conf", f"[Service]\nPrivateTmp=no\n{log}")
        settings = f"node-ip: {host.ip}, load-balancer: none, workers: 2, drain-timeout: 1s"
        host.write("/etc/kubegate/config.yaml", f"gate: {{{settings}}}")
        wait_for(
            "systemd", lambda: not host.run(["systemctl", "daemon-reload"], check=False).returncode
        )
        with host.network():
            api_server = echo_server("127.0.0.1", 6443).start()
        host.run(["systemctl", "start", UNIT])
        yield host
        api_server.stop()


def unit(host, name):
    return host.run(["systemctl", "show", "--value", f"--property={name}", UNIT]).stdout.strip()


def relayed(host):
    sock = host.connect(host.ip, 6443, timeout=60)
    sock.sendall(HELLO)
    assert read_exactly(sock, len(HELLO)) == HELLO
    return sock


def test_in_its_sandbox_it_fetches_and_saves_an_issuers_keys(host, tmp_path):
    def status():
        return json.loads(host.run(["curl", "-sS", "http://127.0.0.1:8081/status"]).stdout)

    with ExitStack() as stack:
        with host.network():
            idp = stack.enter_context(provider(tmp_path))
        saved = configmap.issuers_document({idp.url: idp.trusted()})
        host.write("/var/lib/kubegate/issuers.json", json.dumps(saved))
        host.run(["systemctl", "restart", UNIT])
        wait_for("keys", lambda: [row["keys"] for row in status()["tables"]["issuers"]] == [1])
        wait_for("saved keys", lambda: [*host.path("/var/lib/kubegate/issuer-keys").glob("*.json")])
        sockets = host.path("/var/lib/kubegate/gate-processes")
        wait_for("a socket for each process", lambda: len([*sockets.iterdir()]) == 2)


@pytest.mark.parametrize("verb", ["reload", "restart"])
def test_no_connection_is_refused(host, verb):
    done, before = Event(), unit(host, "MainPID")

    def keep_connecting():
        while not done.wait(0.01):
            relayed(host).close()

    with relayed(host) as held, ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(keep_connecting)
        try:
            host.run(["systemctl", verb, UNIT])
            wait_for("new main process", lambda: unit(host, "MainPID") not in (before, "0"))
            if verb == "reload":
                held.sendall(b"x")
                assert held.recv(1) == b"x"
            held.close()
            wait_for("end of the old one", lambda: not host.path(f"/proc/{before}").exists())
            relayed(host).close()
        finally:
            done.set()
        traffic.result()
    assert (unit(host, "SubState"), unit(host, "NRestarts")) == ("running", "0")
    assert unit(host, "NFileDescriptorStore") == "1"


def test_a_killed_gate_comes_back_with_its_workers(host):
    before, restarts = unit(host, "MainPID"), int(unit(host, "NRestarts"))
    host.run(["kill", "-KILL", before])
    wait_for("new main process", lambda: unit(host, "MainPID") not in (before, "0"))
    relayed(host).close()
    metrics = ["curl", "--silent", "http://127.0.0.1:8080/metrics"]
    wait_for("workers", lambda: "gate_workers 2" in host.run(metrics, check=False).stdout)
    assert int(unit(host, "NRestarts")) == restarts + 1


def test_systemd_notices_the_death_of_a_successor_while_the_old_gate_drains(host):
    before, restarts = unit(host, "MainPID"), unit(host, "NRestarts")
    with relayed(host):
        host.run(["systemctl", "reload", UNIT])
        wait_for("successor", lambda: unit(host, "MainPID") not in (before, "0"))
        host.run(["kill", "-KILL", unit(host, "MainPID")])
        wait_for(
            "failure",
            lambda: unit(host, "Result") == "signal" or unit(host, "NRestarts") != restarts,
        )

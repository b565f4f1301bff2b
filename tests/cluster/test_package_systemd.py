"""Upgrades of a running gate by rpm and by the tarball, under real systemd."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from cli.setup import units
from kubegate import __version__
from tests.cluster.test_gate_systemd import UNIT, relayed, unit
from tests.lab import Network, packages, wait_for
from tests.packaging.builds import NEXT_VERSION, built
from tests.support import echo_server

pytestmark = pytest.mark.timeout(900)

CONFIG = "/etc/kubegate/config.yaml"
MAX_CONNECTIONS = 20_000


def by_rpm(version):
    return f"rpm --dbpath /var/lib/rpm -U --nodeps {built('rpm', version)}"


def by_tarball(version):
    tarball = built("tar", version)
    return f"""
        tar xf {tarball} -C /opt
        ln -sfn {tarball.name.removesuffix(".tar.gz")} /opt/kubegate
        ln -sf /opt/kubegate/bin/kubegate /usr/local/bin/kubegate
        kubegate restart
    """


def sh(host, script, **options):
    return host.run(["sh", "-ec", script], env=packages.without_checkout(), timeout=240, **options)


def version(host):
    (report,) = json.loads(sh(host, "kubegate status --json", check=False).stdout)
    return report.get("version")


@contextmanager
def running_gate(install):
    """A host whose gate must relay every connection while the block runs, and one throughout."""
    with Network() as network:
        host = network.add_host("cp1", systemd=True)
        packages.make_installable(host)
        sh(host, install)
        host.write(f"{units.FOLDER}/{UNIT}", units.daemon("gate", "/opt/kubegate/bin/kubegate"))
        host.write(CONFIG, f"gate: {{node-ip: {host.ip}, load-balancer: none, workers: 2}}")
        with host.network():
            api_server = echo_server("127.0.0.1", 6443).start()
        sh(host, f"systemctl daemon-reload; systemctl start {UNIT}")
        done = Event()

        def keep_connecting():
            for _ in range(MAX_CONNECTIONS):
                relayed(host).close()
                if done.wait(0.02):
                    return

        try:
            with relayed(host) as held, ThreadPoolExecutor(1) as pool:
                traffic = pool.submit(keep_connecting)
                try:
                    yield host
                finally:
                    done.set()
                traffic.result()
                held.sendall(b"x")
                assert held.recv(1) == b"x"
            assert unit(host, "NRestarts") == "0"
        finally:
            api_server.stop()


@pytest.mark.parametrize("install", [by_rpm, by_tarball])
def test_an_upgrade_drops_nobody(install):
    with running_gate(install(__version__)) as host:
        assert sh(host, install(NEXT_VERSION)).stdout.endswith(f"reloaded {UNIT}\n")
        wait_for("the next version", lambda: version(host) == NEXT_VERSION)


def test_the_old_gate_serves_on_when_its_successor_cannot_start():
    with running_gate(by_tarball(__version__)) as host:
        good = host.path(CONFIG).read_text()
        host.write(CONFIG, good.replace("load-balancer: none, ", ""))
        result = sh(host, by_tarball(NEXT_VERSION), check=False)
        assert result.returncode == 1
        assert "got no successor" in result.stderr
        assert version(host) == __version__

        host.write(CONFIG, good)
        sh(host, "kubegate restart")
        wait_for("the next version", lambda: version(host) == NEXT_VERSION)

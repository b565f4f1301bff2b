"""`kubegate worker` as a real process, in the place of a host's agent and proxy."""

import json

import pytest

from cli.main import main
from demo.daemon import KUBEGATE
from demo.stack import Stack
from demo.workspace import Process
from tests.support import eventually


@pytest.fixture
def stack():
    with Stack(control_planes=1, workers=1) as stack:
        yield stack


def section_of(daemon):
    """A daemon's flags as its section of the config file."""
    flags = list(map(str, daemon.command[len(KUBEGATE) + 1 :]))
    return {flag.removeprefix("--"): value for flag, value in zip(*[iter(flags)] * 2, strict=True)}


def test_one_process_serves_as_all_three_each_with_its_settings_and_port(stack):
    host, config = stack.workers[0], stack.dir / "worker.json"
    repoint = {
        "kubeconfig": str(host.kubeconfig),
        "state-dir": str(host.state_dir("proxy")),
        "proxy": str(host.proxy_address),
        "restart-command": "true",
        "confirm-within": "0",
        "interval": "200ms",
    }
    sections = {"agent": section_of(host.agent), "proxy": section_of(host.proxy)}
    config.write_text(json.dumps({**sections, "repoint": repoint}))
    for daemon in (host.agent, host.proxy):
        daemon.kill()
    worker = Process(stack.plan.workspace, "worker", [*KUBEGATE, "worker", "--config", config])
    worker.start()

    for name in sections:
        eventually(lambda n=name: host.daemons[n].get("/readyz").status == 200, f"a ready {name}")
        assert host.daemons[name].metric("kubegate_build_info", daemon=name) == 1
    eventually(lambda: str(host.proxy_address) in host.kubeconfig.read_text(), "repointing")
    with stack.client(host.proxy_address, host.identity) as client:
        assert client.get("/version").status == 200
    stack.control_planes[0].dial(host.kubelet.address).close()
    worker.terminate()
    assert worker.wait() == 0
    assert "waiting for a certificate" not in worker.log()


def test_a_slip_in_the_proxys_section_is_named(tmp_path, capsys):
    (config := tmp_path / "config.yaml").write_text("proxy: {listen: 192.0.2.1}")
    assert main(["worker", f"--config={config}"]) == 2
    assert "is not a loopback address" in capsys.readouterr().err


def test_a_slip_in_another_section_leaves_the_kubelet_its_proxy(stack):
    host, config = stack.workers[0], stack.dir / "worker.json"
    slips = {"agent": {"drain-timeout": "soon"}, "repoint": {"undo": True}}
    config.write_text(json.dumps({"proxy": section_of(host.proxy), **slips}))
    host.proxy.kill()
    worker = Process(stack.plan.workspace, "worker", [*KUBEGATE, "worker", "--config", config])
    worker.start()
    eventually(lambda: host.proxy.get("/readyz").status == 200, "a ready proxy")
    for complaint in ("agent.drain-timeout in", "so it cannot keep running"):
        eventually(lambda said=complaint: said in worker.log(), complaint)

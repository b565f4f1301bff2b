import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from cli.main import main

KUBEGATE = Path(sys.executable).with_name("kubegate")
EVERY_PART = {
    "control-plane": ["gate", "tunnel", "agent", "proxy", "lockdown"],
    "worker": ["agent", "proxy", "lockdown"],
}


def setup(*args):
    with patch("kubegate.runtime.log.configure"):
        return main(["setup", *args, "--config=/dev/null"])


@pytest.fixture(scope="module", params=EVERY_PART)
def rendered(request, tmp_path_factory):
    role, folder = request.param, tmp_path_factory.mktemp("rendered")
    flags = [f"--part={part}" for part in EVERY_PART[role]]
    flags += ["--load-balancer=192.0.2.2"] if role == "control-plane" else []
    assert setup(role, f"--render={folder}", f"--executable={KUBEGATE}", *flags) == 0
    return folder


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_units_pass_systemd_analyze_verify(rendered):
    units = sorted(rendered.glob("etc/systemd/system/*"))
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert len(units) >= 4
    assert result.returncode == 0, result.stderr
    assert "kubegate" not in result.stderr  # It only warns of a key that it does not know.


def test_the_cluster_api_example_carries_the_same_files(rendered):
    spec = yaml.safe_load((rendered / "cluster-api.yaml").read_text())["spec"]
    bootstrap = spec.get("kubeadmConfigSpec") or spec["template"]["spec"]
    on_disk = {
        f"/{path.relative_to(rendered)}": path.read_text()
        for path in rendered.glob("etc/**/*")
        if path.is_file()
    }
    assert {file["path"]: file["content"] for file in bootstrap["files"]} == on_disk
    assert "kubegate-agent.service" in bootstrap["preKubeadmCommands"][-1]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["worker", "--undo"], "neither --apply nor --undo"),
        (["control-plane"], "pass --load-balancer"),
        (["control-plane", "--load-balancer=10.0.0.1/8"], "host bits"),
        (["control-plane", "--load-balancer=none", "--load-balancer=192.0.2.2"], "not both"),
        (["control-plane", "--part=tunnel", "--mode=enforce"], "sets up the gate"),
    ],
)
def test_a_bad_setting_gets_one_sentence(tmp_path, capsys, args, complaint):
    assert setup(*args, f"--render={tmp_path}") == 2
    [sentence] = capsys.readouterr().err.splitlines()
    assert complaint in sentence
    assert not any(tmp_path.iterdir())

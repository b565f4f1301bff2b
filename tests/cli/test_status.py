import json

import pytest

from cli import status
from cli.main import main
from demo.workspace import Workspace
from tests.admin.specimen import ODD_NAME, Specimen
from tests.support import echo_server


@pytest.fixture
def workspace():
    with Workspace() as workspace:
        yield workspace


@pytest.fixture(autouse=True)
def addresses(workspace, config_file, monkeypatch, tmp_path):
    """Moves every daemon off its default address, where this machine may run a real one."""
    monkeypatch.setattr(status, "UNIT_FOLDER", tmp_path)

    def configure(**chosen):
        unused = {
            name: f"{workspace.address(0, 1)}:{workspace.free_port()}" for name in status.DAEMONS
        }
        sections = {name: {"admin": str(address)} for name, address in (unused | chosen).items()}
        config_file.write_text(json.dumps(sections))

    configure()
    return configure


def test_daemons_are_found_by_the_config_file(workspace, addresses, capsys):
    tunnel = Specimen(workspace).start().wait_live()
    addresses(tunnel=tunnel.admin)
    assert main(["status", "--timeout", "60s"]) == 0
    header, row = map(str.split, capsys.readouterr().out.splitlines())
    assert header == ["DAEMON", "STATE", "VERSION", "UP", "PAGE"]
    assert (row[0], row[1], row[-1]) == ("tunnel", "ready", tunnel.url)

    tunnel.says(checks=[["nodes", False, "not listed yet"]], warnings=[ODD_NAME])
    assert main(["status", "--timeout", "60s"]) == 1
    output = capsys.readouterr().out
    assert "tunnel: nodes: not listed yet" in output
    assert "\x1b" not in output

    assert main(["status", "--timeout", "60s", "--json"]) == 1
    [report] = json.loads(capsys.readouterr().out)
    assert (report["admin"], report["verdict"]) == (str(tunnel.admin), "not ready")

    tunnel.freeze()
    assert main(["status", "--timeout", "100ms"]) == 1
    assert "no answer" in capsys.readouterr().out


def test_an_absent_daemon_counts_only_where_it_is_installed(addresses, tmp_path, capsys):
    with echo_server() as stranger:
        addresses(gate=stranger.address)
        assert main(["status", "--timeout", "60s"]) == 1
        assert "no daemon listens" in capsys.readouterr().err

        assert main(["status", "--timeout", "60s", "--admin", str(stranger.address)]) == 1
        assert "not a KubeGate admin port" in capsys.readouterr().out

    (tmp_path / "kubegate-agent.service").touch()
    assert main(["status", "--json"]) == 1
    [report] = json.loads(capsys.readouterr().out)
    assert (report["daemon"], report["verdict"]) == ("agent", "not running")

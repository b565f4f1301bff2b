from dataclasses import dataclass

import pytest

from cli.main import main
from demo.stack import Stack


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def stack():
    """One stand-in API server, and no daemon."""
    with Stack(control_planes=1, workers=0, parts=[]) as stack:
        yield stack


@pytest.fixture
def kubegate(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBEGATE_CONFIG", "/dev/null")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))

    def run(*arguments, code=0):
        outcome = Outcome(main(list(map(str, arguments))), *capsys.readouterr())
        assert outcome.code == code, outcome
        return outcome

    return run

import os

import pytest

from cli.main import main
from tests.login.laptop import Laptop
from tests.tickets.conftest import Outcome


@pytest.fixture
def laptop(tmp_path):
    return Laptop(tmp_path / "home")


@pytest.fixture
def kubegate(laptop, capsys, monkeypatch):
    """Runs a command on the laptop, but in this process, which saves starting Python."""
    monkeypatch.chdir(laptop.home)
    for name in os.environ.keys() - laptop.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in laptop.env.items():
        monkeypatch.setenv(name, value)

    def run(*arguments, code=0):
        outcome = Outcome(main(list(map(str, arguments))), *capsys.readouterr())
        assert outcome.code == code, outcome
        return outcome

    return run


@pytest.fixture
def use_plugin(kubegate):
    return lambda *flags, code=0: kubegate(
        "ticket", "kubeconfig", "--plugin", "--in-place", *flags, code=code
    )

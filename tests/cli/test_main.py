import os
import subprocess
import sys

import pytest

from cli.main import main
from demo.daemon import KUBEGATE
from gateway.tickets.keys import SigningKey
from gateway.tickets.ticket import issue
from kubegate import __version__
from tests.cli.commands import leaves


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"kubegate {__version__}\n"


@pytest.mark.parametrize("name", ["", *leaves()])
def test_help_has_an_example_even_beside_a_broken_config_file(name, config_file, capsys):
    config_file.write_text("[")
    assert main([*name.split(), "--help"]) == 0
    assert f"kubegate {name}" in capsys.readouterr().out.partition("Example")[2]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("tu", ["tunnel"]),
        ("ticket rev", ["revoke"]),
        ("gate --proxy-p", ["--proxy-protocol"]),
        ("agent --log-format j", ["json"]),
    ],
)
def test_bash_completes(tmp_path, typed, offered):
    program = tmp_path / "kubegate"
    program.write_text(f'#!/bin/sh\nexec {" ".join(KUBEGATE)} "$@"\n')
    program.chmod(0o755)
    script = f"""
        source <(kubegate completion bash)
        COMP_WORDS=(kubegate {typed}) COMP_CWORD={len(typed.split())}
        _kubegate_completion kubegate
        echo "${{COMPREPLY[@]}}"
    """
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], env=environment, text=True, timeout=60)
    assert output.split() == offered


@pytest.mark.parametrize("command", ["inspect", "trust", "list --kubeconfig"])
def test_an_error_quotes_no_ticket_or_key_that_was_given_as_an_argument(command, capsys):
    key = SigningKey.generate()
    ticket, pem = issue(key, "operator", "kubernetes", 60, 0), key.private_pem().decode()
    for argument, secret in ((ticket, ticket[-40:]), (pem, pem.splitlines()[1][-30:])):
        assert main(["ticket", *command.split(), argument]) == 2
        assert secret not in capsys.readouterr().err


def test_a_node_daemon_loads_no_other_part():
    script = (
        "import sys, cli.main; cli.main.main(['agent', '--help']);"
        "print(*{name.split('.')[0] for name in sys.modules})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert not {"gateway", "proxy", "demo", "jwt"} & set(loaded.splitlines()[-1].split())

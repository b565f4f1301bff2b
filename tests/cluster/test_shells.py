"""What needs the lab's shells: completion in fish and zsh, and the lab's own installer."""

import shutil
import subprocess

from tests.lab.tools import environment
from tests.support import REPOSITORY

# zsh completes only at a terminal.
ZSH = r"""
zmodload zsh/zpty
zpty shell zsh -f
zpty -w shell 'autoload -Uz compinit; compinit -D -u; source <(kubegate completion zsh); echo UP$?'
zpty -r shell seen '*UP[0-9]*'
zpty -n -w shell $'kubegate ticket rev\t\C-aecho GOT$? \n'
zpty -r shell seen $'*GOT[0-9]*\n'
print -r -- $seen
"""


def output(*command):
    return subprocess.check_output(command, env=environment(), text=True, timeout=120)


def test_fish_completes():
    script = "kubegate completion fish | source; complete -C 'kubegate gate --mode '"
    assert output("fish", "--no-config", "-c", script).split() == ["audit", "enforce"]


def test_zsh_completes():
    assert "GOT0 kubegate ticket revoke" in output("zsh", "-f", "-c", ZSH)


def test_the_installer_asks_for_micromamba_before_it_fetches_anything(tmp_path):
    programs, cache = tmp_path / "bin", tmp_path / "cache"
    programs.mkdir()
    for name in ("bash", "mkdir", "realpath", "flock"):
        (programs / name).symlink_to(shutil.which(name))
    (programs / "apt-get").symlink_to(shutil.which("false"))

    bare = {"PATH": str(programs), "KUBE_LAB_CACHE": str(cache)}
    result = subprocess.run(
        [REPOSITORY / "tests/lab/setup"], env=bare, capture_output=True, text=True, timeout=60
    )

    assert result.returncode == 1
    assert "no micromamba on PATH" in result.stderr

"""KubeGate on conda-forge's builds of Python, which lack some names. Needs micromamba."""

import sys
from functools import cache
from pathlib import Path

import pytest

from tests.packaging.test_install import PROJECT, REQUIREMENTS, assert_demo_works, run
from tests.support import REPOSITORY

NEWEST = "python"
PACKAGES = [*PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], "loadtest"]
SCANNER = Path(__file__).with_name("missing_names.py")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    @cache
    def install(spec):
        prefix = tmp_path_factory.mktemp("conda") / "python"
        channel = ("--override-channels", "--channel", "conda-forge")
        run("micromamba", "create", "-qy", "--prefix", prefix, *channel, spec, cwd=prefix.parent)
        return prefix / "bin" / "python"

    return install


def test_the_scanner_finds_what_is_missing(tmp_path):
    source = (
        "import os, nowhere\nfrom socket import socket, NO_SUCH\nos.nothing(os.sep, nowhere.x)\n"
    )
    (tmp_path / "sample.py").write_text(source)
    found = run(sys.executable, SCANNER, ".", cwd=tmp_path)
    assert found.splitlines() == ["sample.py:2: socket.NO_SUCH", "sample.py:3: os.nothing"]


@pytest.mark.parametrize("spec", ["python=3.11", "python=3.12", "python=3.14", NEWEST])
def test_the_source_uses_no_name_that_the_build_lacks(python, spec):
    assert run(python(spec), SCANNER, *PACKAGES, cwd=REPOSITORY) == ""


def test_the_demo_works_on_the_newest(python, tmp_path):
    run(python(NEWEST), "-m", "venv", tmp_path, cwd=tmp_path)
    run(tmp_path / "bin" / "pip", "install", "--constraint", REQUIREMENTS, REPOSITORY, cwd=tmp_path)
    assert_demo_works(tmp_path)

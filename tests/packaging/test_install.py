"""What a user installs works away from the checkout. These tests need a package index."""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import REPOSITORY

REQUIREMENTS = REPOSITORY / "requirements.txt"
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())


def run(*command, cwd):
    env = {
        key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "GIT_"))
    }
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pins(text):
    """Name and version of each line, which must name exactly one version."""
    lines = [line for line in text.splitlines() if line and not line.startswith(("#", "-r "))]
    pinned = {}
    for requirement in map(Requirement, lines):
        assert [each.operator for each in requirement.specifier] == ["=="], str(requirement)
        pinned[canonicalize_name(requirement.name)] = next(iter(requirement.specifier)).version
    return pinned


def pip(environment, *arguments):
    python = environment / "bin" / "python"
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, cwd=environment)


def install(environment, *arguments):
    venv.create(environment, symlinks=True)
    pip(environment, "install", "--no-compile", *arguments)
    return environment


def assert_demo_works(environment):
    assert "All 8 steps passed" in run(environment / "bin" / "kubegate", "demo", cwd=environment)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, uncommitted changes included, as a repository of its own."""
    copy = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in listed.splitlines():
        if (REPOSITORY / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, copy / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Copy"]):
        run("git", *author, *step, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, source, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed_wheel(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("environment"), "--constraint", REQUIREMENTS, wheel)


def test_the_wheel_holds_every_file_of_the_packages_and_no_others(source, wheel):
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == set(run("git", "ls-files", *packages, cwd=source).splitlines())


def test_the_wheel_gives_a_working_demo(installed_wheel):
    assert_demo_works(installed_wheel)


def test_installing_from_git_gives_a_working_demo(source, tmp_path):
    assert_demo_works(install(tmp_path, f"git+file://{source}"))


def test_requirements_txt_is_exactly_what_pyproject_toml_pulls_in(installed_wheel):
    installed = pip(installed_wheel, "freeze", "--exclude", "kubegate")
    assert pins(installed) == pins(REQUIREMENTS.read_text())


def test_the_development_pins_satisfy_the_extras():
    pinned = pins("".join(path.read_text() for path in REPOSITORY.glob("requirements-*.txt")))
    for extra in PROJECT["project"]["optional-dependencies"].values():
        for requirement in map(Requirement, extra):
            assert pinned[canonicalize_name(requirement.name)] in requirement.specifier

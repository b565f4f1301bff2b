"""The self-contained build, as the tarball delivers it. Needs micromamba and a package index."""

import os
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from demo.daemon import KUBEGATE
from distribution import inputs, tree
from distribution.inputs import Lock
from distribution.tools import BuildError
from kubegate import __version__
from tests.gate.rig import rig
from tests.gate.test_restart import await_workers, steady_traffic
from tests.login.laptop import Laptop, finish
from tests.login.stand_in import StandInProvider
from tests.packaging.builds import NEXT_VERSION, built, built_tree
from tests.packaging.test_install import PROJECT, assert_demo_works, run
from tests.pythons.test_conda_forge import SCANNER
from tests.support import eventually, gone

MAX_BYTES = 60_000_000
NEWEST_GLIBC = (2, 28)
PART_OF_GLIBC = re.compile(r"ld-linux.*|lib(c|dl|m|pthread|rt|util)\.so\.\d")
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with a space")
    run("tar", "xf", built("tar"), cwd=folder)
    (root,) = folder.iterdir()
    assert root.name == f"kubegate-{__version__}-linux-{inputs.ARCH}"
    return root.rename(folder / "moved elsewhere")


@pytest.fixture(scope="module")
def binaries(root):
    """What readelf says of each file that is one, whatever its name."""
    files = [path for path in root.rglob("*") if path.is_file()]
    found = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
    assert len(found) > 50
    return {path: run("readelf", "--wide", "-d", "-V", path, cwd=root) for path in found}


@pytest.fixture
def misleading(tmp_path):
    """A folder and variables with which another Python would run the wrong code, or none."""
    for name in ("cli", "click", "gevent", "gateway", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("import os; os._exit(42)")
    return tmp_path, {"PYTHONPATH": str(tmp_path), "PYTHONHOME": str(tmp_path)}


def python(root, code):
    return run(root / tree.INTERPRETER, "-B", "-c", code, cwd=root)


def test_it_is_small_even_when_barely_compressed():
    assert built("tar").stat().st_size <= MAX_BYTES


def test_no_binary_needs_a_glibc_after_2_28(binaries):
    needs = {
        (path.name, tuple(map(int, version.split("."))))
        for path, facts in binaries.items()
        for version in re.findall(r"Name: GLIBC_(\S+)", facts)
    }
    assert len(needs) > len(binaries)
    assert {(name, version) for name, version in needs if version > NEWEST_GLIBC} == set()


def test_no_binary_needs_a_library_of_the_host_but_glibc(binaries):
    shipped = {path.name for path in binaries}
    needed = {name for facts in binaries.values() for name in dynamic(facts, "NEEDED")}
    assert "libssl.so.3" in needed
    assert [name for name in needed - shipped if not PART_OF_GLIBC.fullmatch(name)] == []
    paths = ":".join(path for facts in binaries.values() for path in dynamic(facts, "R.*PATH"))
    assert [path for path in paths.split(":") if not path.startswith("$ORIGIN")] == []


def dynamic(facts, tag):
    return re.findall(rf"\({tag}\).*\[(.*)\]", facts)


def test_everything_inside_has_its_licence(root):
    lock, folder = Lock.read(), root / "share/licenses"
    assert len(list((root / tree.SITE_PACKAGES).glob("*.dist-info"))) == len(lock.wheels)
    for pin in (*lock.conda, *lock.wheels):
        assert pin.sha256 in (folder / "README").read_text()
        texts = [path.read_text() for path in (folder / pin.name).rglob("*") if path.is_file()]
        assert re.search("copyright|permission|licen[cs]e", "".join(texts), re.IGNORECASE), pin


def test_every_module_has_its_bytecode(root):
    for source in (root / "lib").rglob("*.py"):
        assert list(source.parent.glob(f"__pycache__/{source.stem}.*.pyc")), source


def test_its_python_has_splice_and_every_other_name_that_the_source_uses(root):
    assert python(root, "import os; print(os.splice.__name__)") == "splice\n"
    assert (
        run(root / tree.INTERPRETER, "-B", SCANNER, *PACKAGES, cwd=root / tree.SITE_PACKAGES) == ""
    )


def test_openssl_takes_no_settings_from_a_folder_that_any_user_could_make(root):
    default = python(root, "import ssl; print(ssl.get_default_verify_paths().openssl_cafile)")
    assert default == "/opt/kubegate/ssl/cert.pem\n"


def test_it_runs_through_links_and_ignores_the_hosts_python_settings(root, misleading):
    folder, variables = misleading
    (folder / "absolute").symlink_to(root / tree.COMMAND)
    (folder / "sub").mkdir()
    (folder / "sub/relative").symlink_to("../absolute")
    env = {"PATH": os.defpath, "PYTHONINSPECT": "1", "PYTHONVERBOSE": "1"} | variables
    result = subprocess.run(
        ["sub/relative", "--version"], cwd=folder, env=env, capture_output=True, timeout=60
    )
    assert (result.stdout.decode(), result.stderr) == (f"kubegate {__version__}\n", b"")


def test_the_demo_works(root):
    assert_demo_works(root)


def test_a_gate_outlives_its_files_and_hands_over_to_the_next_version(root, misleading):
    folder, variables = misleading
    old, current = shutil.copytree(root, folder / "old"), folder / "current"
    current.symlink_to(old)
    with rig("--workers=2", autostart=False) as r:
        r.gate.command[: len(KUBEGATE)] = [str(current / tree.COMMAND)]
        r.gate.env |= variables
        r.gate.start().wait_ready()
        pids = await_workers(r, 2)
        assert str(old / "lib/libstdc++.so.6") in Path(f"/proc/{pids[1]}/maps").read_text()

        shutil.rmtree(old)
        with r.holder(r.ticket()) as client, steady_traffic(r):
            assert client.get("/version").status == 200
            for page in ("/", "/metrics", "/status", "/readyz"):
                assert r.gate.get(page).status == 200
            current.unlink()
            current.symlink_to(built_tree(NEXT_VERSION))
            os.kill(r.gate.pid, signal.SIGHUP)
            await_workers(r, 2, without=pids)
            assert r.gate.status()["version"] == NEXT_VERSION
            assert (client.get("/version").status, client.connections) == (200, 1)
        assert r.gate.wait() == 0
        eventually(lambda: all(map(gone, pids)), "the old workers to leave")
        assert "Traceback" not in r.gate.log()


def test_an_input_with_another_checksum_stops_the_build(tmp_path):
    lock = Lock.read()
    with pytest.raises(BuildError, match=f"not the locked checksum: {lock.conda[1].name}"):
        inputs.install_conda([replace(lock.conda[1], sha256="0" * 64)], tmp_path / "conda")
    with pytest.raises(BuildError, match="DO NOT MATCH THE HASHES"):
        inputs.install_wheels([replace(lock.wheels[0], sha256="0" * 64)], tmp_path / "site")


def test_it_brings_the_login_and_its_plugin_loads_no_library(root, tmp_path, authority):
    laptop = Laptop(tmp_path / "home")
    laptop.program("kubegate", f"exec '{root / tree.COMMAND}' \"$@\"")
    laptop.write_kubeconfig({})
    with StandInProvider(authority) as provider:
        flags = ("--plugin", "--in-place", "--flow=device", *provider.flags)
        laptop.run("kubegate", "ticket", "kubeconfig", *flags)
        token = laptop.credential(interactive=True)["token"]
    start = f"'{root / tree.INTERPRETER}' -I -B -X importtime '{root}/libexec/start.py'"
    laptop.program("kubegate", f'exec {start} "$@"')
    cached = finish(laptop.start_plugin())
    assert token in cached.stdout
    loaded = {line.split()[-1] for line in cached.stderr.splitlines()}
    assert "json" in loaded
    assert not loaded & {"click", "gevent", "cryptography", "requests"}

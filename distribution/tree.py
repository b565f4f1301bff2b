"""The self-contained tree. It holds no link and no path of its own, so it runs from anywhere.

    bin/kubegate       the command, a shell script
    libexec/kubegate   Python itself, under the name that `ps` and `ss` should show
    libexec/start.py   what the command has Python run
    lib/               shared libraries, the standard library, the wheels and KubeGate
    share/             shell completions, licences and the changelog

Where there is no shell, `libexec/kubegate -I -B libexec/start.py` is the command. A running gate
starts its successor by those two paths, so no release may rename them.
"""

import shutil
import tempfile
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from distribution import inputs, licenses
from distribution.inputs import PREFIX, PYTHON, SHARED_LIBRARIES, Lock
from distribution.tools import FILES, REPOSITORY, run

COMMAND = "bin/kubegate"
INTERPRETER = "libexec/kubegate"
STANDARD_LIBRARY = f"lib/python{PYTHON}"
SITE_PACKAGES = f"{STANDARD_LIBRARY}/site-packages"
COMPLETIONS = {
    "bash": "share/bash-completion/completions/kubegate",
    "zsh": "share/zsh/site-functions/_kubegate",
    "fish": "share/fish/vendor_completions.d/kubegate.fish",
}
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())

# Tools for developers, and modules whose shared libraries are not shipped.
_UNUSED_IN_STANDARD_LIBRARY = (
    *("__pycache__", "config-*", "site-packages", "_sysconfigdata_*_conda*", "*.orig"),
    *("distutils", "ensurepip", "idlelib", "lib2to3", "pydoc_data", "test", "venv"),
    *("_test*", "_xx*", "xx*", "_ctypes_test.*", "turtle*", "tkinter", "_tkinter.*"),
    *("curses", "_curses*", "readline.*", "sqlite3", "_sqlite3.*", "_crypt.*", "nis.*", "_uuid.*"),
)
_UNUSED_IN_WHEELS = ("bin", "include", "gevent/tests", "gevent/testing", "greenlet/tests")
_C_SOURCES = (".c", ".cpp", ".h", ".hpp")


def build(tree: Path, lock: Lock) -> None:
    """Make the tree in a folder that does not exist yet."""
    with tempfile.TemporaryDirectory() as scratch:
        conda = Path(scratch, "conda")
        records = inputs.install_conda(lock.conda, conda)
        _add_python(tree, conda)
    _add_wheels(tree / SITE_PACKAGES, lock)
    _add_kubegate(tree)
    _add_licenses(tree, lock, records)
    _compile(tree)
    for shell, name in COMPLETIONS.items():
        _write(tree / name, run(tree / COMMAND, "completion", shell))
    for path in (tree, *tree.rglob("*")):
        runs = path.is_dir() or path in (tree / COMMAND, tree / INTERPRETER)
        path.chmod(0o755 if runs else 0o644)


def version_of(tree: Path) -> str:
    return run(tree / COMMAND, "--version").split()[-1]


def _add_python(tree: Path, conda: Path) -> None:
    unused = shutil.ignore_patterns(*_UNUSED_IN_STANDARD_LIBRARY)
    shutil.copytree(conda / STANDARD_LIBRARY, tree / STANDARD_LIBRARY, ignore=unused)
    _copy(conda / f"bin/python{PYTHON}", tree / INTERPRETER)
    for names in SHARED_LIBRARIES.values():
        for name in names:
            _copy(conda / "lib" / name, tree / "lib" / name)
    run("strip", "--strip-debug", tree / INTERPRETER, *tree.rglob("*.so"), *tree.glob("lib/*.so.*"))
    # This file fixes sys.path, also for the Python processes that a daemon starts without -I.
    folders = (STANDARD_LIBRARY, f"{STANDARD_LIBRARY}/lib-dynload", SITE_PACKAGES)
    _write(tree / f"{INTERPRETER}._pth", "".join(f"../{folder}\n" for folder in folders))


def _add_wheels(site: Path, lock: Lock) -> None:
    inputs.install_wheels(lock.wheels, site)
    for name in _UNUSED_IN_WHEELS:
        shutil.rmtree(site / name, ignore_errors=True)
    # A RECORD lists the files removed here, and the checksums of scripts that name pip's Python.
    _remove(path for path in site.rglob("*") if path.suffix in _C_SOURCES or path.name == "RECORD")


def _add_kubegate(tree: Path) -> None:
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *packages)
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            _copy(REPOSITORY / name, tree / SITE_PACKAGES / name)
    _copy(FILES / "kubegate", tree / COMMAND)
    _copy(FILES / "start.py", tree / "libexec/start.py")
    _copy(REPOSITORY / "CHANGELOG.md", tree / "share/CHANGELOG.md")


def _add_licenses(tree: Path, lock: Lock, records: Mapping[str, Any]) -> None:
    components = [
        *(licenses.of_conda_package(pin, records[pin.name]) for pin in lock.conda),
        *(licenses.of_wheel(pin, tree / SITE_PACKAGES) for pin in lock.wheels),
    ]
    folder = tree / "share/licenses"
    _copy(REPOSITORY / "LICENSE", folder / "kubegate/LICENSE")
    for component in components:
        for name, source in component.texts.items():
            _copy(source, folder / component.pin.name / name)
    _write(folder / "README", licenses.index(components))


def _compile(tree: Path) -> None:
    """Bytecode that is checked by its source's hash holds whatever becomes of the files' times."""
    run(
        *(tree / INTERPRETER, "-I", "-B", "-m", "compileall", "-q", "-f", "-s", tree, "-p", PREFIX),
        *("--invalidation-mode=checked-hash", tree / STANDARD_LIBRARY),
    )


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _write(target: Path, text: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text)


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        path.unlink()

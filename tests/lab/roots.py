"""Root file systems with no Python, in which a lab host runs commands. They are cached."""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.lab import tools
from tests.lab.hosts import Host

_ROOT = "/run/root"
_MOUNT = f"""
mkdir -p {_ROOT} /run/.root/upper /run/.root/scratch
mount -t overlay -o lowerdir="$1",upperdir=/run/.root/upper,workdir=/run/.root/scratch root {_ROOT}
cd {_ROOT}
mkdir -p proc dev tmp
mount -t proc proc proc
mount -t tmpfs tmpfs tmp
mount -t tmpfs tmpfs dev
cp -a /dev/null /dev/urandom dev
"""


def debian() -> Path:
    """The least that debootstrap installs, with rpm and the CA roots."""

    def make(folder: Path) -> None:
        query = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Codename: bookworm"]
        mirror = subprocess.check_output(query, text=True).split()[0]
        options = ["--variant=minbase", "--include=rpm,ca-certificates"]
        subprocess.run(["debootstrap", *options, "bookworm", folder, mirror], check=True)

    return _cached("debian-root", make)


def oldest_glibc() -> Path:
    """Nothing but BusyBox and glibc 2.28, as conda-forge repackages it from a RHEL 8 rebuild."""

    def make(folder: Path) -> None:
        conda = folder.with_suffix(".conda")
        create = ["micromamba", "create", "-qy", f"--prefix={conda}", "--channel=conda-forge"]
        subprocess.run([*create, "sysroot_linux-64=2.28"], check=True)
        (libraries,) = conda.glob("*/sysroot/lib64")
        shutil.copytree(libraries, folder / "lib64", symlinks=True)
        shutil.rmtree(conda)
        (folder / "bin").mkdir()
        shutil.copy(tools.BUSYBOX, folder / "bin")
        subprocess.run([folder / "bin/busybox", "--install", folder / "bin"], check=True)

    return _cached("glibc-2.28-root", make)


def _cached(name: str, make: Callable[[Path], None]) -> Path:
    folder, draft = tools.CACHE / name, tools.CACHE / f"{name}.draft"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        make(draft)
        draft.rename(folder)
    return folder


class Root:
    """A host's throwaway copy of one of these."""

    def __init__(self, host: Host, source: Path) -> None:
        self._host = host
        host.run(["sh", "-ec", _MOUNT, "mount", source])

    def path(self, name: str) -> Path:
        return self._host.path(_ROOT + name)

    def add(self, file: Path) -> str:
        shutil.copy(file, self.path("/tmp"))
        return f"/tmp/{file.name}"

    def make_read_only(self) -> None:
        """All but /tmp."""
        self._host.run(["mount", "-o", "remount,ro,bind", _ROOT])

    def sh(self, script: str, **options: Any) -> subprocess.CompletedProcess[str]:
        clean = [
            "/bin/env",
            "-i",
            "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME=/root",
        ]
        command = ["chroot", _ROOT, *clean, "sh", "-euc", script]
        return self._host.run(command, timeout=240, **options)

"""Python from conda-forge and the libraries' wheels, each pinned by its SHA-256 in a lock file.

`python -m distribution.inputs` writes the lock file for this machine's architecture.
"""

import hashlib
import json
import platform
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import click
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from distribution.tools import REPOSITORY, BuildError, run

ARCH = platform.machine()
PYTHON = "3.11"  # The version that the tests run on.
GLIBC = (2, 28)  # RHEL 8's, the oldest of the distributions that kubeadm clusters run on.
# The image's own glibc: AlmaLinux 9's, as conda-forge repackages it. 2.28 there lacks later fixes,
# and 2.39 needs a processor with AVX2.
IMAGE_GLIBC = "2.34"
SYSROOT = "sysroot_linux-64" if ARCH == "x86_64" else f"sysroot_linux-{ARCH}"
PREFIX = "/opt/kubegate"
LOCK_FILE = Path(__file__).with_name(f"lock-{ARCH}.json")
REQUIREMENTS = REPOSITORY / "requirements.txt"
# The packages have no pip with which to add an extra, so they bring this one.
LOGIN_REQUIREMENTS = REPOSITORY / "requirements-login.txt"

# The conda packages that are shipped beside Python, each with the one or two libraries wanted of
# it. The wheels expect the last two of the host, and a minimal image lacks them.
SHARED_LIBRARIES = {
    "bzip2": ["libbz2.so.1.0"],
    "libexpat": ["libexpat.so.1"],
    "libffi": ["libffi.so.8"],
    "liblzma": ["liblzma.so.5"],
    "libzlib": ["libz.so.1"],
    "openssl": ["libcrypto.so.3", "libssl.so.3"],
    "libgcc": ["libgcc_s.so.1"],
    "libstdcxx": ["libstdc++.so.6"],
}

_OLDEST_GLIBC = ".".join(map(str, GLIBC))
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
_GLIBC_OF_MANYLINUX2014 = 17
_WHEELS_ONLY = (
    "--no-deps",
    "--only-binary=:all:",
    f"--python-version={PYTHON}",
    f"--platform=manylinux2014_{ARCH}",
    *(f"--platform=manylinux_2_{n}_{ARCH}" for n in range(GLIBC[1], _GLIBC_OF_MANYLINUX2014, -1)),
    f"--platform=manylinux_2_{_GLIBC_OF_MANYLINUX2014}_{ARCH}",
)


@dataclass(frozen=True, order=True)
class Pin:
    name: str
    version: str
    build: str
    """conda's build string, or a wheel's tags."""
    sha256: str


@dataclass(frozen=True)
class Lock:
    conda: list[Pin]
    wheels: list[Pin]
    glibc: Pin
    """For the image alone."""

    @classmethod
    def read(cls, path: Path = LOCK_FILE, requirements: Path = REQUIREMENTS) -> Self:
        """Raises BuildError unless the lock has exactly the versions of the requirements."""
        if not path.exists():
            raise BuildError(f"there is no {path.name}; run `make dist-lock`")
        stored = json.loads(path.read_text())
        conda, wheels = ([Pin(**pin) for pin in stored[kind]] for kind in ("conda", "wheels"))
        lock = cls(conda, wheels, Pin(**stored["glibc"]))
        locked = {f"{pin.name}=={pin.version}" for pin in lock.wheels}
        if differing := locked ^ (_required(requirements) | _required(LOGIN_REQUIREMENTS)):
            raise BuildError(
                f"{path.name} and {requirements.name} differ in {', '.join(sorted(differing))}; "
                "run `make dist-lock`"
            )
        return lock


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def install_conda(pins: Iterable[Pin], prefix: Path, glibc: str = _OLDEST_GLIBC) -> dict[str, Any]:
    """Install these packages, and return conda's record of each, by name."""
    wanted = set(pins)
    specs = [f"{pin.name}={pin.version}={pin.build}" for pin in sorted(wanted)]
    records = _create_environment(prefix, "--no-deps", *specs, glibc=glibc)
    if differing := {pin.name for pin in wanted - set(map(_pin_of_record, records.values()))}:
        raise BuildError(f"not the locked checksum: {', '.join(sorted(differing))}")
    return records


def install_wheels(pins: Iterable[Pin], target: Path) -> None:
    with tempfile.NamedTemporaryFile("w") as listing:
        listing.writelines(f"{p.name}=={p.version} --hash=sha256:{p.sha256}\n" for p in pins)
        listing.flush()
        options = ("--require-hashes", "--no-compile", "--ignore-installed", f"--target={target}")
        run(*_PIP, "install", *_WHEELS_ONLY, *options, f"--requirement={listing.name}")


def _required(requirements: Path) -> set[str]:
    lines = [line for line in requirements.read_text().splitlines() if line and line[0] != "#"]
    return {f"{canonicalize_name(r.name)}{r.specifier}" for r in map(Requirement, lines)}


def _create_environment(
    prefix: Path, *arguments: str, glibc: str = _OLDEST_GLIBC
) -> dict[str, Any]:
    # OpenSSL reads its settings from below the prefix that is written into it. That must not be
    # a temporary folder, which any user of a node could make.
    run(
        *("micromamba", "create", "--quiet", "--yes", "--no-pyc", f"--prefix={prefix}"),
        *(f"--relocate-prefix={PREFIX}", "--override-channels", "--channel=conda-forge"),
        *arguments,
        CONDA_OVERRIDE_GLIBC=glibc,
    )
    records = (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json"))
    return {record["name"]: record for record in records}


def _pin_of_record(record: Any) -> Pin:
    """micromamba has checked the download against the checksum in this record."""
    return Pin(record["name"], record["version"], record["build"], record["sha256"])


def _pin_of_wheel(path: Path) -> Pin:
    name, version, _, _ = parse_wheel_filename(path.name)
    return Pin(name, str(version), path.stem.split("-", 2)[2], sha256(path))


@click.command()
def write_lock() -> None:
    """Pin the newest Python of the chosen series, the wheels of the requirements, and glibc."""
    with tempfile.TemporaryDirectory() as scratch:
        records = _create_environment(Path(scratch, "conda"), f"python={PYTHON}", *SHARED_LIBRARIES)
        listings = (f"--requirement={each}" for each in (REQUIREMENTS, LOGIN_REQUIREMENTS))
        run(*_PIP, "download", *_WHEELS_ONLY, f"--dest={scratch}", *listings)
        sysroot = _create_environment(
            Path(scratch, "glibc"), "--no-deps", f"{SYSROOT}={IMAGE_GLIBC}", glibc=IMAGE_GLIBC
        )
        lock = Lock(
            conda=[_pin_of_record(records[name]) for name in ("python", *SHARED_LIBRARIES)],
            wheels=sorted(map(_pin_of_wheel, Path(scratch).glob("*.whl"))),
            glibc=_pin_of_record(sysroot[SYSROOT]),
        )
    LOCK_FILE.write_text(json.dumps(asdict(lock), indent=2) + "\n")


if __name__ == "__main__":
    write_lock()

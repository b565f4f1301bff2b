"""Packs the tree as a tarball, a .deb, an .rpm and an image, each the same on every build."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from string import Template

from distribution import image
from distribution.inputs import ARCH, GLIBC, PREFIX, Lock, sha256
from distribution.tools import FILES, run
from distribution.tree import COMMAND, COMPLETIONS, PROJECT

_DEBIAN_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Release:
    tree: Path
    version: str
    timestamp: int
    """The time that every file gets, in seconds since 1970."""
    quick: bool = False
    """Compress as little as possible, for tests."""


def tarball(release: Release, folder: Path) -> Path:
    name = f"kubegate-{release.version}-linux-{ARCH}"
    archive = folder / f"{name}.tar.gz"
    run(
        *("tar", "--create", f"--file={archive}", f"--directory={release.tree}", "--format=gnu"),
        *("--sort=name", f"--mtime=@{release.timestamp}", "--numeric-owner", "--hard-dereference"),
        *("--owner=0", "--group=0", rf"--transform=s/^\./{name}/"),
        f"--use-compress-program=gzip --no-name -{1 if release.quick else 9}",
        ".",
    )
    return archive


def deb(release: Release, folder: Path) -> Path:
    archive = folder / f"kubegate_{release.version}_{_DEBIAN_ARCH[ARCH]}.deb"
    with _installed(release, zsh="share/zsh/vendor-completions/_kubegate") as root:
        _link(root, "usr/share/doc/kubegate/copyright", "share/licenses/README")
        files = sorted(path for path in release.tree.rglob("*") if path.is_file())
        kibibytes = sum(path.stat().st_size for path in files) // 1024
        control = root / "DEBIAN"
        control.mkdir()
        control.chmod(0o755)
        (control / "control").write_text(_fill("deb-control", release, size=str(kibibytes)))
        (control / "md5sums").write_text(_md5sums(release.tree, files))
        for name in ("postinst", "prerm"):
            (control / name).write_text(_fill(f"deb-{name}", release))
        for path in control.iterdir():
            path.chmod(0o755 if path.name in ("postinst", "prerm") else 0o644)
        _normalize(root, release)
        # xz, since the dpkg of Debian 11 reads no zstd.
        compression = ("-Zgzip", "-z1") if release.quick else ("-Zxz", "-z6")
        run(
            *("dpkg-deb", "--root-owner-group", *compression, "--build", root, archive),
            SOURCE_DATE_EPOCH=str(release.timestamp),
        )
    return archive


def rpm(release: Release, folder: Path) -> Path:
    archive = folder / f"kubegate-{release.version}-1.{ARCH}.rpm"
    with _installed(release, zsh=COMPLETIONS["zsh"]) as root:
        _normalize(root, release)
        spec = root.with_name("kubegate.spec")
        payload = "w1.gzdio" if release.quick else "w6.xzdio"
        spec.write_text(_fill("kubegate.spec", release, payload=payload))
        run(
            *("rpmbuild", "-bb", "--quiet", "--noclean", f"--buildroot={root}", spec),
            *(f"--define=_topdir {root.parent}", f"--define=_rpmdir {folder}"),
            *(f"--define=_rpmfilename {archive.name}", f"--dbpath={root.with_name('db')}"),
            SOURCE_DATE_EPOCH=str(release.timestamp),
        )
    return archive


def oci(release: Release, folder: Path) -> Path:
    archive = folder / f"kubegate-{release.version}-linux-{ARCH}.oci.tar"
    glibc, level = Lock.read().glibc, 1 if release.quick else 9
    image.write(archive, release.tree, glibc, release.version, release.timestamp, level)
    return archive


FORMATS: dict[str, Callable[[Release, Path], Path]] = {
    "tar": tarball,
    "deb": deb,
    "rpm": rpm,
    "oci": oci,
}


def write_checksums(archives: Iterable[Path], target: Path) -> None:
    target.write_text("".join(f"{sha256(path)}  {path.name}\n" for path in archives))


@contextmanager
def _installed(release: Release, *, zsh: str) -> Iterator[Path]:
    """A folder that holds what a package installs. Distributions differ in zsh's folder."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        shutil.copytree(release.tree, root / PREFIX.lstrip("/"))
        _link(root, f"usr/{COMMAND}", COMMAND)
        for shell, name in COMPLETIONS.items():
            _link(root, f"usr/{zsh if shell == 'zsh' else name}", name)
        yield root


def _link(root: Path, name: str, in_tree: str) -> None:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).symlink_to(f"{PREFIX}/{in_tree}")


def _normalize(root: Path, release: Release) -> None:
    """Set the times and folder modes that the clock and the umask would otherwise decide."""
    for path in (root, *root.rglob("*")):
        if path.is_dir():
            path.chmod(0o755)
        os.utime(path, (release.timestamp,) * 2, follow_symlinks=False)


def _md5sums(tree: Path, files: Iterable[Path]) -> str:
    """What `dpkg --verify` compares the installed files with."""
    return "".join(
        f"{hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()}  "
        f"{PREFIX.lstrip('/')}/{path.relative_to(tree)}\n"
        for path in files
    )


class _Template(Template):
    delimiter = "@@"  # The files hold shell scripts, which need the dollar sign.


def _fill(name: str, release: Release, **more: str) -> str:
    scripts = {
        script.replace("-", "_"): _Template((FILES / f"{script}.sh").read_text())
        .substitute(prefix=PREFIX)
        .strip()
        for script in ("after-install", "before-removal")
    }
    return _Template((FILES / name).read_text()).substitute(
        scripts,
        prefix=PREFIX,
        version=release.version,
        debian_arch=_DEBIAN_ARCH[ARCH],
        glibc=".".join(map(str, GLIBC)),
        description=PROJECT["project"]["description"],
        **more,
    )

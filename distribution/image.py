"""Packs the tree as an OCI image archive, with no container engine and no base image.

The lower layer holds the few files of glibc that the tree needs, and the upper one the tree.
"""

import gzip
import hashlib
import io
import json
import re
import shutil
import tarfile
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from distribution import inputs
from distribution.inputs import ARCH, PREFIX, Pin
from distribution.tools import FILES, BuildError, run
from distribution.tree import COMMAND, INTERPRETER, PROJECT

REPOSITORY_NAME = "localhost/kubegate"
USER = 65532  # The customary `nonroot`. A number, so that a kubelet can check runAsNonRoot.
STATE_DIR = "var/lib/kubegate"

# By machine: its name in OCI, and where its programs expect the dynamic loader.
_PLATFORMS = {
    "x86_64": ("amd64", "lib64/ld-linux-x86-64.so.2"),
    "aarch64": ("arm64", "lib/ld-linux-aarch64.so.1"),
}
# From 2.34 on, libc itself reads /etc/hosts and asks DNS.
_GLIBC_LIBRARIES = (
    *("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0"),
    *("libresolv.so.2", "librt.so.1", "libutil.so.1"),
)
_ETC = {
    "passwd": f"nonroot:x:{USER}:{USER}::/{STATE_DIR}:/sbin/nologin\n",
    "group": f"nonroot:x:{USER}:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}
_GLIBC_NOTICE = """\
The libraries in /lib64 are the GNU C Library, under the LGPL 2.1 or later and the further terms in
this folder. They are unchanged, but for the removal of debugging symbols. They come from
{rpm}, whose distribution publishes its source, by way of conda-forge's
{pin.name} {pin.version} {pin.build}, SHA-256 {pin.sha256}.
"""
_MEDIA_TYPE = "application/vnd.oci.image"


def write(target: Path, tree: Path, glibc: Pin, version: str, timestamp: int, level: int) -> None:
    """Write the archive. `level` is gzip's. The same inputs give the same bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        base, top, layout = (Path(scratch, name) for name in ("base", "top", "layout"))
        _add_glibc(base, glibc, Path(scratch, "conda"))
        _add_kubegate(top, tree)
        layers = [_tar(root, timestamp) for root in (base, top)]
        config = json.dumps(_config(version, timestamp, layers)).encode()
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_MEDIA_TYPE}.manifest.v1+json",
            "config": _add_blob(layout, "config.v1+json", config),
            "layers": [
                _add_blob(layout, "layer.v1.tar+gzip", gzip.compress(layer, level, mtime=0))
                for layer in layers
            ],
        }
        listed = _add_blob(layout, "manifest.v1+json", json.dumps(manifest).encode())
        names = {
            "io.containerd.image.name": f"{REPOSITORY_NAME}:{version}",
            "org.opencontainers.image.ref.name": version,
        }
        index = {
            "schemaVersion": 2,
            "mediaType": f"{_MEDIA_TYPE}.index.v1+json",
            "manifests": [listed | {"platform": _platform(), "annotations": names}],
        }
        (layout / "index.json").write_text(json.dumps(index))
        (layout / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
        target.write_bytes(_tar(layout, timestamp))


def _add_glibc(root: Path, pin: Pin, conda: Path) -> None:
    record = inputs.install_conda([pin], conda, glibc=pin.version)[pin.name]
    sysroot, loader = conda / f"{ARCH}-conda-linux-gnu/sysroot", _PLATFORMS[ARCH][1]
    binaries = [loader, *(f"lib64/{name}" for name in _GLIBC_LIBRARIES)]
    for name in binaries:
        _put(root / name, (sysroot / name).read_bytes(), 0o755)
    run("strip", "--strip-debug", *(root / name for name in binaries))
    # The conda package's own licence file is that of its recipe, not of glibc.
    licenses = shutil.copytree(
        sysroot / "usr/share/licenses/glibc", root / "usr/share/licenses/glibc"
    )
    recipe = Path(record["extracted_package_dir"], "info/recipe/meta.yaml").read_text()
    if not (rpm := re.search(r"glibc-\d[\w.-]+\.rpm", recipe)):
        raise BuildError(f"the recipe of {pin.name} does not say which glibc it repackages")
    _put(licenses / "README", _GLIBC_NOTICE.format(rpm=rpm[0], pin=pin).encode())
    for name, text in _ETC.items():
        _put(root / "etc" / name, text.encode())
    (root / STATE_DIR).mkdir(parents=True)


def _add_kubegate(root: Path, tree: Path) -> None:
    home = shutil.copytree(tree, root / PREFIX.lstrip("/"))
    # The tree's command is a shell script, and the image has no shell.
    start = f"#!{PREFIX}/{INTERPRETER} -IB\n{(FILES / 'start.py').read_text()}"
    _put(home / COMMAND, start.encode(), 0o755)


def _config(version: str, timestamp: int, layers: list[bytes]) -> dict[str, Any]:
    labels = {
        "title": "KubeGate",
        "description": PROJECT["project"]["description"],
        "version": version,
    }
    return {
        **_platform(),
        "created": f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "config": {
            "User": f"{USER}:{USER}",
            "Env": [f"PATH={PREFIX}/bin"],
            "Entrypoint": [f"{PREFIX}/{COMMAND}"],
            "Cmd": ["--help"],
            "Labels": {f"org.opencontainers.image.{key}": text for key, text in labels.items()},
        },
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer) for layer in layers]},
    }


def _platform() -> dict[str, str]:
    return {"architecture": _PLATFORMS[ARCH][0], "os": "linux"}


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _add_blob(layout: Path, kind: str, data: bytes) -> dict[str, object]:
    """Store a blob, and return its descriptor."""
    digest = _digest(data)
    _put(layout / "blobs" / digest.replace(":", "/"), data)
    return {"mediaType": f"{_MEDIA_TYPE}.{kind}", "digest": digest, "size": len(data)}


def _put(target: Path, data: bytes, mode: int = 0o644) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)
    target.chmod(mode)


def _tar(root: Path, timestamp: int) -> bytes:
    """A folder's content, with nothing in it that the clock, the user or the umask decided."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in sorted(root.rglob("*")):
            entry = tarfile.TarInfo(str(path.relative_to(root)))
            entry.mtime = timestamp
            entry.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
            entry.uid = entry.gid = USER if entry.name == STATE_DIR else 0
            data = b"" if path.is_dir() else path.read_bytes()
            entry.type, entry.size = (
                tarfile.DIRTYPE if path.is_dir() else tarfile.REGTYPE,
                len(data),
            )
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()

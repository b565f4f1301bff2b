"""Container images made from local programs, since the lab can pull nothing."""

import hashlib
import io
import json
import re
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

IMAGE = "localhost/busybox:lab"
PROGRAMS = "/kubernetes"


def _tar(files: Mapping[str, bytes], links: Mapping[str, str], folders: Sequence[str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in (*folders, *files, *links):
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if name in files:
                entry.size = len(files[name])
            elif name in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, links[name]
            else:
                entry.type = tarfile.DIRTYPE
            archive.addfile(entry, io.BytesIO(files.get(name, b"")))
    return buffer.getvalue()


def build_image(busybox: Path, target: Path) -> None:
    """Write IMAGE as an archive for `ctr images import`. It sleeps, so it also serves as pause."""
    _write(target, busybox, [IMAGE], {"Cmd": ["sleep", "2147483647"]})


def build_kubernetes_image(
    busybox: Path, version: str, tags: Sequence[str], target: Path, *added: Path
) -> None:
    """Write one image for all that kubeadm would pull. Kubernetes is mounted under PROGRAMS."""
    start = {"Entrypoint": ["true"], "Env": [f"PATH=/bin:{PROGRAMS}/{version}"]}
    _write(target, busybox, tags, start, added)


def _write(
    target: Path,
    busybox: Path,
    tags: Sequence[str],
    start: Mapping[str, object],
    added: Sequence[Path] = (),
) -> None:
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    links = {f"bin/{applet}": "busybox" for applet in applets if applet != "busybox"}
    programs = {"bin/busybox": busybox.read_bytes()}
    for program in added:
        programs[f"bin/{program.name}"] = program.read_bytes()
        linked = subprocess.check_output(["ldd", program], text=True)
        for library in re.findall(r"=> /(\S+)", linked):
            programs[library] = Path("/", library).read_bytes()
    # Kubernetes' programs need no library, but they name the loader.
    for loader in Path("/").glob("lib*/ld-linux-*.so.?"):
        programs[str(loader.relative_to("/"))] = loader.read_bytes()
    layer = _tar(programs, links, ["bin", "etc", "tmp"])
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True)
    config = {
        "architecture": architecture.strip(),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], **start},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": list(tags), "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    target.write_bytes(_tar(files, {}, []))

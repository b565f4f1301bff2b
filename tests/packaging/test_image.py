"""The OCI archive, read as a registry client would. tests/cluster/test_hosted.py runs it."""

import gzip
import hashlib
import io
import json
import re
import tarfile

import pytest

from distribution import image
from distribution.inputs import Lock
from kubegate import __version__
from tests.packaging.builds import built
from tests.packaging.test_install import run


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The image's configuration and root. Every digest on the way is checked."""
    root = tmp_path_factory.mktemp("root")
    with tarfile.open(built("oci")) as archive:

        def blob(descriptor):
            data = archive.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}").read()
            assert (digest(data), len(data)) == (descriptor["digest"], descriptor["size"])
            return data

        assert json.load(archive.extractfile("oci-layout")) == {"imageLayoutVersion": "1.0.0"}
        (listed,) = json.load(archive.extractfile("index.json"))["manifests"]
        assert listed["annotations"]["org.opencontainers.image.ref.name"] == __version__
        manifest = json.loads(blob(listed))
        config = json.loads(blob(manifest["config"]))
        layers = [gzip.decompress(blob(layer)) for layer in manifest["layers"]]
    assert config["rootfs"]["diff_ids"] == list(map(digest, layers))
    for layer in layers:
        with tarfile.open(fileobj=io.BytesIO(layer)) as files:
            assert {each.name for each in files if each.uid} <= {image.STATE_DIR}
            files.extractall(root, filter="data")
    return config["config"], root


def test_it_runs_as_nonroot_by_an_interpreter_of_its_own(unpacked):
    config, root = unpacked
    assert config["User"] == "65532:65532"
    first_line = (root / config["Entrypoint"][0].lstrip("/")).read_text().splitlines()[0]
    assert (root / first_line.removeprefix("#!/").split()[0]).is_file()


def test_every_library_that_is_needed_is_inside(unpacked):
    _, root = unpacked
    binaries = [*root.rglob("*.so"), *root.rglob("*.so.*"), root / "opt/kubegate/libexec/kubegate"]
    needed = set(re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", *binaries, cwd=root)))
    assert "libc.so.6" in needed
    assert needed <= {path.name for path in binaries}


def test_glibc_comes_with_its_own_licence_and_its_origin(unpacked):
    folder = unpacked[1] / "usr/share/licenses/glibc"
    assert "LESSER GENERAL PUBLIC LICENSE" in (folder / "COPYING.LIB").read_text()
    assert Lock.read().glibc.sha256 in (folder / "README").read_text()

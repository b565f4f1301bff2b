"""`make dist` as a whole. It builds the tree a second time."""

import sys

import pytest

from distribution.archives import FORMATS
from distribution.inputs import sha256
from tests.packaging.builds import TIMESTAMP, built
from tests.packaging.test_install import run
from tests.support import REPOSITORY


@pytest.mark.timeout(900)
def test_a_second_build_with_another_umask_gives_the_same_bytes(tmp_path):
    build = [sys.executable, "-m", "distribution", "--quick", f"--timestamp={TIMESTAMP}"]
    run("sh", "-c", 'umask 077; "$@"', "sh", *build, f"--output={tmp_path}", cwd=REPOSITORY)
    sums = [f"{sha256(built(kind))}  {built(kind).name}" for kind in FORMATS]
    assert (tmp_path / "SHA256SUMS").read_text().splitlines() == sums
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=tmp_path).count("OK") == len(sums)

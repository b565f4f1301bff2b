"""The lock file of `make dist` and requirements.txt agree."""

import pytest

from distribution import inputs
from distribution.inputs import Lock
from distribution.tools import BuildError

LOCK_FILES = sorted(inputs.LOCK_FILE.parent.glob("lock-*.json"))


def test_each_lock_pins_the_requirements_and_every_conda_package():
    assert LOCK_FILES
    for lock in map(Lock.read, LOCK_FILES):
        assert {pin.name for pin in lock.conda} == {"python", *inputs.SHARED_LIBRARIES}


def test_a_changed_requirement_stops_the_build(tmp_path):
    changed = tmp_path / "requirements.txt"
    changed.write_text(inputs.REQUIREMENTS.read_text() + "Some_Library==1.0\n")
    with pytest.raises(BuildError, match=r"differ in some-library==1\.0; run `make dist-lock`"):
        Lock.read(LOCK_FILES[0], changed)

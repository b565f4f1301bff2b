"""Settings and fixtures that every test shares."""

import pytest
from hypothesis import HealthCheck, settings

from demo.authority import Authority

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")

pytest.register_assert_rewrite("tests.support", "tests.noise")


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "pki")

"""A short fault run. `make chaos` runs a long one with a new seed."""

import pytest

from tests.chaos.run import run


@pytest.mark.timeout(900)
def test_every_promise_holds_under_faults():
    # Its first rounds starve, mute, kill, unplug, partition and freeze.
    run(seed=1499, seconds=30, longest=6)

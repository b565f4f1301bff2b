"""A short fault run. `make chaos` runs a long one with a new seed."""

import pytest

from tests.chaos.run import run


@pytest.mark.timeout(900)
def test_every_promise_holds_under_faults():
    # Its first rounds stall the disks, reload a gate, rotate the CA, kill and freeze.
    run(seed=10317, seconds=55, longest=4)

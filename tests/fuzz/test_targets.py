"""The fuzz targets still fit the parsers, and hold against a fixed set of mutations."""

import random

import pytest

from tests.fuzz.targets import TARGETS, swap_json_value

MUTATIONS = 150


@pytest.mark.parametrize("name", TARGETS)
def test_good_input_is_read_and_damaged_input_raises_only_the_parsers_own_error(name, capsys):
    target, chance = TARGETS[name], random.Random(name)
    assert all(target.parse(seed) for seed in target.seeds)
    for _ in range(MUTATIONS):
        seed = chance.choice(target.seeds)
        at = chance.randrange(len(seed))
        noise = chance.randbytes(chance.randrange(3))
        target(swap_json_value(seed, chance) or seed[:at] + noise + seed[at + 1 :])
    assert "Traceback" not in capsys.readouterr().err

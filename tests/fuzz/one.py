"""Fuzz one target: python -m tests.fuzz.one NAME [libFuzzer's options, folders or files]."""

import random
import sys

import atheris

with atheris.instrument_imports(include=["gateway", "h2", "kubegate", "proxy"]):
    from kubegate.runtime import log
    from tests.fuzz.targets import TARGETS, swap_json_value


def mutate(data, max_size, seed):
    chance = random.Random(seed)
    swapped = swap_json_value(data, chance) if chance.random() < 0.3 else None
    return swapped if swapped and len(swapped) <= max_size else atheris.Mutate(data, max_size)


def run(data):
    """A daemon logs its own defects and carries on. Raised, they make the fuzzer save the input."""
    defects = []
    log.defect = lambda where, failure: defects.append(failure)
    TARGETS[sys.argv[1]](data)
    if defects:
        raise defects[0]


atheris.Setup([sys.argv[0], *sys.argv[2:]], run, custom_mutator=mutate)
atheris.Fuzz()

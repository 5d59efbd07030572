"""What `make fuzz` has found, and a short seeded run of the same targets."""

import random
from pathlib import Path

import pytest

from tests.fuzz.mutation import mutated
from tests.fuzz.targets import TARGETS, seeds


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("found").iterdir()), ids=lambda path: path.name[:24])
def test_what_once_failed(path):
    TARGETS[path.name.partition("-")[0]](path.read_bytes())


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_and_some_changes_to_them(name):
    dice, inputs = random.Random(0), list(seeds(name))
    for data in list(inputs):
        TARGETS[name](data)
    for _ in range(200):
        data = dice.choice(inputs)
        inputs.append(
            mutated(data, dice) or data[: dice.randrange(len(data) + 1)] + data[dice.randrange(len(data) + 1) :]
        )
        TARGETS[name](inputs[-1])

"""A share of the random programs of `fuzzing.py`. `make fuzz` runs the long form."""

import fuzzing
import gradient_programs
import pytest

ONCE_WRONG = [7, 22, 55, 122, 155, 227, 937, 997, 3751, 3868, 3963, 5001, 5951, 16887, 17156, 17202]
ONCE_WRONG += [100023, 100111, 100130, 100175, 100246, 100521, 100580]


@pytest.mark.parametrize("kind", range(len(fuzzing.KINDS)), ids=list(fuzzing.KINDS))
def test_random_programs_under_the_eager_backend(kind):
    seeds = range(kind, 300, len(fuzzing.KINDS))
    assert sum(bool(fuzzing.check(seed, ["eager"])) for seed in seeds) > 0.8 * len(seeds)


@pytest.mark.parametrize("target", ["aot_eager", "export"])
def test_random_programs_under_other_targets(target):
    assert sum(bool(fuzzing.check(seed, [target])) for seed in [*range(30), *ONCE_WRONG]) > 10


def test_gradients_of_random_programs_that_write():
    assert sum(gradient_programs.check(seed) for seed in range(30)) > 10

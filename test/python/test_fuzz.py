"""A slice of the random programs. fuzz/__init__.py says how to run more."""

import pytest
from fuzz.trials import Trial


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_matches_the_reference(seed):
    trial = Trial(seed)
    try:
        trial.run()
    finally:
        print(trial)

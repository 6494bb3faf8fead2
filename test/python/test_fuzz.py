"""A slice of the random programs. fuzz/__init__.py says how to run more."""

import pytest
from fuzz.trials import Trial

import kgen


def run(trial):
    try:
        trial.run()
    finally:
        print(trial)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_matches_the_reference(seed):
    run(Trial(seed))


@pytest.mark.parametrize("seed", range(60, 70))
def test_it_does_in_device_arrays(seed):
    run(Trial(seed, kgen._core.emulator("sm_90")))


@pytest.mark.parametrize("seed", range(70, 90))
def test_it_does_on_a_gpu(gpu, seed, monkeypatch):
    monkeypatch.delenv("KGEN_TARGET")
    run(Trial(seed, gpu))

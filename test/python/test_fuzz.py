"""A slice of the random programs. fuzz/__init__.py says how to run more."""

import pytest
from fuzz.chains import ChainTrial
from fuzz.trials import Trial
from fuzz.wide.trials import WideTrial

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


# Seeds with what the first fifty seldom have.
RARE = {
    95: "the gradient of attention with NaN past its bound",
    137: "scales whose product overflows",
    155: "i64 beside a midpoint of bf16",
    376: "the gradient of a quotient that a later statement guards",
    742: "the root of 1 - x / max(x) in f16",
    992: "batches of a column-major GEMM",
    1069: "batches of a column-major mean",
    1498: "var with two bounds and a large mean",
    1499: "a scaled norm of zeros",
}


@pytest.mark.parametrize("seed", [*range(50), *RARE])
def test_a_wide_program_is_as_accurate_as_f32(seed):
    run(WideTrial(seed))


def test_most_elements_of_wide_programs_are_judged_in_device_arrays():
    trials = [WideTrial(seed, kgen._core.emulator("sm_90")) for seed in range(50, 60)]
    for trial in trials:
        run(trial)
    assert sum(trial.share for trial in trials) > 0.6 * len(trials)


# The last three are softmaxes of large products, which a fused multiply-add would spoil.
@pytest.mark.parametrize("seed", [*range(60, 77), 159, 251, 324])
def test_a_wide_program_is_as_accurate_on_a_gpu(gpu, seed, monkeypatch):
    monkeypatch.delenv("KGEN_TARGET")
    run(WideTrial(seed, gpu))


@pytest.mark.parametrize("seed", range(16))
def test_a_random_chain_matches_the_reference(seed):
    run(ChainTrial(seed))


@pytest.mark.parametrize("seed", range(16, 19))
def test_a_random_chain_does_in_device_arrays(seed):
    run(ChainTrial(seed, kgen._core.emulator("sm_90")))


@pytest.mark.parametrize("seed", range(19, 59))
def test_a_random_chain_does_on_a_gpu(gpu, seed, monkeypatch):
    monkeypatch.delenv("KGEN_TARGET")
    run(ChainTrial(seed, gpu))

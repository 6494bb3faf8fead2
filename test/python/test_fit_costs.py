"""benchmarks/fit_costs.py, on made-up timings."""

import importlib

import pytest

from kgen._core import CostConstants

CASE = "gemm,256x256x32768 TN f16"
TILE = "BM64_BN64_BK64_GM8_SK{}_nW4_nS8_CL1_PP0_wgmma"


@pytest.fixture
def run(torch, tmp_path, capsys):
    def run(rows, *flags):
        path = tmp_path / "times.csv"
        lines = [f"card,{case},{config},{time}\n" for case, config, time in rows]
        path.write_text("card,suite,case,config,microseconds\n" + "".join(lines))
        importlib.import_module("fit_costs").main([str(path), *flags])
        return {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}

    return run


def test_the_fit_learns_that_splitting_costs_more(run):
    rows = [(CASE, TILE.format(8), 30), (CASE, TILE.format(4), 20)]
    printed = run(rows, "--fit", "split")
    assert printed["all"] == ["1", "1.500", "1.500", "1.000", "1.000"]
    old, _, new = printed["splitRate"]
    assert float(new) < float(old) == CostConstants("sm_90").splitRate


def test_a_model_with_no_regret_stays_as_it_is(run):
    printed = run([(CASE, TILE.format(8), 20), (CASE, TILE.format(4), 30)], "--fit", "split,wgmma")
    assert printed["all"] == ["1", *["1.000"] * 4]
    assert not any("->" in words for words in printed.values())


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ((CASE, TILE.format(8), "fast"), [], "times.csv:2: "),
        (("gemm,1x1x1", TILE.format(8), 1), [], "no case '1x1x1'"),
        ((CASE, "BM64_XY2_wgmma", 1), [], "'XY' is not a schedule field"),
        ((CASE, "V8_rows", 1), [], "no case has two timed schedules"),
        ((CASE, TILE.format(8), 1), ["--fit", "splat"], "starts with 'splat'"),
    ],
)
def test_bad_input_is_named(run, capsys, row, flags, message):
    with pytest.raises(SystemExit):
        run([row], *flags)
    assert message in capsys.readouterr().err

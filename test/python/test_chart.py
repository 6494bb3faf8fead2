"""benchmarks/chart.py, on made-up results."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

main = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks/chart.py"))["main"]


def save(folder, suite, ratios, card="A & B"):
    """As benchmarks/report.py does. A case with no ratio has failed."""
    kind = "speed" if suite.startswith("gemm") else "time"
    lines = [f"case,contender,us,{kind}_ratio,error,peak_bytes,config,failure,card"]
    for case, ratio in ratios.items():
        lines.append(f"{case},kgen,1,{ratio or ''},,,,{'' if ratio else 'wrong result'},{card}")
        lines.append(f"{case},baseline,1,1,,,,,{card}")
    (folder / f"{suite}.csv").write_text("\n".join(lines) + "\n")


@pytest.fixture
def results(tmp_path):
    save(tmp_path, "rope_between", {"1 f16": 1, "2 f16": 4, "1 bf16": 9, "1 f16 bwd": 9})
    save(tmp_path, "group_norm_between", {"1 g16+silu f16": 4, "1 g32 f16": 9})
    save(tmp_path, "gemm", {"1 TN f16": 0.72, "2 TN f16": 2})
    for suite in ("rows", "gemm_gelu", "swiglu"):
        save(tmp_path, suite, {"1 f16": 1})
    return tmp_path


def test_bars_are_mean_speeds_of_the_forward_f16_cases(results):
    assert main([str(results), str(results / "chart.svg")]) == 0
    chart = ElementTree.parse(results / "chart.svg")
    texts = [it.text for it in chart.iterfind("{*}text")]
    assert texts[0].endswith("on A & B")
    assert texts[texts.index("RoPE, between torch kernels") + 1] == "0.50x stream, 2 cases"
    assert texts[texts.index("GEMM") + 1] == "1.20x cuBLAS, 2 cases"
    widths = [float(it.get("width")) for it in chart.findall("{*}rect")[1:]]
    assert [it / widths[-1] for it in widths] == pytest.approx([0.5, 0.25, 1, 1.2, 1, 1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "rows.csv").unlink(), "rows.csv"),
        (lambda folder: (folder / "rows.csv").write_text("a,b\n"), "not written by run.py"),
        (lambda folder: save(folder, "rows", {"1 bf16": 1}), "no forward f16 case"),
        (lambda folder: save(folder, "rows", {"1 f16": 1, "2 f16": None}), "2 f16 failed: wrong"),
        (lambda folder: save(folder, "rows", {"1 f16": 1}, card="C"), "machines: A & B; C"),
    ],
)
def test_doubtful_results_leave_the_old_chart(results, capsys, spoil, message):
    spoil(results)
    (results / "chart.svg").write_text("old")
    assert main([str(results), str(results / "chart.svg")]) == 1
    assert message in capsys.readouterr().err
    assert (results / "chart.svg").read_text() == "old"

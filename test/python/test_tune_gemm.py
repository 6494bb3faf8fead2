"""`kgen tune` in tune_gemm.py's place: its files, flags and lines."""

import re

import pytest
import yaml

import kgen
from kgen._cli import main
from kgen._cli.tune import gemm
from kgen._cli.tune.gemm_files import Appender, Row, figure, read_rows, result_line
from kgen._tune.case import Destination
from kgen._tune.farm import Farm

SIZE = "- {'M': 512, 'N': 256, 'K': 64, 'rowMajorA': 'T', 'rowMajorB': 'N'}\n"
CONFIG = "BM32_BN32_BK256_GM4_SK1_nW4_nS0_EU0_kP2_mfma16"
SMALL = "BM16_BN16_BK16_nW1_nS2_mma"


@pytest.fixture
def tune(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(words, status=0):
        found = main(["tune", *words.split()])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


@pytest.fixture
def rows_of(tmp_path):
    def read(contents):
        path = tmp_path / "sizes.yaml"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_rows(str(path), print)

    return read


@pytest.mark.parametrize(
    "contents",
    [
        SIZE,
        b"\xef\xbb\xbf" + SIZE.replace("\n", "\r\n").encode(),
        SIZE.encode("utf-16"),
        b"# caf\xe9\n\n" + SIZE.encode(),
        "---\n- M: 0512  # rows\n  N: '256'\n  K: 64.0\n  rowMajorA: t\n  rowMajorB: n\n...\n",
        '[{"m": 512, "n": 256, "k":\t64, "rowmajora": "T", "rowmajorb": "N"}]',
        "- {<<: {rowMajorA: T, rowMajorB: N, K: 1}, M: 512, N: 256, K: 64}",
        "- {<<: [{m: 512, K: 64}, {M: 1, N: 256}], rowMajorA: T, rowMajorB: N}",
        "- M:\xa0512\r\tN: 256\r  K: 64\r  rowMajorA: T\r  rowMajorB: N",
    ],
)
def test_files_as_people_save_them(rows_of, contents):
    assert rows_of(contents) == [Row(512, 256, 64, "TN")]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (SIZE + SIZE.replace("'K': 64, ", ""), "sizes.yaml:2: the key 'K' is missing"),
        (SIZE.replace("64", "6.4"), "K must be a whole number, at least 1, not '6.4'"),
        (SIZE.replace("'T'", "yes"), "rowMajorA must be T or N, not 'yes'"),
        (SIZE.replace("'K'", "'M'"), "sizes.yaml:1: the key 'M' is given twice"),
        (SIZE + "\x1a", r"sizes.yaml:2: YAML allows no '\x1a'"),
        (SIZE + "- {<<: 5}", "sizes.yaml:2: this is not YAML: expected a mapping"),
        ("- 512", "a size must be a map with the keys M, N, K"),
        (SIZE[:-3], "sizes.yaml:1: this is not YAML"),
        ("# nothing", "sizes.yaml lists no sizes"),
    ],
)
def test_bad_files(rows_of, contents, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        rows_of(contents)


def test_a_size_that_overrides_another_can_be_used_again(rows_of):
    text = SIZE.replace("{", "&a {") + "- &b {<<: *a, M: 1}\n- *b\n- {<<: *b, K: 2}"
    assert [(row.m, row.k) for row in rows_of(text)] == [(512, 64), (1, 64), (1, 64), (1, 2)]


def test_result_lines_are_the_scripts_own(rows_of):
    line = result_line(Row(512, 512, 512, "TN"), CONFIG, 4.439e-6)
    assert line == (
        "- {'M': 512, 'N': 512, 'K': 512, 'rowMajorA': 'T', 'rowMajorB': 'N', 'BLOCK_SIZE_M': 32, "
        "'BLOCK_SIZE_N': 32, 'BLOCK_SIZE_K': 256, 'GROUP_SIZE_M': 4, 'SPLIT_K': 1, 'num_warps': 4, "
        "'num_stages': 0, 'waves_per_eu': 0, 'matrix_instr_nonkdim': 16, 'kpack': 2} "
        "# TFLOPS: 60.47 time(us): 4.44"
    )
    (row,) = rows_of(line)
    assert (row.config("gfx942", print), row.tflops) == (CONFIG, 60.47)
    assert [figure(it) for it in (1234.56, 5e-5)] == ["1234.6", "5.000e-05"]

    own = "BM64_BN48_BK64_GM8_SK4_nW4_nS9_CL1_PP0_wgmma+V1_U1_nW8_map"
    line = result_line(Row(1, 2, 3, "NT"), own, 1)
    assert rows_of(line)[0].config("sm_90", print) == own
    edited = rows_of(line.replace("'num_stages': 9", "'num_stages': 3"))[0]
    assert edited.config("sm_90", print) == own.replace("nS9", "nS3")


def test_an_existing_result_file_is_never_lost(tmp_path):
    path = tmp_path / "out.yaml"
    path.write_text(SIZE.strip())
    Appender(str(path)).add(SIZE.strip())
    assert path.read_text() == SIZE * 2
    path.write_text(f"[{SIZE[2:]}]")
    with pytest.raises(ValueError, match="results cannot be added to what is in .*out.yaml"):
        Appender(str(path))


def test_the_real_files_load_and_every_config_has_a_plan(shared_data):
    counts = {"tuning_gemm_sizes": 63, "fallback_tuned_configs": 63, "database": 13}
    for name, count in counts.items():
        rows = read_rows(str(shared_data / "tune_gemm" / f"{name}.yaml"), print)
        assert len(rows) == count
        for row in filter(lambda it: it.fields, rows):
            config = row.config("gfx942", print)
            case = gemm.case_of(row, ["f16"] * 3, False).with_options(config=config)
            assert case.workload(Destination("gfx942")).draft("")[0].split("+")[0] == config


def test_the_database_compiles_for_gfx942(shared_data, hiprtc, tune, tmp_path):
    (tmp_path / "database.yaml").symlink_to(shared_data / "tune_gemm" / "database.yaml")
    printed = tune("--gemm_size_file database.yaml --benchmark --target gfx942")
    assert printed.count("nConfigs: 1 compiled: ") == 13
    assert "the kernels for gfx942 are compiled and not run" in printed


def test_a_second_size_compiles_nothing_again(nvrtc, tune):
    words = "-n 512 -k 128 -col_b --target sm_80 --config BM64_BN64_BK32_nW4"
    assert "nConfigs: 3 compiled: 3" in tune(f"-m 512 {words}")
    assert "nConfigs: 3 compiled: 0" in tune(f"-m 1024 {words}")


def test_unsplit_candidates_stay_when_the_model_splits(nvrtc, tune):
    words = "-m 3 -n 96 -k 1024 -col_b --target sm_90 --config BM64_BN48_BK64_nW4_CL1"
    listed = tune(f"{words} --dry-run").splitlines()
    assert any("_SK2_" in line for line in listed) and any("_SK1_" in line for line in listed)
    assert "did not compile" not in tune(words)


def test_tune_benchmark_and_plot(tune, tmp_path):
    pytest.importorskip("matplotlib", reason="matplotlib is not installed")
    sizes = f"-m 24 -n 16 -k 40 -col_b --bias_vector --config {SMALL}"
    printed = tune(f"{sizes} --o out.yaml --compare --plot p.svg --keep --jobs 4 --time_breakdown")
    line = r"^SIZE: 24 16 40 TN nConfigs: 1 TFLOPS: \S+ time\(us\): \S+ best_config: BM16\w+mma$"
    assert re.search(line, printed, re.MULTILINE)
    assert re.search(r">>> Elapsed time: \S+ = \S+ \(compile\) \+ \S+ \(profile\) \+ ", printed)
    assert "mma Correct" in printed
    assert "--keep has no effect: kernels always stay" in printed
    assert "--jobs has no effect" in printed
    assert "torch is left out of the plot: it needs a local GPU" in printed
    assert "kgen, untuned" in (tmp_path / "p.svg").read_text()
    assert yaml.safe_load((tmp_path / "out.yaml").read_text())[0]["BLOCK_SIZE_K"] == 16

    tune("--gemm_size_file out.yaml --bias_vector --benchmark --iters 2")
    header, row = (tmp_path / "benchmarking_results.csv").read_text().splitlines()
    assert (header, row[:12]) == ("trans,M,N,K,TFLOPS,us", "TN,24,16,40,")


def test_config_str_and_a_mismatch(tune, monkeypatch):
    words = f"--config_str M32_N32_K64_{CONFIG}_schedNONE --compare_wo_tuning --target emu:gfx942"
    printed = tune(f"{words} -dtype_a int8 -dtype_b int8 -dtype_c int32")
    assert f"SIZE: 32 32 64 TT {CONFIG} Correct" in printed
    assert "schedNONE has no effect" in printed
    monkeypatch.setattr(Farm, "on_bench", lambda *_: "'c' is off")
    assert "Incorrect: 'c' is off" in tune(words, status=1)


def test_dry_runs(tune, tmp_path):
    short = tune("-m 512 -n 512 -k 512 --target sm_90 --dry-run").splitlines()
    whole = tune("-m 512 -n 512 -k 512 --target sm_90 --dry-run --exhaustive").splitlines()
    assert short[0] == f"SIZE: 512 512 512 TT nConfigs: {len(short) - 1}"
    assert set(short[1:]) < set(whole[1:])
    assert kgen.cache.stats().compiles == 0

    line = result_line(Row(64, 64, 64, "TN"), CONFIG, 1).replace("{", "{'colour': 1, ")
    (tmp_path / "amd.yaml").write_text(line)
    printed = tune("--gemm_size_file amd.yaml --target sm_80 --dry-run --benchmark -col_a")
    for text in ["the key 'colour' has no effect", "-col_a has no effect", "nS0 is for AMD GPUs"]:
        assert text in printed


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--gemm_size_file absent.yaml -m 1 -n 1 -k 1", 1, "absent.yaml: No such file"),
        ("-m 8 -n 8", 1, "needs a .kg file, --gemm_size_file, or all of -m, -n and -k"),
        ("-m 8 -n 8 -k 8 --ngpus 1 --gpu_ids 0", 64, "give --ngpus or --gpu_ids, not both"),
        ("-m 8 -n 8 -k 8 -dtype_a fp12 --dry-run", 1, "unknown element type 'fp12'"),
        ("--config_str BM32_BN32", 1, "--config_str takes the sizes, then a config"),
        ("-m 8 -n 8 -k 8 --config BM9999 --dry-run", 1, "BM must be from 8 to 512"),
    ],
)
def test_bad_commands(tune, words, status, message):
    assert message in tune(words, status)

"""Every chip but Hopper: one op of each family, the default GEMMs, and where its numbers differ."""

import re

import ml_dtypes
import numpy as np
import pytest
from amd_code import LAYOUTS, compile_gemm
from checking import BF16, F16, F32, channels_last, check, normal
from conftest import lacking
from evaluators import FURTHER_CHIPS, wide
from gradients import library_op
from machine_code import OBJDUMP, disassemble, main_loop, mnemonics
from test_schedule_gemm import operands

import kgen

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
TYPES = {"f16": F16, "bf16": BF16, "f32": F32, "i8": np.int8, "f8e4m3": E4M3}
GEMM = library_op("matmul", "gemm_batched")
INSTRUCTIONS = {
    "sm_75": {"f16": "HMMA.1688.F32", "i8": "IMMA.8816.S8.S8"},
    "gfx950": {
        "f16": "v_mfma_f32_16x16x32_f16",
        "bf16": "v_mfma_f32_16x16x32_bf16",
        "f32": "v_mfma_f32_16x16x4_f32",
        "i8": "v_mfma_i32_16x16x64_i8",
        "f8e4m3": "v_mfma_f32_16x16x32_fp8_fp8",
    },
    "gfx1100": {
        "f16": "v_wmma_f32_16x16x16_f16",
        "bf16": "v_wmma_f32_16x16x16_bf16",
        "i8": "v_wmma_i32_16x16x16_iu8",
    },
    "gfx1201": {
        "f16": "v_wmma_f32_16x16x16_f16",
        "bf16": "v_wmma_f32_16x16x16_bf16",
        "i8": "v_wmma_i32_16x16x16_iu8",
        "f8e4m3": "v_wmma_f32_16x16x16_fp8_fp8",
    },
}


@pytest.mark.parametrize(
    ("chip", "dtype", "layout"),
    [
        (chip, dtype, layout)
        for chip, types in INSTRUCTIONS.items()
        for dtype in types
        for layout in (LAYOUTS if dtype == "f16" else LAYOUTS[:1])
    ],
)
def test_the_default_gemm(compiler_for, rng, monkeypatch, capfd, chip, dtype, layout):
    compiler_for(chip)
    if not OBJDUMP:
        lacking("llvm-objdump is not installed")
    plan = compile_gemm(chip, dtype, layout)
    (kernel,) = plan.kernels
    assert (kernel.spill_bytes, kernel._scratch_bytes) == (0, 0)
    loop = main_loop(disassemble(kernel.binary))
    assert list(mnemonics(loop, "v_mfma|v_wmma|[HI]MMA")) == [INSTRUCTIONS[chip][dtype]]
    loads = mnemonics(loop, "global_|flat_|buffer_|scratch_|ds_read|ds_load|LD[GS]")
    assert loads and all(re.search(r"128|dwordx4|LDSM.*\.4", name) for name in loads), loads

    if chip.startswith("gfx"):
        # The next step's loads are in flight while the first instructions multiply.
        wait = next(at for at, line in enumerate(loop) if re.search("vmcnt|loadcnt", line))
        assert mnemonics(loop[:wait], "v_mfma|v_wmma")

    rows, columns, depth = map(int, re.findall(r"B[MNK](\d+)", plan.config))
    a, b = operands(rng, rows, columns, 3 * depth, layout, F32)
    monkeypatch.setenv("KGEN_BANK_CONFLICTS", "1")
    a, b = ((it * 4).astype(TYPES[dtype], order="K") for it in (a, b))
    check(GEMM, a, b, O="i32" if dtype == "i8" else "f32", target=chip, config=plan.config)
    assert re.fullmatch(r"kgen: 0 bank conflicts in [1-9]\d* shared.*\n", capfd.readouterr().err)


FAMILIES = {
    "map": ("rope.rope_theta", [(2, 9, 4, 32)], {"A": 1, "P": 16}),
    "rows": ("rows.layer_norm", [(5, 1000), (1000,), (1000,)], {}),
    "columns": ("group_norm.group_norm", [(2, 48, 150)], {"G": 4, "act": "silu"}),
    "gemm": ("matmul.swiglu", [(70, 72), (80, 72)], {}),
    "window": (
        "conv.conv2d",
        [(2, 16, 7, 6), (24, 16, 3, 3)],
        dict.fromkeys(("Top", "Bottom", "Left", "Right", "StrideH", "StrideW"), 1)
        | {"DilationH": 1, "DilationW": 1},
    ),
}


@pytest.mark.parametrize("chip", FURTHER_CHIPS)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("map", BF16), ("rows", F32), ("columns", BF16), ("gemm", F16), ("window", F16)],
)
def test_an_op_of_each_family_and_its_gradient(compiler_for, rng, chip, family, dtype):
    name, shapes, keywords = FAMILIES[family]
    op, inputs = library_op(*name.split(".")), [normal(rng, *it, dtype=dtype) for it in shapes]
    if family == "columns":
        inputs[0] = channels_last(inputs[0])
    check(op, *inputs, target=chip, **keywords)
    seed = normal(rng, *op.reference(*inputs, **keywords).shape, dtype=dtype)
    emulated = op.with_options(target=f"emu:{chip}")
    found, wanted = (it(*inputs, seed, **keywords) for it in (emulated.vjp, emulated.vjp.reference))
    for x, y in zip(
        *((it if isinstance(it, tuple) else (it,)) for it in (found, wanted)), strict=True
    ):
        limit = {F32: 1e-5, F16: 2e-3, BF16: 8e-3}[dtype]
        assert np.linalg.norm(wide(x) - y) <= limit * np.linalg.norm(y)

    compiler_for(chip)
    real = op.with_options(target=chip)
    for plan in real.compile(*inputs, **keywords), real.vjp.compile(*inputs, seed, **keywords):
        assert [it.spill_bytes for it in plan.kernels if it.registers] == [0] * len(plan.kernels)


@pytest.mark.parametrize("chip", FURTHER_CHIPS)
@pytest.mark.parametrize("dtype", [BF16, F32, E4M3, E5M2, ml_dtypes.float8_e4m3fnuz])
def test_a_type_that_the_matrix_units_lack_is_computed_another_way(rng, chip, dtype):
    a, b = operands(rng, 40, 24, 72, "TN", dtype)
    check(GEMM, a, b, O="f32", target=chip, options={"tf32": chip not in ("sm_80", "sm_89")})


@pytest.mark.parametrize(
    ("chip", "dtype", "result"), [("sm_89", "f8e4m3", "bf16"), ("gfx1100", "i32", "i32")]
)
def test_gemms_that_need_further_registers_do_not_spill(compiler_for, chip, dtype, result):
    compiler_for(chip)
    a, b = (kgen.spec((4096, 4096), dtype, strides) for strides in [(4096, 1), (1, 4096)])
    text = "op f(a: T[M, K], b: T[K, N]) -> (y: O[M, N]) { y[m, n] = sum(k: a[m, k] * b[k, n]) }"
    (kernel,) = kgen.jit(text).with_options(target=chip).compile(a, b, O=result).kernels
    assert kernel.registers and not kernel.spill_bytes


def test_a_kind_that_the_chip_lacks_is_refused_by_name():
    for chip, dtype, config in [
        ("sm_75", "bf16", "mma"),
        ("gfx1100", "f16", "mfma16"),
        ("gfx1201", "f32", "wmma"),
        ("gfx950", "f16", "wmma"),
    ]:
        with pytest.raises(ValueError, match=f"{chip} has no {config} for {dtype} times {dtype}"):
            compile_gemm(f"emu:{chip}", dtype, config=config)


def test_the_advice_names_a_type_that_the_chip_has():
    with pytest.warns(kgen.PerformanceWarning, match="sm_75 do not take bf16 .* operands to f16"):
        compile_gemm("emu:sm_75", "bf16")
    assert "tf32" not in compile_gemm("emu:gfx1100", "f32").explain()


@pytest.mark.parametrize(("chip", "base"), [("sm_88", "sm_80"), ("sm_107", "sm_100")])
def test_an_unlisted_nvidia_chip_runs_the_code_of_its_base(nvrtc, chip, base):
    (kernel,) = compile_gemm(chip, "f16").kernels
    assert f"for '{base}'" in kernel._log
    assert kernel.shared_bytes <= {"sm_88": 99, "sm_107": 227}[chip] << 10


@pytest.mark.parametrize(
    "chip", ["sm_1", "sm_70", "sm_72", "sm_91", "sm_130", "sm_088", "sm_88:xnack+"]
)
def test_other_nvidia_chips_are_refused(chip):
    with pytest.raises(ValueError, match=f"unknown target '{re.escape(chip)}'; .* sm_75, sm_80"):
        compile_gemm(chip, "f16")


def test_a_hiprtc_that_lacks_the_chip_says_which_has_it(hiprtc):
    try:
        assert compile_gemm("gfx950", "f16").kernels[0].registers
    except kgen.ToolchainError as error:
        assert re.search("cannot compile for gfx950, which needs ROCm 7.0 .* ROCM_PATH", str(error))


def test_adas_short_fp8_sums_stay_within_the_bounds(rng):
    a, b = operands(rng, 32, 32, 16384, "TN", E4M3)
    exact = wide(a) @ wide(b)

    def run(result, **options):
        op = GEMM.with_options(target="emu:sm_89", config="SK1", **options)
        error = np.linalg.norm(wide(op(a, b, O=result)) - exact) / np.linalg.norm(exact)
        return error, "kg_mma<16, 8, 32, kg_f8e4m3" in op.compile(a, b, O=result).kernels[-1].source

    error, on_fp8 = run("f16")
    assert error < 3e-4 and on_fp8
    error, on_fp8 = run("f32")
    assert error < 1e-5 and not on_fp8
    error, on_fp8 = run("f32", fp8_fast_accumulate=True)
    assert error > 5e-3 and on_fp8


def test_gfx90a_takes_subnormal_operands_for_zero():
    tiny, ones = np.full((16, 64), 3e-5, F16), np.ones((64, 16), F16)
    for chip, expected in [("gfx90a", 0), ("gfx942", 64 * float(tiny[0, 0]))]:
        assert (GEMM.with_options(target=f"emu:{chip}")(tiny, ones, O="f32") == expected).all()
    # The compiler's own casts make no subnormals.
    check(GEMM, tiny.astype(E5M2), ones.astype(E5M2), O="f32", target="gfx90a")

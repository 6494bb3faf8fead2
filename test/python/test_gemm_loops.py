"""The main loops of mma.sync and FMA GEMMs: their machine code, their banks and their edges."""

import re

import numpy as np
import pytest
from amd_code import LAYOUTS, compile_gemm
from checking import BF16, F16, F32, check, normal
from machine_code import NVDISASM, disassemble, main_loop, mnemonics
from test_schedule_gemm import GATED, GEMM, operands

import kgen

MOVES = r"MOV|IMAD\.MOV|PRMT|CS2R"


@pytest.fixture
def loop_of(nvrtc):
    assert NVDISASM, "tools/requirements.txt installs nvdisasm"
    return lambda plan: main_loop(disassemble(plan.kernels[0].binary))


def count(loop, pattern):
    return mnemonics(loop, pattern).total()


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_default_mma_loop_moves_no_fragments(loop_of, target, layout):
    plan = compile_gemm(target, "f16", layout, config="mma")
    loop = loop_of(plan)
    products = count(loop, "HMMA")
    assert products >= 64 and not plan.kernels[0].spill_bytes
    assert count(loop, MOVES) <= 8 and len(loop) <= 2.5 * products
    # A warp's tile of 64 x 64 takes four products for each ldmatrix.
    assert count(loop, "LDSM") == products // 4
    assert count(loop, r"LDSM\.16\.MT") == products // 8 * ((layout[0] == "N") + (layout[1] == "T"))
    assert count(loop, r"LDGSTS.*\.128") and not count(loop, r"LDG\.|STS|LDS\.")
    assert count(loop, "BAR") == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_default_f32_loop_is_mostly_fmas(loop_of, layout):
    loop = loop_of(compile_gemm("sm_90", "f32", layout))
    assert count(loop, "FFMA") >= 0.8 * len(loop)
    assert count(loop, r"LDS\.128") == count(loop, r"LDS\.") > 0


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_results_are_stored_16_bytes_at_a_time(nvrtc, dtype):
    code = disassemble(compile_gemm("sm_80", dtype).kernels[0].binary).values()
    assert count(code, r"STG.*\.128") == count(code, "STG") > 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        (F16, "BM128_BN128_BK64_nW4_mma"),
        (F16, "BM128_BN128_BK32_nW4_mma"),
        (F16, "BM32_BN64_BK16_nW2_mma"),
        (F32, "BM64_BN128_BK32_nW4_mma"),
        (F32, "BM128_BN128_BK16_nW4_fma"),
        (F32, "BM64_BN64_BK8_nW4_fma"),
    ],
)
def test_no_bank_conflicts(rng, monkeypatch, capfd, dtype, config, layout):
    monkeypatch.setenv("KGEN_BANK_CONFLICTS", "1")
    a, b = operands(rng, 128, 128, 128, layout, dtype)
    options = {"tf32": True}
    check(GEMM, a, b, O="f16", target="sm_80", config=f"SK1_{config}", options=options, limit=2e-3)
    assert re.fullmatch(r"kgen: 0 bank conflicts in [1-9]\d* shared.*\n", capfd.readouterr().err)


@pytest.mark.parametrize("seed", range(48))
def test_random_schedules(seed):
    """Every loader and layout, with tiles that are too small or too large for their warps."""
    rng = np.random.default_rng(seed)
    kind, target = [("mma", "sm_80"), ("fma", "sm_90"), ("mfma16", "gfx942"), ("fma", "gfx90a")][
        seed % 4
    ]
    dtype = [F16, F32, BF16][seed // 4 % 3]
    fields = {
        "BM": [16, 32, 128],
        "BN": [32, 64],
        "BK": [16, 32, 64],
        "nW": [1, 2, 8],
        "nS": [1, 2, 3],
        "SK": [1, 1, 3],
    }
    config = "_".join(f"{name}{rng.choice(values)}" for name, values in fields.items()) + f"_{kind}"
    m, n, k = (int(rng.choice([40, 64, 67, 136])) for _ in range(3))
    how = {"target": target, "config": config, "options": {"tf32": True}, "limit": 1e-2}
    if seed % 5 == 0:
        check(GATED, normal(rng, m, k, dtype=dtype), normal(rng, 2 * n, k, dtype=dtype), **how)
    else:
        check(GEMM, *operands(rng, m, n, k, LAYOUTS[rng.integers(4)], dtype), O="f32", **how)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_tf32_gemm_reaches_wgmma_in_every_layout(layout):
    def kinds(shape, **options):
        plan = compile_gemm("emu:sm_90", "f32", layout, shape, tf32=True, **options)
        return [part.rpartition("_")[2] for part in plan.config.split("+")]

    assert kinds((4096, 4096, 4096))[-1] == "wgmma"
    assert kinds((4096, 4096, 4096), config="mma") == ["mma"]
    assert kinds((512, 512, 512), config="SK1") == ["wgmma" if layout == "TN" else "mma"]


def test_operands_of_two_types_meet_in_tf32(rng):
    op = kgen.jit(
        """op f(a: f16[M, K], b: bf16[K, N]) -> (y: f32[M, N]) {
          y[m, n] = sum(k: a[m, k] * b[k, n])
        }"""
    )
    assert (
        "_mma"
        in check(op, normal(rng, 72, 136), normal(rng, 136, 80, dtype=BF16), target="sm_80").config
    )


@pytest.mark.parametrize("dtype", [F16, F32, np.int8])
@pytest.mark.parametrize(
    "product", ["x[at[m], k] * w[n, k]", "x[m, k] * w[at[n], k]", "x[m, k] * v[at[k], n]"]
)
def test_gathered_operands_are_copied_and_read_nan_out_of_range(rng, product, dtype):
    op = kgen.jit(f"""op f(x: T[S, S], w: T[S, S], v: T[S, S], at: i64[S]) -> (y: f32[S, S]) {{
      y[m, n] = sum(k: {product})
    }}""")
    arrays = [rng.integers(-3, 4, (80, 80)).astype(dtype) for _ in range(3)]
    at = rng.integers(0, 80, 80)
    for strays in ([], [-1, 80, 2**32]):
        at[7 : 7 + len(strays)] = strays
        plan = check(op, *arrays, at, target="sm_80", config="BM32_BN32_BK32_SK1")
    if dtype == F16:
        assert not re.search(r"kg_load<(kg_vec<)?kg_f16", plan.kernels[0].source)

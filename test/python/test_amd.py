"""What can be shown of AMD kernels without a GPU: their machine code, and their emulated runs."""

import re

import ml_dtypes
import numpy as np
import pytest
from amd_code import GEMMS, compile_gemm
from checking import BF16, F16, F32, check, normal
from conftest import lacking
from evaluators import AMD
from gradients import library_op
from machine_code import OBJDUMP, disassemble, main_loop, mnemonics

import kgen

MFMA = {
    "gfx942": {
        "f16": "f32_16x16x16_f16",
        "bf16": "f32_16x16x16_bf16",
        "f32": "f32_16x16x4_f32",
        "i8": "i32_16x16x32_i8",
        "f8e4m3fnuz": "f32_16x16x32_fp8_fp8",
    },
    "gfx90a": {
        "f16": "f32_16x16x16f16",
        "bf16": "f32_16x16x16bf16_1k",
        "f32": "f32_16x16x4f32",
        "i8": "i32_16x16x16i8",
    },
}
TYPES = {
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "i8": np.int8,
    "f8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
}
GEMM = library_op("matmul", "gemm")


@pytest.fixture
def objdump(hiprtc):
    if not OBJDUMP:
        lacking("llvm-objdump is not installed")


@pytest.mark.parametrize(("chip", "dtype", "layout"), GEMMS)
def test_the_default_gemm(objdump, rng, monkeypatch, capfd, chip, dtype, layout):
    plan = compile_gemm(chip, dtype, layout)
    (kernel,) = plan.kernels
    assert (kernel.spill_bytes, kernel._scratch_bytes) == (0, 0)
    assert kernel.registers <= 256 and kernel.shared_bytes <= 64 << 10
    loop = main_loop(disassemble(kernel.binary))
    products = mnemonics(loop, "v_mfma")
    assert list(products) == [f"v_mfma_{MFMA[chip][dtype]}"]
    assert list(mnemonics(loop, "global_|flat_|buffer_|scratch_")) == ["global_load_dwordx4"]
    assert list(mnemonics(loop, "ds_read")) == ["ds_read_b128"]
    assert mnemonics(loop, "s_c?branch").total() == 1
    assert not mnemonics(loop, "v_accvgpr")
    assert mnemonics(loop, "v_mov").total() <= 2  # gfx90a may copy half of each operand's address
    assert mnemonics(loop, "s_nop").total() <= products.total() / 8
    # All loads start before the first mfma, and nothing waits for one until many have run.
    wait = next(at for at, line in enumerate(loop) if "vmcnt" in line)
    first = next(at for at, line in enumerate(loop) if line.startswith("v_mfma"))
    assert not mnemonics(loop[first:], "global_load")
    assert mnemonics(loop[:wait], "v_mfma").total() >= products.total() / 4

    # Enough steps for both the main loop and the one that ends the sum.
    m, n, k = 32, 48, 3 * int(re.search(r"BK(\d+)", plan.config)[1])
    a, b = (
        np.asarray((normal(rng, *shape) * 4).astype(TYPES[dtype]), order="CF"[letter == "N"])
        for shape, letter in zip([(m, k), (k, n)], layout, strict=True)
    )
    monkeypatch.setenv("KGEN_BANK_CONFLICTS", "1")
    op, result = library_op("matmul", "gemm_batched"), "i32" if dtype == "i8" else "f32"
    check(op, a, b, O=result, target=chip, config=plan.config)
    assert re.fullmatch(r"kgen: 0 bank conflicts in [1-9]\d* shared.*\n", capfd.readouterr().err)


def test_each_field_changes_the_machine_code(objdump):
    base = "BM64_BN64_BK64_GM8_SK1_nW4_nS2_EU0_kP2_mfma16"
    changes = ["BM32", "BN32", "BK32", "GM3", "SK2", "nW2", "nS1", "nS3", "EU8", "kP1", "mfma32"]
    configs = [base] + [re.sub(re.sub(r"\d+", r"\\d+", each), each, base) for each in changes]
    plans = [compile_gemm("gfx942", "f16", config=config) for config in configs]
    assert [plan.config.split("+")[0] for plan in plans] == configs
    codes = [tuple(disassemble(plan.kernels[0].binary).values()) for plan in plans]
    assert len(set(codes)) == len(codes)
    assert list(mnemonics(codes[-1], "v_mfma")) == ["v_mfma_f32_32x32x8_f16"]


def first_choice(source, block):
    """Interprets a kernel's opening arithmetic, up to the first `?:`."""
    values = {"kg_block_id": lambda: block, "kg_thread_id": lambda: 0}
    for name, text in re.findall(r"(?:int|bool) (v\d+) = (.*);", source):
        text = re.sub(r"\((int|unsigned)\)", "", text).replace("/", "//")
        values[name] = eval(re.sub(r"(.*) \? (.*) : (.*)", r"\2 if \1 else \3", text), values)
        if "?" in text:
            return values[name]


def test_each_die_gets_runs_of_neighbouring_tiles():
    op = kgen.jit("""
    op gemm(a: T[M, K], b: T[K, N]) -> (c: T[M, N]) { c[m, n] = sum(k: a[m, k] * b[k, n]) }""")
    op = op.with_options(target="emu:gfx942", config="BM16_BN16_BK16_GM1_SK1_nW1")
    a, b = np.arange(300 * 16 * 16, dtype=F32).reshape(-1, 16), np.ones((16, 16), F32)
    np.testing.assert_array_equal(op(a, b), a @ b)
    source = op.compile(a, b).kernels[0].source
    tiles = [first_choice(source, block) for block in range(300)]
    # The hardware deals blocks to eight dies in turn. Those after the last whole round stay put.
    for die in range(8):
        assert tiles[die:256:8] == [run + 16 * die + i for run in (0, 128) for i in range(16)]
    assert tiles[256:] == list(range(256, 300))


@pytest.mark.parametrize("chip", AMD)
@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("k", [7, 72])
def test_ragged_edges_in_every_pipeline(rng, chip, stages, k):
    a, b = normal(rng, k, 36).T, normal(rng, k, 21)
    check(GEMM, a, b, target=chip, config=f"BM32_BN32_BK16_SK1_nW4_nS{stages}")


def spec(*shape, dtype="f16", strides=None):
    return kgen.spec(shape, dtype, strides)


TABLE = spec(4, 2048, 1, 2, 64, dtype="f32", strides=(0, 64, 64, 0, 1))
STREAMS = {
    "rope.rope": ([spec(4, 2048, 32, 128), TABLE, TABLE], {}),
    "rows.rms_norm": ([spec(8192, 4096), spec(4096)], {}),
    "rows.softmax": ([spec(8192, 4096, dtype="f32")], {}),
    "group_norm.group_norm": ([spec(32, 256, 4096)], {"G": 32}),
}


@pytest.mark.parametrize("chip", AMD)
@pytest.mark.parametrize("name", STREAMS)
def test_maps_and_reductions_move_16_bytes_on_whole_waves(objdump, name, chip):
    arguments, sizes = STREAMS[name]
    plan = library_op(*name.split(".")).with_options(target=chip).compile(*arguments, **sizes)
    (kernel,) = plan.kernels
    accesses = mnemonics(disassemble(kernel.binary).values(), "global_|flat_|buffer_|scratch_")
    assert set(accesses) == {"global_load_dwordx4", "global_store_dwordx4"}, plan.config
    assert int(re.search(r"KG_KERNEL\((\d+)", kernel.source)[1]) % 64 == 0


@pytest.mark.parametrize(
    "target", ["gfx1030", "gfx94", "gfx942:", "gfx942:xnack", "gfx90a:xnack-:sramecc+"]
)
def test_an_unknown_architecture_is_named(target):
    message = f"unknown target '{re.escape(target)}'; the targets are .*gfx90a, gfx942"
    with pytest.raises(ValueError, match=message):
        compile_gemm(target, "f16")


@pytest.mark.parametrize("target", ["gfx90a:sramecc-:xnack+", "gfx90a:sramecc+", "gfx942:xnack+"])
def test_features_reach_the_code_object(hiprtc, target):
    (kernel,) = compile_gemm(target, "f16", shape=(16, 16, 16)).kernels
    assert f"amdgcn-amd-amdhsa--{target}".encode() in kernel.binary

"""What ptxas reports about the default schedules of GEMMs."""

import functools

import pytest
from amd_code import LAYOUTS, compile_gemm
from gradients import library_op

import kgen

# Those of benchmarks/suites/gemm.py, which needs torch.
SHAPES = [
    *((side, side, side) for side in (512, 1024, 2048, 4096, 8192)),
    (4864, 4096, 8192),
    (2048, 14336, 4096),
    (2048, 4096, 14336),
    (8192, 3072, 1024),
    (1000, 3000, 2000),
    (1, 8192, 28672),
    (1, 4096, 4096),
    (16, 8192, 8192),
    (64, 4096, 14336),
    (128, 6144, 4096),
    (256, 256, 32768),
]
SHARED_KIB = {"sm_90": 227, "sm_80": 163, "sm_86": 99, "sm_89": 99}


def fused(name, target, shape):
    m, n, k = shape
    x, half = kgen.spec((m, k), "bf16"), functools.partial(kgen.spec, dtype="bf16")
    file = "qkv_rope" if name.startswith("qkv") else "matmul"
    op = library_op(file, name).with_options(target=target)
    if name == "linear":
        return op.compile(x, half((n, k)), half((n,)), half((m, n)), "gelu")
    if name == "swiglu":
        return op.compile(x, half((2 * n, k)))
    heads = k // 128
    sizes = {"H": heads, "KR": heads, "KP": 0, "VR": 0, "VP": heads, "A": 1, "P": 64, "R": 0}
    table = kgen.spec((1, m, 1, 2, 64), "f32", strides=(0, 64, 64, 0, 1))
    tables = [] if name.endswith("theta") else [table, table]
    return op.compile(half((1, m, k)), half((3 * k, k)), half((3 * k,)), *tables, **sizes)


def assert_clean(plans, target, unit):
    faults = {
        (plan.config, kernel.spill_bytes, kernel.shared_bytes)
        for plan in plans
        for kernel in plan.kernels
        if kernel.spill_bytes
        or "Potential Performance Loss" in kernel._log
        or kernel.shared_bytes > SHARED_KIB[target] << 10
    }
    assert not faults
    assert all("registers" in plan.kernels[0]._log for plan in plans)
    assert any(unit in plan.config for plan in plans)


def unit_of(target, dtype="bf16"):
    if dtype == "f32":
        return "_fma"
    return "_wgmma" if target == "sm_90" else "_mma"


@pytest.mark.parametrize("target", SHARED_KIB)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8", "f8e4m3"])
def test_matmul(nvrtc, target, dtype):
    """Every shape in the usual layout, or for f16 in all; and every layout at one shape."""
    plans = [
        compile_gemm(target, dtype, layout, shape)
        for layout in LAYOUTS
        for shape in (SHAPES if layout == "TN" or dtype == "f16" else [(4096, 4096, 4096)])
    ]
    assert_clean(plans, target, unit_of(target, dtype))


@pytest.mark.parametrize("target", SHARED_KIB)
@pytest.mark.parametrize("name", ["linear", "swiglu", "qkv_rope", "qkv_rope_theta"])
def test_epilogues(nvrtc, target, name):
    shapes = [(32768, 2816, 1024), (4096, 4096, 4096), (16, 8192, 8192)]
    plans = [fused(name, target, shape) for shape in (SHAPES if name == "linear" else shapes)]
    assert_clean(plans, target, unit_of(target))

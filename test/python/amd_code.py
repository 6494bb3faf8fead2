"""Compiles the default GEMMs. As a script, prints their main loops on AMD's chips."""

import itertools
import re

from gradients import library_op
from machine_code import disassemble, main_loop, mnemonics

import kgen

LAYOUTS = ["TN", "TT", "NN", "NT"]
GEMMS = [
    (chip, dtype, layout)
    for chip in ("gfx942", "gfx90a")
    for dtype in ("f16", "bf16", "f32", "i8", "f8e4m3fnuz")[: 5 if chip == "gfx942" else 4]
    for layout in (LAYOUTS if dtype == "f16" else LAYOUTS[:1])
]
KINDS = {
    "mfma": "v_mfma",
    "global loads": "global_load",
    "LDS reads": "ds_read",
    "LDS writes": "ds_write",
    "other vector": "v_(?!mfma)",
    "s_waitcnt": "s_waitcnt",
    "s_nop": "s_nop",
    "scratch": "scratch_|buffer_",
    "branches": "s_c?branch",
}


def compile_gemm(target, dtype, layout="TN", shape=(4096, 4096, 4096), **options):
    """What `kgen.ops.matmul` compiles. T is row-major and N column-major."""
    m, n, k = shape
    a = kgen.spec((m, k), dtype, strides=(k, 1) if layout[0] == "T" else (1, m))
    b = kgen.spec((k, n), dtype, strides=(n, 1) if layout[1] == "T" else (1, k))
    name, keywords = "gemm", {}
    if dtype == "i8" or dtype.startswith("f8"):
        name, keywords = "gemm_batched", {"O": "i32" if dtype == "i8" else "f32"}
    op = library_op("matmul", name).with_options(target=target, **options)
    return op.compile(a, b, **keywords)


def main():
    print("| chip | type | layout | tile | registers |", " | ".join(KINDS), "|")
    print("|---" * (5 + len(KINDS)) + "|")
    for product in GEMMS:
        plan = compile_gemm(*product)
        loop = main_loop(disassemble(plan.kernels[0].binary))
        counts = (mnemonics(loop, pattern).total() for pattern in KINDS.values())
        tile = "x".join(re.findall(r"B[MNK](\d+)", plan.config))
        cells = itertools.chain(product, [tile, plan.kernels[0].registers], counts)
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()

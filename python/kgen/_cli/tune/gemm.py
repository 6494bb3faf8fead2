"""The call that one of tune_gemm.py's sizes stands for."""

import dataclasses

from ..._dtypes import type_name
from ..._op import LIBRARY, jit, load
from ..._spec import spec
from ..._tune.case import Case
from .gemm_files import Note, Row

_WITH_BIAS = """
op gemm_row_bias(a: T[M, K], b: U[K, N], bias: U[M]) -> (c: O[M, N]) dynamic(M, N, K) {
  c[m, n] = sum(k: a[m, k] * b[k, n]) + bias[m]
}
"""
_FP8 = {"fp8": "f8e4m3", "bf8": "f8e5m2"}


def element_type(name: str, target: str, note: Note) -> str:
    if (name := name.lower()) not in _FP8:
        return type_name(name)
    if "gfx" in target:
        return _FP8[name] + "fnuz"
    note(f"{name} is {_FP8[name]} on {target}, which has no fnuz types")
    return _FP8[name]


def case_of(row: Row, types: list[str], bias: bool) -> Case:
    """With no bias, it is the very call that `kgen.ops.matmul` makes, which so gets the result."""
    a = spec((row.m, row.k), types[0], None if row.layout[0] == "T" else (1, row.m))
    b = spec((row.k, row.n), types[1], None if row.layout[1] == "T" else (1, row.k))
    library = load(f"{LIBRARY}/matmul.kg")
    if bias:
        case, _ = Case.of(jit(_WITH_BIAS), (a, b, spec((row.m,), types[1])), {"O": types[2]})
    elif len(set(types)) == 1 and not types[0].startswith(("i8", "f8")):
        case, _ = Case.of(library.gemm, (a, b), {})
    else:
        case, _ = Case.of(library.gemm_batched, (a, b), {"O": types[2]})
    return dataclasses.replace(case, is_gemm=True)

"""RMSNorm, LayerNorm and softmax against stream."""

from collections.abc import Iterator

import torch
from cases import TYPES, Case, Function, Input, parameter
from torch.nn import functional

import kgen

INPUT_BYTES = 256 << 20
WIDTHS = [1024 << i for i in range(8)]
EPS = 1e-5
# Each op's number of parameters, its call and its formula.
OPS: dict[str, tuple[int, Function, Function]] = {
    "rms_norm": (
        1,
        lambda x, weight: kgen.ops.rms_norm(x, weight, EPS),
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPS),
    ),
    "layer_norm": (
        2,
        lambda x, weight, bias: kgen.ops.layer_norm(x, weight, bias, EPS),
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, EPS),
    ),
    "softmax": (0, lambda x: kgen.ops.softmax(x), lambda x: x.softmax(-1)),
}


def matrix(width: int, dtype: torch.dtype) -> Input:
    return Input((INPUT_BYTES // dtype.itemsize // width, width), dtype)


def cases(type_name: str, backward: bool) -> Iterator[Case]:
    dtype = TYPES[type_name]
    for name, (parameters, run, formula) in OPS.items():
        for width in WIDTHS:
            x = matrix(width, dtype)
            yield Case(
                name=f"{name} {x.shape[0]}x{width} {type_name}",
                group=f"{name} {type_name}",
                inputs=[x, *[parameter(width, dtype)] * parameters],
                output_bytes=x.bytes,
                run=run,
                formula=formula,
            )

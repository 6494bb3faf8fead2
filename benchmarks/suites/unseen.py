"""The ops of unseen.kg, each against the library op with the same traffic."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from cases import TYPES, Case, Function, Input, parameter
from torch.nn import functional

import kgen

from .fused import weights
from .group_norm import image
from .loading import load
from .rows import matrix

ROW_WIDTHS = [4096, 32768]
IMAGE_SHAPES = [(2, 640, 64, 64), (32, 1280, 32, 32)]
GEMM_SHAPES = [(8192, 3072, 1024), (4096, 4096, 4096)]


def _gelu(x: Any) -> Any:
    return functional.gelu(x, approximate="tanh")


def _min_max_norm(x: Any, weight: Any, bias: Any) -> Any:
    low, high = x.aminmax(dim=-1, keepdim=True)
    return (x - low) / (high - low) * weight + bias


def _instance_rms_gelu(x: Any, weight: Any, bias: Any) -> Any:
    scale = (x.square().mean((2, 3), keepdim=True) + 1e-5).rsqrt()
    return _gelu(x * scale * weight[:, None, None] + bias[:, None, None])


def _geglu(x: Any, w: Any) -> Any:
    gate, up = (x @ w.T).chunk(2, -1)
    return _gelu(gate) * up


# Each op's formula, and the nearest library op.
OPS: dict[str, tuple[Function, Function]] = {
    "min_max_norm": (_min_max_norm, lambda x, weight, bias: kgen.ops.layer_norm(x, weight, bias)),
    "log_softmax": (lambda x: x.log_softmax(-1), lambda x: kgen.ops.softmax(x)),
    "instance_rms_gelu": (
        _instance_rms_gelu,
        lambda x, weight, bias: kgen.ops.group_norm(x, 32, weight, bias, act="silu"),
    ),
    "squared_relu": (
        lambda x, w, bias: (x @ w.T + bias).relu().square(),
        lambda x, w, bias: kgen.ops.linear(x, w, bias, act="relu"),
    ),
    "geglu": (_geglu, lambda x, w: kgen.ops.swiglu(x, w)),
    "capped_residual": (
        lambda x, w, gain, residual: residual + gain * torch.tanh(0.25 * (x @ w.T)),
        lambda x, w, gain, residual: kgen.ops.linear(x, w, gain, residual=residual),
    ),
}


def cases(type_name: str, backward: bool) -> Iterator[Case]:
    ops, dtype = load(Path(__file__).parent.parent / "unseen.kg"), TYPES[type_name]

    def case(name: str, shape: tuple[int, ...], inputs: list[Input], output: Input) -> Case:
        formula, nearest = OPS[name]
        return Case(
            name=f"{name} {'x'.join(map(str, shape))} {type_name}",
            group=name,
            inputs=inputs,
            output_bytes=output.bytes,
            run=getattr(ops, name),
            formula=formula,
            baseline=nearest,
            baseline_is_kgen=True,
        )

    for width in ROW_WIDTHS:
        x, affine = matrix(width, dtype), parameter(width, dtype)
        yield case("min_max_norm", x.shape, [x, affine, affine], x)
        yield case("log_softmax", x.shape, [x], x)
    for shape in IMAGE_SHAPES:
        x, affine = image(shape, dtype), parameter(shape[1], dtype)
        yield case("instance_rms_gelu", shape, [x, affine, affine], x)
    for m, n, k in GEMM_SHAPES:
        x, y, affine = Input((m, k), dtype), Input((m, n), dtype), parameter(n, dtype)
        yield case("squared_relu", (m, n, k), [x, weights(n, k, dtype), affine], y)
        yield case("geglu", (m, n, k), [x, weights(2 * n, k, dtype)], y)
        yield case("capped_residual", (m, n, k), [x, weights(n, k, dtype), affine, y], y)

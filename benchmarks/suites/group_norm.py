"""GroupNorm against stream."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from cases import TYPES, Case, Input, parameter
from torch.nn import functional

import kgen

from .loading import library

# The channels that apex's group_norm_v2 serves at each side of the image.
APEX_CHANNELS = {
    8: (1280, 2560),
    16: (640, 1280, 1920, 2560),
    32: (320, 640, 960, 1280, 1920),
    64: (320, 640, 960),
}
# Batch, channels, height and width.
SDXL_SHAPES = [(2, 320, 128, 128), (2, 960, 128, 128), (2, 1920, 64, 64), (8, 2560, 32, 32)]
VAE_SHAPES = [(1, 512, 128, 128), (1, 256, 512, 512), (1, 128, 1024, 1024), (4, 512, 64, 64)]
ODD_SHAPES = [(2, 320, 97, 65), (3, 640, 45, 45), (16, 1280, 19, 13), (5, 384, 57, 31)]
NCHW_SHAPES = [
    (2, 320, 64, 64),
    (32, 640, 32, 32),
    (32, 1280, 8, 8),
    (1, 256, 512, 512),
    (3, 640, 45, 45),
]
EPS = 1e-5


def image(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = True) -> Input:
    batch, channels, height, width = shape
    if channels_last:
        return Input((batch, height, width, channels), dtype, axes=(0, 3, 1, 2))
    return Input(shape, dtype)


def _case(
    shape: tuple[int, ...],
    type_name: str,
    backward: bool,
    groups: int,
    silu: bool,
    channels_last: bool = True,
) -> Case:
    def forward(x: Any, weight: Any, bias: Any) -> Any:
        return kgen.ops.group_norm(x, groups, weight, bias, EPS, act="silu" if silu else None)

    statistics: dict[int, Any] = defaultdict(lambda: torch.empty(shape[0], groups, 2))

    def gradients(x: Any, weight: Any, bias: Any, dy: Any) -> Any:
        op, act = library("group_norm").group_norm_stats, "silu" if silu else "identity"
        saved = {"mean_var_out": statistics[x.data_ptr()]}
        return op.vjp(x, weight, bias, EPS, act, dy, None, G=groups, saved=saved)

    def save_statistics(x: Any, *_: Any) -> None:
        """As in apex, the backward pass is given the forward's means and variances."""
        variance, mean = torch.var_mean(x.float().reshape(len(x), groups, -1), 2, correction=0)
        statistics[x.data_ptr()] = torch.stack((mean, variance), 2)

    def formula(x: Any, weight: Any, bias: Any) -> Any:
        y = functional.group_norm(x, groups, weight, bias, EPS)
        return functional.silu(y) if silu else y

    dtype = TYPES[type_name]
    data, affine = image(shape, dtype, channels_last), parameter(shape[1], dtype)
    group = (
        f"g{groups}{'+silu' * silu}{' nchw' * (not channels_last)} {type_name}{' bwd' * backward}"
    )
    return Case(
        name=f"{'x'.join(map(str, shape))} {group}",
        group=group,
        inputs=[data, affine, affine, *[data] * backward],
        output_bytes=data.bytes,
        run=gradients if backward else forward,
        prepare=save_statistics if backward else None,
        formula=formula,
        gradients=(0, 1, 2) if backward else (),
    )


def apex_cases(type_name: str, backward: bool) -> Iterator[Case]:
    for groups, silu in ((16, True), (32, False)):
        for batch in (2, 32):
            for side, counts in APEX_CHANNELS.items():
                for channels in counts:
                    yield _case((batch, channels, side, side), type_name, backward, groups, silu)


def other_cases(type_name: str, backward: bool) -> Iterator[Case]:
    for shape in SDXL_SHAPES + VAE_SHAPES + ODD_SHAPES:
        yield _case(shape, type_name, backward, 32, silu=True)
    for shape in NCHW_SHAPES:
        yield _case(shape, type_name, backward, 32, silu=True, channels_last=False)

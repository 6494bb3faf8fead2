"""Windows and a scan."""

from collections.abc import Iterator
from typing import Any

from cases import Case
from torch.nn import functional

from .making import WIDTH, bf16, case, f32, ops_beside, weight, widen

LENGTH, TAPS, CHANNELS = 4096, 4, 320


def _causal_conv1d(x: Any, taps: Any, bias: Any) -> Any:
    padded, y = functional.pad(widen(x), (0, 0, TAPS - 1, 0)), bias
    for tap in range(TAPS):
        y = y + padded.narrow(1, tap, x.shape[1]) * taps[:, tap]
    return functional.silu(y).to(x.dtype)


def _cumsum(x: Any) -> Any:
    return x.cumsum(1)


def _gn_silu_conv3x3(x: Any, gain: Any, offset: Any, w: Any) -> Any:
    a = functional.silu(functional.group_norm(x.movedim(3, 1), 32, gain, offset))
    return functional.conv2d(a, w.movedim(3, 1), padding=1).movedim(1, 3)


def cases() -> Iterator[Case]:
    ops, x, rows = ops_beside(__file__), bf16(2, LENGTH, WIDTH), f32(1024, LENGTH)
    inputs = [x, bf16(WIDTH, TAPS), bf16(WIDTH)]
    yield case("causal_conv1d", ops.causal_conv1d, _causal_conv1d, inputs, [x])
    yield case("cumsum", ops.cumsum, _cumsum, [rows], [rows], _cumsum)
    image, affine = bf16(4, 64, 64, CHANNELS), bf16(CHANNELS)
    inputs = [image, affine, affine, weight(CHANNELS, 3, 3, CHANNELS)]
    yield case("gn_silu_conv3x3", ops.gn_silu_conv3x3, _gn_silu_conv3x3, inputs, [image])

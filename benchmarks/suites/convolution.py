"""Channels-last convolutions as a user would write them, and a ResNet block of two."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cases import TYPES, Case, Input, compiled, parameter
from measure import TOLERANCES
from torch.nn import functional

import kgen

from .loading import load

CONV = """op conv(x: T[N, H, W, C], w: T[O, R, S, C]) -> (y: T[N, P, Q, O])
    sizes(P = (H + 2 * Pad - Gap * (R - 1) - 1) // Stride + 1,
          Q = (W + 2 * Pad - Gap * (S - 1) - 1) // Stride + 1) dynamic(N) {
  y[n, p, q, o] = sum(r, s, c:
      pad(x[n, Stride * p + Gap * r - Pad, Stride * q + Gap * s - Pad, c], 0) * w[o, r, s, c])
}"""
CONV1D = """op conv1d(x: T[N, L, C], w: T[O, R, C]) -> (y: T[N, L, O]) dynamic(N) {
  y[n, t, o] = sum(r, c: pad(x[n, t + r - R // 2, c], 0) * w[o, r, c])
}"""
CHANNELS_LAST, GROUPS = (0, 3, 1, 2), 32


class Shape(NamedTuple):
    images: int
    side: int
    channels: int
    outputs: int
    taps: int = 3
    stride: int = 1
    dilation: int = 1

    @property
    def padding(self) -> int:
        return self.dilation * (self.taps // 2)

    @property
    def result(self) -> tuple[int, ...]:
        side = (self.side - 1) // self.stride + 1
        return self.images, side, side, self.outputs

    @property
    def sizes(self) -> dict[str, int]:
        return {"Pad": self.padding, "Stride": self.stride, "Gap": self.dilation}


# From a diffusion model's UNet and VAE.
SHAPES = [
    Shape(8, 64, 320, 320),
    Shape(8, 32, 640, 640),
    Shape(8, 16, 1280, 1280),
    Shape(8, 8, 2560, 1280),
    Shape(2, 128, 320, 320),
    Shape(1, 128, 512, 512),
    Shape(1, 512, 256, 256),
    Shape(1, 1024, 128, 128),
]
OTHER_SHAPES = [
    Shape(8, 64, 320, 320, stride=2),
    Shape(8, 64, 640, 320, taps=1),
    Shape(32, 29, 256, 256),
    Shape(64, 56, 64, 64),
    Shape(8, 65, 256, 256, dilation=4),
]


def _case(shape: Shape, type_name: str) -> Case:
    def by_torch(x: Any, w: Any) -> Any:
        x, w = (each.permute(CHANNELS_LAST) for each in (x, w))
        y = functional.conv2d(x, w, None, shape.stride, shape.padding, shape.dilation)
        return y.permute(0, 2, 3, 1)

    op, dtype = kgen.jit(CONV), TYPES[type_name]
    images, side, channels, outputs, taps, stride, dilation = shape
    depth, y = taps * taps * channels, Input(shape.result, dtype)
    return Case(
        name=f"{images}x{side}x{side}x{channels}>{outputs} k{taps}s{stride}d{dilation} {type_name}",
        group=type_name,
        inputs=[
            Input((images, side, side, channels), dtype),
            Input((outputs, taps, taps, channels), dtype, deviation=1 / 64),
        ],
        output_bytes=y.bytes,
        run=lambda x, w: op(x, w, **shape.sizes),
        formula=by_torch,
        baseline=by_torch,
        flops=2 * depth * y.bytes // dtype.itemsize,
    )


def listed_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return (_case(shape, type_name) for shape in SHAPES)


def _one_axis_case(type_name: str) -> Case:
    def by_torch(x: Any, w: Any) -> Any:
        # torch's conv1d would copy its input to channels first.
        x, w = (each[:, None].permute(CHANNELS_LAST) for each in (x, w))
        return functional.conv2d(x, w, padding=(0, 1))[:, :, 0].mT

    x = Input((16, 1500, 1280), TYPES[type_name])
    return Case(
        name=f"16x1500x1280>1280 k3 {type_name}",
        group=type_name,
        inputs=[x, Input((1280, 3, 1280), x.dtype, deviation=1 / 64)],
        output_bytes=x.bytes,
        run=kgen.jit(CONV1D),
        formula=by_torch,
        baseline=by_torch,
        flops=2 * 3 * 1280 * x.bytes // x.dtype.itemsize,
    )


def other_cases(type_name: str, backward: bool) -> Iterator[Case]:
    yield from (_case(shape, type_name) for shape in OTHER_SHAPES)
    yield _one_axis_case(type_name)


def _gradient_case(shape: Shape, place: int, type_name: str) -> Case:
    def by_torch(*inputs: Any) -> Any:
        x, w, dy = (each.permute(CHANNELS_LAST) for each in inputs)
        settings = [shape.stride] * 2, [shape.padding] * 2, [shape.dilation] * 2
        wanted = [place == 0, place == 1, False]
        return torch.ops.aten.convolution_backward(
            dy, x, w, None, *settings, False, [0, 0], 1, wanted
        )[place]

    op, case, name = kgen.jit(CONV), _case(shape, type_name), "xw"[place]
    return replace(
        case,
        name=f"d{name} {case.name}",
        group=f"d{name}",
        inputs=[*case.inputs, Input(shape.result, TYPES[type_name])],
        output_bytes=case.inputs[place].bytes,
        run=lambda *inputs: op.vjp(*inputs, wrt=name, **shape.sizes),
        baseline=by_torch,
        gradients=(place,),
    )


def gradient_cases(type_name: str, backward: bool) -> Iterator[Case]:
    return (_gradient_case(shape, place, type_name) for place in (0, 1) for shape in SHAPES)


def _block(x: Any, shift: Any, *parameters: Any) -> Any:
    def stage(x: Any, gain: Any, offset: Any, weight: Any, bias: Any) -> Any:
        normed = functional.silu(functional.group_norm(x, GROUPS, gain, offset))
        return functional.conv2d(normed, weight, bias, padding=1)

    return x + stage(stage(x, *parameters[:4]) + shift[:, :, None, None], *parameters[4:])


def block_cases(type_name: str, backward: bool) -> Iterator[Case]:
    """The block goes from each shape's channels to its outputs, and back."""
    op = load(Path(__file__).parents[2] / "examples" / "resnet_block.kg").resnet_block
    dtype = TYPES[type_name]

    def stage(channels: int, outputs: int) -> list[Input]:
        weight = Input((outputs, 3, 3, channels), dtype, CHANNELS_LAST, deviation=1 / 64)
        return [*[parameter(channels, dtype)] * 2, weight, parameter(outputs, dtype)]

    for images, side, channels, outputs, *_ in SHAPES:
        x = Input((images, side, side, channels), dtype, CHANNELS_LAST)
        shift = Input((images, outputs), dtype, rotates=False)
        yield Case(
            name=f"{images}x{side}x{side}x{channels}>{outputs} {type_name}",
            group=type_name,
            inputs=[x, shift, *stage(channels, outputs), *stage(outputs, channels)],
            output_bytes=x.bytes,
            run=lambda *inputs: op(*inputs, G=GROUPS),
            formula=_block,
            baseline=compiled(_block),
            tolerance=2 * TOLERANCES[dtype],
            flops=4 * 9 * images * side * side * channels * outputs,
        )

"""The ops of windows.kg, each against torch.compile."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cases import TYPES, Case, Function, Input, compiled
from torch.nn import functional

from .loading import load

IMAGES = [(64, 112, 112, 64), (8, 64, 64, 320)]


def _pool(function: Function, *settings: int) -> Function:
    return lambda x: function(x.permute(0, 3, 1, 2), *settings).permute(0, 2, 3, 1)


def _causal_conv(x: Any, w: Any) -> Any:
    channels, taps = w.shape
    y = functional.conv1d(x, w[:, None], padding=taps - 1, groups=channels)
    return functional.silu(y[..., : x.shape[-1]])


# Each op's formula, the shapes of its first input, and how many times smaller its result is.
OPS: dict[str, tuple[Function, list[Any], int]] = {
    "max_pool": (_pool(functional.max_pool2d, 3, 2, 1), IMAGES, 4),
    "average_pool": (_pool(functional.avg_pool2d, 2), IMAGES, 4),
    "causal_conv": (_causal_conv, [(8, 4096, 2048), (1, 1536, 8192)], 1),
    "cumsum": (lambda x: x.cumsum(1), [(4096, 4096), (64, 131072), (1, 1 << 24)], 1),
}


def cases(type_name: str, backward: bool) -> Iterator[Case]:
    ops, dtype = load(Path(__file__).parent.parent / "windows.kg"), TYPES[type_name]
    for name, (formula, shapes, shrinks) in OPS.items():
        for shape in shapes:
            x = Input(shape, dtype)
            taps = [Input((shape[1], 4), dtype, rotates=False)] if name == "causal_conv" else []
            yield Case(
                name=f"{name} {'x'.join(map(str, shape))} {type_name}",
                group=name,
                inputs=[x, *taps],
                output_bytes=x.bytes // shrinks,
                run=getattr(ops, name),
                formula=formula,
                baseline=compiled(formula),
            )

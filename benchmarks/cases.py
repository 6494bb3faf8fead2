"""What a benchmark case is, and the memory that its inputs lie in."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

Function = Callable[..., Any]
Tensors = tuple[torch.Tensor, ...]

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
# Over twice the L2 of a Hopper card, so that a set has left it by its next turn.
ROTATION_BYTES = 160 << 20
MOST_SETS = 256


@dataclass(frozen=True)
class Input:
    """A tensor of normal random values, or for integers random bits, unless it has `values`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # `shape` is the order in memory; this permutes it into the order that functions see.
    axes: tuple[int, ...] | None = None
    deviation: float = 1.0
    # Small parameters are the same in every set, and count as no traffic.
    rotates: bool = True
    # Such as subscripts. They are the same in every set.
    values: torch.Tensor | None = None
    # Makes a new tensor of the same shape and type from the random one, such as its magnitudes.
    derive: Function | None = None

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    def untouched(self) -> torch.Tensor:
        """Such a tensor in host memory that is never written, for compiling."""
        tensor = torch.empty(self.shape, dtype=self.dtype)
        return tensor.permute(self.axes) if self.axes else tensor


def parameter(size: int, dtype: torch.dtype) -> Input:
    return Input((size,), dtype, rotates=False)


def fixed(values: torch.Tensor) -> Input:
    return Input(tuple(values.shape), values.dtype, rotates=False, values=values)


@dataclass(frozen=True)
class Case:
    """One problem. Each function takes the inputs in order."""

    name: str
    inputs: list[Input]
    output_bytes: int
    run: Function
    # The same in plain torch. On float64 inputs it is the reference, and as it stands a peer.
    formula: Function
    # What `run` is measured against. None is stream, an elementwise kernel with the same traffic.
    baseline: Function | None = None
    baseline_is_kgen: bool = False
    # What `baseline` takes, if not `inputs`. They count as no traffic.
    baseline_inputs: list[Input] = field(default_factory=list)
    # What every contender does besides the op. Its time is taken off theirs.
    overhead: Function | None = None
    # For a backward case, the inputs whose gradients `run` returns. The last input is then the
    # output's gradient, which `formula` does not take.
    gradients: tuple[int, ...] = ()
    # Whether such a case times the forward pass too.
    with_forward: bool = False
    # Called on each set of inputs before `run` is, and not timed. `run` compiles without it.
    prepare: Function | None = None
    # The same again, taking jax.numpy and then the inputs.
    jax_formula: Function | None = None
    # Cases of one group get a geomean of their own.
    group: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    tolerance: float | None = None
    flops: int = 0

    @property
    def traffic(self) -> int:
        return self.output_bytes + sum(each.bytes for each in self.inputs if each.rotates)

    @property
    def set_count(self) -> int:
        return min(max(math.ceil(ROTATION_BYTES / self.traffic), 2), MOST_SETS)

    @property
    def stream_inputs(self) -> list[Input]:
        """Stream reads one tensor, or two for a backward case, and writes one."""
        if self.baseline is not None:
            return []
        reads, dtype = 2 if self.gradients else 1, self.inputs[0].dtype
        return [Input((self.traffic // (reads + 1) // dtype.itemsize,), dtype)] * reads


@dataclass(frozen=True)
class Suite:
    """`cases` takes the name of a type, and whether to make the backward cases."""

    cases: Callable[[str, bool], Iterable[Case]]
    baseline: str = "stream"
    # GEMMs report speed over the baseline's, and the rest time over the baseline's.
    as_speed: bool = False
    has_backward: bool = False


def with_gradients(forward: Function, gradients: tuple[int, ...]) -> Function:
    """`forward` and then autograd, as a function of a backward case's inputs."""

    def both(*inputs: torch.Tensor) -> Any:
        given = leaves(inputs, gradients)
        return torch.autograd.grad(forward(*given), [given[i] for i in gradients], inputs[-1])

    return both


def compiled(formula: Function) -> Function:
    """torch.compile's form of it, made at the first call."""

    @functools.cache
    def make() -> Function:
        # After a few cases torch would give up compiling this code, and run it eagerly.
        torch.compiler.reset()
        made: Function = torch.compile(formula, dynamic=False, fullgraph=True)
        return made

    return lambda *inputs: make()(*inputs)


def leaves(inputs: Tensors, gradients: tuple[int, ...]) -> list[torch.Tensor]:
    return [each.detach().requires_grad_(i in gradients) for i, each in enumerate(inputs[:-1])]


Pool = tuple[torch.dtype, float]


def _place(inputs: list[Input], count: int) -> Iterator[tuple[Input, Pool, int, int]]:
    """Each input with its pool, its first element there, and the step from set to set."""
    used: dict[Pool, int] = {}
    for each in inputs:
        pool = each.dtype, each.deviation
        # Aligned as torch aligns an allocation.
        size = math.ceil(each.bytes / 512) * 512 // each.dtype.itemsize
        start = used.get(pool, 0)
        used[pool] = start + size * (count if each.rotates else 1)
        yield each, pool, start, size if each.rotates else 0


def _random(size: int, dtype: torch.dtype, deviation: float, device: str) -> torch.Tensor:
    if not dtype.is_floating_point:
        bits = torch.randint(256, (size * dtype.itemsize,), dtype=torch.uint8, device=device)
        return bits.view(dtype)
    drawn = torch.float16 if dtype.itemsize == 1 else dtype
    return torch.empty(size, dtype=drawn, device=device).normal_(0, deviation).to(dtype)


class Arena:
    """A few large random buffers, of which all inputs are slices. Nothing may write to them."""

    def __init__(self, cases: list[Case], device: str) -> None:
        sizes: dict[Pool, int] = {}
        for case in cases:
            for inputs in (case.inputs, case.baseline_inputs, case.stream_inputs):
                for each, pool, start, step in _place(inputs, case.set_count):
                    end = start + step * (case.set_count - 1) + math.prod(each.shape)
                    if each.values is None:
                        sizes[pool] = max(sizes.get(pool, 0), end)
        torch.manual_seed(0)
        self._device, self._buffers = device, {}
        for (dtype, deviation), size in sizes.items():
            self._buffers[dtype, deviation] = _random(size, dtype, deviation, device)

    def sets(self, inputs: list[Input], count: int, wanted: int | None = None) -> list[Tensors]:
        """`count` sets of tensors, or only the first `wanted` of them."""
        columns = []
        for each, pool, start, step in _place(inputs, count):
            if each.values is not None:
                columns.append([each.values.to(self._device)] * (wanted or count))
                continue
            size, column = math.prod(each.shape), []
            for first in (start + i * step for i in range(wanted or count)):
                tensor = self._buffers[pool][first : first + size].view(each.shape)
                tensor = each.derive(tensor) if each.derive else tensor
                column.append(tensor.permute(each.axes) if each.axes else tensor)
            columns.append(column)
        return list(zip(*columns, strict=True))

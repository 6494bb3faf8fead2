"""Random graphs of views, elementwise work and reductions, which try every way to split an axis."""

import math
import random

import pytest

SIZES = (1, 2, 3, 4, 6, 8, 12)


def reshaped(rng, shape):
    count, sizes = math.prod(shape), []
    while count > 1 and len(sizes) < 3:
        sizes.append(rng.choice([it for it in range(1, count + 1) if count % it == 0]))
        count //= sizes[-1]
    return [*sizes, count]


def random_step(rng, values):
    """An expression in the values so far, which are named v0, v1 and so on."""
    at = max(rng.randrange(len(values)), rng.randrange(len(values)))
    x, shape = f"v{at}", list(values[at].shape)
    axis = rng.randrange(len(shape))
    size, before = shape[axis], ":, " * axis
    start, order = rng.randrange(size), rng.sample(range(len(shape)), len(shape))
    count = math.prod(shape)
    other = f"v{rng.choice([i for i, it in enumerate(values) if it.numel() == count])}"
    return rng.choice(
        [
            f"{x}.reshape({reshaped(rng, shape)}).sin()",
            f"{x}.permute({order}).contiguous()",
            f"{x}.permute({order}) * 0.5",
            f"{x}[{before}{start}::{rng.choice([1, 1, 2])}] + 1",
            f"{x}.chunk(2, {axis})[-1].tanh()",
            f"{x}.select({axis}, {start})[None].cos()",
            f"{x}.flatten()[None] * {other}.flatten()",
            f"{x} + {other}.reshape({x}.shape)",
            f"{x} - {x}.mean({axis}, keepdim=True)",
            f"{x}.softmax({axis})",
            f"{x}.sum({axis})[None] / 4",
            f"torch.cat([{x}, -{x}], {axis})",
            f"torch.cat({x}.chunk(2, {axis})[::-1], {axis})",
            f"({x}[None] @ {x}[None].mT).tanh()[0]",
            f"{x}[None].expand(2, *{x}.shape).flatten(0, 1)",
        ]
    )


def random_function(torch, seed, steps=12):
    rng = random.Random(seed)
    x = torch.randn([rng.choice(SIZES) for _ in range(3)])
    values, lines = [x], []
    while len(lines) < steps:
        line = random_step(rng, values)
        value = eval(line, {"torch": torch, **{f"v{at}": it for at, it in enumerate(values)}})
        if value.numel() <= 4096 and value.ndim <= 5:
            lines.append(f"    v{len(values)} = {line}\n")
            values.append(value)
    results = ", ".join(f"v{at}" for at in {steps, *rng.sample(range(1, steps), 3)})
    names = {"torch": torch}
    exec(f"def function(v0):\n{''.join(lines)}    return {results}\n", names)
    print("".join(lines), results, x.shape)
    return names["function"], x


@pytest.mark.parametrize(
    "seed", [pytest.param(it, marks=[pytest.mark.models] * (it >= 6)) for it in range(150)]
)
def test_results_and_gradients(torch, backend, seed):
    function, x = random_function(torch, seed)
    x.requires_grad_(seed % 2 == 0)
    found = backend.outcome(backend.compile(function, dynamic=seed % 3 == 0), [x])
    for ours, exact in zip(found, backend.outcome(function, [x], wide=True), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-3, atol=1e-3)
    assert "refuses" not in backend.report

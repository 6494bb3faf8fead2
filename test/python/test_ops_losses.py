"""kgen.ops.cross_entropy and linear_cross_entropy, against NumPy in float64."""

import numpy as np
import pytest
from checking import BF16, F16, F32, normal
from evaluators import LIBRARY_EVALUATORS, assert_near, library, wide
from gradients import torch_gradients

import kgen

TARGET = np.int64([[3, -100, 0, 36, 7], [7, 1, -100, 20, 3]])
IGNORED = TARGET == -100
REDUCTIONS = [("mean", F16), ("sum", BF16), ("none", F32)]


@pytest.fixture(params=LIBRARY_EVALUATORS)
def ops(request, monkeypatch):
    return library(request.param, monkeypatch)


def formula(logits, target, reduction="mean", ignore_index=-100, seed=1):
    """The loss, and the gradient of the logits."""
    loss, gradient = np.zeros(target.shape), np.zeros(logits.shape)
    for row in np.ndindex(target.shape):
        if target[row] != ignore_index:
            logs = wide(logits[row]) - np.logaddexp.reduce(wide(logits[row]))
            loss[row], gradient[row] = -logs[target[row]], np.exp(logs)
            gradient[row][target[row]] -= 1
    count = (target != ignore_index).sum() if reduction == "mean" else 1
    loss = loss if reduction == "none" else np.asarray(loss.sum() / count)
    return loss, gradient * wide(seed)[..., None] / count


def draw(rng, dtype, width=37):
    """Ignored rows hold NaN."""
    rows = normal(rng, *TARGET.shape, width, dtype=dtype)
    rows[IGNORED] = np.nan
    return rows


def seed_for(rng, reduction):
    return normal(rng, *TARGET.shape, dtype=F32) if reduction == "none" else np.array(1.5, F32)


def linear_gradients(x, weight, target, reduction="mean", seed=1):
    x, weight = np.nan_to_num(wide(x)), wide(weight)
    _, change = formula(x @ weight.T, target, reduction, seed=seed)
    return change @ weight, np.einsum("bsv,bsk->vk", change, x)


@pytest.mark.parametrize(("reduction", "dtype"), REDUCTIONS)
def test_cross_entropy(ops, rng, reduction, dtype):
    logits = draw(rng, dtype)
    found = ops.cross_entropy(logits, TARGET, reduction=reduction)
    assert_near(found, formula(logits, TARGET, reduction)[0], F32)


def test_linear_cross_entropy(ops, rng):
    x, weight = draw(rng, F16, 24), normal(rng, 37, 24)
    found = ops.linear_cross_entropy(x, weight, TARGET, reduction="none")
    assert_near(found, formula(wide(x) @ wide(weight).T, TARGET, "none")[0], F32)


@pytest.mark.parametrize(("reduction", "dtype"), REDUCTIONS)
def test_gradients(torch, torch_device, rng, reduction, dtype):
    logits, seed = draw(rng, dtype), seed_for(rng, reduction)
    (found,) = torch_gradients(
        torch, torch_device, kgen.ops.cross_entropy, (logits, TARGET), seed, reduction=reduction
    )
    assert_near(found, formula(logits, TARGET, reduction, seed=seed)[1], dtype)
    assert not found[IGNORED].any()


@pytest.mark.parametrize(("reduction", "dtype"), [("mean", BF16), ("none", F16)])
def test_linear_gradients_in_a_torch_graph(torch, torch_device, rng, reduction, dtype):
    arguments = draw(rng, dtype, 24), normal(rng, 37, 24, dtype=dtype), TARGET
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *arrays: kgen.ops.linear_cross_entropy(*arrays, reduction=reduction),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    seed = seed_for(rng, reduction)
    found = torch_gradients(torch, torch_device, compiled, arguments, seed)
    for mine, theirs in zip(found, linear_gradients(*arguments, reduction, seed), strict=True):
        assert_near(mine, theirs, dtype, slack=2)


def test_jax(jax, rng):
    x, weight, target = draw(rng, F32, 24), normal(rng, 37, 24, dtype=F32), TARGET.astype(np.int32)
    step = jax.jit(jax.value_and_grad(kgen.ops.linear_cross_entropy, (0, 1)))
    loss, found = step(x, weight, target)
    assert_near(loss, formula(wide(x) @ wide(weight).T, target)[0], F32)
    for mine, theirs in zip(found, linear_gradients(x, weight, target), strict=True):
        assert_near(mine, theirs, F32)


def test_large_and_infinite_logits(rng):
    logits, target = normal(rng, 37, 4, dtype=F32).T + 1e5, np.int32([3, 0, 36, 5])
    logits[:, 10:20] = -np.inf
    found = kgen.ops.cross_entropy(logits, target, ignore_index=5, reduction="none")
    assert found.dtype == F32
    assert_near(found, formula(logits, target, "none", ignore_index=5)[0], F32)


def test_a_target_that_is_no_class():
    target = np.int64([-1, 4, 2**32, 3])
    found = kgen.ops.cross_entropy(np.zeros((4, 4), F16), target, reduction="none")
    np.testing.assert_allclose(found, [np.nan] * 3 + [np.log(4)], rtol=1e-6)


def test_no_row_counts(torch):
    logits = torch.ones(3, 4, requires_grad=True)
    loss = kgen.ops.cross_entropy(logits, torch.full((3,), -100))
    loss.backward()
    assert loss.isnan() and not logits.grad.any()
    assert kgen.ops.cross_entropy(np.ones((0, 4), F32), np.int32([]), reduction="sum") == 0


def test_one_row(monkeypatch):
    found = library("reference", monkeypatch).cross_entropy(np.zeros(4, F32), np.array(2))
    assert_near(found, np.log(4), F32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"target": TARGET.T},
            ValueError,
            r"shape \[5, 2\], but .* 'x', which has shape \[2, 5, 8",
        ),
        ({"target": TARGET[0]}, ValueError, r"'target' has shape \[5\]"),
        ({"target": TARGET.astype(F32)}, TypeError, "'target' is f32, but must be i32 or i64"),
        ({"x": np.zeros((2, 5, 8), np.int8)}, TypeError, "'x' is i8, but must be f32, f16 or bf16"),
        ({"weight": np.zeros((37, 9), F16)}, ValueError, "(?=.*'weight')(?=.*9)(?=.*8)"),
        ({"reduction": "max"}, ValueError, "must be 'mean', 'sum' or 'none', not 'max'"),
        ({"ignore_index": 0.5}, TypeError, "'ignore_index' must be an integer, not float"),
    ],
)
def test_mistakes(changes, error, message):
    arguments = {"x": np.zeros((2, 5, 8), F16), "weight": np.zeros((37, 8), F16), "target": TARGET}
    with pytest.raises(error, match=message):
        kgen.ops.linear_cross_entropy(**arguments | changes)
    assert kgen.cache.stats().compiles == 0

"""What the tests of gradients share."""

from pathlib import Path

import numpy as np
from checking import BF16, as_tuple
from evaluators import assert_close, wide

import kgen


def library_op(file, name):
    return getattr(kgen.load(Path(kgen.__file__).parent / "library" / f"{file}.kg"), name)


def vjp_on(op, evaluator):
    return op.vjp.reference if evaluator == "reference" else op.vjp


def assert_gradients(op, evaluator, rng, inputs, **keywords):
    """Checks the gradient of each f32 input along random directions, against the forward reference.

    Calls round their results to f32, so the differences are only good to about 1e-4.
    """
    results = as_tuple(op.reference(*inputs, **keywords))
    seeds = [
        np.asarray(rng.standard_normal(y.shape), np.float32) if y.dtype.kind == "f" else None
        for y in results
    ]
    floats = [i for i, x in enumerate(inputs) if getattr(x, "dtype", None) == np.float32]
    found = as_tuple(vjp_on(op, evaluator)(*inputs, *seeds, **keywords))

    def loss(which, moved):
        outputs = as_tuple(op.reference(*inputs[:which], moved, *inputs[which + 1 :], **keywords))
        return sum((y * dy).sum() for y, dy in zip(outputs, seeds, strict=True) if dy is not None)

    for which, gradient in zip(floats, found, strict=True):
        x = inputs[which]
        assert gradient.shape == x.shape
        for _ in range(3):
            step = rng.standard_normal(x.shape) * 2.0**-11
            above, below = (np.asarray(x + sign * step, np.float32) for sign in (1, -1))
            terms = wide(gradient) * (wide(above) - below)
            change = loss(which, above) - loss(which, below)
            assert abs(terms.sum() - change) <= 1e-3 * np.sqrt((terms**2).sum()) + 1e-12, which


def assert_all_close(found, expected, dtype=None):
    for mine, theirs in zip(found, expected, strict=True):
        assert_close(mine, theirs, dtype)


def torch_gradients(torch, device, function, arrays, seed, **options):
    """Those of the float `arrays`, by autograd. It takes and returns NumPy's arrays."""

    def tensor(array):
        if not isinstance(array, np.ndarray):
            return array
        if array.dtype == BF16:
            return torch.tensor(array.astype(np.float32), device=device).bfloat16()
        return torch.tensor(array, device=device)

    leaves = [tensor(it).requires_grad_(it.dtype.kind != "i") for it in arrays]
    function(*leaves, **{name: tensor(it) for name, it in options.items()}).backward(tensor(seed))
    return [it.grad.cpu().double().numpy() for it in leaves if it.requires_grad]

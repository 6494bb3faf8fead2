"""A whole mixture-of-experts layer as one op, from expert_layer.kg. The host reads no count.

It needs only NumPy. The same op takes torch, JAX or CuPy arrays, and has a gradient.
"""

from pathlib import Path
from typing import Any

import numpy as np

import kgen

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 48, 64, 32, 8, 2

expert_layer = kgen.load(Path(__file__).with_suffix(".kg")).expert_layer


def with_numpy(x: Any, router: Any, up: Any, down: Any) -> Any:
    y = np.zeros_like(x)
    for token, scores in enumerate(x @ router.T):
        best = np.argsort(-scores, kind="stable")[:CHOSEN]
        odds = np.exp(scores[best] - scores.max())
        for expert, share in zip(best, odds / odds.sum(), strict=True):
            gate, value = np.split(up[expert] @ x[token], 2)
            y[token] += share * down[expert] @ (gate / (1 + np.exp(-gate)) * value)
    return y


def main() -> None:
    rng = np.random.default_rng(0)
    shapes = (EXPERTS, WIDTH), (EXPERTS, 2 * HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN)
    weights = [rng.normal(0, shape[-1] ** -0.5, shape) for shape in shapes]
    arrays: list[Any] = [
        it.astype(np.float16) for it in (rng.standard_normal((TOKENS, WIDTH)), *weights)
    ]
    expected = with_numpy(*(it.astype(np.float64) for it in arrays))
    try:
        arrays = [kgen.to_device(array) for array in arrays]
    except kgen.ToolchainError:
        print("There is no GPU, so this runs on the emulator.")

    y = expert_layer(*arrays, K=CHOSEN)
    np.testing.assert_allclose(y.numpy() if hasattr(y, "numpy") else y, expected, atol=4e-3)
    print(f"The layer is right; kernels: {len(expert_layer.compile(*arrays, K=CHOSEN).kernels)}")


if __name__ == "__main__":
    main()

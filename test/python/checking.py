"""Compares an op's kernels with its float64 reference."""

import ml_dtypes
import numpy as np
from evaluators import TOLERANCES

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32


def normal(rng, *shape, dtype=F16):
    return rng.standard_normal(shape).astype(dtype)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(op, *arguments, target="sm_90", config=None, limit=None, options=None, **sizes):
    """Runs `op` on the emulator, checks every result, and returns the plan."""
    op = op.with_options(target=f"emu:{target}", config=config, **(options or {}))
    expected = as_tuple(op.reference(*arguments, **sizes))
    plan = op.compile(*arguments, **sizes)
    for found, wanted in zip(as_tuple(op(*arguments, **sizes)), expected, strict=True):
        assert found.shape == wanted.shape
        if found.dtype.kind in "iub":
            np.testing.assert_array_equal(found, wanted, err_msg=plan.config)
            continue
        wide, finite = found.astype(np.float64), np.isfinite(wanted)
        np.testing.assert_array_equal(wide[~finite], wanted[~finite], err_msg=plan.config)
        error = np.linalg.norm((wide - np.where(finite, wanted, 0))[finite])
        allowed = (limit or TOLERANCES[found.dtype.name]) * np.linalg.norm(wanted[finite])
        assert error <= allowed, plan.config
    return plan

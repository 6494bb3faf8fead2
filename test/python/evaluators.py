"""Runs one test both by interpretation and as compiled kernels."""

import numpy as np

import kgen
from kgen._library import programs, rotation

EVALUATORS = ["reference", "emulator"]
AMD = ["gfx90a", "gfx942"]
# test_targets.py runs a few ops on these, and `--all-targets` the whole library.
FURTHER_CHIPS = ["sm_75", "sm_80", "sm_89", "gfx950", "gfx1100", "gfx1201"]
LIBRARY_EVALUATORS = EVALUATORS + AMD + FURTHER_CHIPS
# The error allowed, as a share of the expected values' largest or of their 2-norm.
TOLERANCES = {"float64": 2e-6, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def interpreted(op):
    """A stand-in for `op` that uses its reference, and writes `out` and inout arrays too."""

    def call(*arguments, out=None, **keywords):
        results, inouts = op._reference(arguments, {**keywords, "out": out})
        for (name, *_), argument in zip(op._parameters, arguments, strict=False):
            if name in inouts:
                argument[...] = inouts[name]
        targets = out if isinstance(out, tuple) else (out,) * len(results)
        for index, target in enumerate(targets):
            if target is not None:
                target[...] = results[index].reshape(target.shape)
                results[index] = target
        return results[0] if len(results) == 1 else tuple(results) or None

    return call


def select(evaluator, monkeypatch):
    """An evaluator that names a chip is the emulator of that chip."""
    if evaluator in AMD + FURTHER_CHIPS:
        monkeypatch.setenv("KGEN_TARGET", f"emu:{evaluator}")
        kgen._core.reset()
    return evaluator


def replace_ops(monkeypatch, stand_in):
    """Makes the functions of `kgen.ops` call `stand_in(op)` in place of their op."""
    find = programs.find
    for owner, name in (programs, "find"), (kgen.ops, "_find"):
        monkeypatch.setattr(owner, name, lambda *key: stand_in(find(*key)))
    monkeypatch.setattr(rotation, "_decide", rotation._decide_once)


def library(evaluator, monkeypatch):
    """`kgen.ops`, running on `evaluator`."""
    select(evaluator, monkeypatch)
    if evaluator == "reference":
        replace_ops(monkeypatch, interpreted)
        for name in kgen.ops.__all__:
            monkeypatch.setattr(kgen.ops, name, getattr(kgen.ops, name).__wrapped__)
    return kgen.ops


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_close(found, expected, dtype=None):
    """`dtype` is the type that `found` was rounded to, if it does not say so itself."""
    assert found.shape == expected.shape
    finite = np.abs(expected[np.isfinite(expected)])
    tolerance = TOLERANCES[np.dtype(dtype or found.dtype).name] * finite.max(initial=0)
    np.testing.assert_allclose(wide(found), expected, rtol=0, atol=tolerance)


def assert_near(found, expected, dtype, slack=1):
    """In the 2-norm."""
    found = wide(found)
    assert found.shape == expected.shape
    allowed = slack * TOLERANCES[np.dtype(dtype).name] * np.linalg.norm(expected)
    assert np.linalg.norm(found - expected) <= allowed

"""Runs the library's functions on each vendor's emulator and on the GPU, with NumPy's arrays."""

import numpy as np
import pytest
from evaluators import FURTHER_CHIPS

import kgen

PLACES = ["sm_90", "gfx942", *FURTHER_CHIPS, pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=PLACES)
def placed(request, monkeypatch):
    """`placed(function, *arguments, **keywords)`. An array keeps its order of axes in memory."""
    if request.param != "gpu":
        monkeypatch.setenv("KGEN_TARGET", f"emu:{request.param}")
        kgen._core.reset()
        return lambda function, *arguments, **keywords: function(*arguments, **keywords)
    request.getfixturevalue("gpu")

    def there(value):
        return kgen.to_device(value) if isinstance(value, np.ndarray) else value

    def on_gpu(function, *arguments, **keywords):
        named = {name: there(it) for name, it in keywords.items()}
        found = function(*map(there, arguments), **named)
        return tuple(it.numpy() for it in found) if isinstance(found, tuple) else found.numpy()

    return on_gpu

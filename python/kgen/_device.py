"""GPU arrays and graphs for programs that have no framework."""

from typing import Any

from . import _core


def to_device(host_array: Any) -> _core.DeviceArray:
    """A copy of a NumPy array on the first GPU, with the same order of axes in memory."""
    return upload(_core.gpu(), host_array)


def record() -> _core.Recording:
    """In `with kgen.record() as step:`, calls are kept instead of run. `step()` runs them all."""
    return _core.Recording()


def upload(device: _core.Device, host_array: Any) -> _core.DeviceArray:
    import numpy as np

    array = np.asarray(host_array)
    return _core.upload(device, array.astype(array.dtype.newbyteorder("="), order="K"))

"""As much of CuPy as a call touches, over the mock driver's memory."""

import sys
from types import SimpleNamespace

import numpy as np

current = 0
made = []


class Device:
    def __init__(self, id):
        self.id = id

    def __enter__(self):
        global current
        self.before, current = current, self.id

    def __exit__(self, *error):
        global current
        current = self.before


class ndarray:
    def __init__(self, host, device, address):
        self.host, self.device, self.data = host, device, SimpleNamespace(ptr=address)
        self.shape, self.strides = host.shape, host.strides
        self.dtype, self.itemsize = host.dtype, host.itemsize

    def transpose(self, axes):
        return ndarray(self.host.transpose(axes), self.device, self.data.ptr)

    def __dlpack_device__(self):
        return 2, self.device.id


def empty(shape, dtype):
    made.append(ndarray(np.empty(shape, dtype), Device(current), (len(made) + 1) << 40))
    return made[-1]


cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=300 + current))
sys.modules["cupy"] = sys.modules[__name__]

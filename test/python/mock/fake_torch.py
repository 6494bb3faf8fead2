"""As much of torch as a GPU call touches, over the mock driver's memory."""

import ctypes as C
import sys
import types

import numpy as np

stream = 0
# DLPack's number for the device: 2 for CUDA and 10 for ROCm.
device_type = 2
allocations = []


class DLTensor(C.Structure):
    _fields_ = (
        ("data", C.c_void_p),
        ("device", C.c_int * 2),
        ("ndim", C.c_int),
        ("dtype", C.c_uint8 * 4),
        ("shape", C.c_void_p),
        ("strides", C.c_void_p),
        ("byte_offset", C.c_uint64),
    )


@C.CFUNCTYPE(C.c_int, C.py_object, C.POINTER(DLTensor))
def describe(tensor, out):
    code = {"float32": (2, 32, 1), "float16": (2, 16, 1), "int8": (0, 8, 1)}[tensor.dtype]
    shape, strides = tensor.shape.ctypes.data, tensor.strides.ctypes.data
    device = device_type, tensor.device
    out[0] = DLTensor(tensor.address, device, len(tensor.shape), code, shape, strides)
    return 0


@C.CFUNCTYPE(C.c_int, C.c_int, C.c_int, C.POINTER(C.c_void_p))
def current_stream(kind, index, out):
    out[0] = stream + index if kind == device_type else 0
    return 0


functions = [C.cast(function, C.c_void_p).value for function in (describe, current_stream)]
table = (C.c_uint64 * 7)(1 | 3 << 32, 0, 0, 0, 0, *functions)
C.pythonapi.PyCapsule_New.restype = C.py_object
NAME = b"dlpack_exchange_api"


class Tensor:
    __dlpack_c_exchange_api__ = C.pythonapi.PyCapsule_New(table, NAME, None)
    __torch_dispatch__ = None
    requires_grad = False

    def __init__(self, shape, strides, dtype, device=0):
        self.shape, self.strides = np.array(shape, np.int64), np.array(strides, np.int64)
        self.dtype, self.device, self.version = dtype, device, 0
        self.address = (len(allocations) + 1) << 40
        allocations.append(self)

    def get_device(self):
        return self.device

    def is_neg(self):
        return False


def is_grad_enabled():
    return True


def increment_version(tensor):
    tensor.version += 1


Space = types.SimpleNamespace
float32, float16, int8 = "float32", "float16", "int8"
empty_strided = Tensor
autograd = Space(graph=Space(increment_version=increment_version))
_C = Space(_cuda_getDevice=lambda: 0, _dynamo=Space(guards=Space(_empty_strided_cuda=Tensor)))
_C._len_torch_dispatch_stack = lambda: 0
_C._is_any_autocast_enabled = _C._is_tracing = lambda: False
sys.modules["torch"] = sys.modules[__name__]

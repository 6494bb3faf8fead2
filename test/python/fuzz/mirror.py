"""Device copies of NumPy's views, with the same strides and alignment, and with no framework."""

import ctypes

from kgen._device import upload

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class View:
    """Exports the whole copy, and then narrows what the export describes."""

    def __init__(self, view, memory, copy):
        numbers = ctypes.c_int64 * view.ndim
        self.shape = numbers(*view.shape)
        self.strides = numbers(*(stride // view.itemsize for stride in view.strides))
        self.offset = view.ctypes.data - memory.ctypes.data if view.size else 0
        self.copy = copy

    def __dlpack_device__(self):
        return self.copy.__dlpack_device__()

    def __dlpack__(self, **_):
        capsule = self.copy.__dlpack__()
        tensor = DLTensor.from_address(_pointer_of(capsule, b"dltensor"))
        tensor.ndim, tensor.byte_offset = len(self.shape), self.offset
        tensor.shape, tensor.strides = map(ctypes.addressof, (self.shape, self.strides))
        return capsule


class Mirror:
    def __init__(self, device, memories):
        self.pairs = [(memory, upload(device, memory)) for memory in memories]

    def view(self, array):
        return View(array, *next(pair for pair in self.pairs if array.base is pair[0]))

    def copy_back(self):
        for memory, copy in self.pairs:
            memory[...] = copy.numpy()

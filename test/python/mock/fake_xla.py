"""Calls kgen's CUDA handler as XLA does. Every field of its structures is one 64-bit word."""

import ctypes as C
import json

import kgen

Words = C.POINTER(C.c_uint64)
C.pythonapi.PyCapsule_GetPointer.restype = C.c_void_p


def handler():
    capsule = C.py_object(kgen._core.xla_handlers()["CUDA"])
    return C.CFUNCTYPE(C.c_void_p, C.c_void_p)(C.pythonapi.PyCapsule_GetPointer(capsule, None))


def version():
    """The major and minor version of the interface that the handler asks for on registration."""
    metadata = (C.c_uint64 * 6)()
    extension = (C.c_uint64 * 4)(32, 1, 0, C.addressof(metadata))
    handler()((C.c_uint64 * 32)(0, C.addressof(extension)))
    return metadata[3] & 0xFFFFFFFF, metadata[3] >> 32


def call(form, operands, results, device, stream):
    """A buffer is an address and a length. Returns the error's message, or None."""
    kept, errors = [], []

    def words(*values):
        kept.append((C.c_uint64 * len(values))(*values))
        return C.addressof(kept[-1])

    def function(body):
        kept.append(C.CFUNCTYPE(C.c_void_p, Words)(body))
        return C.cast(kept[-1], C.c_void_p).value

    def answer(value):
        return function(lambda query: query.__setitem__(3, value))

    def buffers(given):
        each = [words(0, 0, 0, address, 1, words(length)) for address, length in given]
        return 0, 0, len(each), 0, words(*each)

    create_error = function(lambda request: errors.append(C.string_at(request[2]).decode()))
    api = words(*[0] * 6, create_error, 0, 0, 0, answer(stream), *[0] * 12, answer(device))
    text = C.create_string_buffer(json.dumps(form).encode())
    attributes = 0, 0, 1, words(4), 0, words(words(C.addressof(text), len(text.value)))
    frame = words(0, 0, api, 0, 3, *buffers(operands), *buffers(results), *attributes)
    handler()(frame)
    return errors[0] if errors else None

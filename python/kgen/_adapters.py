"""What kgen._core needs from each kind of array. A framework is imported by the caller, never here.

`family` selects the code in python/src/Arrays.cpp that calls an adapter's methods.
"""

import sys
from typing import Any

from . import _core
from ._dtypes import FRAMEWORK_NAMES, find_type, name_of, numpy_type
from ._fork import cached_property
from ._spec import Spec
from ._views import memory_order

Sizes = tuple[int, ...]
# The memory's owner, its address, type, shape, strides in elements, and whether it is read-only.
Description = tuple[object, int, str, Sizes, Sizes, bool]

_DLPACK_CUDA, _DLPACK_ROCM, _DLPACK_CUDA_MANAGED = 2, 10, 13
_DLPACK_FP8 = {"f8e4m3": 10, "f8e4m3fnuz": 11, "f8e5m2": 12, "f8e5m2fnuz": 13}
# In a DLTensor, the type's code follows the address, the device and the number of axes.
_DLPACK_CODE_OFFSET = 20


def _export(array: Any, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 3))
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(stream=stream)


def _retyped(capsule: object, code: int) -> object:
    """Changes the kind of number that a DLPack capsule says it holds."""
    import ctypes

    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_uint8.from_address(address + _DLPACK_CODE_OFFSET).value = code
    return capsule


class Adapter:
    family: int
    # Whether every call on this type of array goes to `call`.
    intercepts = False


class SpecAdapter(Adapter):
    family = 0

    def describe(self, spec: Spec) -> Description:
        return spec, spec._address, spec.dtype, spec.shape, spec.strides, False


class NumPyAdapter(Adapter):
    family = 1

    def describe(self, array: Any) -> Description:
        name = find_type(array.dtype)
        if name is None:
            return array, 0, str(array.dtype), (), (), True
        # Kernels read a plain copy of what they cannot address.
        plain = array.dtype.isnative and array.flags.aligned
        if not plain:
            array = array.astype(array.dtype.newbyteorder("="), order="K")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        address, read_only = array.__array_interface__["data"]
        return array, address, name, array.shape, strides, read_only or not plain

    def empty(self, like: Any, shape: Sizes, strides: Sizes, name: str) -> Any:
        import numpy as np

        dtype = numpy_type(name)
        if 0 in shape:
            return np.empty(shape, dtype)
        array = np.ndarray(shape, dtype, strides=[stride * dtype.itemsize for stride in strides])
        # NaN, so that an element which a kernel misses cannot hold an earlier call's answer.
        array.view(f"i{dtype.itemsize}").fill(-1)
        return array


def _torch_bridge() -> Any:
    """For the calls that autograd, autocast or a tracer must see."""
    from ._frameworks.torch_calls import call

    return call


class TorchAdapter(Adapter):
    family = 2

    def __init__(self, torch: Any, kind: Any) -> None:
        self._torch = torch
        self.types = {name: getattr(torch, it, None) for name, it in FRAMEWORK_NAMES.items()}
        self.grad_enabled = torch.is_grad_enabled
        self.autocast_enabled = torch._C._is_any_autocast_enabled
        self.mark_written = torch.autograd.graph.increment_version
        # Tracers work through dispatch modes, and through subclasses such as the fake tensors.
        self.count_modes = count_modes = torch._C._len_torch_dispatch_stack
        # Forward-mode differentiation is a mode too, since nothing else marks a dual tensor.
        if duals := sys.modules.get("torch.autograd.forward_ad"):
            self.count_modes = lambda: count_modes() or duals._current_level >= 0
        self.is_jit_tracing = torch._C._is_tracing
        self.intercepts = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        # What torch.compile's own code allocates with. It skips the dispatcher, and so half of the
        # time, but serves only the current device.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self.current_device = getattr(torch._C, "_cuda_getDevice", None)
        self.quick_empty = self.current_device and getattr(guards, "_empty_strided_cuda", None)

    @cached_property
    def call(self) -> Any:
        return _torch_bridge()

    def empty(self, like: Any, shape: Sizes, strides: Sizes, name: str) -> Any:
        dtype = self.types[name]
        if dtype is None:
            raise TypeError(f"torch {self._torch.__version__} has no type for {name}")
        return self._torch.empty_strided(shape, strides, dtype=dtype, device=like.device)

    # These two serve a torch that lacks DLPack's C functions.

    def export(self, tensor: Any) -> object:
        to_dlpack, tensor = self._torch.utils.dlpack.to_dlpack, tensor.detach()
        code = _DLPACK_FP8.get(name_of(tensor.dtype))
        if code is None:
            return to_dlpack(tensor)
        # Such a torch refuses to export fp8.
        return _retyped(to_dlpack(tensor.view(self._torch.uint8)), code)

    def stream(self, like: Any) -> int:
        return int(self._torch.cuda.current_stream(like.device).cuda_stream)


class SymbolAdapter(Adapter):
    """For torch's symbolic floats, since reading one as a number would fix its value."""

    family = 4
    intercepts = True
    call = property(lambda _: _torch_bridge())


class OwnAdapter(Adapter):
    family = 3


class ForeignAdapter(Adapter):
    """Any other DLPack producer. Its calls are waited for."""

    family = 4

    def export(self, array: Any) -> object:
        streams = {_DLPACK_CUDA: 1, _DLPACK_CUDA_MANAGED: 1, _DLPACK_ROCM: 0}
        return _export(array, streams.get(array.__dlpack_device__()[0]))

    def adopt(self, like: Any, result: _core.DeviceArray) -> Any:
        """`result` as the kind of array that `like` is, if its library says how."""
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
        else:
            library = sys.modules.get(type(like).__module__.partition(".")[0])
        return library.from_dlpack(result) if hasattr(library, "from_dlpack") else result


class JaxAdapter(ForeignAdapter):
    """Calls become XLA's. Only `reference` and `compile` read the arrays themselves."""

    intercepts = True

    @cached_property
    def call(self) -> Any:
        from ._frameworks.jax_calls import call

        return call


class CuPyAdapter(Adapter):
    family = 5

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def describe(self, array: Any) -> Description:
        if any(stride % array.itemsize for stride in array.strides):
            raise ValueError("has strides that are not whole elements")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return array, array.data.ptr, name_of(array.dtype), array.shape, strides, False

    def empty(self, like: Any, shape: Sizes, strides: Sizes, name: str) -> Any:
        order = memory_order(strides)
        with like.device:
            array = self._cupy.empty([shape[axis] for axis in order], numpy_type(name))
        return array.transpose([order.index(axis) for axis in range(len(order))])

    def stream(self, like: Any) -> int:
        with like.device:
            return int(self._cupy.cuda.get_current_stream().ptr)


class Placeholder:
    """Stands for the argument at `source`, to find out which op a library function would call."""

    __dlpack__ = None

    def __init__(self, shape: Sizes, dtype: object, source: int) -> None:
        self.shape, self.dtype, self.source = shape, dtype, source


class Chosen(Exception):
    """Holds the op that was called on placeholders, its arguments and its keywords."""


class PlaceholderAdapter(ForeignAdapter):
    intercepts = True

    def call(self, op: _core.Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        raise Chosen(op, arguments, keywords)


def adapter_for(kind: type) -> Adapter | None:
    """None for a type that is not an array."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if kind is Placeholder:
        return PlaceholderAdapter()
    if issubclass(kind, Spec):
        return SpecAdapter()
    if issubclass(kind, _core.DeviceArray):
        return OwnAdapter()
    if torch and issubclass(kind, torch.Tensor):
        return TorchAdapter(torch, kind)
    if torch and kind is getattr(torch, "SymFloat", None):
        return SymbolAdapter()
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        return CuPyAdapter(cupy)
    if (jax := sys.modules.get("jax")) and issubclass(kind, (jax.Array, jax.core.Tracer)):
        return JaxAdapter()
    if numpy and issubclass(kind, numpy.ndarray):
        return NumPyAdapter()
    if numpy and issubclass(kind, numpy.generic):
        return None
    return ForeignAdapter() if hasattr(kind, "__dlpack__") else None

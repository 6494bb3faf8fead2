"""What kgen._core needs from each kind of array. A framework is imported by the caller, never here.

`family` selects the code in python/src/Arrays.cpp that calls an adapter's methods.
"""

import importlib
import sys
from typing import Any

from . import _core
from ._dtypes import FRAMEWORK_NAMES, find_type
from ._spec import Spec

Sizes = tuple[int, ...]
# The memory's owner, its address, type, shape, strides in elements, and whether it is read-only.
Description = tuple[object, int, str, Sizes, Sizes, bool]

_DLPACK_CUDA, _DLPACK_ROCM, _DLPACK_CUDA_MANAGED = 2, 10, 13


def numpy_type(name: str) -> Any:
    """NumPy's dtype for one of the language's types."""
    import numpy as np

    theirs = FRAMEWORK_NAMES[name]
    if hasattr(np, theirs):
        return np.dtype(theirs)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), theirs))
    except ImportError:
        message = f"a NumPy array of {name} needs ml_dtypes; `pip install ml_dtypes` installs it"
        raise _core.ToolchainError(message) from None


def _export(array: Any, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 3))
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(stream=stream)


class Adapter:
    family: int


class SpecAdapter(Adapter):
    family = 0

    def describe(self, spec: Spec) -> Description:
        return spec, 0, spec.dtype, spec.shape, spec.strides, False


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


class TorchAdapter(Adapter):
    family = 2

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._types = {name: getattr(torch, it, None) for name, it in FRAMEWORK_NAMES.items()}
        self.grad_enabled = torch.is_grad_enabled
        self.mark_written = torch.autograd.graph.increment_version
        # What torch.compile's own code allocates with. It skips the dispatcher, and so half of the
        # time, but serves only the current device.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
        self._quick_empty: Any = self._current_device and getattr(
            guards, "_empty_strided_cuda", None
        )

    def empty(self, like: Any, shape: Sizes, strides: Sizes, name: str) -> Any:
        dtype = self._types[name]
        if dtype is None:
            raise TypeError(f"torch {self._torch.__version__} has no type for {name}")
        index = like.get_device()
        if index >= 0 and self._quick_empty and index == self._current_device():
            return self._quick_empty(shape, strides, dtype)
        return self._torch.empty_strided(shape, strides, dtype=dtype, device=like.device)

    # These two serve a torch that lacks DLPack's C functions.

    def export(self, tensor: Any) -> object:
        return self._torch.utils.dlpack.to_dlpack(tensor.detach())

    def stream(self, like: Any) -> int:
        return int(self._torch.cuda.current_stream(like.device).cuda_stream)


class OwnAdapter(Adapter):
    family = 3


class ForeignAdapter(Adapter):
    """Any other DLPack producer. Its calls run on the legacy default stream, and are waited for."""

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


def adapter_for(kind: type) -> Adapter | None:
    """None for a type that is not an array."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if issubclass(kind, Spec):
        return SpecAdapter()
    if issubclass(kind, _core.DeviceArray):
        return OwnAdapter()
    if torch and issubclass(kind, torch.Tensor):
        return TorchAdapter(torch)
    if numpy and issubclass(kind, numpy.ndarray):
        return NumPyAdapter()
    if numpy and issubclass(kind, numpy.generic):
        return None
    return ForeignAdapter() if hasattr(kind, "__dlpack__") else None

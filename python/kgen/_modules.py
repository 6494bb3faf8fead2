"""What `kgen.nn.patch` turns modules into: subclasses that try kgen, and then their own forward."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import _core, ops
from ._library.arguments import warn
from ._op import jit

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DEVICES = ("cuda", "cpu", "meta")
# Those for which a compiler or a driver is missing.
_unusable: set[Any] = set()


def _is_ordinary(x: Any) -> bool:
    """Whether to try kgen. It must be exact under torch.compile, which cannot catch a refusal."""
    if not isinstance(x, torch.Tensor) or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    if not torch.compiler.is_compiling():
        return not (_unusable and x.device in _unusable)
    known = type(x) in _PLAIN or type(x).__name__ in ("DTensor", "FakeTensor", "FunctionalTensor")
    dense = x.layout == torch.strided and not x.is_nested
    return known and dense and x.dtype in _FLOATS and x.device.type in _DEVICES


def attempt(function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, or None if kgen cannot serve it."""
    if _is_ordinary(x):
        try:
            return function(x)
        except (TypeError, ValueError, NotImplementedError):
            pass
        except _core.ToolchainError as error:
            _unusable.add(x.device)
            warn(f"modules leave their work on {x.device} to torch: {error}")
    return None


def fixed(eps: float) -> float:
    """Under `dynamic=True` it would be a symbol, which keeps the call out of CUDA graphs."""
    return math.fsum([eps])  # Every version of torch.compile works this out while tracing.


def _have_one_type(x: Any, *parameters: Any) -> bool:
    """If so, torch's result has that type too, whatever its rules for promotion and autocast."""
    dtype = x.dtype
    if dtype not in _FLOATS or any(it is not None and it.dtype != dtype for it in parameters):
        return False
    return dtype == torch.float32 or not (x.is_cuda and torch.is_autocast_enabled())


class _Patched:
    """Comes before the module's own class, `_original`, in a subclass of both."""

    _original: ClassVar[Any]

    def _by_kgen(self, x: Any) -> Any:
        """None leaves the call to the original."""
        raise NotImplementedError

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        y = attempt(self._by_kgen, arguments[0]) if len(arguments) == 1 and not keywords else None
        return self._original.forward(self, *arguments, **keywords) if y is None else y

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The subclass has no name that pickle could look up.
        return _blank, type(self).__bases__, *super().__reduce_ex__(max(protocol, 2))[2:]

    def __prepare_scriptable__(self) -> Any:
        return as_instance_of(self._original, self)


def as_instance_of(kind: type, module: Any) -> Any:
    """Another module with the same parameters and hooks."""
    other = copy.copy(module)
    other.__class__ = kind
    return other


def _row_shape(module: Any) -> dict[str, Any]:
    """The keyword, unless the weight checks it anyway. A call with no tuple is quicker."""
    shape = module.normalized_shape
    return {} if len(shape) == 1 and module.weight is not None else {"normalized_shape": shape}


class _LayerNorm(_Patched):
    def _by_kgen(self: Any, x: Any) -> Any:
        weight, bias = self.weight, self.bias
        if not _have_one_type(x, weight, bias):
            return None
        # torch's result is contiguous, and models take views that rely on it.
        return ops.layer_norm(x.contiguous(), weight, bias, fixed(self.eps), **_row_shape(self))


def _default_eps() -> dict[Any, float]:
    """What torch takes for None: the type's epsilon, which later versions changed to f32's."""
    with _disable_current_modes():
        tiny = torch.full((1,), 2.0**-14, dtype=torch.bfloat16, device="cpu")
        widens = torch.nn.functional.rms_norm(tiny, (1,)).item() > 0.1
    return {it: torch.finfo(torch.float32 if widens else it).eps for it in _FLOATS}


_DEFAULT_EPS = _default_eps()


class _RMSNorm(_Patched):
    def _by_kgen(self: Any, x: Any) -> Any:
        weight = self.weight
        # For other layouts, that of torch's result depends on the device and the version.
        if not (_have_one_type(x, weight) and x.is_contiguous()):
            return None
        eps = _DEFAULT_EPS[x.dtype] if self.eps is None else self.eps
        return ops.rms_norm(x, weight, fixed(eps), **_row_shape(self))


def _eps_of(module: Any) -> Any:
    return module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps


class _ScaledRMSNorm(_Patched):
    """transformers' RMSNorms that multiply by their weight, if they have one."""

    def _by_kgen(self: Any, x: Any) -> Any:
        weight = getattr(self, "weight", None)
        return ops.rms_norm(x, weight, fixed(_eps_of(self))) if _have_one_type(x, weight) else None


_rms_norm_from_one = jit("""
import rows

op rms_norm_from_one(x: T[*M, N], weight: U[N], eps: f32) -> (y: T[*M, N]) dynamic(M) {
  scale[n] = 1 + weight[n]
  y = rms_norm(x, scale, eps)
}""")


class _OffsetRMSNorm(_Patched):
    """Those that multiply by 1 plus their weight, as Gemma's does."""

    def _by_kgen(self: Any, x: Any) -> Any:
        weight = self.weight
        if not _have_one_type(x, weight):
            return None
        return _rms_norm_from_one(x, weight, fixed(_eps_of(self)))


def _kind_of_rms_norm(module: Any) -> type | None:
    """transformers has hundreds, and their names do not tell them apart, so this tries each out."""
    parameters = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    plain = not [*module.children(), *module.buffers()] and parameters.keys() <= {"weight"}
    if not plain or not isinstance(eps, float) or any(it.ndim != 1 for it in parameters.values()):
        return None
    length = len(module.weight) if parameters else 64
    waves = torch.arange(1, 7 * length + 1, dtype=torch.float32, device="cpu").square().sin()
    weight, rows = waves[:length] + 2, waves[length:].view(2, 3, length) + 0.5
    # In one half, `eps` counts for as much as the values.
    x = rows * rows.new_tensor([30, eps**0.5 or 1]).view(2, 1, 1)
    trial = copy.copy(module)
    trial._parameters = module._parameters | dict.fromkeys(parameters, weight)
    normalized = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    scales = {_ScaledRMSNorm: weight, _OffsetRMSNorm: 1 + weight}
    try:
        y = type(module).forward(trial, x)
        for kind, scale in (scales if parameters else {_ScaledRMSNorm: 1}).items():
            if y.shape == x.shape and torch.allclose(y, normalized * scale, 1e-4, 1e-6):
                return kind
    except Exception:  # It wants other arguments or another shape, so it is something else.
        pass
    return None


@functools.cache
def _subclass(mixin: type, original: type) -> Any:
    # Libraries look for modules by the name of their class, and torch.fx by the module's.
    names = {"_original": original, "__module__": original.__module__}
    return type(original.__name__, (mixin, original), names)


def _blank(mixin: type, original: type) -> Any:
    return object.__new__(_subclass(mixin, original))


def patched_class(module: Any) -> type | None:
    """For a LayerNorm or an RMSNorm that kgen can stand in for."""
    kind: Any = type(module)
    mixin: type | None = {torch.nn.LayerNorm: _LayerNorm, torch.nn.RMSNorm: _RMSNorm}.get(kind)
    library = kind.__module__.partition(".")[0]
    theirs = library in ("transformers", "transformers_modules") and "Norm" in kind.__name__
    if theirs and not isinstance(module, _Patched):
        with _disable_current_modes(), torch.autocast("cpu", enabled=False):
            mixin = _kind_of_rms_norm(module)
    return mixin and _subclass(mixin, kind)

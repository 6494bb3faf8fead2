"""torch modules. Importing this imports torch."""

import typing as _t

import torch as _torch

from . import _modules
from . import ops as _ops

# So that saved graphs which name its operators load.
from ._frameworks import torch_library as _torch_library  # noqa: F401

__all__ = ["GroupNorm", "patch"]

_Model = _t.TypeVar("_Model", bound=_torch.nn.Module)
_functional = _torch.nn.functional
# The language's functions of one argument, in torch.
_ACTIVATIONS: dict[str | None, _t.Any] = {
    None: lambda x: x,
    "identity": lambda x: x,
    "gelu_tanh": lambda x: _functional.gelu(x, approximate="tanh"),
    **{name: getattr(_functional, name) for name in ("gelu", "relu", "silu")},
    **{name: getattr(_torch, name) for name in ("abs", "square", "sqrt", "rsqrt", "exp", "log")},
    **{name: getattr(_torch, name) for name in ("sin", "cos", "tanh", "erf", "sigmoid")},
}


class GroupNorm(_torch.nn.GroupNorm):
    """torch's and apex's GroupNorm, with the same `state_dict`, followed by `act`.

    The result has the input's type and layout, under autocast too. A call that kgen cannot serve
    goes to torch.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: _t.Any = None,
        dtype: _t.Any = None,
        act: str | None = None,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.act = _ops._activation(act)

    def _by_kgen(self, x: _t.Any) -> _t.Any:
        eps = _modules.fixed(self.eps)
        return _ops.group_norm(x, self.num_groups, self.weight, self.bias, eps, act=self.act)

    def forward(self, input: _t.Any) -> _t.Any:
        if (y := _modules.attempt(self._by_kgen, input)) is not None:
            return y
        if self.act not in _ACTIVATIONS:
            raise ValueError(
                f"'act' is {self.act!r}, which is no built-in function of one argument"
            )
        return _ACTIVATIONS[self.act](super().forward(input))

    def __prepare_scriptable__(self) -> _t.Any:
        is_plain = type(self) is GroupNorm and self.act is None
        return _modules.as_instance_of(_torch.nn.GroupNorm, self) if is_plain else self

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + (f", act={self.act}" if self.act else "")


def patch(model: _Model) -> _Model:
    """Makes the norms in `model` call kgen wherever it can serve them, and returns `model`.

    These are torch's GroupNorm, LayerNorm and RMSNorm, apex's GroupNorm and transformers' RMSNorms.
    The modules stay the same objects, so optimizers and hooks still work. Subclasses are left
    alone, since they may compute something else.
    """
    for module in model.modules():
        kind = type(module)
        from_apex = kind.__name__ == "GroupNorm" and kind.__module__.startswith("apex.")
        if kind is _torch.nn.GroupNorm or from_apex:
            module.act = _ops._activation(module.act if from_apex else None)
            module.__class__ = GroupNorm
        elif patched := _modules.patched_class(module):
            module.__class__ = patched
    return model

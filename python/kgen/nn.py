"""torch modules. Importing this imports torch."""

import typing as _t

import torch as _torch

from . import ops as _ops

# So that saved graphs which name its operators load.
from ._frameworks import torch_library as _torch_library  # noqa: F401

__all__ = ["GroupNorm", "patch"]

_Model = _t.TypeVar("_Model", bound=_torch.nn.Module)


class GroupNorm(_torch.nn.GroupNorm):
    """torch's and apex's GroupNorm, with the same `state_dict`, followed by `act`.

    The result has the input's type and layout, under autocast too.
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

    def forward(self, input: _t.Any) -> _t.Any:
        return _ops.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, act=self.act
        )

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + (f", act={self.act}" if self.act else "")


def patch(model: _Model) -> _Model:
    """Turns each of torch's and apex's GroupNorms in `model` into kgen's, and returns `model`.

    The modules stay the same objects, so optimizers and hooks still work. Subclasses are left
    alone, since they may compute something else.
    """
    for module in model.modules():
        kind = type(module)
        from_apex = kind.__name__ == "GroupNorm" and kind.__module__.startswith("apex.")
        if kind is _torch.nn.GroupNorm or from_apex:
            module.act = _ops._activation(module.act if from_apex else None)
            module.__class__ = GroupNorm
    return model

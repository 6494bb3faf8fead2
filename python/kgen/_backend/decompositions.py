"""The operators that torch breaks into simpler ones for kgen, before it splits off the gradient."""

import functools
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

# Each is listed with its gradient, if that has an operator of its own.
_NAMES = """
    native_layer_norm native_group_norm _fused_rms_norm native_batch_norm cudnn_batch_norm
    miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update_functional
    batch_norm_backward linalg_vector_norm
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    nll_loss_forward nll_loss_backward mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy_with_logits
    hardtanh hardswish hardsigmoid leaky_relu softplus mish glu threshold elu_backward
    gelu_backward silu_backward tanh_backward sigmoid_backward native_dropout_backward
    addcmul addcdiv lerp nan_to_num stack repeat detach
"""


def _patches(x: Any, weight: Any, *geometry: Any) -> tuple[Any, list[int], list[int]] | None:
    """If a convolution's windows tile its input: a matrix of them, and how it was cut and turned.

    Such a convolution is a GEMM, and so are its gradients.
    """
    stride, padding, dilation, transposed, _, groups = geometry
    if x.ndim != 4 or weight.ndim != 4 or transposed or groups != 1 or any(padding):
        return None
    (n, c, h, w), (r, s) = x.shape, weight.shape[2:]
    fits = [r == stride[0], s == stride[-1], h % r == 0, w % s == 0]
    if not all(map(statically_known_true, fits)) or set(dilation) != {1}:
        return None
    # cuDNN takes f32 as tf32, and needs no transposing for single pixels with their channels apart.
    if (x.is_cuda and x.dtype == torch.float32) or (r * s == 1 and not _is_last(x, weight)):
        return None
    sizes, order = [n, c, h // r, r, w // s, s], [0, 2, 4, 1, 3, 5]
    return x.reshape(sizes).permute(order).contiguous().view(-1, c * r * s), sizes, order


def _is_last(*tensors: Any) -> bool:
    return any(suggest_memory_format(it) == torch.channels_last for it in tensors)


def _as_torch_lays_out(result: Any, x: Any, weight: Any) -> Any:
    layout = torch.channels_last if _is_last(x, weight) else torch.contiguous_format
    return result.contiguous(memory_format=layout)


def _convolution(x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    if (found := _patches(x, weight, *geometry)) is None:
        return NotImplemented
    (patches, (n, _, p, _, q, _), _), columns = found, weight.reshape(weight.shape[0], -1).t()
    y = torch.mm(patches, columns) if bias is None else torch.addmm(bias, patches, columns)
    return _as_torch_lays_out(y.view(n, p, q, weight.shape[0]).permute(0, 3, 1, 2), x, weight)


def _convolution_backward(dy: Any, x: Any, weight: Any, _: Any, *rest: Any) -> Any:
    *geometry, (for_x, for_weight, for_bias) = rest
    if (found := _patches(x, weight, *geometry)) is None:
        return NotImplemented
    patches, sizes, order = found
    rows = dy.permute(0, 2, 3, 1).contiguous().view(-1, weight.shape[0])
    dx = dweight = None
    if for_x:
        dx = torch.mm(rows, weight.reshape(weight.shape[0], -1)).view([sizes[at] for at in order])
        dx = dx.permute([order.index(at) for at in range(6)]).reshape(x.shape)
        dx = _as_torch_lays_out(dx, x, weight)
    if for_weight:
        dweight = _as_torch_lays_out(torch.mm(rows.t(), patches).view(weight.shape), x, weight)
    return dx, dweight, rows.sum(0) if for_bias else None


@functools.cache
def decompositions() -> dict[Any, Any]:
    names = [name + ending for name in _NAMES.split() for ending in ("", "_backward")]
    aten = torch.ops.aten
    return dict(get_decompositions([getattr(aten, it) for it in names if hasattr(aten, it)])) | {
        aten.convolution.default: _convolution,
        aten.convolution_backward.default: _convolution_backward,
    }

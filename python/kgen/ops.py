"""The built-in operators. Each checks its arguments, takes views, and calls an op of library/."""

import typing as _t
from collections.abc import Mapping as _Mapping
from collections.abc import Sequence as _Sequence

from . import _op, _symbolic, _views
from ._library import arguments as _arguments
from ._library import attention as _attention
from ._library import conv as _conv
from ._library import grouped as _grouped
from ._library import int4 as _int4
from ._library import losses as _losses
from ._library import matmul as _matmul
from ._library import programs as _programs
from ._library import rotation as _rotation
from ._library import shortcut as _shortcut

__all__ = [
    "attention",
    "conv2d",
    "cross_entropy",
    "group_norm",
    "grouped_matmul",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_int4",
    "matmul",
    "paged_attention",
    "qkv_rope",
    "rms_norm",
    "rope",
    "rope_qk",
    "softmax",
    "swiglu",
]

_Array: _t.TypeAlias = _t.Any
_Shape: _t.TypeAlias = int | _Sequence[int]
_file, _find = _programs.file, _programs.find


def _activation(act: str | None) -> str | None:
    if act is None:
        return None
    if not isinstance(act, str):
        raise TypeError(f"'act' must be a function's name or None, not {type(act).__name__}")
    name = act.lower()
    return "silu" if name == "swish" else name or None


def _outputs(out: _t.Any, count: int) -> tuple[_Array, ...]:
    if out is None:
        return (None,) * count
    if not isinstance(out, tuple | list) or len(out) != count:
        raise TypeError(f"'out' must be a tuple of {count} arrays")
    return tuple(out)


@_shortcut.library_function
def rope(
    x: _Array,
    cos: _Array = None,
    sin: _Array = None,
    *,
    positions: _Array = None,
    theta: float = 1e4,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    scaling: _Mapping[str, _t.Any] | None = None,
    out: _Array = None,
) -> _Array:
    """Rotary position embedding of `x`, which is [B, S, H, D], or [tokens, H, D] with positions.

    A table has 2 axes, indexed by position, or 4 that broadcast against `x`; its last has an entry
    per pair or per element. With no tables, angles come from `theta` and `scaling`.
    """
    op, angles, outer, inner = _rotation.choose(
        "rope", None, x, cos, sin, positions, theta, interleaved, rotary_dim, scaling
    )
    return op(x, *angles, A=outer, P=inner, out=out)


@_shortcut.library_function
def rope_qk(
    q: _Array,
    k: _Array,
    cos: _Array = None,
    sin: _Array = None,
    *,
    positions: _Array = None,
    theta: float = 1e4,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    scaling: _Mapping[str, _t.Any] | None = None,
    out: tuple[_Array, _Array] | None = None,
) -> tuple[_Array, ...]:
    """`rope` of both `q` and `k`, which may differ in their number of heads."""
    op, angles, outer, inner = _rotation.choose(
        "rope_qk", None, q, cos, sin, positions, theta, interleaved, rotary_dim, scaling
    )
    return tuple(op(q, k, *angles, A=outer, P=inner, out=_outputs(out, 2)))


@_shortcut.library_gemm
def qkv_rope(
    x: _Array,
    weight: _Array,
    bias: _Array = None,
    *,
    heads: int,
    kv_heads: int | None = None,
    rotate_k: bool = True,
    rotate_v: bool = False,
    cos: _Array = None,
    sin: _Array = None,
    positions: _Array = None,
    theta: float = 1e4,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    scaling: _Mapping[str, _t.Any] | None = None,
    out: tuple[_Array, _Array, _Array] | None = None,
) -> tuple[_Array, ...]:
    """Projects `x` to q, k and v, each [B, S, heads, D], and applies `rope` before rounding.

    `x` is [B, S, K], or [tokens, K] with positions. `weight` is [(heads + 2 * kv_heads) * D, K].
    """
    heads = _arguments.whole_number("heads", heads, 1)
    kv_heads = heads if kv_heads is None else _arguments.whole_number("kv_heads", kv_heads, 1)
    x, weight = _arguments.autocast(x, weight)
    rows = _arguments.shape_of("weight", weight)
    total = heads + 2 * kv_heads
    if len(rows) != 2 or rows[0] % total:
        raise ValueError(
            f"'weight' has shape {list(rows)}, but must be [{total} * D, K] "
            f"for {heads} heads and {kv_heads} kv_heads"
        )
    size = rows[0] // total
    op, angles, outer, inner = _rotation.choose(
        "qkv_rope", size, x, cos, sin, positions, theta, interleaved, rotary_dim, scaling
    )
    keys, values = kv_heads if rotate_k else 0, kv_heads if rotate_v else 0
    sizes = {"H": heads, "KR": keys, "KP": kv_heads - keys, "VR": values, "VP": kv_heads - values}
    sizes.update(A=outer, P=inner, R=size - 2 * outer * inner)
    return tuple(op(x, weight, bias, *angles, out=_outputs(out, 3), **sizes))


@_shortcut.library_function
def group_norm(
    x: _Array,
    num_groups: int,
    weight: _Array = None,
    bias: _Array = None,
    eps: float = 1e-5,
    *,
    act: str | None = None,
    mean_var_out: _Array = None,
    sm_margin: int = 0,
    out: _Array = None,
) -> _Array:
    """Group normalization of `x`, [N, C, ...] in any layout, and then `act`.

    `mean_var_out`, f32 [N, num_groups, 2] or flat, receives each mean and biased variance.
    `sm_margin` multiprocessors are left for other kernels.
    """
    groups = _arguments.whole_number("num_groups", num_groups, 1)
    margin = _arguments.whole_number("sm_margin", sm_margin, 0)
    arguments = x, weight, bias, eps, _activation(act)
    if mean_var_out is None:
        return _find("group_norm", "group_norm", margin)(*arguments, G=groups, out=out)
    _shortcut.never_skip(x)
    batch, shape = (
        _arguments.shape_of("x", x)[:1],
        _arguments.shape_of("mean_var_out", mean_var_out),
    )
    views: _views.Views = ()
    if batch and len(shape) == 1:
        if _symbolic.surely(shape[0] != batch[0] * groups * 2):
            raise ValueError(
                f"'mean_var_out' has {shape[0]} elements, but must have {batch[0] * groups * 2}"
            )
        views = (("mean_var_out", ((batch[0], 0, 2 * groups), (groups, 0, 2), (2, 0, 1))),)
    op = _find("group_norm", "group_norm_stats", margin, views)
    return op(*arguments, G=groups, out=(out, mean_var_out))[0]


@_shortcut.library_gemm
def matmul(
    a: _Array,
    b: _Array,
    *,
    scale_a: _Array = None,
    scale_b: _Array = None,
    out_dtype: object = None,
    out: _Array = None,
) -> _Array:
    """The matrix product of `a`, [..., M, K], and `b`, [..., K, N], whose batch axes broadcast.

    An operand with one axis is a row of `a` or a column of `b`, which the result has no axis for.
    A scale is a number, an array of one element, or an array with an entry for each row of `a` or
    column of `b`. Scales of blocks are [M, K / 128] and [K / 128, N / 128]. The result has the
    operands' type, but i8 gives i32, and fp8 or scaled i8 f32.
    """
    a, b = _arguments.autocast(a, b)
    name, views, scales, keywords = _matmul.choose(a, b, scale_a, scale_b, out_dtype, out)
    return _find("matmul", name, 0, views)(a, b, *scales, out=out, **keywords)


@_shortcut.library_gemm
def linear(
    x: _Array,
    weight: _Array,
    bias: _Array = None,
    *,
    act: str | None = None,
    residual: _Array = None,
    out: _Array = None,
) -> _Array:
    """`act(x @ weight.T + bias) + residual`, rounded once. `x` is [..., K] and `weight` [N, K]."""
    x, weight = _arguments.autocast(x, weight)
    return _find("matmul", "linear")(x, weight, bias, residual, _activation(act), out=out)


@_shortcut.library_gemm
def swiglu(x: _Array, weight: _Array) -> _Array:
    """`silu(x @ gate.T) * (x @ up.T)`, where `weight` is [2N, K] with the gate's rows first."""
    return _find("matmul", "swiglu")(*_arguments.autocast(x, weight))


@_shortcut.library_gemm
def linear_int4(
    x: _Array,
    packed: _Array,
    scales: _Array,
    zeros: _Array = None,
    bias: _Array = None,
    *,
    format: str = "compressed-tensors",
) -> _Array:
    """`linear` of `x`, [..., K], with 4-bit weights as a checkpoint stores them.

    `format` is "compressed-tensors", "gptq" or "awq". With no `zeros`, every zero point is 8.
    """
    (x,) = _arguments.autocast(x)
    op = _find("int4", _int4.choose(x, packed, scales, zeros, bias, format))
    return op(x, packed, scales, bias) if zeros is None else op(x, packed, scales, zeros, bias)


@_shortcut.library_gemm
def grouped_matmul(x: _Array, weight: _Array, offsets: _Array) -> _Array:
    """Multiplies each group of rows of `x`, [M, K], by its own matrix of `weight`, [E, K, N].

    Group `e` ends before row `offsets[e]`, and rows past the last give 0. If `weight` is [K, N],
    the groups divide K and the result is [E, M, N]. Both are as in `torch._grouped_mm`.
    """
    x, weight = _arguments.autocast(x, weight)
    return _find("grouped", _grouped.choose(x, weight, offsets))(x, weight, offsets)


@_shortcut.library_gemm
def conv2d(
    x: _Array,
    weight: _Array,
    bias: _Array = None,
    stride: _Shape = 1,
    padding: _Shape | str = 0,
    dilation: _Shape = 1,
    groups: int = 1,
    *,
    act: str | None = None,
    residual: _Array = None,
) -> _Array:
    """`act(convolution + bias) + residual`, rounded once, with the shapes of torch's `conv2d`.

    It is fastest when `x` and `weight` are both channels last.
    """
    x, weight = _arguments.autocast(x, weight)
    sizes = _conv.sizes(x, weight, stride, padding, dilation, groups)
    op = _find("conv", "conv2d", 0, _conv.views(x, residual))
    return op(x, weight, bias, residual, _activation(act), **sizes)


def _norm(name: str, x: _Array, normalized_shape: _Shape | None) -> _op.Op:
    count = _arguments.normalized_axes(x, normalized_shape)
    return _find("rows", name, 0, (), _programs.with_long_rows(name, count) if count > 1 else None)


@_shortcut.library_function
@_arguments.shape_may_come_second
def rms_norm(
    x: _Array,
    weight: _Array = None,
    eps: float | None = 1e-5,
    *,
    normalized_shape: _Shape | None = None,
) -> _Array:
    """Divides by the root mean square of the last axis, or of the axes of `normalized_shape`.

    As in torch, `normalized_shape` may also be the second argument.
    """
    if eps is None:
        _shortcut.never_skip(x)
        _arguments.warn("rms_norm takes eps=None as 1e-5, where torch takes the type's epsilon")
    return _norm("rms_norm", x, normalized_shape)(x, weight, eps)


@_shortcut.library_function
@_arguments.shape_may_come_second
def layer_norm(
    x: _Array,
    weight: _Array = None,
    bias: _Array = None,
    eps: float = 1e-5,
    *,
    normalized_shape: _Shape | None = None,
) -> _Array:
    """Normalizes the last axis, or the axes of `normalized_shape`, to mean 0 and variance 1.

    As in torch, `normalized_shape` may also be the second argument.
    """
    return _norm("layer_norm", x, normalized_shape)(x, weight, bias, eps)


@_shortcut.library_function
def softmax(x: _Array, dim: int = -1) -> _Array:
    """Over the axis `dim`."""
    rank = len(_arguments.shape_of("x", x))
    inner = _arguments.axes_after("dim", dim, rank)
    program = _programs.with_inner_axes("softmax", inner) if inner else None
    return _find("rows", "softmax", 0, () if rank else _views.batched("x", "y"), program)(x)


@_shortcut.library_gemm
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    mask: _Array = None,
    lengths: _Array = None,
) -> _Array:
    """`softmax(q @ k.mT * scale) @ v` on [B, H, S, D], where `k` and `v` may have fewer heads.

    `causal` aligns the last query with the last key. `window` also limits a query to that many
    keys, its own included. `mask` is bool or additive, and `lengths` has each batch entry's number
    of keys. A query that sees no key gives 0.
    """
    q, k, v = _arguments.autocast(q, k, v)
    views, masked = _attention.check(q, k, v, mask, lengths)
    options = _attention.options(causal, scale, window, softcap)
    if lengths is None:
        return _find("attention", "attention", 0, views)(q, k, v, mask, *options, masked)
    return _find("attention", "attention_ragged", 0, views)(
        q, k, v, lengths, mask, *options, masked
    )


@_shortcut.library_function
def paged_attention(
    q: _Array,
    k_pages: _Array,
    v_pages: _Array,
    table: _Array,
    lengths: _Array,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> _Array:
    """`attention` of one token, [B, H, D], to a cache of [pages, slots, heads, D].

    Row `b` of `table` lists the pages of that entry's `lengths[b]` keys. Nothing past them matters.
    """
    _attention.check_paged(q, k_pages, v_pages, table, lengths)
    options = _attention.options(False, scale, window, softcap)
    return _find("attention", "paged_attention")(q, k_pages, v_pages, table, lengths, *options)


@_shortcut.library_function
def cross_entropy(
    logits: _Array, target: _Array, *, ignore_index: int = -100, reduction: str = "mean"
) -> _Array:
    """The loss, in f32, of `logits`, [..., V], for the classes in `target`, [...].

    `reduction` is "mean", "sum" or "none". A row whose target is `ignore_index` does not count.
    """
    _losses.check("logits", logits, target)
    name, options = _losses.choose("cross_entropy", ignore_index, reduction)
    return _find("losses", name)(logits, target, *options)


@_shortcut.library_gemm
def linear_cross_entropy(
    x: _Array, weight: _Array, target: _Array, *, ignore_index: int = -100, reduction: str = "mean"
) -> _Array:
    """`cross_entropy` of `x @ weight.T`, unrounded. `x` is [..., K] and `weight` [V, K]."""
    x, weight = _arguments.autocast(x, weight)
    _losses.check("x", x, target)
    name, options = _losses.choose("linear_cross_entropy", ignore_index, reduction)
    return _find("losses", name)(x, weight, target, *options)

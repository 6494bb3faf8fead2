"""The built-in operators. Each checks its arguments, takes views, and calls an op of library/."""

import functools as _functools
import typing as _t
from collections.abc import Mapping as _Mapping

from . import _dtypes, _op, _views
from ._library import arguments as _arguments
from ._library import rope as _rope
from ._library import shortcut as _shortcut

__all__ = [
    "group_norm",
    "layer_norm",
    "linear",
    "matmul",
    "qkv_rope",
    "rms_norm",
    "rope",
    "rope_qk",
    "softmax",
    "swiglu",
]

_Array: _t.TypeAlias = _t.Any


@_functools.cache
def _file(name: str) -> _op.Ops:
    return _op.load(f"{_op.LIBRARY}/{name}.kg")


@_functools.cache
def _with_margin(file: str, name: str, sm_margin: int) -> _op.Op:
    op: _op.Op = getattr(_file(file), name).with_options(sm_margin=sm_margin or None)
    if name == "group_norm":
        op._training = _with_margin(file, "group_norm_stats", sm_margin)
    return op


def _find(file: str, name: str, sm_margin: int = 0, views: _views.Views = ()) -> _op.Op:
    op = _with_margin(file, name, sm_margin)
    return _op.through(op, views) if views else op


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


# For each RoPE function, the names of its arrays of tokens, and their last axes.
_ROPES = {
    "rope": (("x", "y"), "H, D"),
    "rope_qk": (("q", "k", "q_out", "k_out"), "H, D"),
    "qkv_rope": (("x", "q", "k", "v"), "K"),
}


@_functools.lru_cache(maxsize=1024)
def _decide(
    file: str,
    head: int | None,
    shape: _views.Sizes,
    cos: _t.Any,
    sin: _t.Any,
    positions: _t.Any,
    theta: float,
    interleaved: bool,
    rotary_dim: int | None,
    scaling: _t.Any,
) -> tuple[_op.Op, tuple[_t.Any, ...] | None, int, int]:
    """Takes shapes for arrays, and a dict's items. Returns the op, and what `_rope` chose."""
    names, axes = _ROPES[file]
    packed = _rope.is_packed(names[0], shape, positions, axes)
    shape = (1, *shape) if packed else tuple(shape)
    kind, views, constants, outer, inner = _rope.choose_angles(
        shape if head is None else (*shape[:2], 1, head),
        *(cos, sin, positions, theta, interleaved, rotary_dim),
        None if scaling is None else dict(scaling),
    )
    views += _views.batched(*names) if packed else ()
    return _find(file, file + kind, 0, views), constants, outer, inner


def _rotation(
    file: str,
    head: int | None,
    x: _Array,
    cos: _Array,
    sin: _Array,
    positions: _Array,
    theta: float,
    interleaved: bool,
    rotary_dim: int | None,
    scaling: _t.Any,
) -> tuple[_op.Op, tuple[_t.Any, ...], int, int]:
    """The op, its last arguments, and the sizes A and P."""
    if scaling is not None:
        if not isinstance(scaling, _Mapping):
            raise TypeError(f"'scaling' must be a dict, not {type(scaling).__name__}")
        scaling = tuple(scaling.items())
    try:
        op, constants, outer, inner = _decide(
            file,
            head,
            x.shape,
            None if cos is None else cos.shape,
            None if sin is None else sin.shape,
            None if positions is None else positions.shape,
            theta,
            interleaved,
            rotary_dim,
            scaling,
        )
    except (AttributeError, TypeError):
        op = None  # An array with no `shape`, a symbolic size, or a mistake that is named below.
    if op is None:
        others = ("cos", cos), ("sin", sin), ("positions", positions)
        shapes = [None if it is None else _arguments.shape_of(name, it) for name, it in others]
        shape = _arguments.shape_of(_ROPES[file][0][0], x)
        op, constants, outer, inner = _decide_once(
            file, head, shape, *shapes, theta, interleaved, rotary_dim, scaling
        )
    if constants:
        return op, (positions, *constants), outer, inner
    return op, (cos, sin) if positions is None else (cos, sin, positions), outer, inner


_decide_once: _t.Any = _decide.__wrapped__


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
    op, angles, outer, inner = _rotation(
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
    op, angles, outer, inner = _rotation(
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
    op, angles, outer, inner = _rotation(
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
    batch, shape = (
        _arguments.shape_of("x", x)[:1],
        _arguments.shape_of("mean_var_out", mean_var_out),
    )
    views: _views.Views = ()
    if batch and len(shape) == 1:
        if shape[0] != batch[0] * groups * 2:
            raise ValueError(
                f"'mean_var_out' has {shape[0]} elements, but must have {batch[0] * groups * 2}"
            )
        views = (("mean_var_out", ((batch[0], 0, 2 * groups), (groups, 0, 2), (2, 0, 1))),)
    op = _find("group_norm", "group_norm_stats", margin, views)
    return op(*arguments, G=groups, out=(out, mean_var_out))[0]


def _batch_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))[:-2]
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ValueError(f"the batch axes of 'a' {list(a)} and 'b' {list(b)} do not broadcast")
    return tuple(n if m == 1 else m for m, n in pairs)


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

    A scale is a number, an array of one element, or an array with an entry for each row of `a` or
    column of `b`. The result has the operands' type, but i8 gives i32, and fp8 or scaled i8 f32.
    """
    a, b = _arguments.autocast(a, b)
    left, right = _arguments.shape_of("a", a), _arguments.shape_of("b", b)
    if len(left) < 2 or len(right) < 2:
        raise ValueError(f"'a' and 'b' need at least 2 axes, not {len(left)} and {len(right)}")
    scaled = scale_a is not None or scale_b is not None
    wanted = out_dtype
    if wanted is None and out is not None:
        wanted = _arguments.type_of("out", out)
    kind = _arguments.type_of("a", a)
    narrow = kind == "i8" or kind.startswith("f8")
    if len(right) == 2 and not (scaled or narrow) and (wanted is None or wanted == kind):
        return _find("matmul", "gemm")(a, b, out=out)

    other = _arguments.type_of("b", b)
    if other != kind and not (kind.startswith("f8") and other.startswith("f8")):
        raise TypeError(f"'a' is {kind}, but 'b' is {other}")
    if wanted is None:
        wanted = "i32" if kind == "i8" and not scaled else "f32" if narrow else kind
    wanted = _dtypes.type_name(wanted)
    batch = _batch_shape(left, right)
    views = _views.broadcast("a", left, batch + left[-2:])
    views += _views.broadcast("b", right, batch + right[-2:])
    if not scaled:
        return _find("matmul", "gemm_batched", 0, views)(a, b, O=wanted, out=out)

    scale = 1.0
    if scale_a is not None and not _is_array(scale_a):
        scale, scale_a = _number("scale_a", scale_a), None
    if scale_b is not None and not _is_array(scale_b):
        scale, scale_b = scale * _number("scale_b", scale_b), None
    if scale_a is not None:
        own, rows = _arguments.shape_of("scale_a", scale_a), (*batch, left[-2], 1)
        if len(own) == 1:
            _views.broadcast("scale_a", (*own, 1), rows)
            column = (left[-2], 0, 1 if own[0] == left[-2] else 0), (1, 0, 0)
            views += (("scale_a", (*((size, 0, 0) for size in batch), *column)),)
        else:
            views += _views.broadcast("scale_a", own, rows)
    if scale_b is not None:
        own = _arguments.shape_of("scale_b", scale_b)
        views += _views.broadcast("scale_b", own, (*batch, 1, right[-1]))
    op = _find("matmul", "gemm_scaled", 0, views)
    return op(a, b, scale_a, scale_b, scale, O=wanted, out=out)


def _is_array(value: object) -> bool:
    # NumPy's scalars have a shape, and JAX's tracers may have no DLPack.
    return hasattr(value, "__dlpack__") or hasattr(value, "aval")


def _number(name: str, value: _t.Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"'{name}' must be a number or an array, not {type(value).__name__}")
    return float(value)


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


@_shortcut.library_function
def rms_norm(x: _Array, weight: _Array = None, eps: float = 1e-5) -> _Array:
    """Divides by the root mean square of the last axis."""
    return _find("rows", "rms_norm")(x, weight, eps)


@_shortcut.library_function
def layer_norm(x: _Array, weight: _Array = None, bias: _Array = None, eps: float = 1e-5) -> _Array:
    """Normalizes the last axis to mean 0 and variance 1."""
    return _find("rows", "layer_norm")(x, weight, bias, eps)


@_shortcut.library_function
def softmax(x: _Array) -> _Array:
    """Over the last axis."""
    return _find("rows", "softmax")(x)

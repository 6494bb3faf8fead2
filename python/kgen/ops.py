"""The built-in operators. Each checks its arguments, takes views, and calls an op of library/."""

from __future__ import annotations

import functools as _functools
import typing as _t

from . import _arguments, _dtypes, _op, _rope

if _t.TYPE_CHECKING:
    from collections.abc import Mapping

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
def _find(file: str, name: str, sm_margin: int = 0) -> _op.Op:
    op: _op.Op = getattr(_file(file), name)
    return op.with_options(sm_margin=sm_margin) if sm_margin else op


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


def _call_packed(
    op: _op.Op, arguments: tuple[_t.Any, ...], out: tuple[_Array, ...], **sizes: int
) -> tuple[_Array, ...]:
    """Calls an op on a batch of one, with `out` and the results packed."""
    targets = tuple(_rope.with_batch("out", given) for given in out)
    if len(out) == 1:
        results = (op(*arguments, out=targets[0], **sizes),)
    else:
        results = op(*arguments, out=targets, **sizes)
    return tuple(y[0] if given is None else given for y, given in zip(results, out, strict=True))


def rope(
    x: _Array,
    cos: _Array = None,
    sin: _Array = None,
    *,
    positions: _Array = None,
    theta: float = 1e4,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    scaling: Mapping[str, _t.Any] | None = None,
    out: _Array = None,
) -> _Array:
    """Rotary position embedding of `x`, which is [B, S, H, D], or [tokens, H, D] with positions.

    A table has 2 axes, indexed by position, or 4 that broadcast against `x`; its last has an entry
    per pair or per element. With no tables, angles come from `theta` and `scaling`.
    """
    shape = _arguments.shape_of("x", x)
    packed = _rope.is_packed("x", shape, positions, "H, D")
    kind, angles, outer, inner = _rope.choose_angles(
        (1, *shape) if packed else shape,
        *(cos, sin, positions, theta, interleaved, rotary_dim, scaling),
    )
    op = _find("rope", "rope" + kind)
    if packed:
        return _call_packed(op, (_rope.with_batch("x", x), *angles), (out,), A=outer, P=inner)[0]
    return op(x, *angles, A=outer, P=inner, out=out)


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
    scaling: Mapping[str, _t.Any] | None = None,
    out: tuple[_Array, _Array] | None = None,
) -> tuple[_Array, ...]:
    """`rope` of both `q` and `k`, which may differ in their number of heads."""
    shape = _arguments.shape_of("q", q)
    packed = _rope.is_packed("q", shape, positions, "H, D")
    kind, angles, outer, inner = _rope.choose_angles(
        (1, *shape) if packed else shape,
        *(cos, sin, positions, theta, interleaved, rotary_dim, scaling),
    )
    op, targets = _find("rope_qk", "rope_qk" + kind), _outputs(out, 2)
    if packed:
        batched = _rope.with_batch("q", q), _rope.with_batch("k", k)
        return _call_packed(op, (*batched, *angles), targets, A=outer, P=inner)
    return tuple(op(q, k, *angles, A=outer, P=inner, out=targets))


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
    scaling: Mapping[str, _t.Any] | None = None,
    out: tuple[_Array, _Array, _Array] | None = None,
) -> tuple[_Array, ...]:
    """Projects `x` to q, k and v, each [B, S, heads, D], and applies `rope` before rounding.

    `x` is [B, S, K], or [tokens, K] with positions. `weight` is [(heads + 2 * kv_heads) * D, K].
    """
    heads = _arguments.whole_number("heads", heads, 1)
    kv_heads = heads if kv_heads is None else _arguments.whole_number("kv_heads", kv_heads, 1)
    shape, rows = _arguments.shape_of("x", x), _arguments.shape_of("weight", weight)
    packed = _rope.is_packed("x", shape, positions, "K")
    total = heads + 2 * kv_heads
    if len(rows) != 2 or rows[0] % total:
        raise ValueError(
            f"'weight' has shape {list(rows)}, but must be [{total} * D, K] "
            f"for {heads} heads and {kv_heads} kv_heads"
        )
    size = rows[0] // total
    kind, angles, outer, inner = _rope.choose_angles(
        (*((1, shape[0]) if packed else shape[:2]), 1, size),
        *(cos, sin, positions, theta, interleaved, rotary_dim, scaling),
    )
    keys, values = kv_heads if rotate_k else 0, kv_heads if rotate_v else 0
    sizes = {"H": heads, "KR": keys, "KP": kv_heads - keys, "VR": values, "VP": kv_heads - values}
    sizes.update(A=outer, P=inner, R=size - 2 * outer * inner)
    op, targets = _find("qkv_rope", "qkv_rope" + kind), _outputs(out, 3)
    if packed:
        return _call_packed(op, (_rope.with_batch("x", x), weight, bias, *angles), targets, **sizes)
    return tuple(op(x, weight, bias, *angles, out=targets, **sizes))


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
    if batch and len(shape) == 1:
        if shape[0] != batch[0] * groups * 2:
            raise ValueError(
                f"'mean_var_out' has {shape[0]} elements, but must have {batch[0] * groups * 2}"
            )
        (step,) = _arguments.strides_of("mean_var_out", mean_var_out)
        steps = 2 * groups * step, 2 * step, step
        mean_var_out = _arguments.strided(mean_var_out, (*batch, groups, 2), steps)
    op = _find("group_norm", "group_norm_stats", margin)
    return op(*arguments, G=groups, out=(out, mean_var_out))[0]


def _batch_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))[:-2]
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ValueError(f"the batch axes of 'a' {list(a)} and 'b' {list(b)} do not broadcast")
    return tuple(n if m == 1 else m for m, n in pairs)


def matmul(
    a: _Array,
    b: _Array,
    *,
    scale_a: _Array = None,
    scale_b: _Array = None,
    out_dtype: object = None,
    out: _Array = None,
) -> _Array:
    """The product of `a`, [..., M, K], and `b`, [..., K, N], whose batch axes broadcast.

    A scale is a number, an array of one element, or an array with an entry for each row of `a` or
    column of `b`. The result has the operands' type, but i8 gives i32, and fp8 or scaled i8 f32.
    """
    left, right = _arguments.shape_of("a", a), _arguments.shape_of("b", b)
    if len(left) < 2 or len(right) < 2:
        raise ValueError(f"'a' and 'b' need at least 2 axes, not {len(left)} and {len(right)}")
    scaled = scale_a is not None or scale_b is not None
    wanted = out_dtype if out_dtype is not None else getattr(out, "dtype", None)
    kind = _type_of(a.dtype)
    narrow = kind == "i8" or kind.startswith("f8")
    if len(right) == 2 and not (scaled or narrow) and (wanted is None or wanted is a.dtype):
        return _find("matmul", "gemm")(a, b, out=out)

    other = _type_of(b.dtype)
    if other != kind and not (kind.startswith("f8") and other.startswith("f8")):
        raise TypeError(f"'a' is {kind}, but 'b' is {other}")
    if wanted is None:
        wanted = "i32" if kind == "i8" and not scaled else "f32" if narrow else kind
    wanted = _dtypes.type_name(wanted)
    batch = _batch_shape(left, right)
    a, b = (
        _arguments.broadcast("a", a, batch + left[-2:]),
        _arguments.broadcast("b", b, batch + right[-2:]),
    )
    if not scaled:
        return _find("matmul", "gemm_batched")(a, b, O=wanted, out=out)

    scale = 1.0
    if scale_a is not None and not _is_array(scale_a):
        scale, scale_a = _number("scale_a", scale_a), None
    if scale_b is not None and not _is_array(scale_b):
        scale, scale_b = scale * _number("scale_b", scale_b), None
    if scale_a is not None:
        rows = scale_a[:, None] if len(scale_a.shape) == 1 else scale_a
        scale_a = _arguments.broadcast("scale_a", rows, (*batch, left[-2], 1))
    if scale_b is not None:
        scale_b = _arguments.broadcast("scale_b", scale_b, (*batch, 1, right[-1]))
    return _find("matmul", "gemm_scaled")(a, b, scale_a, scale_b, scale, O=wanted, out=out)


@_functools.cache
def _type_of(dtype: object) -> str:
    return _dtypes.find_type(dtype) or str(dtype)


def _is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def _number(name: str, value: _t.Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"'{name}' must be a number or an array, not {type(value).__name__}")
    return float(value)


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
    return _find("matmul", "linear")(x, weight, bias, residual, _activation(act), out=out)


def swiglu(x: _Array, weight: _Array) -> _Array:
    """`silu(x @ gate.T) * (x @ up.T)`, where `weight` is [2N, K] with the gate's rows first."""
    return _find("matmul", "swiglu")(x, weight)


def rms_norm(x: _Array, weight: _Array = None, eps: float = 1e-5) -> _Array:
    """Divides by the root mean square of the last axis."""
    return _find("rows", "rms_norm")(x, weight, eps)


def layer_norm(x: _Array, weight: _Array = None, bias: _Array = None, eps: float = 1e-5) -> _Array:
    """Normalizes the last axis to mean 0 and variance 1."""
    return _find("rows", "layer_norm")(x, weight, bias, eps)


def softmax(x: _Array) -> _Array:
    """Over the last axis."""
    return _find("rows", "softmax")(x)

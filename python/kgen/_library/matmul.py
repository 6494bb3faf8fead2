"""Turns the shapes and types of `matmul`'s arguments into a choice of op and its views."""

from typing import Any

from .._dtypes import type_name
from .._symbolic import is_symbolic, same_shape, surely
from .._views import Sizes, Views, broadcast
from .arguments import shape_of, type_of

_BLOCK = 128


def _batch_shape(a: Sizes, b: Sizes) -> Sizes:
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))[:-2]
    if any(surely(m != n) and not (surely(m == 1) or surely(n == 1)) for m, n in pairs):
        raise ValueError(f"the batch axes of 'a' {list(a)} and 'b' {list(b)} do not broadcast")
    return tuple(n if surely(m == 1) else m for m, n in pairs)


def _is_array(value: object) -> bool:
    # NumPy's scalars have a shape, and JAX's tracers may have no DLPack.
    return hasattr(value, "__dlpack__") or hasattr(value, "aval")


def _number(name: str, value: Any) -> Any:
    if not hasattr(value, "__float__"):
        raise TypeError(f"'{name}' must be a number or an array, not {type(value).__name__}")
    return value if is_symbolic(value) else float(value)


def _scale_view(name: str, own: Sizes, shape: Sizes) -> Views:
    """`shape` is [..., M, 1] for `a` and [..., 1, N] for `b`, or [1] for a vector."""
    if len(shape) == 1 and all(surely(it == 1) for it in own):
        return ((name, ((1, 0, 0),)),)
    if name == "scale_b" or len(own) != 1 or len(shape) == 1:
        return broadcast(name, own, shape)
    broadcast(name, (*own, 1), shape)
    column = (shape[-2], 0, int(surely(own[0] == shape[-2]) or not surely(own[0] == 1))), (1, 0, 0)
    return ((name, (*((size, 0, 0) for size in shape[:-2]), *column)),)


def _has_blocks(right: Sizes, scale_a: Any, scale_b: Any) -> bool:
    """Whether two scales are other than one for each row and one for each column."""
    if not (_is_array(scale_a) and _is_array(scale_b)):
        return False
    rows, columns = shape_of("scale_a", scale_a), shape_of("scale_b", scale_b)
    if len(rows) < 2 or len(columns) != 2 or len(right) != 2:
        return False
    along_k = surely(rows[-1] != 1) or surely(columns[0] != 1)
    return along_k or (surely(columns[1] != 1) and surely(columns[1] != right[1]))


def _block_op(left: Sizes, right: Sizes, rows: Sizes, columns: Sizes) -> str:
    depth, width = right
    if surely(depth % _BLOCK != 0):
        raise ValueError(
            f"scales of shapes {list(rows)} and {list(columns)} are for blocks of {_BLOCK}, "
            f"which do not divide K = {depth}"
        )
    groups, blocks = depth // _BLOCK, -(-width // _BLOCK)
    if not same_shape(rows, (*left[:-1], groups)):
        raise ValueError(
            f"'scale_a' has shape {list(rows)}, but for blocks of {_BLOCK} in 'a' {list(left)} "
            f"it must be {[*left[:-1], groups]}"
        )
    if same_shape(columns, (groups, width)):
        return "gemm_blocks"
    if not same_shape(columns, (groups, blocks)):
        raise ValueError(
            f"'scale_b' has shape {list(columns)}, but for blocks of {_BLOCK} in 'b' {list(right)} "
            f"it must be {[groups, blocks]} or {[groups, width]}"
        )
    return "gemm_blocks" if surely(width % _BLOCK == 0) else "gemm_blocks_ragged"


def choose(
    a: Any, b: Any, scale_a: Any, scale_b: Any, out_dtype: object, out: Any
) -> tuple[str, Views, tuple[Any, ...], dict[str, str]]:
    """The op's name, its views, its arguments after the operands, and its keywords."""
    left, right = shape_of("a", a), shape_of("b", b)
    if not left or not right:
        raise ValueError(f"'a' and 'b' need at least 1 axis, not {len(left)} and {len(right)}")
    scaled = scale_a is not None or scale_b is not None
    wanted = type_of("out", out) if out_dtype is None and out is not None else out_dtype
    kind = type_of("a", a)
    small = kind in ("i8", "u8", "bool")
    narrow = small or kind.startswith("f8")
    if len(right) == 2 and not (scaled or narrow) and (wanted is None or wanted == kind):
        return "gemm", (), (), {}

    other = type_of("b", b)
    if other != kind and not (kind.startswith("f8") and other.startswith("f8")):
        raise TypeError(f"'a' is {kind}, but 'b' is {other}")
    if wanted is None:
        wanted = "i32" if small and not scaled else "f32" if narrow else kind
    keywords = {"O": type_name(wanted)}
    if _has_blocks(right, scale_a, scale_b):
        name = _block_op(left, right, shape_of("scale_a", scale_a), shape_of("scale_b", scale_b))
        return name, (), (scale_a, scale_b), keywords
    views: Views = ()
    if len(left) == 1 or len(right) == 1:
        name = ("matrix_vector" if len(right) == 1 else "vector_matrix") + "_scaled" * scaled
    else:
        name, batch = "gemm_scaled" if scaled else "gemm_batched", _batch_shape(left, right)
        views = broadcast("a", left, batch + left[-2:]) + broadcast("b", right, batch + right[-2:])
        left, right = batch + left[-2:], batch + right[-2:]
    if not scaled:
        return name, views, (), keywords

    shapes = (*left[:-1], 1), (*right[:-2], 1, right[-1]) if len(right) > 1 else (1,)
    number, arrays = None, []
    for which, scale, shape in zip(("scale_a", "scale_b"), (scale_a, scale_b), shapes, strict=True):
        arrays.append(scale if _is_array(scale) else None)
        if _is_array(scale):
            views += _scale_view(which, shape_of(which, scale), shape)
        elif scale is not None:
            number = _number(which, scale) if number is None else number * _number(which, scale)
    return name, views, (*arrays, number), keywords

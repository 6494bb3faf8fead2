"""Inputs that other kernel libraries have got wrong. Most run on the emulator and on a GPU.

Those that need gigabytes are in test_gpu_norms.py and test_gpu_rope.py.
"""

import numpy as np
import pytest
from checking import BF16, F16, F32, as_tuple, channels_last, normal
from conftest import ON_GPU
from evaluators import assert_close, wide
from formulas import by_group, frequencies, group_norm_gradients, rotated, tables
from gradients import assert_all_close, library_op
from numpy.lib.stride_tricks import as_strided

import kgen

GROUP_NORM, RMS_NORM = library_op("group_norm", "group_norm"), library_op("rows", "rms_norm")
GEMM = library_op("matmul", "gemm")


def through_torch(torch, device):
    """Calls a function on torch copies of NumPy views, which keep their strides and offsets."""

    def to_numpy(tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        bits = tensor.cpu().view({2: torch.int16, 4: torch.int32}[tensor.element_size()])
        return bits.numpy().view(BF16 if name == "bfloat16" else name)

    def run(function, *arguments, **keywords):
        copies = {}

        def place(view):
            if not isinstance(view, np.ndarray):
                return view
            dtype, owner = getattr(torch, view.dtype.name), view if view.base is None else view.base
            if not view.size:
                return torch.empty(view.shape, dtype=dtype, device=device)
            if id(owner) not in copies:
                host = torch.from_numpy(owner.ravel("K").view(np.uint8))
                copies[id(owner)] = host, host.to(device, copy=True)
            strides = [stride // view.itemsize for stride in view.strides]
            offset = (view.ctypes.data - owner.ctypes.data) // view.itemsize
            return copies[id(owner)][1].view(dtype).as_strided(view.shape, strides, offset)

        results = function(*map(place, arguments), **{k: place(v) for k, v in keywords.items()})
        for host, copy in copies.values():
            host.copy_(copy)
        return tuple(map(to_numpy, results)) if isinstance(results, tuple) else to_numpy(results)

    return run


@pytest.fixture(params=["emulator", ON_GPU])
def where(request):
    return request.param


@pytest.fixture
def run(where, request):
    if where == "emulator":
        return lambda function, *arguments, **keywords: function(*arguments, **keywords)
    return through_torch(request.getfixturevalue("torch_gpu"), where)


def test_a_mean_that_dwarfs_the_spread(run):
    x = np.resize(F32([100.01, 99.99]), (1, 2, 128, 128))
    np.testing.assert_allclose(run(kgen.ops.group_norm, x, 1), np.sign(x - 100) * 0.953, atol=1e-3)


def test_deviations_whose_squares_overflow_show_in_the_variance(run):
    signs, stats = F32([[[1, -1], [-1, 1]]]), np.zeros(2, F32)
    y = run(kgen.ops.group_norm, signs * F32(1e18), 1, mean_var_out=stats)
    np.testing.assert_allclose([*y.flat, stats[1]], [*signs.flat, 1e36], rtol=1e-5)
    run(kgen.ops.group_norm, signs * F32(1e30), 1, mean_var_out=stats)
    assert not np.isfinite(stats[1])


def test_silu_and_its_gradient_at_the_extremes(run):
    op = kgen.jit("op f(x: T[N]) -> (y: T[N]) { y[n] = silu(x[n]) }")
    x, nan = F32([-np.inf, -1e4, -89, 0, 89, 1e4, np.nan]), np.nan
    np.testing.assert_allclose(run(op, x), [nan, 0, 0, 0, 89, 1e4, nan], rtol=1e-6, atol=1e-30)
    dx = run(op.vjp, x, np.ones(7, F32))
    np.testing.assert_allclose(dx, [nan, 0, 0, 0.5, 1, 1, nan], atol=1e-6)


def test_frequencies_are_not_rounded_to_bf16(run, rng):
    x, at = normal(rng, 1, 1, 128, dtype=BF16), np.array([4095])
    assert_close(run(kgen.ops.rope, x, positions=at), rotated(x, *tables(at, frequencies(128))))


def test_yarns_attention_factor_is_the_final_scale(run, rng):
    x = normal(rng, 1, 1, 2, 64, dtype=F32)
    scaling = {"rope_type": "yarn", "factor": 64, "original_max_position_embeddings": 4096}
    given = run(kgen.ops.rope, x, scaling=scaling | {"attention_factor": 1.0})
    np.testing.assert_array_equal(given, x)
    np.testing.assert_allclose(run(kgen.ops.rope, x, scaling=scaling), x * 1.41589, rtol=1e-5)


def test_split_sums_stay_f32(run):
    b = np.zeros((4096, 8), BF16)
    b[:1025], b[2048:3072] = 1, -1
    assert (run(GEMM.with_options(config="SK2"), np.ones((1, 4096), BF16), b) == 1).all()


def test_a_split_sum_has_the_same_bits_in_any_order_of_blocks(rng, monkeypatch):
    a, b = normal(rng, 1, 2048, dtype=BF16), normal(rng, 2048, 16, dtype=BF16)
    results = set()
    for seed in "0123":
        monkeypatch.setenv("KGEN_EMULATOR_SEED", seed)
        kgen._core.reset()
        with kgen.options(config="SK8"):
            results.add(kgen.ops.matmul(a, b, out_dtype="f32").tobytes())
    (only,) = results
    assert_close(np.frombuffer(only, F32)[None], wide(a) @ wide(b))


def spread_out(x):
    """`x`, whose first axis has 3 elements, with a stride of 2^30. Untouched pages cost nothing."""
    far = as_strided(np.empty(2**31 + x[0].size, x.dtype), x.shape, (2**31, *x[0].strides))
    far[...] = x
    return far


@pytest.mark.parametrize("name", ["rope_qk", "qkv_rope", "group_norm", "linear", "gradient"])
def test_offsets_past_2_to_the_31_in_every_kind_of_kernel(rng, name):
    x, weight, at = normal(rng, 3, 2, 64), normal(rng, 192, 64), np.arange(3)
    far, out, angles = spread_out(x), spread_out(np.zeros_like(x)), tables(at, frequencies(64))
    if name == "rope_qk":
        kgen.ops.rope_qk(x, far, positions=at, out=(None, out))
        expected = rotated(x, *angles)
    elif name == "qkv_rope":
        out = out[:, :1]
        kgen.ops.qkv_rope(far[:, 0], weight, heads=1, positions=at, out=(None, out, None))
        expected = rotated((wide(x[:, 0]) @ wide(weight[64:128]).T)[:, None], *angles)
    elif name == "group_norm":
        kgen.ops.group_norm(far.swapaxes(0, 1), 1, out=out.swapaxes(0, 1))
        expected = by_group(x.swapaxes(0, 1), 1).swapaxes(0, 1)
    elif name == "linear":
        kgen.ops.linear(far, weight[:64], out=out)
        expected = wide(x) @ wide(weight[:64]).T
    else:
        out = library_op("rope", "rope_theta").vjp(x[None], far[None], A=1, P=32)[0]
        expected = rotated(x, angles[0], -angles[1])
    assert_close(out, expected)


def test_more_rows_than_a_grids_y_can_count(run, rng):
    x = normal(rng, 65536, 2, 2, dtype=F32)
    assert_close(run(kgen.ops.group_norm, x, 1), by_group(x, 1))
    x, (cos, sin) = normal(rng, 10923, 1, 6, 16), normal(rng, 2, 1, 8)
    assert_close(run(kgen.ops.rope, x, cos, sin), rotated(x, cos, sin))


def test_a_slice_of_each_head_in_place(run, rng):
    q, at = normal(rng, 4, 16, 192), np.array([3, 0, 1, 2], np.int32)
    before = q.copy()
    run(kgen.ops.rope, q[..., 128:], positions=at, out=q[..., 128:])
    assert_close(q[..., 128:], rotated(before[..., 128:], *tables(at, frequencies(64))))
    assert q[..., :128].tobytes() == before[..., :128].tobytes()


def test_each_tensor_in_turn_starts_one_element_into_its_storage(run, rng):
    aligned = [normal(rng, 4, 64), normal(rng, 64), normal(rng, 4, 64)]
    x, weight, dy = map(wide, aligned)
    scale = 1 / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
    dx = scale * (dy * weight - x * scale**2 * (dy * weight * x).mean(1, keepdims=True))
    for shifted in (None, *aligned):
        arguments = [
            np.r_[F16(0), it.ravel()][1:].reshape(it.shape) if it is shifted else it
            for it in aligned
        ]
        assert_close(run(RMS_NORM, *arguments[:2]), x * scale * weight)
        assert_close(run(RMS_NORM.vjp, *arguments, wrt="x"), dx)


def test_empty_tensors(run):
    x, weight = np.zeros((0, 6, 4, 4), F32), np.ones(6, F32)
    assert run(kgen.ops.group_norm, x, 2, weight, weight).shape == x.shape
    dx, *rest = run(GROUP_NORM.vjp, x, weight, weight, x, G=2)
    assert dx.shape == x.shape and [it.tolist() for it in rest] == [[0] * 6] * 2
    assert run(kgen.ops.rope, np.zeros((2, 0, 3, 8), F16)).shape == (2, 0, 3, 8)
    c = run(kgen.ops.matmul, np.ones((2, 0), F16), np.ones((0, 3), F16))
    assert c.tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    ("shape", "groups", "layout"),
    [((4, 32, 24, 24), 8, channels_last), ((2, 4, 3, 5), 2, None), ((2, 4, 2, 3, 5), 2, None)],
)
def test_group_norm_forward_and_backward_in_any_rank_and_layout(run, rng, shape, groups, layout):
    x, dy = ((layout or np.asarray)(normal(rng, *shape, dtype=F32)) for _ in range(2))
    weight, bias = (normal(rng, shape[1], dtype=F32) for _ in range(2))
    y = run(kgen.ops.group_norm, x, groups, weight, bias)
    found = y, *as_tuple(run(GROUP_NORM.vjp, x, weight, bias, dy, G=groups))
    exact = map(wide, (x, weight, bias, dy))
    assert_all_close(found, group_norm_gradients(np, *exact, groups, silu=False))
    assert found[0].strides == found[1].strides == x.strides


@pytest.mark.parametrize("k", [1, 20, 24])
def test_the_tail_of_k_counts(run, k):
    assert (run(kgen.ops.matmul, np.ones((64, k), F16), np.ones((k, 64), F16)) == k).all()


@pytest.mark.parametrize("columns", [24, 40, 56])
def test_odd_tile_widths_on_a_hopper_gpu(torch_gpu, gpu, rng, columns):
    """test_schedule_gemm.py has them on the emulator."""
    if gpu.target != "sm_90":
        pytest.skip("needs wgmma")
    a, b = normal(rng, 64, 64), normal(rng, 240, 64).T
    op = GEMM.with_options(config=f"BM64_BN{columns}_wgmma")
    assert_close(through_torch(torch_gpu, "cuda")(op, a, b), wide(a) @ wide(b))


@pytest.mark.parametrize(("size", "width"), [(80, 20), (96, 24)])
def test_partial_rotary_far_from_position_zero(run, rng, size, width):
    x = normal(rng, 1, 1, 2, size)
    y = run(kgen.ops.rope, x, positions=np.array([700]), rotary_dim=width)
    assert_close(y, rotated(x, *tables([700], frequencies(width)), width=width))
    assert y[..., width:].tobytes() == x[..., width:].tobytes()


def test_no_block_waits_for_one_that_has_not_started(run, rng):
    """The emulator runs blocks one after another, and would report a deadlock."""
    x = channels_last(normal(rng, 1, 16, 64, 64, dtype=F32))
    with kgen.options(config="SP32"):
        assert_close(run(kgen.ops.group_norm, x, 2), by_group(x, 2))

"""Autograd, autocast and kgen.nn: on the CPU through the emulator, and on a GPU."""

import copy
import pickle

import pytest

import kgen

wave = kgen.jit("""
op wave(x: T[M, N], w: T[N], s: f32 = 2) -> (y: T[M, N], peak: i32[M]) dynamic(M) {
  y[m, n] = sin(x[m, n] * s) * w[n]
  peak[m] = argmax(n: x[m, n])
}""")
count = kgen.jit("op count(x: T[N], seen: inout T[N]) -> () { seen[n] = seen[n] + x[n] }")


@pytest.fixture
def leaf(torch, torch_device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=torch_device).requires_grad_()


def assert_same_gradients(torch, ours, theirs, *leaves):
    """`theirs` is computed in float64."""
    wide = [it.detach().double().requires_grad_() for it in leaves]
    y, expected = ours(*leaves), theirs(*wide)
    seed = torch.randn_like(y)
    found = y, *torch.autograd.grad(y, leaves, seed)
    for a, b in zip(found, (expected, *torch.autograd.grad(expected, wide, seed)), strict=True):
        torch.testing.assert_close(a.double(), b, rtol=1e-4, atol=1e-4)
    return found


def rotated(torch, x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def test_a_users_op(torch, leaf):
    def ours(x, w):
        return wave(x, w=w, s=3)[0]

    assert_same_gradients(torch, ours, lambda x, w: (3 * x).sin() * w, leaf(4, 6), leaf(6))


def test_tables_get_gradients_through_their_views(torch, leaf):
    def theirs(x, cos, sin):
        return rotated(torch, x, cos[:3, None], sin[:3, None])

    assert_same_gradients(torch, kgen.ops.rope, theirs, leaf(2, 3, 2, 8), leaf(5, 4), leaf(5, 4))


def test_packed_tokens(torch, leaf):
    cos, sin = leaf(2, 5, 4).detach()
    at = torch.tensor([4, 0, 2], device=cos.device)
    assert_same_gradients(
        torch,
        lambda x: kgen.ops.rope(x, cos, sin, positions=at),
        lambda x: rotated(torch, x, cos[at, None], sin[at, None]),
        leaf(3, 2, 8),
    )


def test_a_broadcast_gemm(torch, leaf):
    assert_same_gradients(torch, kgen.ops.matmul, torch.matmul, leaf(3, 4), leaf(2, 4, 5))


def test_the_gradient_of_a_sum_has_no_strides(torch, leaf):
    x = leaf(2, 3, 1, 8)
    kgen.ops.rope(x).sum().backward()
    (dense,) = torch.autograd.grad(kgen.ops.rope(x), x, torch.ones_like(x))
    assert torch.equal(x.grad, dense)


def test_writes_in_place(torch, leaf):
    def in_place(x):
        y = x * 2
        assert kgen.ops.rope(y, out=y) is y
        return y

    x = leaf(1, 3, 1, 8)
    (expected,) = torch.autograd.grad(kgen.ops.rope(x * 2).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(in_place(x).sum(), x)[0], expected)
    saved = x.exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kgen.ops.rope(saved, out=saved).sum().backward()
    with pytest.raises(ValueError, match=r"'y' is torch.float32\[1, 3, 1, 4\], but must be"):
        kgen.ops.rope(x, out=x.detach()[..., :4])


def test_what_has_no_gradient_says_so(torch, leaf):
    x = leaf(4)
    with pytest.raises(ValueError, match="'count' cannot be differentiated: 'seen' is inout"):
        count(x, torch.zeros_like(x))


def test_group_norm_keeps_its_layout_and_saves_its_statistics(torch, leaf):
    x = leaf(2, 5, 3, 8).permute(0, 3, 1, 2)

    def ours(x, weight, bias):
        y = kgen.ops.group_norm(x, 2, weight, bias, act="silu")
        assert y.grad_fn.saved_tensors[-1].shape == (2, 2, 2)
        return y

    def theirs(x, weight, bias):
        return torch.nn.functional.silu(torch.nn.functional.group_norm(x, 2, weight, bias))

    y, dx, *_ = assert_same_gradients(torch, ours, theirs, x, leaf(8), leaf(8))
    assert y.stride() == dx.stride() == x.stride()


def test_autocast(torch, leaf, torch_device):
    x, weight = leaf(4, 16), leaf(8, 16)
    with pytest.raises(TypeError, match="bf16"):
        wave(x.bfloat16(), weight[0])
    with torch.autocast(torch_device, torch.bfloat16):
        y, expected = kgen.ops.linear(x, weight), torch.nn.functional.linear(x, weight)
        assert wave(x.bfloat16(), weight[0])[0].dtype == torch.bfloat16
        # Positions 256 and 257 are one number in bf16.
        pairs = torch.tensor([1, 0], device=x.device).bfloat16().expand(1, 2, 1, 2)
        turned = kgen.ops.rope(pairs, positions=torch.tensor([256, 257], device=x.device))
    assert turned.flatten().tolist() == pytest.approx([-0.0398, -0.9992, 0.8193, -0.5734], abs=4e-3)
    torch.testing.assert_close(y, expected)
    gradients = (torch.autograd.grad(it.sum(), weight) for it in (y, expected))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)


def test_the_module_replaces_torchs(torch, leaf, torch_device):
    class Custom(torch.nn.GroupNorm):
        pass

    model = torch.nn.Sequential(torch.nn.GroupNorm(2, 4, eps=0.1), Custom(1, 4)).to(torch_device)
    torch.nn.init.normal_(model[0].weight)
    x, weight = leaf(2, 4, 5), model[0].weight
    expected = model(x)
    kgen.nn.GroupNorm(2, 4, act="Swish").load_state_dict(model[0].state_dict())
    assert kgen.nn.patch(model) is model and model[0].weight is weight
    assert [type(module) for module in model] == [kgen.nn.GroupNorm, Custom]
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model[0]))):
        wanted = expected if isinstance(same, torch.nn.Sequential) else model[0](x)
        torch.testing.assert_close(same(x), wanted)
    with pytest.raises(ValueError, match="divisible"):
        kgen.nn.GroupNorm(3, 4)


def test_patch_keeps_the_activation_of_apexs_module(torch):
    apex = type("GroupNorm", (torch.nn.Module,), {"__module__": "apex.contrib.group_norm"})()
    vars(apex).update(num_groups=1, eps=0.0, weight=None, bias=None, act="swish")
    x = torch.tensor([[[1.0, -1.0]]])
    torch.testing.assert_close(kgen.nn.patch(apex)(x), torch.nn.functional.silu(x))


def test_a_remembered_choice_serves_only_calls_like_the_first(torch, leaf):
    x, (cos, sin) = leaf(1, 3, 2, 8).detach(), leaf(2, 4, 4).detach()
    for a, b, y in ((cos, cos, x), (cos, sin, x), (sin, cos, x[:, :2]), (cos, sin, x)):
        expected = rotated(torch, y, a[: y.shape[1], None], b[: y.shape[1], None])
        torch.testing.assert_close(kgen.ops.rope(y, a, b), expected)
        out = torch.empty_like(y)
        assert kgen.ops.rope(y, sin=b, cos=a, out=out) is out
        torch.testing.assert_close(out, expected)
    for eps in (1.0, 3.0):
        expected = torch.nn.functional.rms_norm(x, [8], eps=eps)
        torch.testing.assert_close(kgen.ops.rms_norm(x, eps=eps), expected)
    with pytest.raises(TypeError, match="'num_groups' must be an integer, not Tensor"):
        kgen.ops.group_norm(x, x)

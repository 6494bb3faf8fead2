"""Second derivatives and forward mode, against torch's own in float64."""

import pytest

import kgen

wave = kgen.jit("""
op wave(x: T[M, N], w: T[N], act: fn, s: f32) -> (y: T[M, N], at: i32[M], top: f32[M]) {
  y[m, n] = act(x[m, n] * s) * w[n]
  at[m] = argmax(n: x[m, n])
  top[m] = max(n: square(x[m, n]))
}""")


def our_wave(x, w):
    y, _, top = wave(x, w, "sin", 0.5)
    return y * top[:, None]


def their_wave(x, w):
    return (x * 0.5).sin() * w * x.square().amax(1, keepdim=True)


def their_rope(x, cos, sin):
    """For 3 tokens and a head of 4."""
    cos, sin = cos[:3, None].tile(2), sin[:3, None].tile(2)
    return x * cos + x.roll(2, -1) * x.new_tensor([-1, -1, 1, 1]) * sin


@pytest.fixture
def compare(torch, torch_device):
    def run(measure, ours, theirs, *shapes):
        """`measure` takes a function and its arguments, and gives a list of tensors."""
        torch.manual_seed(0)
        arguments = [torch.randn(it, device=torch_device) for it in shapes]
        found = measure(ours, *(it.clone().requires_grad_() for it in arguments))
        expected = measure(theirs, *(it.double().requires_grad_() for it in arguments))
        torch.testing.assert_close(
            [it.double() for it in found], list(expected), rtol=2e-4, atol=2e-4
        )

    return run


def penalties(torch, order):
    def measure(function, *leaves):
        found = [function(*leaves)]
        for _ in range(order):
            loss = sum(it.sin().sum() for it in found)
            found = torch.autograd.grad(loss, leaves, create_graph=True)
        return found

    return measure


def test_group_norm_with_its_saved_statistics(torch, compare):
    functional = torch.nn.functional
    compare(
        penalties(torch, 2),
        lambda x, w, b: kgen.ops.group_norm(x, 2, w, b, act="silu"),
        lambda x, w, b: functional.silu(functional.group_norm(x, 2, w, b)),
        *[(2, 4, 5), (4,), (4,)],
    )


def test_a_users_op_to_the_third_order(torch, compare):
    compare(penalties(torch, 3), our_wave, their_wave, (2, 3), (3,))


def test_views_of_tensors_that_want_no_gradient(torch, compare):
    def with_tables(rope):
        return lambda x: rope(x, *x.detach().flatten()[:16].view(2, 4, 2).to(x.dtype).cos())

    compare(penalties(torch, 2), with_tables(kgen.ops.rope), with_tables(their_rope), (2, 3, 1, 4))


def test_tangents_and_the_tangents_of_gradients(torch, compare):
    from torch.autograd import forward_ad

    def measure(function, x, w):
        with forward_ad.dual_level():
            with torch.no_grad():
                frozen = function(x, forward_ad.make_dual(w, w.cos()))
            y = function(forward_ad.make_dual(x, x.detach().cos()), w)
            found = [frozen, y, *torch.autograd.grad(y.square().sum(), [x, w])]
            return [forward_ad.unpack_dual(it).tangent for it in found]

    compare(measure, our_wave, their_wave, (2, 3), (3,))


def test_a_warm_call_carries_tangents_through_views_and_out(torch, compare):
    from torch.autograd import forward_ad

    def measure(function, *leaves):
        x, cos, sin = (it.detach() for it in leaves)
        function(x, cos, sin)
        with forward_ad.dual_level():
            y = function(x, forward_ad.make_dual(cos, sin), sin)
            return [forward_ad.unpack_dual(y).tangent]

    def into(x, cos, sin):
        return kgen.ops.rope(x, cos, sin, out=x.clone())

    for ours in (kgen.ops.rope, into):
        compare(measure, ours, their_rope, (2, 3, 1, 4), (5, 2), (5, 2))


def test_a_tangent_that_cannot_be_carried_is_refused(torch):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    add = kgen.jit("op add(x: T[N], total: inout T[N]) { total[n] = total[n] + x[n] }")
    x = torch.ones(4)
    graph = make_fx(lambda x: kgen.ops.softmax(x))(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        with pytest.raises(ValueError, match="'total' is inout"):
            add(dual, x.clone())
        with pytest.raises(ValueError, match="in a traced graph cannot carry tangents"):
            graph(dual)
        with pytest.raises(ValueError, match="in eager calls"), FlopCounterMode(display=False):
            kgen.ops.softmax(dual)
    with pytest.raises(TypeError, match="the transforms of torch.func are not supported"):
        torch.func.jvp(kgen.ops.softmax, (x,), (x,))

"""Calls that do not run: on meta tensors, under the FLOP counter, and with symbols for numbers."""

import pytest

import kgen

halves = kgen.jit("""
op halves(x: T[M, (2, N) + 3]) -> (y: T[(N, M)]) {
  y[n, m] = x.0[m, 0, n] * x.0[m, 1, n]
}""")


@pytest.fixture
def graphs(torch):
    """Compiles a function, runs it on each list of arguments, and counts the graphs."""
    from torch._dynamo.testing import CompileCounterWithBackend

    def count(function, *calls):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        fast = torch.compile(function, backend=counter, dynamic=True, fullgraph=True)
        for arguments in calls:
            found = [it(*arguments) for it in (fast, function)]
            leaves = [it for it in arguments if getattr(it, "requires_grad", False)]
            if leaves:
                found = [(it, torch.autograd.grad(it.square().sum(), leaves)) for it in found]
            torch.testing.assert_close(*found)
        return counter.frame_count

    return count


def test_sizes_that_are_compiled_in_stay_symbolic(torch, graphs):
    def model(x):
        y = kgen.ops.softmax(kgen.ops.group_norm(x, 2), 1)
        return halves(kgen.ops.rms_norm(y, y.shape[2:])[0, 0])

    shapes = [(2, 4, 5, 7), (3, 6, 4, 9)]
    assert graphs(model, *([torch.empty(it, device="meta")] for it in shapes)) == 1
    assert graphs(halves, *([torch.randn(it[2:], requires_grad=True)] for it in shapes)) == 1


def test_floats_that_change_share_a_graph(torch, graphs):
    def model(x, value):
        y = kgen.ops.rope(kgen.ops.rms_norm(x, eps=value), theta=value * 10)
        return kgen.ops.matmul(y[0, :, 0], x[0, 0, 0], scale_a=value)

    if torch._dynamo.config.specialize_float:
        pytest.skip("this torch fixes every float")
    x = torch.randn(1, 3, 1, 4)
    assert graphs(model, *([x, it] for it in (0.5, 2.5, 7.0))) == 1
    scale = kgen.jit("op scale(s: f32, x: T[N]) -> (y: T[N]) { y[n] = s * x[n] }")
    x = torch.randn(7, requires_grad=True)
    assert graphs(scale, *([it, x] for it in (0.5, 2.5, 7.0))) == 1


def test_row_counts_that_depend_on_data(torch, graphs):
    def model(x, weight):
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        y = kgen.ops.linear(kgen.ops.rms_norm(x[rows]), weight, residual=x[rows])
        y = kgen.ops.rope(y[:, None], positions=rows)
        return kgen.ops.matmul(y, weight[None], scale_a=y[..., :1])

    x = torch.randn(5, 8).abs()
    fewer = x * torch.tensor([1, -1, 1, -1, 1])[:, None]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert graphs(model, *([it, x.T @ x] for it in (x, fewer, -x))) == 1


def test_meta_tensors_get_the_results_that_real_ones_would(torch):
    x = torch.empty(2, 5, 3, 8, device="meta", dtype=torch.bfloat16).permute(0, 3, 1, 2)
    y = kgen.ops.group_norm(x.requires_grad_(), 2)
    (dx,) = torch.autograd.grad(y, x, y)
    for it in (y, dx):
        assert (it.is_meta, it.shape, it.stride(), it.dtype) == (True, x.shape, x.stride(), x.dtype)
    table, out = torch.empty(9, 3, device="meta"), torch.empty(2, 4, 1, 6, device="meta")
    assert kgen.ops.rope(out, table, table, out=out) is out
    assert halves(torch.empty(4, 13, device="meta")).shape == (20,)
    with pytest.raises(ValueError, match=r"does not split as \(2, N\) \+ 3"):
        halves(torch.empty(4, 12, device="meta"))
    with pytest.raises(ValueError, match="'weight' is on cpu, but 'x' is on meta"):
        kgen.ops.rms_norm(table, torch.ones(3))
    assert kgen.cache.stats().compiles == 0


def test_flops_are_those_of_torchs_gemms(torch):
    from torch.utils.flop_counter import FlopCounterMode

    def ours(x, up, down):
        y = kgen.ops.linear(kgen.ops.swiglu(kgen.ops.rms_norm(x), up), down, act="gelu")
        return kgen.ops.matmul(y, x.mT)

    def theirs(x, up, down):
        gate, value = (x @ up.T).chunk(2, -1)
        return (gate * value) @ down.T @ x.mT

    counts = []
    for model in (ours, theirs):
        x, up, down = (torch.empty(it, device="meta") for it in [(2, 3, 8), (10, 8), (8, 5)])
        with FlopCounterMode(display=False) as counter:
            y = model(x, up.requires_grad_(), down.requires_grad_())
            forward = counter.get_total_flops()
            y.sum().backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[0] == counts[1]


def test_a_counter_that_was_made_before_kgen_was_needed(torch, run_python):
    printed = run_python(
        "import torch, kgen\n"
        "from torch.utils.flop_counter import FlopCounterMode\n"
        "with FlopCounterMode(display=False) as counter:\n"
        "    kgen.ops.matmul(torch.ones(3, 4, device='meta'), torch.ones(4, 5, device='meta'))\n"
        "print(counter.get_total_flops())"
    )
    assert int(printed) == 2 * 3 * 4 * 5


def test_defined_sizes_stay_symbolic(torch, graphs):
    pool = kgen.jit("""
    op pool(x: T[M, L]) -> (y: T[M, P]) sizes(P = (L - 3) // Stride + 1) dynamic(M, L) {
      y[m, p] = mean(r < 3: x[m, Stride * p + r])
    }""")
    calls = ([torch.randn(it, requires_grad=True)] for it in [(3, 20), (4, 33)])
    assert graphs(lambda x: pool(x, Stride=2), *calls) == 1

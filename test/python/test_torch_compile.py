"""kgen inside torch.compile, torch.export and the checks of torch.library."""

import pytest

import kgen

SOURCE = (
    "op shift(x: T[M, N], s: f32 = 1) -> (y: T[M, N]) dynamic(M) { y[m, n] = sin(x[m, n]) + s }"
)
shift = kgen.jit(SOURCE)
store = kgen.jit("""
op store(x: T[N], at: i32[], times: i32, cache: inout T[L, N]) -> (y: T[N]) {
  cache[at[], n] = x[n] * times
  y[n] = -x[n]
}""")


@pytest.fixture
def compiled(torch, torch_device):
    torch.compiler.reset()
    torch.manual_seed(0)
    return lambda function, **options: torch.compile(function, fullgraph=True, **options)


@pytest.mark.parametrize("layout", ["channels_last", "transposed", "sliced"])
def test_results_and_gradients_have_eagers_strides(torch, torch_device, compiled, layout):
    norm = kgen.nn.GroupNorm(2, 4, act="silu", device=torch_device)
    x = torch.randn(2, 4, 4, 4, device=torch_device)
    x = {"channels_last": x.permute(0, 3, 1, 2), "transposed": x.mT, "sliced": x[..., 1::2]}[layout]
    x.requires_grad_()
    found, seed = [], torch.randn_like(x)
    for module in (norm, compiled(norm)):
        y = module(x)
        found.append((y, *torch.autograd.grad(y, [x, *norm.parameters()], seed)))
    torch.testing.assert_close(*found, check_stride=True)


def test_dynamic_sizes_share_one_graph(torch, torch_device, compiled):
    def model(x, cos, sin):
        y = kgen.ops.rope(x, cos, sin)
        y = kgen.ops.rope(y, theta=500.0, scaling={"rope_type": "linear", "factor": 2.0})
        return shift(y.flatten(2).flatten(0, 1), 0.5)

    fast = compiled(model, dynamic=True, backend="aot_eager")
    cos, sin = torch.randn(2, 20, 4, device=torch_device)
    for stance, tokens in (("default", (3, 5)), ("fail_on_recompile", (6, 7))):
        x = torch.randn(*tokens, 2, 8, device=torch_device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            y = fast(x, cos, sin)
        found = [(it, *torch.autograd.grad(it.sum(), x)) for it in (y, model(x, cos, sin))]
        torch.testing.assert_close(*found)


def test_writes_reach_the_callers_tensors(torch, torch_device, compiled):
    def model(x, at, cache, other):
        shift(other, out=other)
        return store(x, at, 3, cache)

    x, at = torch.randn(4, device=torch_device), torch.tensor(1, device=torch_device).int()
    cache, other = x.new_zeros(2, 4), x.new_zeros(2, 4)
    assert torch.equal(compiled(model)(x, at, cache, other), -x)
    assert torch.equal(cache, torch.stack([0 * x, 3 * x])) and (other == 1).all()


def test_two_bodies_of_one_name_stay_apart(torch, torch_device, compiled):
    fast = compiled(lambda op, x: op(x), backend="aot_eager")
    x = torch.zeros(2, 4, device=torch_device)
    assert (fast(shift, x) == 1).all()
    assert (fast(kgen.jit(SOURCE.replace("+ s", "- s")), x) == -1).all()


def test_autocast_inside_a_graph(torch, torch_device, compiled):
    def model(x, weight):
        with torch.autocast(torch_device, torch.bfloat16):
            return kgen.ops.linear(x, weight)

    x = torch.randn(4, 16, device=torch_device)
    y = compiled(model, backend="aot_eager")(x, x)
    assert y.dtype == torch.bfloat16 and torch.equal(y, model(x, x))


def test_opcheck(torch, torch_device):
    from kgen._frameworks.torch_library import encode

    def leaf(*shape):
        return torch.randn(shape, device=torch_device, requires_grad=True)

    norm = kgen.ops._file("group_norm").group_norm_stats
    for call in (
        encode(shift, [leaf(4, 3).t().detach().requires_grad_(), 2.5], {}),
        encode(norm, [leaf(2, 4, 3), leaf(4), None, None, "silu"], {"G": 2}),
    ):
        assert set(torch.library.opcheck(torch.ops.kgen.call, call[:-1]).values()) == {"SUCCESS"}
    x = leaf(4).detach()
    *call, written = encode(store, [x, x.new_ones(()).int(), 3, x.new_zeros(2, 4)], {})
    report = torch.library.opcheck(torch.ops.kgen.update, (*call, [*written, x.clone()]))
    assert set(report.values()) == {"SUCCESS"}


def test_an_exported_graph_runs_in_another_process(torch, tmp_path, run_python):
    class Model(torch.nn.Module):
        def forward(self, x):
            return shift(x, 3)

    torch.export.save(torch.export.export(Model(), (torch.ones(2, 4),)), tmp_path / "model.pt2")
    printed = run_python(
        "import torch, kgen.nn\n"
        f"print(torch.export.load('{tmp_path}/model.pt2').module()(torch.zeros(2, 4)).sum().item())"
    )
    assert float(printed) == 24

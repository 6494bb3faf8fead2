"""torch.compile(backend="kgen"): what it keeps of torch's meaning, and what it costs."""

import copy
import re

import pytest
from conftest import ROOT

import kgen


def gated_layer(x, norm, gate, up, down):
    wide = x.float()
    h = (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * norm
    g = h @ gate.T
    return x + (g * g.sigmoid() * (h @ up.T)) @ down.T


def layer_weights(torch):
    return [(torch.randn(it) / 6).half() for it in [(32,), (64, 32), (64, 32), (32, 64)]]


def test_layers_fuse_share_their_text_and_cost_one_call(torch, backend):
    def model(x, *weights):
        return gated_layer(gated_layer(x, *weights[:4]), *weights[4:])

    backend.check(
        model, torch.randn(2, 24, 32).half(), *layer_weights(torch), *layer_weights(torch)
    )
    assert backend.counts == [(6, 1, 0)]
    assert re.findall(r"# kgen, (\d) x (\w+)", backend.report) == [
        ("2", "rows"),
        ("2", "wgmma"),
        ("2", "wgmma"),
    ]
    # The report is a program.
    assert kgen.jit(backend.report[backend.report.index("# kgen") :])


def test_a_long_group_is_called_alone_and_compiled_once(torch, backend, monkeypatch):
    monkeypatch.setattr("kgen._backend.schedule._LONG_BYTES", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    backend.check(lambda x, w: x @ w @ w @ w, *torch.randn(2, 16, 16).half())
    assert backend.counts == [(3, 3, 0)] and kgen.cache.stats().compiles == 2
    assert re.search(r"kgen compiles \[#+\] 2/2", backend.report)


def test_a_run_has_no_more_kernels_than_its_groups(torch, backend):
    def model(x, taps, skip, weight):
        y = torch.nn.functional.conv2d(x, taps, padding=1)
        return skip @ weight + y.permute(0, 2, 3, 1).flatten(0, 2)

    x, taps = (torch.randn(*it, 64).half().movedim(3, 1) for it in [(2, 4, 4), (16, 3, 3)])
    backend.check(model, x, taps, torch.randn(32, 16).half(), torch.randn(16, 16).half())
    assert kgen.cache.stats().compiles == 2


def test_sizes_stay_symbolic(torch, backend):
    def model(x, weight):
        y = (x.flatten(0, 1) @ weight).view(*x.shape[:2], 2, 8).transpose(1, 2).softmax(2)
        return y * x.shape[1] + torch.arange(x.shape[1])[:, None]

    compiled, weight = backend.compile(model, dynamic=True), torch.randn(12, 16, requires_grad=True)
    for sizes in [(3, 9), (5, 11)]:
        backend.check(model, torch.randn(*sizes, 12), weight, compiled=compiled)
    assert len(backend.counts) == 2


def test_a_float_that_changes_needs_no_new_graph(torch, backend):
    def scaled(x, factor):
        return x.sin() * factor

    compiled, x = backend.compile(scaled, dynamic=True), torch.randn(10)
    for factor in (0.5, 3.25, -2.0):
        torch.testing.assert_close(compiled(x, factor), scaled(x, factor))
    assert [it[0] for it in backend.counts] == [1]


def test_sizes_that_depend_on_data_stay_with_torch(torch, backend):
    def picked(x):
        return x.exp()[x > 0].sin().sum() * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        x = torch.randn(20)
        torch.testing.assert_close(backend.compile(picked, fullgraph=True)(x), picked(x))
    assert {"index", "sin"} <= backend.left and backend.counts[0][0] == 2


def test_aliases_are_kept_and_none_is_made(torch, backend):
    def model(x):
        y = x + 1
        return y, y[1:].t(), x[0], x + 1, x.clone(), y.clone()

    x = torch.randn(3, 4)
    backend.check(model, x)
    y, part, row, *others = backend.compile(model)(x)
    assert part.data_ptr() == y[1].data_ptr() and row.data_ptr() == x.data_ptr()
    assert len({it.data_ptr() for it in (x, y, *others)}) == 5


def test_writes_to_arguments_and_buffers(torch, backend):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(4)

        def forward(self, x, log):
            before = log * 2
            log[1:].add_(x[0, 1:])
            return self.norm(x) + before * log

    eager, x, logs = Model(), torch.randn(12, 4), torch.ones(2, 4)
    model = copy.deepcopy(eager)
    torch.testing.assert_close(backend.compile(model)(x, logs[0]), eager(x, logs[1]))
    torch.testing.assert_close((logs[0], model.state_dict()), (logs[1], eager.state_dict()))
    assert backend.counts[0][0] > 0


def test_autocast(torch, backend):
    def model(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.nn.functional.linear(x, weight)
            return y, y + x

    x, weight = torch.randn(16, 32), torch.randn(32, 32)
    backend.check(model, x, weight, wide=False)
    assert "wgmma" in backend.report


def test_what_kgen_lacks_stays_with_torch(torch, backend):
    def model(x, empty):
        spectrum = torch.view_as_real(torch.fft.fft(x * 2)).sum(-1)
        return (
            spectrum.cumprod(0).sort()[0] + 1,
            x.double().sin(),
            empty + 1,
            x.view(torch.int32) & 7,
        )

    left = ["_fft_r2c", "view_as_real", "cumprod", "sort", "_to_copy", "sin", "add", "view"]
    backend.check(model, torch.randn(12), torch.ones(0, 3), left=left, wide=False)
    assert "sin.default: kgen does not compute in torch.float64" in backend.report


def test_a_gemm_that_would_be_slow_stays_with_torch(torch, backend):
    a, b = torch.randn(64, 67).half(), torch.randn(67, 64).half()
    backend.check(lambda a, b: (a @ b).relu(), a, b, left=["mm"])
    assert "could not use wgmma" in backend.report


def test_random_numbers_are_eagers(torch, backend):
    def model(x):
        return torch.nn.functional.dropout(x.exp(), 0.5) + torch.rand_like(x) * torch.randn(30)

    x, results = torch.randn(30), []
    for function in (model, backend.compile(model)):
        torch.manual_seed(1)
        results.append(function(x))
    torch.testing.assert_close(*results)


def test_kgens_own_ops_run_inside_a_graph(torch, backend):
    x = torch.randn(4, 16)
    found = backend.compile(lambda x: kgen.ops.softmax(x * 2) + 1, fullgraph=True)(x)
    torch.testing.assert_close(found, (x * 2).softmax(-1) + 1)
    assert backend.left == {"call"}


def attend_with(torch, make_mask):
    def attend(q, k):
        k = k[:, :, None].expand(1, 2, 2, 6, 8).reshape(1, 4, 6, 8)
        mask = make_mask(torch, torch.arange(6)[:, None], torch.arange(6))
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask)

    return attend


def written_later(torch, i, j):
    mask = j <= i
    mask[0][1] = True
    return mask


@pytest.mark.parametrize(
    ("make_mask", "is_dropped"),
    [
        (lambda torch, i, j: (j <= i) & (i.cumsum(0) >= 0), True),
        (lambda torch, i, j: torch.where(j > i, -torch.inf, 0.0), True),
        (lambda torch, i, j: i + j >= 0, True),
        (lambda torch, i, j: j <= i + 1, False),
        (lambda torch, i, j: torch.where(j > i, -3.0, 0.0), False),
        (lambda torch, i, j: (j <= i) | (torch.rand(6) > 2), False),
        (written_later, False),
    ],
)
def test_a_mask_is_dropped_only_if_it_is_always_causal_or_empty(torch, make_mask, is_dropped):
    from kgen._backend.masks import simplify_attention

    calls = []

    def simplified(module, _):
        simplify_attention(module)
        calls.extend(it.kwargs for it in module.graph.nodes if "attention" in str(it.target))
        return module

    torch.compiler.reset()
    attend, q, k = attend_with(torch, make_mask), torch.randn(1, 4, 6, 8), torch.randn(1, 2, 6, 8)
    torch.testing.assert_close(torch.compile(attend, backend=simplified)(q, k), attend(q, k))
    (given,) = calls
    assert (given["attn_mask"] is None) == is_dropped == given.get("enable_gqa", False)


def test_the_steps_that_set_the_peak_work_in_place(torch, backend, monkeypatch):
    from kgen._backend import program, schedule

    sources, function = [], program.Program.function
    monkeypatch.setattr(schedule, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(
        program.Program, "function", lambda it: sources.append(it.source) or function(it)
    )

    def model(x, weight):
        return torch.nn.functional.conv1d(x, weight).softmax(-1)

    backend.check(model, torch.randn(2, 3, 42), torch.randn(8, 3, 3), left=["convolution"])
    assert "out=" in sources[0]


def test_a_result_with_other_strides_than_traced_is_laid_out_again(torch, backend):
    @torch.library.custom_op("kgen_test::turned", mutates_args=())
    def turned(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    turned.register_fake(torch.empty_like)
    x = torch.randn(3, 5)
    torch.testing.assert_close(backend.compile(lambda x: turned(x)[:, 1:] * 2)(x), x[:, 1:] * 2)


def test_host_tensors_stay_with_torch_unless_the_emulator_is_asked_for(torch, backend, monkeypatch):
    monkeypatch.delenv("KGEN_TARGET")
    backend.check(lambda x: x.softmax(0) + 1, torch.randn(5), left=["_softmax", "add"])
    assert "no kernels for cpu tensors" in backend.report and kgen.cache.stats().compiles == 0


def test_a_missing_compiler_leaves_the_graph_to_torch(torch, backend, monkeypatch):
    monkeypatch.setenv("KGEN_HOST_CXX", "/no/such/compiler")
    x = torch.randn(5)
    with pytest.warns(RuntimeWarning, match="a forward graph stays with torch.*/no/such/compiler"):
        assert backend.compile(lambda x: x.sin())(x).equal(x.sin())


def test_options(torch, backend, capsys):
    x = torch.randn(5)
    with pytest.warns(RuntimeWarning, match="ignores mode='max-autotune'; its only option is"):
        assert torch.compile(lambda x: x.t(), backend="kgen", mode="max-autotune")(x).equal(x)
    assert capsys.readouterr().err == ""
    with pytest.raises(Exception, match="the option 'report' must be of type bool, not str"):
        torch.compile(lambda x: x + 1, backend="kgen", options={"report": "no"})(x)


def test_it_needs_no_import_and_a_second_process_compiles_nothing(torch, run_python):
    script = """
import torch
x = torch.randn(4, 20)
torch.testing.assert_close(torch.compile(lambda x: x.softmax(1), backend="kgen")(x), x.softmax(1))
import kgen
print(kgen.cache.stats().compiles)"""
    assert [run_python(script).strip() for _ in range(2)] == ["1", "0"]
    assert 'kgen = "kgen._backend:compile_graph"' in (ROOT / "pyproject.toml").read_text()


def test_a_step_can_be_captured_in_a_cuda_graph(torch_gpu, backend):
    torch = torch_gpu
    x, weights = torch.randn(48, 32).half().cuda(), [it.cuda() for it in layer_weights(torch)]
    compiled, graph = backend.compile(gated_layer), torch.cuda.CUDAGraph()
    compiled(x, *weights)
    with torch.cuda.graph(graph):
        y = compiled(x, *weights)
    x.normal_()
    graph.replay()
    assert y.equal(compiled(x, *weights))
    torch.testing.assert_close(y, gated_layer(x, *weights), rtol=1e-2, atol=1e-2)


def test_saved_tensors_may_come_back_in_another_layout(torch, backend):
    def model(x, y):
        return (x * y)[:, 1:].sin()

    def turned(saved):
        return saved.t().contiguous().t()

    x, y = torch.randn(3, 5, requires_grad=True), torch.randn(5).expand(3, 5)
    with torch.autograd.graph.saved_tensors_hooks(turned, lambda it: it):
        backend.check(model, x, y)


def test_checkpoints_and_conditions(torch, backend):
    def model(x, weight):
        y = torch.utils.checkpoint.checkpoint(lambda x: (x @ weight).tanh(), x, use_reentrant=False)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, [y * 2]).exp()

    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    backend.check(model, x, weight, left=["cond"])


def test_positions_whose_sign_varies(torch, backend):
    def model(x):
        rows, columns = x.shape
        return x.tril(columns - rows) + torch.arange(rows - columns, rows) * 2**30

    compiled = backend.compile(model, dynamic=True)
    with torch.inference_mode():
        for sizes in [(3, 5), (7, 4)]:
            x = torch.randn(sizes)
            torch.testing.assert_close(compiled(x), model(x))
    assert backend.counts == [(1, 1, 0)]


def test_a_graph_of_cuda_tensors_is_compiled_for_its_gpu(torch, on_mock, nvrtc):
    events = on_mock("""
        import torch
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from kgen._backend import _translate

        def model(q, scale):
            attend = torch.ops.aten._scaled_dot_product_cudnn_attention
            return [attend(q, q, q, None, False, 0.0, True)[0] * scale]

        with FakeTensorMode():
            q = torch.empty(1, 2, 128, 64, device="cuda", dtype=torch.float16)
            module = make_fx(model)(q, torch.ones((), dtype=torch.float64))
        _translate(module, "forward", False)
        assert kgen.cache.stats().compiles == 2
        """)
    assert len(events("load")) == 2

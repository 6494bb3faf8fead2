"""The back end's rule for each of torch's operators, against float64."""

import pytest


@pytest.fixture
def rand(torch, torch_device):
    def make(*shape, dtype="float32", grad=False):
        tensor = torch.randn(shape, device=torch_device).to(getattr(torch, dtype))
        return tensor.requires_grad_(grad)

    return make


@pytest.fixture
def is_hopper(request, torch_device):
    return str(torch_device) == "cpu" or request.getfixturevalue("gpu").target == "sm_90"


def test_functions(torch, backend, rand):
    functional = torch.nn.functional

    def every(x, y):
        positive = x.abs() + 0.5
        names = "sqrt rsqrt log log2 log1p reciprocal"
        results = [getattr(positive, it)() for it in names.split()]
        names = "neg relu exp exp2 sin cos tanh erf sigmoid floor ceil trunc round sign"
        results += [getattr(x * 3, it)() for it in names.split()]
        results += [positive**it for it in (1, 2, 3, 0.5, -0.5, -1, -2, 1.7, y)] + [2**x]
        results += [torch.add(x, y, alpha=2), torch.sub(x, y, alpha=-3), 1 - x, x / positive]
        results += [x.clamp(-1, 0.5), x.clamp(min=y), x.clamp(max=0), x.maximum(y), x.minimum(y)]
        results += [functional.gelu(x), functional.gelu(x, approximate="tanh"), functional.silu(x)]
        results += [x.where(x > y, 2.0), x.masked_fill(y < 0, -torch.inf), x.tril(1), x.triu(-1)]
        return [*results, (x / 0).isinf(), x.log().isnan(), torch.full_like(x, torch.nan)]

    backend.check(every, rand(5, 8), rand(8))


def test_gradients_of_activations(torch, backend, rand):
    names = "gelu silu relu tanh sigmoid hardtanh hardswish hardsigmoid leaky_relu softplus mish"

    def every(x):
        return sum(
            getattr(torch.nn.functional, it)(x * (at + 1)) for at, it in enumerate(names.split())
        )

    backend.check(every, rand(40, grad=True))


def test_integers_and_conditions(torch, backend, rand):
    def every(i, j, x):
        a, b = i > 0, j.bool()
        results = [
            i + j,
            i * 2**40,
            i // 3,
            i % -3,
            i / 4,
            i & j,
            i | 5,
            i ^ j,
            ~i,
            -i,
            i.abs(),
            i**2,
        ]
        results += [
            a & b,
            a | b,
            a ^ b,
            ~a,
            a + b,
            a * b,
            a.logical_xor(x),
            i.logical_not(),
            a == b,
        ]
        results += [(x * 4).long(), (x * 4).int(), x.bool(), a.float(), (i * 2**31 + 7).int()]
        count = torch.arange(20, 4, -2, device=i.device)
        return [
            *results,
            i < x,
            i == 2.5,
            a.sum(),
            j.sum(0),
            a.any(1),
            a.all(),
            count * j,
            i.amax(1),
        ]

    i, j = (rand(4, 8) * 5).long(), (rand(4, 8) * 2).int()
    backend.check(every, i, j, rand(8), wide=False)


def test_type_promotion(torch, backend, rand):
    def every(half, brain, scalar, count, small):
        tenth = torch.full_like(brain, 0.1)
        results = [
            half + brain,
            brain * scalar,
            brain + count,
            count * 0.5,
            small.float(),
            small * half,
        ]
        return [
            *results,
            tenth == 0.1,
            tenth.float(),
            half.bfloat16().float(),
            brain.sum(dtype=torch.float32),
        ]

    arguments = rand(9, dtype="float16"), rand(9, dtype="bfloat16"), rand(), (rand(9) * 500).long()
    backend.check(every, *arguments, (rand(9) * 30).abs().byte(), wide=False)


def test_a_value_equals_its_own_maximum(backend, rand):
    def peaks(x):
        y = x * 1.37
        return y == y.amax(1, keepdim=True)

    backend.check(peaks, rand(6, 40, dtype="bfloat16"))


def test_reductions(torch, backend, rand):
    def every(x):
        results = [x.sum((0, 2)), x.mean(-1, keepdim=True), x.amax(), x.var(1), x.logsumexp(2)]
        results += [x.transpose(0, 2).argmin(), *x.max(2), *torch.var_mean(x, 2, correction=0)]
        return [
            *results,
            x[:, :1].sum(1),
            x[:, :1].var(1),
            x[:, :1].argmax(1),
            x[:, :1].expand(3, 7, 20).sum(1),
        ]

    backend.check(every, rand(3, 4, 20))


def test_views_of_values_that_are_never_stored(backend, rand):
    def every(x):
        y = x.exp()
        halves = y.view(6, 2, 4).transpose(0, 1)
        return halves[0] * halves[1], y.t().reshape(4, 12).sum(0), y[1:, ::3] + 1, y.diagonal() * 2

    backend.check(every, rand(6, 8))


def test_views_of_arguments(backend, rand):
    def every(x, y):
        return x.unfold(1, 3, 2).sum(2), x[1, 2:] - y[:, -1:], x.t() + 1, y * 2

    backend.check(every, rand(7, 22)[1:, 1::2], rand(1, 5).expand(4, 5))


def test_joining_and_slicing_with_gradients(torch, backend, rand):
    def every(x, y):
        rotated = torch.cat([-x[..., 4:], x[..., :4]], -1)
        return rotated * x, torch.cat([x, y, x], 1).sin(), torch.stack([x[0], x[1] * 2], -1)

    backend.check(every, rand(2, 4, 8, grad=True), rand(2, 2, 8, grad=True))


def test_gathers(torch, backend, rand):
    def every(x, rows, columns):
        results = [torch.nn.functional.embedding(columns, x[0]), x.index_select(1, rows)]
        results += [x[:, rows - 2], x[rows[:, None] % 3, :, columns], x[:, rows[:, None], columns]]
        return [*results, (x[0] * x[1]).gather(1, columns[:, :2])]

    rows, columns = ((rand(*it).abs() * 99).long() % 5 for it in [(4,), (4, 3)])
    backend.check(every, rand(3, 5, 6), rows, columns)


def test_a_subscript_out_of_range_reads_nan(torch, backend, rand):
    table, rows = rand(4, 8), torch.tensor([1, 4]).to(rand().device)
    found = backend.compile(torch.nn.functional.embedding)(rows, table)
    assert found[0].equal(table[1]) and found[1].isnan().all()


def test_matrix_products(torch, backend, rand):
    def every(a, b, c):
        return torch.baddbmm(c, a, b, beta=0.5, alpha=2), a[0, :, :1] @ b[0, :1], a[0, :1] @ b[1]

    backend.check(every, rand(2, 24, 32), rand(2, 16, 32).mT, rand(16))


def test_norms_with_gradients(torch, backend, rand):
    def every(x, weight, bias):
        y = torch.nn.functional.group_norm(x, 2, weight, bias)
        return torch.nn.functional.layer_norm(y, [4, 12], x[0]).softmax(1)

    backend.check(every, rand(2, 4, 12, grad=True), rand(4, grad=True), rand(4, grad=True))


def test_cross_entropy_stores_no_probabilities(torch, backend, rand):
    def loss(logits, target):
        return torch.nn.functional.cross_entropy(logits.float(), target)

    logits = rand(6, 50, dtype="bfloat16", grad=True)
    backend.check(loss, logits, torch.tensor([3, 49, -100, 0, 7, 7]).to(logits.device))
    assert "f32[(1, 6, 50)]" not in backend.report
    assert "sum(" not in backend.report.partition("backward graph")[2]


def test_running_sums(torch, backend, rand):
    def every(x):
        results = [x.exp().cumsum(-1), x.cumsum(1) * 2, (x > 0).cumsum(0), x[:1].cumsum(0)]
        return [*results, (x * 2).flatten(1).cumsum(1), x[:, :, :1].sin().view(3, 5, 4).cumsum(1)]

    backend.check(every, rand(3, 20, 24))


def test_sums_in_narrower_integers_wrap(torch, backend, rand):
    def sums(x):
        return x.sum(dtype=torch.int32), x.cumsum(0, dtype=torch.int32)

    backend.check(sums, rand(9).long() + 2**33, left=["sum", "cumsum"])


def test_an_embeddings_gradient(torch, backend, rand):
    def embed(table, rows):
        embedding = torch.nn.functional.embedding
        return embedding(rows, table).sin(), embedding(rows.t().int(), table, padding_idx=2)

    backend.check(embed, rand(7, 16, grad=True), (rand(3, 9).abs() * 99).long() % 6)


def channels_last(tensor):
    order = [0, *range(2, tensor.ndim), 1]
    return tensor.permute(order).contiguous().permute([order.index(at) for at in range(len(order))])


@pytest.mark.parametrize(
    "geometry", [{"padding": 1}, {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)}]
)
def test_a_convolution_takes_its_neighbours(torch, backend, rand, is_hopper, geometry):
    def block(x, weight, bias, shift):
        x = torch.nn.functional.silu(torch.nn.functional.group_norm(x, 4))
        return (torch.nn.functional.conv2d(x, weight, bias, **geometry) + shift).relu()

    x, weight = (
        channels_last(rand(*it, dtype="float16")) for it in [(2, 64, 7, 6), (16, 64, 3, 3)]
    )
    backend.check(block, x, weight, rand(16, dtype="float16"), rand(2, 16, 1, 1, dtype="float16"))
    ((kernels, *calls),) = backend.counts
    assert calls == [1, 0] and kernels <= (2 if is_hopper else 3)


def test_a_convolution_with_symbolic_sizes_and_torchs_gradient(torch, backend, rand):
    def convolve(x, weight):
        return torch.nn.functional.conv2d(x, weight, padding=1)

    compiled = backend.compile(convolve)
    weight = rand(8, 64, 3, 3, dtype="float16", grad=True)
    for batch, side in [(2, 5), (3, 5), (4, 7)]:
        x = channels_last(rand(batch, 64, side, 4, dtype="float16"))
        backend.check(convolve, x, weight, compiled=compiled, left=["convolution_backward"])


def test_a_convolution_of_few_channels_stays_with_torch(torch, backend, rand, is_hopper):
    if not is_hopper:
        pytest.skip("only wgmma needs many channels")

    def convolve(x, weight, bias):
        return torch.nn.functional.conv2d(x, weight, bias, padding=1).relu()

    x, weight = (channels_last(rand(*it, dtype="float16")) for it in [(2, 3, 6, 6), (8, 3, 3, 3)])
    backend.check(convolve, x, weight, rand(8, dtype="float16"), left=["convolution"])
    assert "could not use wgmma" in backend.report and backend.counts == [(1, 1, 1)]


def test_an_f32_convolution_stays_with_torch_and_its_bias_does_not(torch, backend, rand):
    def block(x, weight, bias):
        return torch.nn.functional.conv2d(x.sin(), weight, bias, padding=1).relu()

    weight = rand(8, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        backend.check(block, rand(2, 4, 6, 6), weight, rand(8), left=["convolution"])
    assert backend.counts == [(2, 2, 1)]


def test_a_convolution_of_patches_is_a_gemm(torch, backend, rand):
    def patches(x, weight, bias):
        return torch.nn.functional.conv2d(x, weight, bias, stride=(2, 4))

    shapes = (2, 2, 8, 16), (16, 2, 2, 4), (16,)
    backend.check(patches, *(rand(*it, dtype="float16", grad=True) for it in shapes))


def test_attention_aligns_the_first_query_with_the_first_key(torch, backend, rand):
    def attend(q, k, v):
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)

    q, k, v = (rand(1, *it, 32, dtype="float16") for it in [(4, 70), (2, 90), (2, 90)])
    if q.is_cuda:
        pytest.skip("on a GPU, torch's own kernels for this case depend on its version")
    backend.check(attend, q, k, v)
    assert backend.counts == [(1, 1, 0)]


def test_attention_with_a_large_head_stores_its_scores_in_parts(torch, backend, rand, monkeypatch):
    def attend(q, k):
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True)

    monkeypatch.setattr("kgen._backend.rules.attention._MOST_SCRATCH", 0.1)
    backend.check(attend, *rand(2, 1, 1, 64, 264, dtype="float16"))
    assert "f32[(1, 32, 64)]" in backend.report

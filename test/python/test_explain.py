"""A plan says what its kernels do, and a slow one warns with the cause."""

import re
import warnings

import pytest
from gradients import library_op

import kgen
from kgen._cli import main

MLP = """op mlp(x: T[M, K], up: T[N, K], down: T[K, N]) -> (y: T[M, K]) dynamic(M) {
  h[m, n] = relu(sum(k: x[m, k] * up[n, k]))
  y[m, k] = sum(n: T(h[m, n]) * down[k, n])
}"""
QUADRATIC = """op spans(x: T[M, N]) -> (y: T[M, N]) dynamic(M) {
  y[m, n] = sum(n // 2 <= k <= n: x[m, k])
}"""


def half(*shape):
    return kgen.spec(shape, "bf16")


def single(*shape):
    return kgen.spec(shape, "f32")


def product(value):
    return kgen.jit(f"op f(x: A[M, K], w: B[N, K]) -> (y: B[M, N]) {{\n  y[m, n] = {value}\n}}")


def warnings_of(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **keywords)
    return [str(it.message) for it in caught if it.category is kgen.PerformanceWarning]


@pytest.fixture(autouse=True)
def for_hopper(cache_folder, nvrtc, monkeypatch):
    monkeypatch.setenv("KGEN_TARGET", "sm_90")
    kgen._core.reset()


def test_each_kernel_has_its_statements_schedule_and_traffic():
    plan = kgen.jit(MLP).compile(half(2048, 1024), half(4096, 1024), half(1024, 4096))
    title, first, second = plan.explain().split("\n\n")
    assert title == "mlp for sm_90: 2 kernels"
    lines = [line.strip() for line in MLP.splitlines()]
    for text, config, line in zip([first, second], plan.config.split("+"), lines[1:3], strict=True):
        assert "tensor cores" in text and config in text and line in text
    assert "reads: x, up" in first and "writes: y" in second
    assert re.search(r"passes 16.0 MiB from line \d to kernel 2: \w+", first)
    assert plan.workspace_bytes == 2048 * 4096 * 2


def test_one_kernel_needs_no_workspace():
    plan = library_op("rows", "softmax").compile(half(64, 1024))
    assert plan.workspace_bytes == 0
    assert "1 kernel\n" in plan.explain() and "passes" not in plan.explain()


def test_advice_short_of_a_warning():
    op, x = product("sum(k: x[m, k] * w[n, k])"), single(1024, 1024)
    assert not warnings_of(op.compile, x, x)
    assert "tf32=True" in op.compile(x, x).explain()
    assert "to be faster" not in op.with_options(tf32=True).compile(x, x).explain()


def test_the_command_prints_the_explanation(tmp_path, capsys):
    path = tmp_path / "mlp.kg"
    path.write_text(MLP)
    flags = ["--size", "M=256,K=128,N=512", "--type", "T=bf16", "--target", "sm_90"]
    assert main(["explain", str(path), *flags]) == 0
    plan = kgen.load(path).mlp.compile(half(256, 128), half(512, 128), half(128, 512))
    assert capsys.readouterr().out == plan.explain()
    assert "mlp.kg:2: h[m, n] =" in plan.explain()


@pytest.mark.parametrize(
    ("value", "x", "cause"),
    [
        ("sum(k: x[m, k] * w[n, k])", single, "FMA units.* f32 times bf16"),
        ("sum(k < m + 1: x[m, k] * w[n, k])", half, "its sum has a bound"),
        ("sum(k: x[m, k] * w[n, k] + x[m, k] * abs(w[n, k]))", half, "a sum of its own"),
        ("sum(k: abs(x[m, k] - w[n, k]))", half, "not the product of two matrices"),
        ("max(k: x[m, k] * w[n, k])", half, "only a sum of products"),
    ],
)
def test_a_large_gemm_off_the_tensor_cores_warns_with_its_line_and_cause(value, x, cause):
    (message,) = warnings_of(product(value).compile, x(4096, 1024), half(4096, 1024))
    assert re.match(f"kgen: f will be slow; line 2: .*{cause}", message)


@pytest.mark.parametrize("term", ["x[j] < x[i]", "where(x[j] < x[i], x[j], 0)"])
def test_comparing_all_pairs_warns(term):
    op = kgen.jit(f"op rank(x: T[N]) -> (y: T[N]) {{ y[i] = sum(j: {term}) }}")
    (message,) = warnings_of(op.compile, single(65536))
    assert "quadratic" in message


def test_a_warning_points_at_the_callers_line():
    op, x = kgen.jit(QUADRATIC), single(64, 4096)
    with pytest.warns(kgen.PerformanceWarning) as caught:
        op.compile(x)
        op.vjp.compile(x, x)
    assert [it.filename for it in caught] == [__file__] * 2


def test_a_workspace_far_above_the_arguments_warns():
    op = kgen.jit("""op spread(x: T[M, K], w: T[N, K]) -> (y: f32[M]) {
      score[m, n] = sum(k: x[m, k] * w[n, k])
      y[m] = var(n: score[m, n])
    }""")
    (message,) = warnings_of(op.compile, half(16384, 64), half(16384, 64))
    assert re.search("line 2: 1.0 GiB .* workspace", message)


def test_an_op_warns_once_and_only_when_large():
    op = kgen.jit(QUADRATIC)
    assert issubclass(kgen.PerformanceWarning, RuntimeWarning)
    assert not warnings_of(op.compile, single(4, 64))
    (message,) = warnings_of(op.compile, single(64, 4096))
    assert "quadratic" in message
    assert not warnings_of(op.compile, single(128, 8192))
    assert "quadratic" in op.compile(single(128, 8192)).explain()


def test_each_op_of_a_file_and_each_gradient_warns(tmp_path):
    path = tmp_path / "scans.kg"
    path.write_text(f"{QUADRATIC}\n{QUADRATIC.replace('spans', 'peak').replace('sum', 'max')}")
    ops, x = kgen.load(path), single(64, 4096)
    assert len(warnings_of(ops.spans.compile, x)) == 1
    assert len(warnings_of(ops.peak.compile, x)) == 1
    assert len(warnings_of(ops.spans.vjp.compile, x, x)) == 1


def test_a_warm_disk_cache_warns_and_explains_too():
    def compile_():
        plans.append(kgen.jit(QUADRATIC).compile(single(64, 4096)))

    plans = []
    cold = warnings_of(compile_)
    kgen._core.reset()
    assert warnings_of(compile_) == cold != []
    assert kgen.cache.stats().compiles == 0
    assert plans[1].explain() == plans[0].explain()


def test_a_stored_plan_explains_itself():
    def compile_():
        plan = kgen.jit(MLP).compile(half(256, 128), half(512, 128), half(128, 512))
        return plan.explain(), plan.workspace_bytes

    cold = compile_()
    kgen._core.reset()
    assert compile_() == cold
    assert kgen.cache.stats().compiles == 0


X, WEIGHT, IMAGES = half(4096, 4096), half(14336, 4096), half(32, 320, 64, 64)
HEADS, TABLE = half(2, 2048, 32, 128), kgen.spec((2, 2048, 1, 2, 64), "f32", (0, 64, 64, 0, 1))
ROTARY = {"A": 1, "P": 64, "R": 0}
# The file and the op, its arguments, its results and its keywords.
LIBRARY = [
    ("rows.rms_norm", [X, half(4096)], [X], {}),
    ("rows.layer_norm", [X, half(4096), half(4096)], [X], {}),
    ("rows.softmax", [half(4096, 128256)], [half(4096, 128256)], {}),
    ("group_norm.group_norm", [IMAGES, half(320), half(320)], [IMAGES], {"G": 32, "act": "silu"}),
    ("matmul.gemm", [single(4096, 4096)] * 2, [single(4096, 4096)], {}),
    ("matmul.gemm_batched", [half(8, 1024, 1024)] * 2, [half(8, 1024, 1024)], {"O": "bf16"}),
    (
        "matmul.gemm_scaled",
        [*[kgen.spec((4096, 4096), "f8e4m3")] * 2, single(4096, 1), single(1, 4096)],
        [X],
        {"O": "bf16"},
    ),
    ("matmul.linear", [X, WEIGHT, half(14336)], [half(4096, 14336)], {"act": "gelu"}),
    ("matmul.swiglu", [X, WEIGHT], [half(4096, 7168)], {}),
    ("losses.cross_entropy", [half(4096, 128256), kgen.spec((4096,), "i64")], [single()], {}),
    ("attention.attention", [half(2, 32, 4096, 128)] * 3, [half(2, 32, 4096, 128)], {}),
    ("rope.rope", [HEADS, TABLE, TABLE], [HEADS], {}),
    ("rope.rope_theta", [HEADS], [HEADS], ROTARY),
    ("rope_qk.rope_qk", [HEADS, HEADS, TABLE, TABLE], [HEADS, HEADS], {}),
    (
        "qkv_rope.qkv_rope",
        [half(2, 2048, 4096), half(12288, 4096), half(12288), TABLE, TABLE],
        [HEADS] * 3,
        {"H": 32, "KR": 32, "KP": 0, "VR": 0, "VP": 32, **ROTARY},
    ),
]


@pytest.mark.parametrize(
    ("name", "arguments", "results", "keywords"), LIBRARY, ids=[it[0] for it in LIBRARY]
)
def test_the_library_does_not_warn(name, arguments, results, keywords):
    op = library_op(*name.split("."))
    assert not warnings_of(op.compile, *arguments, **keywords)
    assert not warnings_of(op.vjp.compile, *arguments, *results, **keywords)

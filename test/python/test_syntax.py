"""What Python works out from an op's text, against the compiler's interpreter."""

import numpy as np
import pytest
from fuzz.trials import Trial
from gradients import library_op
from test_ops_gradients import CALLS, COMPOSED

import kgen
from kgen._frameworks.calls import Call, as_tuple, functions_of
from kgen._syntax.reader import definition_of
from kgen._syntax.sizes import Sizes, length
from kgen._syntax.survey import gemm_flops, independent_axes
from kgen._syntax.tangent import has_tangent, tangent_text


class Case:
    def __init__(self, op, arguments, keywords):
        call = Call(op, arguments, keywords)
        self.op, self.keywords = op, call.keywords
        self.definition = definition_of(op._text.decode(), functions_of(op, call.values))
        self.named = dict(zip(op._slots.parameters, call.values, strict=True))
        self.arrays = {name: it for name, it in self.named.items() if hasattr(it, "shape")}
        self.sizes = Sizes({name: it for name, it in self.keywords.items() if type(it) is int})
        tensors = (
            (it.shape, [[[extent]] for extent in self.arrays[it.name].shape])
            for it in self.definition.signature.parameters
            if it.name in self.arrays
        )
        self.sizes.solve(tensors, self.definition.signature.defined)

    def results(self, **changes):
        return as_tuple(self.op.reference(**self.named | changes, **self.keywords))

    def cuts(self):
        return independent_axes(self.definition, self.sizes.values, self.keywords)

    def check_shapes(self):
        for declared, result in zip(self.definition.signature.results, self.results(), strict=True):
            assert tuple(map(length, self.sizes.spans(declared.shape))) == result.shape

    def check_cuts(self):
        """The results of all but the first row are those rows of the whole's."""

        def rest(array, axis):
            return array[(slice(None),) * axis + (slice(1, None),)]

        for cut in self.cuts():
            parts = {name: rest(it, cut[name]) for name, it in self.arrays.items() if name in cut}
            pairs = zip(self.op._results, self.results(**parts), self.results(), strict=True)
            for name, part, whole in pairs:
                np.testing.assert_allclose(part, rest(whole, cut[name]), rtol=1e-12)

    def check_tangents(self, rng):
        """seed . (J direction) is (J' seed) . direction, where the compiler gives J'."""
        floats = {name: it for name, it in self.arrays.items() if it.dtype.kind not in "iub"}
        chosen = [name for name in floats if rng.random() < 0.7] or list(floats)
        directions = [
            rng.integers(-2, 3, floats[it].shape).astype(floats[it].dtype) for it in chosen
        ]
        signature, results = self.definition.signature, self.results()
        kept = [self.named[it.name] for it in signature.parameters]
        tangent = kgen.jit(tangent_text(self.definition, tuple(chosen)))
        found = as_tuple(tangent.reference(*kept, *directions, **self.keywords))
        for again, result in zip(found, results, strict=False):
            np.testing.assert_array_equal(again, result)

        types = [it[2] for it in self.op._bind(tuple(self.named.values()), self.keywords) if it]
        seeds = [
            rng.integers(-2, 3, it.shape).astype(kgen._dtypes.numpy_type(kind))
            if it.dtype.kind == "f"
            else None
            for it, kind in zip(results, types[-len(results) :], strict=True)
        ]
        gradients = self.op.vjp.reference(*self.named.values(), *seeds, wrt=chosen, **self.keywords)
        varying = [it for it, own in zip(seeds, signature.results, strict=True) if has_tangent(own)]
        forward, backward = (
            np.concatenate(
                [[0], *((a * b.astype(float)).ravel() for a, b in pairs if b is not None)]
            )
            for pairs in (
                zip(found[len(results) :], varying, strict=True),
                zip(as_tuple(gradients), directions, strict=True),
            )
        )
        narrow = any(it.dtype.itemsize < 4 for it in floats.values()) or "f16" in repr(
            self.definition
        )
        allowed = (0.1 if narrow else 1e-5) * np.linalg.norm(forward) + 1e-9
        assert abs(forward.sum() - backward.sum()) <= allowed


def library_case(name, rng):
    arguments, keywords = (CALLS | COMPOSED)[name]
    drawn = [rng.standard_normal(it, np.float32) if type(it) is tuple else it for it in arguments]
    return Case(library_op(*name.split(".")), drawn, keywords)


@pytest.mark.parametrize("name", CALLS | COMPOSED)
def test_the_library(name, rng):
    case = library_case(name, rng)
    case.check_shapes()
    case.check_cuts()
    case.check_tangents(rng)


@pytest.mark.parametrize("seed", range(80))
def test_a_random_program(seed, rng):
    trial = Trial(seed)
    program = trial.program
    arguments = [trial.fill(it) for it in program.having("input", "inout")]
    op = kgen.jit(program.source)
    for keywords in ({}, trial.sizes):
        try:
            op._bind(tuple(arguments), keywords)
            break
        except ValueError:
            pass  # It leaves a size open.
    case = Case(op, arguments, keywords)
    case.check_shapes()
    if not program.having("inout"):
        case.check_cuts()
        finite = all(np.isfinite(it).all() for it in case.results())
        if finite and any(it.dtype.kind not in "iub" for it in arguments):
            case.check_tangents(rng)


UNARY = "abs square relu identity sqrt rsqrt exp log sin cos tanh erf sigmoid silu gelu gelu_tanh"


@pytest.mark.parametrize(
    "value",
    [
        *(
            f"{name}(x[m, n] + 0.25) + {name}(square(x[m, n]) + 1) * x[m, n]"
            for name in UNARY.split()[:4]
        ),
        *(f"{name}(abs(x[m, n]) + 0.5)" for name in UNARY.split()[4:]),
        "pow(abs(x[m, n]) + 1, x[0, n]) / (x[m, 0] - 9)",
        "maximum(x[m, n], x[0, n] * 2) - minimum(-x[m, n], 1)",
        "max(i, j: x[i, j]) + 3 * min(j < m + 1: x[m, j]) + argmax(j: x[m, j])",
        "var(j < n + 1: x[m, j]) + mean(i: x[i, n] * x[i, n])",
        "where(not x[m, n] < 0 and n != 1, f32(x[m, n]), i32(x[m, n] * 1.1)) + O(x[m, n])",
    ],
)
def test_slopes_and_ties(value, rng):
    op = kgen.jit(f"op f(x: f32[M, N], o: O[]) -> (y: f32[M, N]) {{ y[m, n] = {value} }}")
    x = rng.integers(-2, 3, (5, 6)).astype(np.float32)
    Case(op, [x, np.zeros((), np.int32)], {}).check_tangents(rng)


def test_names_mean_what_they_do_in_their_own_file(tmp_path, rng):
    (tmp_path / "inner.kg").write_text(
        "fn bend(v) = exp(v)  # é\n"
        "op inner(x: T[N], f: fn, g: fn = bend) -> (y: T[N]) { y[n] = f(g(x[n])); }"
    )
    (tmp_path / "outer.kg").write_text(
        "import inner\nfn bend(v) = sin(v)\nfn exp(v) = v * v\n"
        "op outer(x: T[N], x_d: T[N], h: fn) -> (y: T[N])\n{\n  t = inner(x, h)  # é\n"
        "  y[n] = (exp(t[n])\n    * x_d[n])\n}"
    )
    op = kgen.load(tmp_path / "outer.kg").outer
    Case(op, [*rng.standard_normal((2, 9), np.float32), "bend"], {}).check_tangents(rng)


@pytest.mark.parametrize(
    ("name", "axes", "forward", "backward"),
    [
        ("rows.layer_norm", [{"x": 0, "y": 0}], 0, 0),
        ("group_norm.group_norm_stats", [{"x": 0, "y": 0, "mean_var_out": 0}], 0, 0),
        ("rope.rope_theta", [{"x": 0, "y": 0}, {"x": 2, "y": 2}], 0, 0),
        ("matmul.swiglu", [{"x": 0, "y": 0}], 2 * 9 * 10 * 22, 2 * 9 * 10 * 22),
        ("qkv_rope.qkv_rope_theta", [dict.fromkeys("xqkv", 0)], 2 * 6 * 9 * 32, 2 * 6 * 9 * 32),
    ],
)
def test_independent_axes_and_flops(name, axes, forward, backward, rng):
    case = library_case(name, rng)
    given = [*case.arrays, *case.op._results]
    assert [{it: cut[it] for it in given if it in cut} for cut in case.cuts()] == axes
    assert gemm_flops(case.definition, case.sizes) == forward
    assert gemm_flops(case.definition, case.sizes, ["x"]) == backward


def test_flops_through_calls_and_temporaries(rng):
    op = kgen.jit("""
    import matmul
    op block(x: T[*B, S, K], w: T[(2, N), K]) -> (y: T[*B, S, S]) {
      h = swiglu(x, w)
      g[b, s, 0, n] = h[b, s, n]; g[b, s, 1, n] = -h[b, s, n]
      y[b, s, t] = sum(j, n: g[b, s, j, n] * g[b, t, j, n])
    }""")
    for batch in [(), (2, 3)]:
        case = Case(op, [np.ones((*batch, 4, 5), np.float32), np.ones((14, 5), np.float32)], {})
        first, second = (2 * np.prod(batch) * it for it in (4 * 5 * 14, 4 * 4 * 14))
        assert gemm_flops(case.definition, case.sizes) == first + second
        assert gemm_flops(case.definition, case.sizes, ["w"]) == first + 2 * second
        assert case.cuts() == [{"x": axis, "y": axis} for axis in range(len(batch))]

"""Chains of GEMMs, such as attention: any spelling is one kernel, and agrees with float64."""

import numpy as np
import pytest
from checking import BF16, F16, check, normal

import kgen

HEAD = "op f(q: T[H, S, D], k: T[H, L, D], v: T[H, L, E]{extra}) -> (o: T[H, S, E]) {{\n{body}\n}}"
PRODUCT = "sum(d: q[h, i, d] * k[h, j, d])"
SOFTMAX = """p[h, i, j] = exp(z[h, i, j] - max(t: z[h, i, t]))
o[h, i, e] = sum(j: T(p[h, i, j]) * v[h, j, e]) / sum(j: p[h, i, j])"""
CHIPS = ["sm_90", "sm_80", "gfx942"]


def op_of(body, extra=""):
    return kgen.jit(HEAD.format(body=body.replace("QK", PRODUCT), extra=extra))


def attention(score, extra=""):
    return op_of(f"z[h, i, j] = {score}\n{SOFTMAX}", extra)


def operands(rng, queries=150, keys=200, head=32, values=None, heads=2, dtype=F16):
    shapes = (queries, head), (keys, head), (keys, values or head)
    return [normal(rng, heads, *shape, dtype=dtype) for shape in shapes]


def check_fused(op, *arguments, **options):
    plan = check(op, *arguments, **options)
    assert len(plan.kernels) == 1, plan.explain()
    assert "chained GEMM" in plan.explain()
    assert plan.workspace_bytes == 0
    return plan


SPELLINGS = {
    "division last": f"z[h, i, j] = QK * rsqrt(D)\n{SOFTMAX}",
    "division first": """z[h, i, j] = QK / sqrt(D)
        top[h, i] = max(j: z[h, i, j])
        w[h, i, j] = exp(z[h, i, j] - top[h, i])
        total[h, i] = sum(j: w[h, i, j])
        p[h, i, j] = T(w[h, i, j] / total[h, i])
        o[h, i, e] = sum(j: v[h, j, e] * p[h, i, j])""",
    "logsumexp": """z[h, j, i] = 0.25 * sum(d: k[h, j, d] * q[h, i, d])
        o[h, i, e] = sum(j: T(exp(z[h, j, i] - logsumexp(t: z[h, t, i]))) * v[h, j, e])""",
    "scale in the exponent": """z[h, i, j] = sum(d: q[h, i, d] * 0.5 * k[h, j, d])
        p[h, i, j] = exp2((z[h, i, j] - max(t: z[h, i, t])) * 0.3)
        o[h, i, e] = sum(j: T(p[h, i, j]) * v[h, j, e]) * (1 / sum(j: f32(T(p[h, i, j]))))""",
    "range": """z[h, i, j] = QK * rsqrt(D)
        p[h, i, j] = exp(z[h, i, j] - max(t <= i: z[h, i, t]))
        o[h, i, e] = sum(j <= i: T(p[h, i, j]) * v[h, j, e]) / sum(j <= i: p[h, i, j])""",
    "added mask": f"z[h, i, j] = QK * rsqrt(D) + where(j > i, -inf, 0)\n{SOFTMAX}",
    "sink": """z[h, i, j] = QK * rsqrt(D)
        top[h, i] = maximum(max(j: z[h, i, j]), 2)
        p[h, i, j] = exp(z[h, i, j] - top[h, i])
        total[h, i] = exp(2 - top[h, i]) + sum(j: p[h, i, j])
        o[h, i, e] = sum(j: T(p[h, i, j]) * v[h, j, e]) / total[h, i]""",
    "masked weights": """z[h, i, j] = QK * rsqrt(D)
        top[h, i] = max(j: where(j < i, z[h, i, j], -inf))
        p[h, i, j] = where(j < i, exp(z[h, i, j] - top[h, i]), 0)
        o[h, i, e] = sum(j: T(where(j < i, p[h, i, j] / sum(t: p[h, i, t]), 0)) * v[h, j, e])""",
    "dropout": """z[h, i, j] = QK * rsqrt(D)
        p[h, i, j] = exp(z[h, i, j] - max(t: z[h, i, t]))
        kept[h, i, j] = where((i + 7 * j) % 4 > 0, p[h, i, j] / 0.75, 0)
        o[h, i, e] = sum(j: T(kept[h, i, j]) * v[h, j, e]) / sum(j: p[h, i, j])""",
    "a condition for weights": "o[h, i, e] = sum(j: T(QK > 0) * v[h, j, e])",
    "sigmoid": "o[h, i, e] = sum(j: T(where(j <= i, sigmoid(QK * rsqrt(D)), 0)) * v[h, j, e])",
}


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling_is_one_kernel(name, target, rng):
    check_fused(op_of(SPELLINGS[name]), *operands(rng), target=target, config="SK1")


@pytest.mark.parametrize("target", ["sm_75", "sm_89", "gfx90a", "gfx950", "gfx1201"])
def test_other_chips_chain_too(target, rng):
    op = attention("where(j <= i, QK * rsqrt(D), -inf)")
    check_fused(op, *operands(rng, 70, 90, 48, 24), target=target, config="SK1")


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(("head", "values"), [(16, 256), (72, 40), (96, 96), (256, 16), (20, 9)])
def test_head_sizes(head, values, target, rng):
    arrays = operands(rng, 40, 70, head, values, heads=1, dtype=BF16)
    check_fused(attention("QK * rsqrt(D)"), *arrays, target=target, config="SK1")


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("sm_90", "BM192_BK128_SK1_wgmma"),
        ("sm_90", "BM128_BK48_SK1_nS3_PP0_wgmma"),
        ("sm_90", "BM64_BK32_SK1_wgmma"),
        ("sm_90", "BM128_BK64_SK1_nW4_GM3_mma"),
        ("sm_80", "BM16_BK16_SK1"),
        ("gfx942", "BM128_BK32_SK1_nW4"),
    ],
)
def test_schedules(target, config, rng):
    op = attention("where(j <= i + L - S, QK * rsqrt(D), -inf)")
    # With few multiprocessors, a persistent block takes several tiles.
    options = {"sm_margin": 130} if "wgmma" in config else {}
    arrays = operands(rng, 300, 330, 16, heads=2)
    check_fused(op, *arrays, target=target, config=config, options=options)


MASKS = {
    "window": "j <= i and i - j < 40",
    "band": "abs(i - j) <= 33",
    "prefix": "j <= i or j < 70",
    "sinks": "j < 4 or (i - 50 < j and j <= i)",
    "later": "not (j < i - 20)",
    "documents": "j >= start[i] and j <= i",
    "same document": "start[i] == start[j + 0]",
    "blocks": "i // 48 == j // 48",
    "every other": "2 * j <= i + 9",
    "rows": "i < 170 and j >= 3",
    "earlier blocks": "j // 48 < i // 48 or j == 0",
    "later blocks": "(j + 5) // 7 > i // 9 - 2",
    "strides": "3 * j >= i - 100 and 5 * j < 7 * i + 4",
    "diagonal": "j == i",
    "chosen": "where(i < 70, j < 70, j <= i)",
}


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, target, rng):
    op = attention(f"where({MASKS[name]}, QK * rsqrt(D), -inf)", ", start: i32[S]")
    start = np.repeat([0, 90, 100], [90, 10, 130]).astype(np.int32)
    arrays = operands(rng, 230, 230, 16, heads=1)
    check_fused(op, *arrays, start, target=target, config="BM64_BK32_SK1")


@pytest.mark.parametrize(
    ("target", "mask"),
    [
        *((target, "j <= i and i - j < 32") for target in CHIPS),
        ("sm_80", "j // 64 == i // 64"),
        ("sm_80", "2 * j >= i + 64 and j // 32 <= i // 32"),
        ("sm_80", "where(i < 100, j < 100, abs(j - 160) < 20)"),
    ],
)
def test_keys_that_no_row_of_a_tile_sees_are_never_multiplied(target, mask, rng):
    op = attention(f"where({mask}, QK, -inf)")
    op = op.with_options(target=f"emu:{target}", config="BM64_BK32_SK1")
    q, k, v = operands(rng, 256, 256, 16, heads=1)
    expected = op(q, k, v)
    v[:, :96] = v[:, 192:] = np.nan
    np.testing.assert_array_equal(op(q, k, v)[:, 128:192], expected[:, 128:192])


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(("config", "order"), [("SK1", "C"), ("SK3_BK32", "C"), ("SK1", "keys")])
def test_what_lies_outside_a_range_may_be_nan(config, order, target, rng):
    op = op_of(
        """z[h, i, j] = QK * rsqrt(D)
        p[h, i, j] = exp(z[h, i, j] - max(a[h] <= t < b[h]: z[h, i, t]))
        o[h, i, e] = sum(a[h] <= j < b[h]: T(p[h, i, j]) * v[h, j, e])""",
        ", a: i32[H], b: i64[H]",
    )
    q, k, v = operands(rng, 20, 152, 32, 48, heads=5)
    if order == "keys":
        k, v = (array.mT.copy().mT for array in (k, v))
    first, last = np.int32([0, 37, 100, -5, 149]), np.int64([1, 101, 90, 2**62, 150])
    for head in range(5):
        for array in (k, v):
            array[head, : max(first[head], 0)] = array[head, last[head] :] = np.nan
    assert "chained" in check(op, q, k, v, first, last, target=target, config=config).explain()


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("low", ["-1e30", "-3e38", "-inf"])
def test_huge_masks_and_rows_whose_first_steps_are_masked(low, target, rng):
    mask = np.zeros((40, 200), bool)
    mask[1:, :10] = mask[20:, 100] = True
    op = attention(f"where(mask[i, j], QK * rsqrt(D), {low})", ", mask: bool[S, L]")
    check_fused(op, *operands(rng, 40, heads=1), mask, target=target, config="BK32_SK1")


@pytest.mark.parametrize("hidden", [1e4, np.nan])
def test_what_a_mask_on_the_weights_hides_is_not_their_maximum(hidden, rng):
    q, k, v = operands(rng, 40, 70, heads=1)
    k[:, 50:] = hidden
    check_fused(op_of(SPELLINGS["masked weights"]), q, k, v, config="SK1")


def test_a_window_may_start_inside_a_vector_of_keys(rng):
    q, *arrays = operands(rng, 192, 192, heads=1)
    op = attention("where(j <= i and i - j < 21, QK * rsqrt(D), -inf)")
    check_fused(op, q, *(it.mT.copy().mT for it in arrays), target="sm_80", config="BM64_SK1")


@pytest.mark.parametrize("target", CHIPS)
def test_few_rows_split_the_keys(target, rng):
    op = kgen.jit("""
        op decode(q: T[(G, R), D], k: T[L, G, D], v: T[L, G, D])
            -> (o: T[(G, R), D], lse: f32[(G, R)]) {
          z[g, r, j] = sum(d: q[g, r, d] * k[j, g, d]) * rsqrt(D)
          lse[g, r] = logsumexp(j: z[g, r, j])
          o[g, r, d] = sum(j: T(exp(z[g, r, j] - lse[g, r])) * v[j, g, d])
        }""")
    q, k, v = normal(rng, 14, 32), normal(rng, 3000, 2, 32), normal(rng, 3000, 2, 32)
    plan = check(op, q, k, v, target=target)
    assert len(plan.kernels) == 2
    assert "_SK1_" not in plan.config


@pytest.mark.parametrize("target", CHIPS)
def test_a_sum_over_no_keys_is_zero(target, rng):
    text = HEAD.format(body=SPELLINGS["division first"].replace("QK", PRODUCT), extra="")
    op = kgen.jit(text.replace("{", "dynamic(L) {", 1)).with_options(target=f"emu:{target}")
    np.testing.assert_array_equal(op(*operands(rng, 20, 0)), np.zeros((2, 20, 32)))


@pytest.mark.parametrize("target", CHIPS)
def test_any_order_of_axes(target, rng):
    op = attention("QK * rsqrt(D)")
    arrays = operands(rng, 48, 80, 32, 16)
    for order in [(1, 0, 2), (0, 2, 1)]:
        moved = [array.transpose(order).copy().transpose(order) for array in arrays]
        check_fused(op, *moved, target=target, config="SK1")


@pytest.mark.parametrize("head", ["h // 3", "h % 2", "pick[h] % 2"])
def test_tma_loads_a_head_that_is_computed(head, rng):
    op = kgen.jit(f"""
        op f(q: T[H, S, D], k: T[G, L, D], v: T[G, L, D], pick: i32[H]) -> (o: T[H, S, D]) {{
          z[h, i, j] = sum(d: q[h, i, d] * k[{head}, j, d]) * rsqrt(D)
          o[h, i, d] = sum(j: T(exp(z[h, i, j] - logsumexp(t: z[h, i, t]))) * v[{head}, j, d])
        }}""")
    q, k, v = normal(rng, 6, 70, 32), normal(rng, 2, 90, 32), normal(rng, 2, 90, 32)
    check_fused(op, q, k, v, np.int32([1, 0, -4, -1, 7, 0]), config="SK1_wgmma")


@pytest.mark.parametrize("target", CHIPS)
def test_reductions_of_scores_need_no_second_gemm(target, rng):
    op = kgen.jit("""
        op nearest(x: T[M, D], c: T[N, D], bias: f32[N]) -> (low: f32[M], soft: f32[M]) {
          s[m, n] = bias[n] - 2 * sum(d: x[m, d] * c[n, d])
          low[m] = min(n: s[m, n])
          soft[m] = logsumexp(n: s[m, n] / 8)
        }""")
    arrays = normal(rng, 100, 40), normal(rng, 333, 40), normal(rng, 333, dtype=np.float32)
    check_fused(op, *arrays, target=target, config="SK1")


@pytest.mark.parametrize("target", CHIPS)
def test_scores_that_add_two_gemms(target, rng):
    op = attention("(QK + sum(r: a[h, i, r] * b[j, r])) / 8", ", a: T[H, S, R], b: T[L, R]")
    turned = normal(rng, 2, 150, 16), normal(rng, 200, 16)
    check_fused(op, *operands(rng), *turned, target=target, config="SK1")
    assert "two head axes" in check(op, *operands(rng, values=48), *turned).explain()


@pytest.mark.parametrize("kind", ["sum", "max"])
def test_a_reduction_over_rows_and_keys_stores_no_scores(kind, rng):
    op = kgen.jit(f"""op f(x: T[M, D], w: T[N, D]) -> (y: f32[]) {{
      y[] = {kind}(m, n: sigmoid(sum(d: x[m, d] * w[n, d]) / 64))
    }}""")
    assert check(op, normal(rng, 200, 32), normal(rng, 300, 32)).workspace_bytes < 200 * 300
    # Too few rows for a chain.
    check(op, normal(rng, 3, 32), normal(rng, 9, 32))


def test_a_schedule_clause_is_named_as_the_cause(rng):
    op = kgen.jit("""op f(x: T[M, D], w: T[N, D]) -> (y: f32[M]) schedule(BM = 64) {
      y[m] = max(n: sum(d: x[m, d] * w[n, d]))
    }""")
    assert "schedule clause" in check(op, normal(rng, 64, 32), normal(rng, 64, 32)).explain()


@pytest.mark.parametrize("target", CHIPS)
def test_batch_invariant_rows_keep_their_bits(target, rng):
    op = attention("QK * rsqrt(D)").with_options(target=f"emu:{target}", batch_invariant=True)
    q, k, v = operands(rng, 130, 300, heads=3)
    np.testing.assert_array_equal(op(q[:1, :1], k[:1], v[:1]), op(q, k, v)[:1, :1])


@pytest.mark.parametrize(
    ("body", "head", "reason"),
    [
        ("o[h, i, e] = sum(j: sigmoid(QK) * v[h, j, e])", 32, "Cast them"),
        ("o[h, i, e] = sum(j: T(sigmoid(QK)) * v[h, j, e])", 264, "at most 256"),
    ],
)
def test_a_chain_that_cannot_fuse_runs_and_says_why(body, head, reason, rng):
    plan = check(op_of(body), *operands(rng, 20, 30, head, heads=1))
    assert reason in plan.explain()
    assert "chained" not in plan.explain()


def test_a_config_for_the_separate_kernels_still_works(rng):
    plan = check(attention("QK"), *operands(rng, 20, 30), config="rows")
    assert len(plan.kernels) > 1


@pytest.mark.parametrize(
    ("config", "reason"),
    [("BM96_wgmma", "16 rows for each warp"), ("BK24_mma", "multiple of 16")],
)
def test_impossible_schedules_name_their_limit(config, reason, rng):
    with pytest.raises(ValueError, match=reason):
        check(attention("QK"), *operands(rng, 20, 30), config=config)


@pytest.mark.parametrize("mask", ["j <= i", "j <= i and i - j < 70"])
@pytest.mark.parametrize("margin", [129, 127])
def test_persistent_blocks_take_every_uneven_tile_once(mask, margin, rng):
    op, options = attention(f"where({mask}, QK * rsqrt(D), -inf)"), {"sm_margin": margin}
    arrays = operands(rng, 330, 330, 16, heads=3)
    check_fused(op, *arrays, config="BM64_BK64_SK1_wgmma", options=options)


@pytest.mark.parametrize("config", ["BM192_BK128_SK1_PP0_wgmma", "BM192_BK128_SK1_PP1_wgmma"])
def test_a_block_with_no_registers_to_overlap(config, rng):
    op = attention("where(j <= i, QK * rsqrt(D), -inf)")
    check_fused(op, *operands(rng, 300, 300, 128, heads=1), config=config)


@pytest.mark.parametrize("target", CHIPS)
def test_rows_with_small_and_large_maxima_side_by_side(target, rng):
    op = attention("QK * rsqrt(D) + level[i]", ", level: f32[S]")
    level = np.resize(np.float32([0, 18, 25, -300, 1000]), 150)
    check_fused(op, *operands(rng), level, target=target)

"""GroupNorm on a GPU at full size, against float64 arithmetic in torch."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from formulas import group_norm_gradients
from gradients import library_op

import kgen

# The channels that apex's group_norm_v2 serves at each side of the image.
APEX_CHANNELS = {
    8: (1280, 2560),
    16: (640, 1280, 1920, 2560),
    32: (320, 640, 960, 1280, 1920),
    64: (320, 640, 960),
}


def channels_last(torch, shape, dtype):
    return torch.empty(shape, dtype=dtype, device="cuda", memory_format=torch.channels_last)


def test_the_cases_of_apex(torch_gpu):
    torch, op = torch_gpu, library_op("group_norm", "group_norm_stats")
    sides = [(channels, side) for side, counts in APEX_CHANNELS.items() for channels in counts]
    types, kinds = (torch.float16, torch.bfloat16), ((16, "silu"), (32, None))
    cases = list(itertools.product((1, 2, 4, 8, 16, 32), sides, types, kinds))
    assert len(cases) == 336

    def compile_case(case):
        batch, (channels, side), dtype, (groups, act) = case
        x = channels_last(torch, (batch, channels, side, side), dtype)
        w, stats = x.new_empty(channels), torch.empty(batch, groups, 2, device="cuda")
        op.compile(x, w, w, G=groups, act=act)
        op.vjp.compile(x, w, w, x, None, G=groups, act=act, saved={"mean_var_out": stats})

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_case, cases))

    torch.manual_seed(0)
    wrong = []
    for case in cases:
        batch, (channels, side), dtype, (groups, act) = case
        x = channels_last(torch, (batch, channels, side, side), dtype).normal_(-2.3, 0.5)
        dy = torch.empty_like(x).normal_(0, 0.1)
        weight, bias = (x.new_empty(channels).uniform_() for _ in range(2))
        y, stats = op(x, weight, bias, G=groups, act=act)
        saved = {"mean_var_out": stats}
        found = y, *op.vjp(x, weight, bias, dy, None, G=groups, act=act, saved=saved)
        exact = [each.double() for each in (x, weight, bias, dy)]
        expected = group_norm_gradients(torch, *exact, groups, silu=bool(act))
        for name, mine, theirs in zip(("y", "dx", "dw", "db"), found, expected, strict=True):
            ulp = torch.finfo(dtype).eps
            if not torch.allclose(mine.float(), theirs.to(dtype).float(), rtol=ulp, atol=1e-2):
                wrong.append((name, case))
    assert not wrong


def standardized(x, groups):
    rows = x.double().reshape(len(x), groups, -1)
    rows = rows - rows.mean(2, keepdim=True)
    return (rows * (rows.square().mean(2, keepdim=True) + 1e-5).rsqrt()).reshape(x.shape)


def test_variance_does_not_cancel(torch_gpu):
    x = torch_gpu.tensor([100.01, 99.99], device="cuda").repeat(128 * 128).view(1, 2, 128, 128)
    assert (kgen.ops.group_norm(x, 1) - standardized(x, 1)).abs().max() < 1e-3


def test_a_very_long_sum_does_not_drift(torch_gpu):
    x = torch_gpu.rand(1, 8, 256, 256, 72, device="cuda")
    assert (kgen.ops.group_norm(x, 1) - standardized(x, 1)).abs().max() < 1e-5


def test_a_batch_beyond_the_limit_of_a_grids_y(torch_gpu):
    x = torch_gpu.randn(65536, 2, 2, device="cuda")
    assert (kgen.ops.group_norm(x, 1) - standardized(x, 1)).abs().max() < 1e-4


def test_an_image_of_more_than_2_to_the_31_elements(torch_gpu):
    torch = torch_gpu
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    x = channels_last(torch, (1, 128, 16128, 1200), torch.bfloat16).normal_()
    y = kgen.ops.group_norm(x, 32, act="silu")
    for group in (slice(0, 4), slice(124, 128)):
        expected = torch.nn.functional.silu(standardized(x[:, group], 1))
        assert torch.allclose(y[:, group].double(), expected, rtol=2**-7, atol=1e-3)

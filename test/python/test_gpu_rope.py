"""RoPE on a GPU, at the sizes where indices and grids overflow."""

import pytest
from gradients import library_op

import kgen


@pytest.fixture
def large(torch_gpu):
    torch_gpu.cuda.empty_cache()
    if torch_gpu.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    return torch_gpu


def rotated(torch, x, cos, sin):
    """In float64, for tables [S, P]."""
    (low, high), cos, sin = x.double().chunk(2, -1), cos[:, None].double(), sin[:, None].double()
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


def assert_near(torch, found, expected):
    assert torch.allclose(found.double(), expected, rtol=2**-7, atol=1e-5)


def test_more_than_2_to_the_31_elements(large):
    x = large.empty(1, 524289, 32, 128, dtype=large.bfloat16, device="cuda").normal_()
    cos, sin = large.rand(2, 524289, 64, device="cuda")
    y = kgen.ops.rope(x, cos, sin)
    for tokens in (slice(0, 2), slice(-2, None)):
        assert_near(large, y[:, tokens], rotated(large, x[:, tokens], cos[tokens], sin[tokens]))


@pytest.mark.parametrize(
    ("shape", "strides"), [((410923, 16, 96), (9728, 96, 1)), ((3, 1, 64), (2**30, 64, 1))]
)
def test_a_gradient_with_few_elements_and_a_large_stride(large, shape, strides):
    dy = large.empty_strided(shape, strides, dtype=large.bfloat16, device="cuda").normal_()[None]
    cos, sin = large.rand(2, shape[0], shape[2] // 2, device="cuda")
    tables = [table[None, :, None, None].expand(-1, -1, 1, 2, -1) for table in (cos, sin)]
    dx = library_op("rope", "rope").vjp(large.empty_like(dy), *tables, dy, wrt="x")
    assert_near(large, dx[:, -2:], rotated(large, dy[:, -2:], cos[-2:], -sin[-2:]))


def test_more_heads_than_a_grids_y_can_count(torch_gpu):
    x = torch_gpu.randn(10923, 2, 6, 16, device="cuda")
    cos, sin = torch_gpu.rand(2, 2, 8, device="cuda")
    assert_near(torch_gpu, kgen.ops.rope(x, cos, sin), rotated(torch_gpu, x, cos, sin))

"""A repeated library call on torch tensors reuses what it read of an earlier call's arguments."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kgen


def expected(torch, x):
    return torch.nn.functional.group_norm(x.detach().double(), 2).float()


def test_each_layout_and_each_tensor_gets_its_own_result(torch, torch_device):
    for _ in range(2):
        memory = torch.randn(2 * 8 * 8 + 1, device=torch_device)
        dense, shifted = memory[:-1].view(2, 8, 8), memory[1:].view(2, 8, 8)
        for x in (dense, dense.transpose(1, 2), shifted, dense[:1].expand(2, 8, 8)):
            out = torch.empty(2, 8, 8, device=torch_device)
            torch.testing.assert_close(kgen.ops.group_norm(x, 2), expected(torch, x))
            assert kgen.ops.group_norm(x, 2, out=out) is out and out._version == 1
            torch.testing.assert_close(out, expected(torch, x))


def test_one_tensor_in_two_places_does_not_tie_them(torch, torch_device):
    a, b = torch.randn(2, 4, 4, device=torch_device)
    for pair in ((a, a), (a, b), (b, a)):
        torch.testing.assert_close(kgen.ops.matmul(*pair), pair[0] @ pair[1])


def test_a_warm_call_still_heeds_its_surroundings(torch, torch_device):
    x = torch.randn(2, 8, 8, device=torch_device)
    assert kgen.ops.group_norm(x, 2).grad_fn is None
    assert kgen.ops.group_norm(x.clone().requires_grad_(), 2).grad_fn is not None
    with pytest.raises(ValueError, match="'x' is a lazily negated view"):
        kgen.ops.group_norm(torch._neg_view(x), 2)
    with pytest.raises(ValueError, match="config 'wgmma'"), kgen.options(config="wgmma"):
        kgen.ops.group_norm(x, 2)
    torch.testing.assert_close(kgen.ops.group_norm(x, 2), expected(torch, x))


def test_threads_share_a_function(torch, torch_device):
    inputs = torch.randn(32, 2, 8, 8, device=torch_device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: kgen.ops.group_norm(x, 2), inputs))
    for x, y in zip(inputs, results, strict=True):
        torch.testing.assert_close(y, expected(torch, x))


def test_launches_follow_the_device_the_stream_and_the_alignment(on_mock, nvrtc):
    events = on_mock(
        """
        import fake_torch as torch
        def tensor(device=0, shift=0):
            made = torch.Tensor((4, 64), (64, 1), "float32", device)
            made.address += shift
            return made
        tensors = [tensor(), tensor(), tensor(device=1), tensor(shift=4)]
        for torch.stream, x in zip([10, 20, 20, 30], tensors):
            assert kgen.ops.softmax(x).device == x.device
        assert kgen.cache.stats().compiles == 2
        """
    )
    launches = [(event["stream"], event["device"]) for event in events("launch")]
    assert launches == [(10, 0), (20, 0), (21, 1), (30, 0)]

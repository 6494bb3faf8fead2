"""Streams, graphs, threads and processes, on a real GPU."""

import gc
import threading

import numpy as np
import pytest

import kgen

TOTAL = "op total(x: T[N]) -> (y: T[]) { y[] = sum(n: x[n]) }"


def test_a_capture_takes_its_own_stream_and_outlives_the_op(torch_gpu):
    torch, total = torch_gpu, kgen.jit(TOTAL)
    x, graph = torch.zeros(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
    assert total(x).item() == 0
    with torch.cuda.graph(graph):
        y = total(x)
        del total
        kgen._core.reset()
        gc.collect()
    x.fill_(1)
    graph.replay()
    assert y.item() == 1 << 22


def test_a_split_op_sees_what_was_written_two_kernels_before(torch_gpu):
    """Its second kernel loads x before its own wait, and x was in L1 before it was rewritten."""
    torch, results = torch_gpu, []
    x = torch.randn(2, 32, 32, 64, device="cuda")
    negate = kgen.jit("op negate(x: inout T[N]) { x[n] = -x[n] }")
    for _ in range(1000):
        negate(x.view(-1))
        with kgen.options(config="SP4"):
            results.append(kgen.ops.group_norm(x.permute(0, 3, 1, 2), 8))
    expected = torch.nn.functional.group_norm(x.permute(0, 3, 1, 2).double(), 8)
    for step, result in enumerate(results):
        assert (result + (-1) ** step * expected).abs().max() < 1e-4


def test_a_training_step_is_captured(torch_gpu):
    torch = torch_gpu
    norm, graph = kgen.nn.GroupNorm(4, 32, device="cuda"), torch.cuda.CUDAGraph()
    x, seed = torch.randn(2, 32, 16, 16, device="cuda"), torch.randn(2, 32, 16, 16, device="cuda")
    x.requires_grad_()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(norm(x), x, seed)
    with torch.cuda.graph(graph, stream=stream):
        (dx,) = torch.autograd.grad(norm(x), x, seed)
    seed.normal_()
    graph.replay()
    wide = x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(torch.nn.functional.group_norm(wide, 4), wide, seed)
    torch.testing.assert_close(dx.double(), expected, rtol=1e-4, atol=1e-4)


def test_a_forked_child_runs_forward_and_backward_cold_then_warm(torch_gpu, run_python):
    script = """
import os, kgen, torch
twice = kgen.jit("op twice(x: T[N]) -> (y: T[N]) { y[n] = 2 * x[n] }")
twice.with_options(target="sm_80").compile(kgen.spec((3,), "f16"))
for _ in range(2):
    if os.fork() == 0:
        x, seed = torch.ones(1, device="cuda", requires_grad=True), torch.ones(1, device="cuda")
        twice(x).backward(seed)
        print(x.grad.item(), kgen.cache.stats().disk_hits > 0, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""
    assert run_python(script).split() == ["2.0", "False", "2.0", "True"]


def test_threads_on_their_own_streams_share_no_scratch_and_never_wait_for_a_block(torch_gpu):
    """Split sums, small and large GEMMs and a norm all compete for the multiprocessors."""
    torch, total, wrong = torch_gpu, kgen.jit(TOTAL), {}

    def work(value, rows):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((1 << 22,), value, device="cuda")
            a = torch.full((rows, 4096), value, device="cuda", dtype=torch.float16)
            image = torch.randn(2, 64, 64, 320, device="cuda").permute(0, 3, 1, 2)
            first, count = kgen.ops.group_norm(image, 32), 0
            for _ in range(1000):
                count += total(x) != value * (1 << 22)
                count += (kgen.ops.linear(a, a) != 4096 * value**2).any()
                count += (kgen.ops.group_norm(image, 32) != first).any()
            wrong[rows] = count.item()

    threads = [threading.Thread(target=work, args=it) for it in ((1.0, 8), (2.0, 1024))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == {8: 0, 1024: 0}


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy", reason="CuPy is not installed")


def test_cupy_on_a_side_stream(cupy, rng):
    host, table = (rng.standard_normal(it, np.float32) for it in ((2, 4, 6, 8), (6, 4)))
    with cupy.cuda.Stream(non_blocking=True):
        x, cos = cupy.asarray(host).transpose(0, 2, 1, 3), cupy.asarray(table)
        y = kgen.ops.rope(x, cos, cos)
        assert type(y) is cupy.ndarray and y.strides == x.strides
        assert kgen.jit(TOTAL)(cupy.asarray(np.ones(1 << 22, np.float32))).get() == 1 << 22
        found = cupy.asnumpy(y.transpose(0, 2, 1, 3))
    a, b = np.split(host, 2, -1)
    np.testing.assert_allclose(
        found, np.concatenate([(a - b) * table, (a + b) * table], -1), atol=1e-5
    )


def test_the_library_takes_views_of_kgens_own_arrays(gpu, rng):
    host, table = (rng.standard_normal(it, np.float32) for it in ((3, 2, 8), (6, 4)))
    at = np.array([5, 0, 2], np.int32)
    x, cos, positions = map(kgen.to_device, (host, table, at))
    a, b = np.split(host, 2, -1)
    expected = np.concatenate([a - b, a + b], -1) * np.tile(table[at, None], 2)
    found = kgen.ops.rope(x, cos, cos, positions=positions).numpy()
    np.testing.assert_allclose(found, expected, atol=1e-5)

"""torch tensors: on the CPU through the emulator, and on a GPU where there is one."""

import threading

import numpy as np
import pytest

import kgen

scale = kgen.jit("op scale(x: T[M, N], s: f32 = 2) -> (y: T[M, N]) { y[m, n] = x[m, n] * s }")
total = kgen.jit("op total(x: T[N]) -> (y: T[]) { y[] = sum(n: x[n]) }")


@pytest.fixture
def x(torch, torch_device):
    return torch.arange(24.0, device=torch_device).reshape(4, 6)


def test_views_keep_their_layout(torch, x):
    for view in (x, x.t(), x[1:, 1::2], x[:1].expand(4, 6), x[:0]):
        y = scale(view)
        assert type(y) is torch.Tensor and torch.equal(y, view * 2)
        np.testing.assert_array_equal(scale.reference(view), y.cpu().numpy())
    assert scale(x.t()).stride() == (1, 6)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn"])
def test_narrow_types(torch, x, name):
    x = x.to(getattr(torch, name))
    y = scale(x, T=x.dtype)
    assert y.dtype == x.dtype and torch.equal(y.float(), x.float() * 2)


def test_parameters_where_no_gradient_is_wanted(torch, x):
    weight = torch.nn.Parameter(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = scale(weight)
            assert torch.equal(scale(y, out=y), x * 4)


def test_autograd_notices_a_write_in_place(torch, x):
    saved = x.requires_grad_().exp()
    with torch.no_grad():
        scale(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_unreadable_tensors(torch, x):
    with pytest.raises(TypeError, match="'x' has elements of type torch.float64"):
        scale(x.double())
    with pytest.raises(ValueError, match="'x' is a lazily negated view"):
        scale(torch.complex(x, x).conj().imag)
    with pytest.raises(TypeError, match="'x' cannot be read as a strided array"):
        scale(x.to_sparse())


def test_a_torch_without_the_c_functions(torch, x):
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    assert torch.equal(scale(x.t().as_subclass(Older)), x.t() * 2)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_in_a_torch_that_does_not_export_it(torch, x, name, monkeypatch):
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    def export(tensor, original=torch.utils.dlpack.to_dlpack):
        assert "float8" not in str(tensor.dtype)
        return original(tensor)

    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", export)
    x = x.to(getattr(torch, name)).t()[1:]
    y = scale(x.as_subclass(Older))
    assert y.dtype == x.dtype and torch.equal(y.float(), x.float() * 2)


def test_a_cold_call_is_captured_with_its_workspace(torch_gpu):
    torch = torch_gpu
    x, graph = torch.zeros(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = total(x)
    x.fill_(1)
    graph.replay()
    assert y.item() == 1 << 22


def test_a_new_thread_runs_on_its_stream(torch_gpu):
    torch, results = torch_gpu, []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(scale(torch.ones(512, 512, device="cuda")).sum().item())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert results == [2 * 512 * 512]


def test_device_arrays_pass_through_dlpack(torch_gpu):
    y = scale(kgen.to_device(np.ones((4, 6), np.float32)))
    assert (y.numpy() == 2).all() and torch_gpu.from_dlpack(y).sum().item() == 48


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused(torch, x):
    for function in (scale, kgen.ops.rms_norm):
        function(x)
        with pytest.raises(RuntimeError, match="torch.jit.trace cannot see its kernels"):
            torch.jit.trace(lambda x, function=function: function(x) + 0, x, check_trace=False)

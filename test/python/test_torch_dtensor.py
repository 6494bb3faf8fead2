"""DTensors on two ranks, which are threads that share memory, against whole tensors in float64."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kgen


@pytest.fixture
def on_two_ranks(torch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed import multi_threaded_pg as threads

    def run(work):
        store = torch.distributed.HashStore()

        def rank(number):
            torch.distributed.init_process_group("threaded", rank=number, world_size=2, store=store)
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    work(init_device_mesh("cpu", (2,)))
            except BaseException as error:
                threads.ProcessLocalGroup.exception_handle(error)  # Wakes the other rank.
                raise
            finally:
                torch.distributed.destroy_process_group()

        with ThreadPoolExecutor(2) as pool:
            errors = [it.exception() for it in [pool.submit(rank, number) for number in range(2)]]
        for error in sorted(filter(None, errors), key=lambda it: isinstance(it, SystemExit)):
            raise error

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    threads._install_threaded_pg()
    yield run
    threads.ProcessLocalGroup.reset()
    threads._uninstall_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)


def spread(mesh, whole, axis):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    tensor = DTensor.from_local(whole, mesh, [Replicate()])
    return (tensor if axis is None else tensor.redistribute(placements=[Shard(axis)])).detach()


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def rope(x):
    """Of one pair, whose angle is its position."""
    angles = x.new_tensor(range(4)).view(4, 1, 1)
    return x * angles.cos() + x.flip(-1) * x.new_tensor([-1, 1]) * angles.sin()


@pytest.mark.parametrize(
    ("name", "reference", "shapes", "layouts"),
    [
        # Each layout has the axis that each argument is sharded along, and then the result's.
        ("rms_norm", rms_norm, [(2, 3, 8), (8,)], [(1, None, 1), (2, 0, None)]),
        ("linear", lambda x, w: x @ w.T, [(4, 8), (6, 8)], [(None, 0, 1), (0, 0, 0)]),
        # A shard of the sequence would count its positions from 0.
        ("rope", rope, [(1, 4, 2, 2)], [(2, 2), (1, None)]),
    ],
    ids=["rms_norm", "linear", "rope"],
)
def test_results_and_gradients(torch, on_two_ranks, name, reference, shapes, layouts):
    from torch.distributed.tensor import Replicate, Shard

    wholes = [torch.randn(it) for it in shapes]
    wide = [it.double().requires_grad_() for it in wholes]
    y = reference(*wide)
    expected = [y, *torch.autograd.grad(y.sin().sum(), wide)]

    def work(mesh):
        for *axes, result in layouts:
            leaves = [spread(mesh, *it).requires_grad_() for it in zip(wholes, axes, strict=True)]
            y = getattr(kgen.ops, name)(*leaves)
            assert y.placements == (Replicate() if result is None else Shard(result),)
            found = [y, *torch.autograd.grad(y.full_tensor().sin().sum(), leaves)]
            found = [it.full_tensor().double() for it in found]
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)

    on_two_ranks(work)


def test_writes_and_mistakes(torch, on_two_ranks):
    add = kgen.jit(
        "op add(x: T[M, N], total: inout T[M]) { total[m] = total[m] + sum(n: x[m, n]) }"
    )
    x = torch.arange(8.0).view(4, 2)

    def work(mesh):
        total = spread(mesh, torch.ones(4), 0)
        add(spread(mesh, x, 1), total)
        assert total.full_tensor().tolist() == [2, 6, 10, 14]
        with pytest.raises(ValueError, match="'total' is written, so its placements must be"):
            add(spread(mesh, x, 0), spread(mesh, torch.ones(4), None))
        with pytest.raises(TypeError, match="'x' is a DTensor, so 'weight' must be one too"):
            kgen.ops.rms_norm(spread(mesh, x, 0), torch.ones(2))

    on_two_ranks(work)

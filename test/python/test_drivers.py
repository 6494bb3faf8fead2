"""The launch paths of both vendors, against a mock driver with two devices."""

import glob
import importlib.util
import struct
import subprocess

import pytest
from conftest import ROOT, lacking
from mock_driver import AMD, CXX, MOCK


def package_folder(name):
    found = importlib.util.find_spec(name)
    return next(iter(found.submodule_search_locations)) if found else "/nonexistent"


@pytest.mark.parametrize("header", ["cuda.h", "hip/hip_runtime_api.h"])
def test_declarations_match_the_vendors_header(header):
    patterns = ["/usr/local/cuda/include", f"{package_folder('nvidia')}/cu*/include"]
    patterns += ["/opt/rocm/include", f"{glob.escape(str(ROOT))}/.venv/rocm/include"]
    patterns += [f"{package_folder('triton')}/backends/amd/include"]
    found = [path for pattern in patterns for path in glob.glob(f"{pattern}/{header}")]
    if not found:
        # tools/dev installs no CUDA toolkit.
        (pytest.skip if header == "cuda.h" else lacking)(f"{header} is not installed")
    flags = ["-isystem", found[0].removesuffix(header)] + ["-DHIP"] * header.startswith("hip")
    command = [*CXX, *flags, "-fsyntax-only", MOCK / "declarations.cpp"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_call_passes_its_pointers_and_scalar(on_mock, chip):
    events = on_mock(
        """
        gpu = kgen._core.gpu()
        assert (gpu.target, gpu.multiprocessors) == (os.environ["MOCK_CHIP"], 77)
        x = kgen.to_device(ones)
        y = scale(x, 2.5)
        scale(x, 3, out=y)
        assert (y.shape, y.dtype) == ((4, 64), "f32") and (x.numpy() == ones).all()
        assert (scale.reference(x, 2.5) == 2.5).all()
        """,
        chip,
        MOCK_ARGUMENTS="3",
    )
    (load,) = events("load")
    assert load["machine"] == (224 if chip == AMD else 190)  # ELF's numbers for AMDGPU and CUDA
    x, y = (event["address"] for event in events("allocate"))
    for launch, scalar in zip(events("launch"), [2.5, 3.0], strict=True):
        assert sorted(launch["arguments"]) == sorted(
            [x, y, *struct.unpack("I", struct.pack("f", scalar))]
        )


def test_runs_where_the_arrays_are_from_any_thread(on_mock, chip):
    events = on_mock(
        """
        x = upload(kgen._core.gpu(1), ones)
        mock.mockSetDevice(0)
        scale(x, 2)
        assert mock.mockCurrentDevice() == 0
        thread = threading.Thread(target=scale, args=(x, 2))
        thread.start()
        thread.join()
        scale(kgen.to_device(ones), 2)
        with pytest.raises(ValueError, match="'y' is on .*:0, but 'x' is on .*:1"):
            scale(x, 2, out=kgen.to_device(ones))
        with pytest.raises(ValueError, match="'y' is on cpu, but 'x' is on .*:1"):
            scale(x, 2, out=ones)
        with pytest.raises(ValueError, match="the target is sm_80, but the arrays are on .*:1"):
            scale.with_options(target="sm_80")(x, 2)
        with pytest.raises(kgen.ToolchainError, match="there is no .*:2: the driver sees 2"):
            kgen._core.gpu(2)
        assert kgen.cache.stats().compiles == 1
        """,
        chip,
    )
    assert [event["device"] for event in events("launch")] == [1, 1, 0]
    assert [event["device"] for event in events("load")] == [1, 0]


def test_torch_calls_take_the_current_stream_even_during_a_capture(on_mock, chip):
    events = on_mock(
        """
        import fake_torch as torch
        torch.device_type = 10 if os.environ["MOCK_CHIP"].startswith("gfx") else 2
        mock.mockSetCapturing(1)
        x = torch.Tensor((4, 64), (1, 4), "float32")
        torch.stream = 100
        y = scale(x, 2)
        assert list(y.strides) == [1, 4] and y.version == 0
        torch.stream = 200
        assert scale(x, 2, out=y) is y and (x.version, y.version) == (0, 1)
        assert scale(torch.Tensor((4, 64), (1, 4), "float32", device=1), 2).device == 1
        scale(torch.Tensor((0, 64), (64, 1), "float32"), 2)
        """,
        chip,
    )
    assert {event["machine"] for event in events("load")} == {224 if chip == AMD else 190}
    launches = [(event["stream"], event["device"]) for event in events("launch")]
    assert launches == [(100, 0), (200, 0), (201, 1)]
    assert not events("synchronize") + events("allocate")


def test_each_torch_call_has_its_own_workspace(on_mock, nvrtc):
    events = on_mock(
        """
        import fake_torch as torch
        x = torch.Tensor((1 << 24,), (1,), "float32")
        total(x), total(x)
        assert [tensor.dtype for tensor in torch.allocations[1:]] == ["float32", "int8"] * 2
        """
    )
    assert len(events("launch")) == 4
    assert not events("synchronize") + events("allocate")


def test_hopper_gemms_get_tensor_maps_and_shared_memory(on_mock, nvrtc):
    events = on_mock(
        """
        import fake_torch as torch
        a = torch.Tensor((4096, 2048), (2048, 1), "float16")
        b = torch.Tensor((2048, 4096), (1, 2048), "float16")
        gemm(a, b), gemm(a, b)
        """
    )
    (limit,) = events("limit")
    assert [launch["shared"] for launch in events("launch")] == [limit["shared"]] * 2
    assert limit["shared"] > 48 << 10
    maps = {(event["base"] >> 40, event["inner"], event["promotion"]) for event in events("map")}
    assert maps >= {(1, 2048, 3), (2, 2048, 3)}


def test_bench_times_a_graph(on_mock, chip, tmp_path):
    program = tmp_path / "twice.kg"
    program.write_text("op twice(x: T[N]) -> (y: T[N]) { y[n] = 2 * x[n] }")
    events = on_mock(
        f"""
        import contextlib, io, kgen._cli
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert kgen._cli.main(["bench", "{program}", "--size", "N=25000"]) == 0
        # The mock says 2.56 ms for the graph of 256 calls.
        assert printed.getvalue().endswith("10.00 us a call, 10 GB/s\\n"), printed.getvalue()
        """,
        chip,
    )
    (capture,) = events("capture")
    assert sum(launch["stream"] == capture["stream"] for launch in events("launch")) == 256
    assert len(events("replay")) == 10


@pytest.mark.parametrize(
    ("chip", "version", "message"),
    [
        ("sm_90", "11040", "the NVIDIA driver runs CUDA 11.4, but kgen needs 12.0 or later"),
        ("sm_61", "13000", "cuda:0 .Mock. is not supported: unknown target 'sm_61'.* sm_80"),
        ("gfx908", "0", "rocm:0 .Mock. is not supported: unknown target 'gfx908'"),
    ],
)
def test_unusable_gpus_are_named(on_mock, chip, version, message):
    script = f"with pytest.raises(kgen.ToolchainError, match={message!r}): kgen.to_device(ones)"
    assert not on_mock(script, chip, MOCK_VERSION=version)("allocate")


def test_an_nvrtc_newer_than_the_driver_is_refused(on_mock, tmp_path):
    (tmp_path / "libnvrtc.so.13").touch()
    script = f"""
        kgen._core.set_library_folders(["{tmp_path}"])
        with pytest.raises(kgen.ToolchainError, match="runs CUDA 12 .* NVRTC 13 .*kgen-jit.cu12"):
            scale(kgen.to_device(ones), 2)
        """
    assert not on_mock(script, MOCK_VERSION="12040")("load")


def test_cupy_gives_its_stream_and_memory_on_the_arrays_device(on_mock, nvrtc):
    events = on_mock(
        """
        import fake_cupy as cupy
        with cupy.Device(1):
            x, row = cupy.empty((3, 4, 5), "float32"), cupy.empty((1 << 24,), "float32")
        y = kgen.ops.softmax(x := x.transpose([1, 2, 0]))
        assert (y.shape, y.strides, y.device.id) == (x.shape, x.strides, 1)
        assert total(row).shape == () and cupy.made[-1].dtype == "int8" and cupy.current == 0
        """
    )
    assert {(event["stream"], event["device"]) for event in events("launch")} == {(301, 1)}
    assert not events("synchronize") + events("allocate")


def test_a_producer_with_the_c_functions_gives_its_stream(on_mock, nvrtc):
    events = on_mock(
        """
        import fake_torch
        class Other:
            __dlpack__ = None
            __dlpack_c_exchange_api__ = fake_torch.Tensor.__dlpack_c_exchange_api__
            __init__ = fake_torch.Tensor.__init__
        fake_torch.stream = 100
        assert scale(Other((4, 64), (64, 1), "float32"), 2).shape == (4, 64)
        """
    )
    assert [event["stream"] for event in events("launch") + events("synchronize")] == [100, 100]


def test_the_library_takes_views_of_arrays_that_have_none(on_mock, nvrtc):
    events = on_mock(
        """
        x, table = kgen.to_device(ones.reshape(4, 2, 32)), kgen.to_device(ones[:, :16])
        at = kgen.to_device(np.arange(4, dtype=np.int32))
        assert kgen.ops.rope(x, table, table, positions=at).shape == (4, 2, 32)
        """
    )
    assert len(events("launch")) == 1


def test_xla_gives_the_device_the_stream_and_the_workspace(on_mock, nvrtc):
    events = on_mock(
        """
        import fake_xla
        from kgen._forms import describe
        x = {"shape": [1 << 24], "strides": [1], "type": "f32"}
        form = {"version": 1, "op": describe(total), "options": {}, "keywords": {}}
        form["arguments"] = [x]
        size = total._prepare_on((kgen.spec(x["shape"], "f32"),), {}, kgen._core.gpu(1))
        buffers = [(1 << 40, 1 << 24)], [(2 << 40, 1), (3 << 40, size)]
        assert size > 0 and fake_xla.call(form, *buffers, device=1, stream=400) is None
        error = fake_xla.call({**form, "version": 2}, *buffers, device=1, stream=400)
        assert error == "kgen: this program was made by another version of kgen; trace it again"
        """
    )
    assert [(event["stream"], event["device"]) for event in events("launch")] == [(400, 1)] * 2
    assert not events("synchronize") + events("allocate")


def test_a_captured_xla_call_with_too_little_workspace_keeps_one_of_its_own(on_mock, nvrtc):
    events = on_mock(
        """
        import fake_xla
        from kgen._forms import describe
        form = {"version": 1, "op": describe(total), "options": {}, "keywords": {}}
        form["arguments"] = [{"shape": [1 << 24], "strides": [1], "type": "f32"}]
        def call(scratch):
            results = [(2 << 40, 1), (scratch << 40, 1)]
            assert fake_xla.call(form, [(1 << 40, 1 << 24)], results, device=0, stream=400) is None
        call(3)
        mock.cuStreamBeginCapture_v2(400, 0)
        call(3), call(3), call(4)
        """
    )
    counts = [len(events(name)) for name in ("launch", "allocate", "release", "synchronize")]
    assert counts == [8, 3, 1, 1]


def test_an_nvrtc_that_lacks_the_chip_says_which_has_it(on_mock, tmp_path):
    source = """extern "C" {
        int nvrtcVersion(int *major, int *minor) { *major = 13; *minor = 9; return 0; }
        int nvrtcGetNumSupportedArchs(int *count) { *count = 1; return 0; }
        int nvrtcGetSupportedArchs(int *list) { *list = 120; return 0; } }"""
    command = [*CXX, "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libnvrtc.so.13"]
    subprocess.run(command, input=source, text=True, check=True)
    script = f"""
        kgen._core.set_library_folders(["{tmp_path}"])
        with pytest.raises(kgen.ToolchainError, match="13.9 .* for sm_80, which needs 12.4 .*cu12"):
            scale(kgen.to_device(ones), 2)
        """
    assert not on_mock(script, "sm_80")("load")


def test_a_recording_is_one_graph_that_keeps_its_memory(on_mock, chip):
    events = on_mock(
        """
        split = total.with_options(config="SP2")
        with kgen.record() as step:
            scale(scale(kgen.to_device(ones), 2), 3)
            split(kgen.to_device(np.ones(4096, np.float32)))
            with pytest.raises(ValueError, match="call is on cpu, but the recording is on ....:0"):
                scale(ones, 2)
        later = [kgen.to_device(ones) for _ in range(8)]
        step()
        step()
        """,
        chip,
    )
    [capture] = events("capture")
    assert [launch["stream"] for launch in events("launch")] == [capture["stream"]] * 4
    assert len(events("replay")) == 2
    # Five arrays and a workspace. The mock would hand out again any that had been freed.
    addresses = [event["address"] for event in events("allocate")]
    assert len(set(addresses)) == len(addresses) == 6 + 8


def test_a_graph_has_programmatic_dependent_launch_only_after_a_kgen_kernel(on_mock, nvrtc):
    events = on_mock("""
        x = kgen.to_device(ones)
        def step():
            scale(x, 2), scale(x, 2)
            mock.mockLaunchForeignKernel()
            scale(x, 2), scale(x, 2)
        step()
        # A framework's capture, then a recording, which holds only kgen's calls.
        for _ in range(2):
            mock.cuStreamBeginCapture_v2(None, 0)
            step()
            mock.cuStreamEndCapture(None, ctypes.byref(ctypes.c_void_p()))
        with kgen.record():
            step()
        step()
        """)
    in_a_stream, in_a_graph, recorded = [1, 1, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1]
    overlaps = [launch["overlap"] for launch in events("launch")]
    assert overlaps == in_a_stream + 2 * in_a_graph + recorded + in_a_stream


def test_writing_into_a_device_array(on_mock):
    events = on_mock("""
        x, values = kgen.to_device(ones.T), np.arange(256, dtype=">f4").reshape(64, 4)
        x.write(values)
        assert (x.numpy() == values).all()
        with pytest.raises(ValueError, match=r"shape .4, 64., but the device array has .64, 4."):
            x.write(ones)
        with pytest.raises(TypeError, match="has type float64, but the device array has float32"):
            x.write(np.ones((64, 4)))
        """)
    assert len(events("allocate")) == 1


def test_a_step_of_the_llama_example_is_one_replay(on_mock, chip):
    events = on_mock(
        """
        sys.path.append(os.environ["EXAMPLE"])
        import checkpoint, model
        sizes = checkpoint.Sizes(64, 172, 2, 4, 2, 512, 64)
        llama = model.Model(sizes, {k: np.ones(v) for k, v in sizes.shapes(False).items()}, "f16")
        # The mock runs no kernel, so the token stays as it was written.
        assert [llama.step(token) for token in (1, 9, 4)] == [1, 9, 4]
        """,
        chip,
        EXAMPLE=str(MOCK.parents[2] / "examples" / "llama2"),
        KGEN_TARGET="",
    )
    [capture] = events("capture")
    assert {launch["stream"] for launch in events("launch")} == {capture["stream"]}
    assert len(events("replay")) == 3


def test_a_cold_call_in_a_capture_stores_no_tuning_and_its_kernel_outlives_it(on_mock, chip):
    events = on_mock(
        """
        import fake_torch as torch, gc, glob
        torch.device_type = 10 if os.environ["MOCK_CHIP"].startswith("gfx") else 2
        mock.mockSetCapturing(1)
        scale(torch.Tensor((4, 64), (64, 1), "float32"), 2)
        del scale
        kgen._core.reset()
        gc.collect()
        assert not glob.glob(os.environ["KGEN_CACHE_DIR"] + "/tuned*/*")
        """,
        chip,
    )
    assert len(events("launch")) == 1 and not events("unload") + events("synchronize")


@pytest.mark.parametrize("bound", [False, True])
def test_a_thread_with_no_context_or_anothers_loads_cold_and_warm(on_mock, nvrtc, bound):
    script = f"""
        import fake_torch as torch
        from concurrent.futures import ThreadPoolExecutor
        def work():
            {bound} and mock.mockSetDevice(0)
            before = mock.mockCurrentDevice()
            scale(torch.Tensor((1, 1), (1, 1), "float32", device=1), 2)
            assert mock.mockCurrentDevice() == before
        ThreadPoolExecutor(1).submit(work).result()
        assert kgen.cache.stats().disk_hits == int(os.environ["WARM"])
        """
    for warm in "01":
        events = on_mock(script, WARM=warm)
        assert [event["device"] for event in events("load") + events("launch")] == [1, 1]


def test_importing_and_compiling_leave_the_driver_to_a_forked_child(on_mock, nvrtc):
    events = on_mock("""
        scale.with_options(target="sm_90").compile(ones, 2)
        assert mock.mockCount(b"init") == 0
        if os.fork() == 0:
            scale(kgen.to_device(ones), 2)
            os._exit(0)
        assert os.wait()[1] == 0
        """)
    assert len(events("launch")) == 1


def test_a_small_launch_never_lowers_a_large_ones_shared_memory(on_mock, nvrtc):
    events = on_mock("""
        from concurrent.futures import ThreadPoolExecutor
        a = kgen.to_device(np.ones((256, 256), np.float16))
        def work(config):
            op = gemm.with_options(config=config + "_SK1_mma")
            for _ in range(100):
                op(a, a)
        list(ThreadPoolExecutor(2).map(work, ["BM16_BN16_BK32_nS2", "BM128_BN128_BK64_nS2"]))
        """)
    small, large = sorted({event["shared"] for event in events("launch")})
    assert len(events("launch")) == 200 and small < 8 << 10 and large >= 64 << 10
    # Once for each kernel, as it is loaded. The mock refuses a launch above its kernel's limit.
    assert sorted(event["shared"] for event in events("limit")) == [small, large]


def test_the_xla_handler_asks_for_the_first_version_of_the_interface(on_mock):
    """A JAX drops, without a word, a handler that was built for a newer one than its own."""
    on_mock("import fake_xla\nassert fake_xla.version() == (0, 1)")


def test_opening_a_gpu_makes_no_context_on_another(on_mock, nvrtc):
    events = on_mock("scale(upload(kgen._core.gpu(1), ones), 2)")
    assert [event["index"] for event in events("context")] == [1]

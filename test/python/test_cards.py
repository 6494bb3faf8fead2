"""Plans follow the card that the mock driver describes, and not the commonest one of its chip."""

import pytest

LONG_ROWS = """
    norm = kgen.jit("op norm(x: T[M, N]) -> (y: T[M, N]) { y[m, n] = x[m, n] / sum(j: x[m, j]) }")
    x = kgen.to_device(np.ones((1, 1 << 17), np.float16))
    """
SQUARE = """
    a = kgen.to_device(np.ones((4096, 4096), np.float16))
    """


def command(*words):
    return f"""
    from kgen._cli import main
    assert not main({list(map(str, words))!r})
    """


def test_the_caches_come_from_the_device_or_its_row(on_mock, nvrtc):
    def check(mebibytes, chip, **card):
        on_mock(f"assert kgen._core.gpu().cache_bytes == {mebibytes} << 20", chip, **card)

    check(6, "sm_90", MOCK_L2=str(6 << 20))
    check(32 + 256, "gfx942", MOCK_MULTIPROCESSORS="304")
    check(24 + 256, "gfx942", MOCK_MULTIPROCESSORS="228")
    check(6 + 96, "gfx1100", MOCK_MULTIPROCESSORS="48")


def test_the_size_of_l2_reaches_the_schedule(on_mock, nvrtc, tmp_path):
    script = f"""
    x = kgen.to_device(np.ones((2, 64, 64, 1280), np.float16))
    moments = kgen.load(os.path.dirname(kgen.__file__) + "/library/group_norm.kg").group_norm
    plan = moments.compile(kgen.to_device(np.ones((8, 256, 8192), np.float16)), G=4)
    print(plan.config, file=open("{tmp_path}/configs", "a"))
    """
    for size in (1 << 20, 1 << 29):
        on_mock(script, MOCK_L2=str(size))
    assert len(set((tmp_path / "configs").read_text().split())) == 2


@pytest.mark.parametrize(("units", "dies"), [(304, 8), (228, 6), (38, 1)])
def test_tiles_are_dealt_to_the_dies_that_the_device_has(on_mock, hiprtc, units, dies):
    script = f"""
    ir = gemm.compile(a, a).ir
    assert ("kg.dies = {dies}" in ir) if {dies} != 8 else ("kg.dies" not in ir)
    usual = gemm.with_options(target="gfx942").compile(*[kgen.spec((4096, 4096), "f16")] * 2)
    own = gemm.with_options(config=usual.config).compile(a, a)
    assert (own.kernels[0].source == usual.kernels[0].source) == ({dies} == 8)
    """
    on_mock(SQUARE + script, "gfx942", MOCK_MULTIPROCESSORS=str(units))


@pytest.mark.parametrize(
    ("card", "most"),
    [
        ({}, 8),
        ({"MOCK_CLUSTER": "4"}, 4),
        ({"MOCK_CLUSTER": "1"}, 1),
        ({"MOCK_CLUSTER": "2", "MOCK_NO_PTX": "1"}, 2),
    ],
)
def test_clusters_fit_the_device(on_mock, nvrtc, card, most):
    script = f"""
    norm(x), gemm(a, a)
    norm.with_options(config="CL{most}")(x)
    if {most} < 8:
        with pytest.raises(ValueError, match="CL is 8, but"):
            norm.with_options(config="CL8")(x)
    """
    launches = on_mock(LONG_ROWS + SQUARE + script, **card)("launch")
    assert max(launch["cluster"] for launch in launches) == most


def test_a_whole_chip_is_not_asked_about_clusters(on_mock, nvrtc):
    assert not on_mock("kgen._core.gpu()", MOCK_MULTIPROCESSORS="132")("ptx")


def test_shared_memory_fits_the_device(on_mock, nvrtc):
    (launch,) = on_mock(SQUARE + "gemm(a, a)", "sm_107", MOCK_SHARED=str(40 << 10))("launch")
    assert 0 < launch["shared"] <= 40 << 10


@pytest.mark.parametrize(
    ("card", "blocks", "compiles"),
    [
        ({"MOCK_MULTIPROCESSORS": "132"}, 132, 0),
        ({"MOCK_MULTIPROCESSORS": "114"}, 114, 0),
        ({"MOCK_MULTIPROCESSORS": "77"}, 76, 0),
        ({"MOCK_MULTIPROCESSORS": "1", "MOCK_CLUSTER": "1"}, 1, 1),
    ],
)
def test_a_bundle_from_a_larger_card(on_mock, nvrtc, tmp_path, card, blocks, compiles):
    bundle = tmp_path / "bundle.zip"
    compile_it = """
    spec = kgen.spec((4096, 4096), "f16")
    assert "CL2" in gemm.with_options(target="sm_90").compile(spec, spec).config
    """
    on_mock(compile_it + command("cache", "export", bundle), KGEN_CACHE_DIR=str(tmp_path / "maker"))
    run_it = f"""
    gemm(a, a)
    assert kgen.cache.stats().compiles == {compiles}
    """
    (launch,) = on_mock(command("cache", "import", bundle) + SQUARE + run_it, **card)("launch")
    assert launch["blocks"] == blocks


@pytest.mark.parametrize("chip", ["sm_75", "sm_80", "sm_89"])
def test_an_older_chips_code_is_loaded_as_ptx(on_mock, nvrtc, chip):
    script = f"""
    assert kgen._core.gpu().target == "{chip}" and gemm.compile(a, a).config.endswith("_mma")
    gemm(a, a)
    """
    events = on_mock(SQUARE + script, KGEN_PTX_TARGET=chip)
    assert [f"sm_{it['chip']}" for it in events("ptx")] == [chip] and not events("load")
    assert [(it["cluster"], it["overlap"]) for it in events("launch")] == [(1, 0)]


def test_the_tuners_workers_compile_ptx_for_such_a_device(on_mock, nvrtc):
    script = """
    workload = gemm._workload((a, a), {})[0]
    workload.aim(kgen._core.destination(kgen._core.gpu()))
    assert b".target sm_80" in workload.compile("").kernels[0].binary
    """
    on_mock(SQUARE + script, KGEN_PTX_TARGET="sm_80")


@pytest.mark.parametrize(
    ("chip", "version", "words"),
    [
        ("sm_70", "13000", ["'sm_70'", "sm_75, sm_80", "emulator"]),
        ("gfx1030", "0", ["'gfx1030'", "gfx1100, gfx1201", "pip install -U"]),
        ("sm_90", "11080", ["CUDA 11.8", "12.0 or later", "install driver 525"]),
    ],
)
def test_doctor_says_what_a_call_would(on_mock, chip, version, words):
    script = f"""
    import contextlib, io
    from kgen._cli import main
    with contextlib.redirect_stdout(io.StringIO()) as report:
        main(["doctor"])
    with pytest.raises(kgen.ToolchainError) as raised:
        kgen.to_device(ones)
    (line,) = [it for it in str(raised.value).splitlines() if {words[0]!r} in it]
    assert all(word in line for word in {words!r}) and line in report.getvalue()
    """
    on_mock(script, chip, MOCK_VERSION=version)

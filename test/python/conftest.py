"""Fixtures for every test. A test that needs what the machine lacks skips, with the reason."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from backend import backend  # noqa: F401
from evaluators import AMD, FURTHER_CHIPS, select
from mock_driver import CXX, MOCK, chip, mock_folder, on_mock  # noqa: F401
from places import placed  # noqa: F401

import kgen

ROOT = Path(__file__).resolve().parents[2]

# JAX would otherwise take most of a GPU that torch's tests share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["KGEN_VERIFY"] = "1"
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--all-targets", action="store_true", help="the library on every chip")
    parser.addoption(
        "--all-models", action="store_true", help="the back end on every model and random graph"
    )


def is_for_all_targets(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return any(
        given.get(name) in FURTHER_CHIPS
        for name in ("evaluator", "ops", "every_emulator", "any_chip", "placed")
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`-m gpu` selects the tests that need a real GPU."""
    if not config.getoption("--all-targets"):
        config.hook.pytest_deselected(items=list(filter(is_for_all_targets, items)))
        items[:] = [item for item in items if not is_for_all_targets(item)]
    if not config.getoption("--all-models"):
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("models")])
        items[:] = [it for it in items if not it.get_closest_marker("models")]
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """An empty cache of the test's own, on disk and in memory. Host arrays run on emu:sm_90."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("KGEN_CACHE_DIR", str(folder))
    monkeypatch.setenv("KGEN_TARGET", "emu:sm_90")
    kgen._core.reset()
    return folder


@pytest.fixture(params=["emulator", *AMD, *FURTHER_CHIPS])
def every_emulator(request, monkeypatch):
    select(request.param, monkeypatch)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def lacking(reason):
    """For what CI must have."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def kgen_opt_path():
    """That of this kgen's build folder, or of its wheel."""
    folders = Path(kgen._core.__file__).parents[2] / "bin", Path(sys.executable).parent
    program = shutil.which("kgen-opt", path=os.pathsep.join(map(str, folders)))
    return program or lacking("kgen-opt is not built")


@functools.cache
def why_no_compiler(target):
    op = kgen.jit("op probe(x: f32[N]) -> (y: f32[N]) { y[n] = x[n] }")
    try:
        op.with_options(target=target).compile(kgen.spec((1,), "f32"))
    except kgen.ToolchainError as error:
        return str(error)
    return None


def require_compiler(target, cache_folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KGEN_CACHE_DIR", f"{cache_folder}-probe")
        reason = why_no_compiler(target)
    kgen._core.reset()
    if reason:
        lacking(reason)


@pytest.fixture
def nvrtc(cache_folder, monkeypatch):
    require_compiler("sm_90", cache_folder, monkeypatch)


@pytest.fixture
def hiprtc(cache_folder, monkeypatch):
    require_compiler("gfx942", cache_folder, monkeypatch)


@pytest.fixture(scope="session")
def clang_as_hiprtc(tmp_path_factory):
    """A folder with the two libraries of mock/clang_hiprtc.cpp."""
    clang, ocml = shutil.which("clang-22"), ROOT / ".venv/rocm/amdgcn/bitcode/ocml.bc"
    if not clang or not ocml.exists():
        lacking("gfx950 needs ROCm 7, or the clang and the ocml.bc that `tools/dev test` installs")
    library = tmp_path_factory.mktemp("clang") / "libhiprtc.so.7"
    flags = ["-shared", "-fPIC", f'-DCLANG="{clang}"', f'-DOCML="{ocml}"']
    subprocess.run([*CXX, *flags, MOCK / "clang_hiprtc.cpp", "-o", library], check=True)
    library.with_name("libamd_comgr.so").symlink_to(library)
    return library.parent


@pytest.fixture
def compiler_for(request):
    """Requires the vendor's compiler for a chip. Where HIPRTC is too old for it, clang serves."""
    folders = kgen._core.library_folders()

    def require(target):
        request.getfixturevalue("hiprtc" if target.startswith("gfx") else "nvrtc")
        if target == "gfx950" and why_no_compiler(target):
            kgen._core.set_library_folders([str(request.getfixturevalue("clang_as_hiprtc"))])

    yield require
    kgen._core.set_library_folders(folders)


@pytest.fixture
def gpu():
    """The first GPU, with `.target` and `.model`; `kgen.to_device` puts arrays on it."""
    try:
        return kgen._core.gpu()
    except kgen.ToolchainError as error:
        pytest.skip(str(error).splitlines()[0])


@pytest.fixture
def torch():
    if not importlib.util.find_spec("torch"):
        lacking("torch is not installed")
    return importlib.import_module("torch")


@pytest.fixture
def torch_gpu(torch, gpu):
    """torch, where it has a GPU."""
    if not torch.cuda.is_available():
        pytest.skip("this torch cannot use the GPU")
    return torch


@pytest.fixture(params=["cpu", ON_GPU])
def torch_device(request, torch):
    if request.param == "cuda":
        request.getfixturevalue("torch_gpu")
    return request.param


@pytest.fixture(params=["cpu", ON_GPU])
def jax(request):
    """JAX, if its default device is of this kind."""
    jax = pytest.importorskip("jax", reason="JAX is not installed")
    if (jax.default_backend() == "cpu") != (request.param == "cpu"):
        pytest.skip(f"JAX's default device is a {jax.default_backend()}")
    return jax


@pytest.fixture
def shared_data():
    """The folder of outside data that is kept beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("there is no shared/data folder beside the checkout")
    return folder


@pytest.fixture
def python_environment():
    """The variables with which a new process imports this kgen and shares the test's cache."""

    def environment(**variables):
        paths = [str(Path(kgen.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}

    return environment


@pytest.fixture
def run_python(python_environment):
    """Runs a script in a new process, which must succeed, and returns what it printed."""

    def run(script, **variables):
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=python_environment(**variables),
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run

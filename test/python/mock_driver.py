"""Fixtures that run a script against mock/driver.cpp."""

import json
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

MOCK = Path(__file__).with_name("mock")
CXX = ["c++", "-std=c++20", f"-I{MOCK.parents[2] / 'lib/Runtime'}"]
AMD = "gfx942:sramecc+:xnack-"

PREAMBLE = """
import ctypes, json, os, sys, threading
import numpy as np, pytest, kgen
from kgen._device import upload
mock = ctypes.CDLL(os.environ["MOCK_LIBRARY"])
sys.path.append(os.environ["MOCK_SOURCES"])
scale = kgen.jit("op scale(x: T[M, N], s: f32) -> (y: T[M, N]) dynamic(M) {"
                 " y[m, n] = x[m, n] * s }")
gemm = kgen.jit("op gemm(a: T[M, K], b: T[K, N]) -> (c: T[M, N]) {"
                " c[m, n] = sum(k: a[m, k] * b[k, n]) }")
total = kgen.jit("op total(x: T[N]) -> (y: T[]) { y[] = sum(n: x[n]) }")
ones = np.ones((4, 64), np.float32)
"""


@pytest.fixture(scope="session")
def mock_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mock")
    library = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-w", "-fpermissive", "-Wno-narrowing"]
    subprocess.run([*CXX, *flags, MOCK / "driver.cpp", "-o", library], check=True)
    shutil.copy(library, folder / "libamdhip64.so.6")
    return folder


@pytest.fixture
def on_mock(mock_folder, run_python, tmp_path):
    """Runs a script on the mock, and returns a function from an event's name to its records."""

    def run(script, chip="sm_90", **variables):
        log = tmp_path / "events"
        log.write_text("")
        library = "libamdhip64.so.6" if chip.startswith("gfx") else "libcuda.so.1"
        run_python(
            PREAMBLE + textwrap.dedent(script),
            LD_LIBRARY_PATH=f"{mock_folder}:{os.environ.get('LD_LIBRARY_PATH', '')}",
            MOCK_LIBRARY=str(mock_folder / library),
            MOCK_SOURCES=str(MOCK),
            MOCK_LOG=str(log),
            MOCK_CHIP=chip,
            **variables,
        )
        events = [json.loads(line) for line in log.read_text().splitlines()]
        return lambda name: [event for event in events if event["event"] == name]

    return run


@pytest.fixture(params=["sm_90", AMD])
def chip(request):
    request.getfixturevalue("hiprtc" if request.param == AMD else "nvrtc")
    return request.param

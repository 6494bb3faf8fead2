"""`kgen doctor`: what kgen finds on this machine, and whether its operators work there."""

import argparse
import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from .. import _core, ops
from .._accuracy import relative_error, tolerance
from .._device import upload
from .._frameworks.calls import as_tuple
from .._op import jit
from .._spec import spec
from .inputs import Inputs

_REPORT_VERSION = 1
_FRAMEWORKS = ("numpy", "ml_dtypes", "torch", "jax", "cupy", "cupy-cuda12x", "cupy-cuda13x")
_COMPILERS = {"NVRTC": "sm_90", "HIPRTC": "gfx942", "emulator": "emu:sm_90"}

_HEADS = "B=2,S=9,H=4,A=1,P=16,R=8"
_QKV = "B=2,S=20,K=64,H=2,KR=1,KP=0,VR=0,VP=1,D=32,A=16,P=1,R=0"
_ATTENTION = "B=1,G=2,R=2,S=72,L=136,D=64,E=64"
_PAGES = "B=8,G=8,R=2,D=32,E=32,N=12,P=8,W=8"
_GEMM_SIZES = "M=136,N=144,K=80"
# A file and its op, then the sizes, types and inputs as `kgen run` takes them.
_CONV = (
    "N=2,G=1,C=16,O=24,H=9,W=7,R=3,S=3,Top=1,Bottom=1,Left=1,Right=1,"
    "StrideH=1,StrideW=2,DilationH=1,DilationW=1"
)
_CASES = [
    ("rope", "rope", _HEADS, "T=f16,U=f32", ""),
    ("rope", "rope_per_head", "B=2,S=9,H=4,A=16,P=1,R=0", "T=bf16,U=bf16", ""),
    ("rope", "rope_at", _HEADS + ",L=12", "T=f32,U=f32", ""),
    ("rope", "rope_theta", _HEADS, "T=bf16", "position=position_listed"),
    ("rope_qk", "rope_qk", _HEADS + ",G=2", "T=bf16,V=bf16,U=f32", ""),
    ("qkv_rope", "qkv_rope", _QKV, "T=f16,U=f32", ""),
    ("group_norm", "group_norm", "N=2,G=8,C=10,S=12x12", "T=f16", "act=silu"),
    ("group_norm", "group_norm_stats", "N=1,G=2,C=4,S=96x96", "T=f32,U=f32,V=f32", ""),
    ("rows", "rms_norm", "M=33,N=768", "T=bf16,U=bf16", ""),
    ("rows", "layer_norm", "M=33,N=1001", "T=f16", ""),
    ("rows", "softmax", "M=7,N=5000", "T=f32", ""),
    ("matmul", "gemm", _GEMM_SIZES, "T=f16", ""),
    ("matmul", "gemm", "M=33,N=47,K=21", "T=f32", ""),
    ("matmul", "gemm_batched", "B=2,M=72,N=80,K=128", "T=i8,U=i8,O=i32", ""),
    ("matmul", "gemm_scaled", "B=2,M=72,N=80,K=64", "T=bf16,U=bf16,V=f32,W=f32,O=bf16", ""),
    ("matmul", "linear", _GEMM_SIZES, "T=bf16,U=bf16,V=bf16", "act=gelu"),
    ("matmul", "swiglu", "M=72,N=80,K=64", "T=f16", ""),
    ("matmul", "gemm_blocks", "M=72,G=2,N=1,I=128", "T=bf16,U=bf16,V=f32,W=f32,O=bf16", ""),
    ("int4", "linear_int4", "M=5,N=72,G=2,C=16", "T=bf16,S=bf16", ""),
    ("int4", "awq_zeros", "M=40,N=8,G=2,C=64", "T=bf16,S=bf16,U=bf16", ""),
    ("grouped", "grouped_matmul", "M=56,K=64,N=48,E=48", "T=bf16,I=i32", ""),
    ("conv", "conv2d", _CONV, "T=f16,U=f16,V=f16", "act=relu"),
    ("attention", "attention", _ATTENTION, "T=f16", "seen=see_causal"),
    ("attention", "attention_ragged", "B=9,G=9,R=1,S=12,L=40,D=16,E=16", "T=bf16,I=i32", ""),
    ("attention", "paged_attention", _PAGES, "T=f16,I=i32,J=i32", ""),
    ("losses", "cross_entropy", "M=33,V=5000", "T=bf16,I=i64", "ignore_index=3"),
    ("losses", "linear_cross_entropy", "M=72,V=136,K=64", "T=f16,I=i32", ""),
]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_doctor)
    add = parser.add_argument
    add("--self-test", action="store_true", help="check every library operator")
    add("--target", help="emu:sm_90 or the like, to test on the emulator")
    add("--op", action="append", metavar="NAME", help="test only this op; may be repeated")
    add("--report", metavar="FILE", default="kgen-report.txt", help="where to write")


def _probe(target: str) -> str | None:
    """Why nothing can be compiled for a target. A cached kernel would prove nothing."""
    op = jit("op probe(x: f16[N]) -> (y: f16[N]) { y[n] = x[n] }").with_options(target=target)
    before = os.environ.get("KGEN_CACHE_DIR")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KGEN_CACHE_DIR"] = folder
        try:
            op.compile(spec((8,), "f16"))
        except _core.ToolchainError as error:
            return str(error)
        finally:
            del os.environ["KGEN_CACHE_DIR"]
            os.environ.update({} if before is None else {"KGEN_CACHE_DIR": before})
    return None


def _survey(say: Callable[[str], None]) -> bool:
    """Whether ops can run: on the GPU if there is one, and otherwise on the emulator."""
    say(f"kgen {_core.version}, Python {platform.python_version()}, {platform.platform()}")
    for name in _FRAMEWORKS:
        if found := next(iter(importlib.metadata.distributions(name=name)), None):
            say(f"{name}: {found.version}")
    needed, usable = "emulator", True
    try:
        gpu = _core.gpu()
        say(f"GPU: {gpu.model} ({gpu.target}), {gpu.multiprocessors} multiprocessors")
        needed = "HIPRTC" if gpu.target.startswith("gfx") else "NVRTC"
    except _core.ToolchainError as error:
        gpu = None
        say("GPU: " + str(error).replace("\n", "\n  "))
    for name, target in _COMPILERS.items():
        reason = _probe(gpu.target if gpu and name == needed else target)
        if reason and name != needed:
            reason = f"not needed here: {reason.splitlines()[0].partition('. kgen sought')[0]}"
        usable &= name != needed or not reason
        say(f"{name}: " + (reason or "works").replace("\n", "\n  "))
    if gpu and usable:
        try:
            one = Inputs(op := ops._file("rows").softmax, ["M=1,N=1"], [], []).arrays()["x"]
            op.with_options(target=gpu.target)(upload(gpu, one)).numpy()
            say("launch: works")
        except _core.ToolchainError as error:
            say(f"launch: {error}")
            return False
    return usable


def _check(case: tuple[str, ...], gpu: _core.Device | None, target: str) -> Iterator[Any]:
    """For the op and then its gradient: a name, the worst error over its bound, the schedule."""
    file, name, sizes, types, values = case
    op = getattr(ops._file(file), name).with_options(target=target)
    inputs = Inputs(op, [sizes], [types], [values] if values else [])
    arrays = inputs.arrays()
    seeds: list[Any] = []

    def place(array: Any) -> Any:
        return upload(gpu, array) if gpu else array

    for direction, function in (("forward", op), ("backward", op.vjp)):
        placed = {key: place(array) for key, array in arrays.items()} | inputs.keywords
        given = [place(seed) for seed in seeds]
        found = [it.numpy() if gpu else it for it in as_tuple(function(*given, **placed))]
        expected = as_tuple(function.reference(*seeds, **arrays, **inputs.keywords))
        # A gradient rounds twice: the incoming one for the tensor cores, and its own.
        slack = 2 if seeds else 1
        errors = [
            (relative_error(a, b), slack * tolerance(a, arrays.values()))
            for a, b in zip(found, expected, strict=True)
        ]
        error, bound = max(errors, key=lambda pair: (pair[0] > pair[1], pair[0]))
        yield direction, error, bound, function.compile(*given, **placed).config
        if found[0].dtype.kind == "i":
            return
        # Reversed, since some gradients vanish along the result itself.
        seeds = [result.ravel()[::-1].reshape(result.shape).copy() for result in found]


def _self_test(args: argparse.Namespace, say: Callable[[str], None]) -> bool:
    names = dict.fromkeys(case[1] for case in _CASES)
    for name in args.op or ():
        if name not in names:
            raise ValueError(f"--op: the self-test has no '{name}'; it has {', '.join(names)}")
    cases = [case for case in _CASES if case[1] in (args.op or names)]
    try:
        gpu = None if (args.target or "").startswith("emu:") else _core.gpu()
    except _core.ToolchainError:
        raise ValueError("there is no GPU to test; --target emu:sm_90 tests the emulator") from None
    target = args.target or (gpu.target if gpu else "")
    say(f"self-test on {target}, report version {_REPORT_VERSION}")
    verdicts = []
    for case in cases:
        label = f"{case[1]} {case[3]}"
        try:
            for direction, error, bound, config in _check(case, gpu, target):
                verdicts.append(error <= bound)
                verdict = "ok    " if verdicts[-1] else "FAILED"
                say(f"{verdict} {label} {direction}: error {error:.2g} of {bound:g}, {config}")
        except (RuntimeError, ValueError, _core.CompileError) as failure:
            verdicts.append(False)
            say(f"FAILED {label}: {failure}")
    say(f"{sum(verdicts)} of {len(verdicts)} checks passed")
    return all(verdicts)


def _doctor(args: argparse.Namespace) -> int:
    if not args.self_test:
        return int(not _survey(print))
    # Written line by line, so that it is of use even if the driver takes the process down.
    with open(args.report, "w", buffering=1) as report:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=report)

        _survey(say)
        passed = _self_test(args, say)
    print(f"The report is in {args.report}. If a check failed, please attach it to a bug report.")
    return int(not passed)

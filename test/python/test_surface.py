"""All that programs may depend on. A line here may be added, but never changed or removed."""

import argparse
import inspect
import re

import numpy as np
import pytest
from conftest import ROOT

import kgen
from kgen import _cli

TWICE = "op twice(x: T[N]) -> (y: T[N]) { y[n] = 2 * x[n] }"
ANGLES = "positions=None, theta=10000.0, interleaved=False, rotary_dim=None, scaling=None, out=None"


def surface(holder, inherited=()):
    """Each public name, and for a function written in Python its parameters."""
    found = {}
    for name in set(dir(holder)) - set(inherited):
        if not name.startswith("_"):
            value = getattr(holder, name)
            is_python = inspect.isfunction(inspect.unwrap(getattr(value, "__func__", value)))
            found[name] = parameters(value) if is_python else None
    return found


def parameters(function):
    plain = [
        it.replace(annotation=it.empty) for it in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(plain))[1:-1]


def test_the_package():
    assert surface(kgen, ["nn"]) == {
        "CompileError": None,
        "PerformanceWarning": None,
        "ToolchainError": None,
        "cache": None,
        "jit": "source, name=None",
        "load": "path",
        "ops": None,
        "options": "**given",
        "record": "",
        "spec": "shape, dtype, strides=None",
        "to_device": "host_array",
    }
    assert set(kgen.__all__) == set(surface(kgen, ["nn"]))
    modules = {it.stem for it in (ROOT / "python" / "kgen").glob("[!_]*.py")}
    assert modules == {"cache", "nn", "ops"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", kgen.__version__)
    assert issubclass(kgen.ToolchainError, RuntimeError)
    assert issubclass(kgen.PerformanceWarning, RuntimeWarning)


def test_the_library():
    assert surface(kgen.ops) == {
        "rope": f"x, cos=None, sin=None, *, {ANGLES}",
        "rope_qk": f"q, k, cos=None, sin=None, *, {ANGLES}",
        "qkv_rope": "x, weight, bias=None, *, heads, kv_heads=None, rotate_k=True, "
        f"rotate_v=False, cos=None, sin=None, {ANGLES}",
        "group_norm": "x, num_groups, weight=None, bias=None, eps=1e-05, *, act=None, "
        "mean_var_out=None, sm_margin=0, out=None",
        "matmul": "a, b, *, scale_a=None, scale_b=None, out_dtype=None, out=None",
        "linear": "x, weight, bias=None, *, act=None, residual=None, out=None",
        "swiglu": "x, weight",
        "linear_int4": "x, packed, scales, zeros=None, bias=None, *, format='compressed-tensors'",
        "grouped_matmul": "x, weight, offsets",
        "conv2d": "x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, *, act=None, "
        "residual=None",
        "rms_norm": "x, weight=None, eps=1e-05, *, normalized_shape=None",
        "layer_norm": "x, weight=None, bias=None, eps=1e-05, *, normalized_shape=None",
        "softmax": "x, dim=-1",
        "attention": "q, k, v, *, causal=False, scale=None, window=None, softcap=None, mask=None, "
        "lengths=None",
        "paged_attention": "q, k_pages, v_pages, table, lengths, *, scale=None, window=None, "
        "softcap=None",
        "cross_entropy": "logits, target, *, ignore_index=-100, reduction='mean'",
        "linear_cross_entropy": "x, weight, target, *, ignore_index=-100, reduction='mean'",
    }
    assert set(kgen.ops.__all__) == set(surface(kgen.ops))
    assert surface(kgen.ops.rope) == {}


def test_the_modules_for_torch(torch):
    assert surface(kgen.nn) == {"GroupNorm": None, "patch": "model"}
    assert parameters(kgen.nn.GroupNorm) == (
        "num_groups, num_channels, eps=1e-05, affine=True, device=None, dtype=None, act=None"
    )
    assert surface(kgen.nn.GroupNorm(1, 1), dir(torch.nn.GroupNorm(1, 1))) == {"act": None}


def test_the_back_end_for_torch(torch):
    assert "kgen" in torch.compiler.list_backends()
    function = torch._dynamo.lookup_backend("kgen")
    assert parameters(function) == "module, inputs, *, mode=None, options=None"


def test_what_the_functions_return(tmp_path):
    op, call = kgen.jit(TWICE), "*arguments, **keywords"
    assert surface(op) == {
        "compile": call,
        "reference": call,
        "tune": "*arguments, exhaustive=False, budget=None, **keywords",
        "vjp": None,
        "with_options": "**options",
    }
    assert surface(op.vjp) == {"compile": call, "reference": call}
    (tmp_path / "a.kg").write_text(TWICE)
    plan = op.compile(np.ones(4, np.float32))
    with pytest.raises(kgen.CompileError) as caught:
        kgen.jit("$")
    from kgen._tune.search import Tuned

    for holder, names in [
        (kgen.load(tmp_path / "a.kg"), "twice"),
        (plan, "config explain ir kernels workspace_bytes"),
        (plan.kernels[0], "binary key registers shared_bytes source spill_bytes"),
        (kgen.spec((1,), "f16"), "dtype shape strides"),
        (kgen._core.DeviceArray, "dtype numpy shape write"),
        (kgen.record(), ""),
        (Tuned("", 0, 0), "config seconds untuned_seconds"),
        (kgen.cache, "stats"),
        (kgen.cache.stats(), "compiles disk_hits memory_hits"),
    ]:
        assert sorted(surface(holder)) == names.split()
    assert sorted(surface(caught.value, dir(Exception))) == ["column", "line"]


def test_the_options():
    names = "target, config, tf32, batch_invariant, fp8_fast_accumulate, sm_margin"
    with pytest.raises(TypeError, match=f"the options are {names}$"):
        kgen.jit(TWICE).with_options(other=1)


def flags_of(parser, command=""):
    found = {command: []}
    for action in parser._actions[1:]:
        if isinstance(action, argparse._SubParsersAction):
            for name, each in action.choices.items():
                found |= flags_of(each, f"{command} {name}".strip())
        else:
            found[command] += action.option_strings or [action.dest.upper()]
    return found


def test_the_commands():
    call = "FILE --op --size --type --input --target --config"
    expected = {
        "": "--version",
        "run": f"{call} --output --check",
        "compile": f"{call} --emit",
        "explain": call,
        "bench": call,
        "tune": f"""{call} -m -n -k -col_a -col_b -dtype_a -dtype_b -dtype_c --gemm_size_file
            --config_str --bias_vector --o --exhaustive --budget --dry-run --dry_run --benchmark
            --iters --compare --compare_wo_tuning --init_type --rotating_tensor --timeout --ngpus
            --gpu_ids --scheduler --num_threads --plot --time_breakdown --verbose --jobs --keep
            --no_warmup --icache_flush --hack_triton_compiler""",
        "cache": "",
        "cache list": "TEXT",
        "cache show": "KEY",
        "cache verify": "--remove",
        "cache prune": "--size --bundled --tuned",
        "cache export": "FILE --op --target",
        "cache import": "FILE",
        "doctor": "--self-test --target --op --report",
    }
    found = {name: set(flags) for name, flags in flags_of(_cli._parser()).items()}
    assert found == {name: set(flags.split()) for name, flags in expected.items()}


def test_a_flag_cannot_be_shortened(capsys):
    with pytest.raises(SystemExit):
        _cli.main(["cache", "verify", "--rem"])
    assert "unrecognized arguments: --rem" in capsys.readouterr().err


def test_the_environment_variables():
    sources = [
        path
        for folder in ("lib", "python")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".cpp", ".py")
    ]
    found = {name for path in sources for name in re.findall(r'"KGEN_(\w+)"', path.read_text())}
    names = "BANK_CONFLICTS CACHE_DIR CACHE_SIZE EMULATOR_SEED HOST_CXX PTX_TARGET TARGET"
    assert found == {*names.split(), "CHUNK_ALL", "VERIFY"}


def importable():
    """The signature of each definition in the library's files, on a line."""
    for path in sorted((ROOT / "python" / "kgen" / "library").glob("*.kg")):
        pattern = r"^(op .*?)\s*(?:dynamic|schedule|\{)|^(fn .*?\)) ="
        for found in re.finditer(pattern, path.read_text(), re.MULTILINE | re.DOTALL):
            yield f"{path.stem}: {' '.join(found[found.lastindex].split())}"


def test_what_a_program_can_import():
    assert list(importable()) == (ROOT / "test/python/formats/library.txt").read_text().splitlines()

"""The search and its stored results, with the emulator or a mock driver as the device."""

import contextlib
import json
import math
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mock_driver import AMD

import kgen
from kgen._cli import main
from kgen._tune import store
from kgen._tune.bench import Bench, WrongResult
from kgen._tune.case import Case, Destination
from kgen._tune.farm import Trial
from kgen._tune.search import Search, fields_of

SCALE = "op scale(x: f32[N]) -> (y: f32[N]) dynamic(N) { y[n] = x[n] * 2 }"
GEMM = """op gemm(a: T[M, K], b: T[K, N]) -> (c: T[M, N]) dynamic(M, N, K) CLAUSE {
  c[m, n] = sum(k: a[m, k] * b[k, n])
}"""
EMULATOR = Destination("emu:sm_90", (132,), "the emulator")


class Table:
    """A farm whose times are a function of the config."""

    destination, devices = Destination("sm_90", (132,), "a table"), ("a table",)

    def __init__(self, seconds, interrupt_after=math.inf):
        self.seconds, self.left, self.tried = seconds, interrupt_after, []

    def evaluate(self, case, schedules, best):
        workload = case.workload(self.destination)
        for schedule in schedules:
            if len(self.tried) >= self.left:
                raise KeyboardInterrupt
            self.tried.append(schedule)
            config = workload.draft(schedule)[0]
            yield Trial(schedule, config, self.seconds(config), checked=True)

    def on_bench(self, case, method, configs, launches):
        return [self.seconds(config) for config in configs]


def product(m=512, n=512, k=512, clause=""):
    op = kgen.jit(GEMM.replace("CLAUSE", clause))
    return op, (kgen.spec((m, k), "f16"), kgen.spec((k, n), "f16", (1, k)))


def product_case(*sizes):
    return Case.of(*product(*sizes), {})[0]


def bowl(config):
    fields = fields_of(config.partition("+")[0])
    return 1 + abs(fields["BM"] - 256) / 256 + abs(fields["BN"] - 112) / 112 + fields["CL"] / 9


def put(op, arguments, config):
    key = Case.of(op, arguments, {})[0].workload(EMULATOR).key()
    store.write_result(key, op="gemm", call="-", model="-", target="-", config=config)


def test_the_search_climbs_to_a_best_that_the_model_ranks_low():
    short, whole = Table(bowl), Table(bowl)
    found = Search(short, product_case()).run()
    assert found.seconds == Search(whole, product_case(), exhaustive=True).run().seconds
    assert found.seconds < found.untuned_seconds
    assert len(short.tried) < len(whole.tried)


def test_each_kernel_of_a_plan_is_tuned():
    def seconds(config):
        return 3 - config.count("SK4_") - config.endswith("U8_nW2_map")

    op, arguments = product(64, 64, 4096, "schedule(BM = 64, BN = 64)")
    result = Search(Table(seconds), Case.of(op, arguments, {})[0], exhaustive=True).run()
    assert result.seconds == 1


def test_an_interrupted_search_keeps_its_best_and_resumes(cache_folder):
    first, second = Table(bowl, interrupt_after=5), Table(bowl)
    search = Search(first, product_case())
    with pytest.raises(KeyboardInterrupt):
        search.run()
    (stored,) = cache_folder.rglob("*.json")
    assert json.loads(stored.read_text())["config"] == min(first.tried, key=bowl)
    Search(second, product_case()).run()
    assert second.tried and not set(first.tried) & set(second.tried)
    assert not list(cache_folder.rglob("*.trials"))


def test_a_spent_budget_stops_at_the_first_result():
    farm = Table(bowl)
    assert Search(farm, product_case(), exhaustive=True, budget=1e-9).run().config
    assert len(farm.tried) == 1


def test_a_tuned_result_ranks_below_config_and_clause():
    def config(clause="", **options):
        op, arguments = product(64, 64, 64, clause)
        put(op, arguments, "BM32_BN16_BK16_GM2_SK1_nW2_nS2_kP1_mma")
        return op.with_options(**options).compile(*arguments).config

    assert config() == "BM32_BN16_BK16_GM2_SK1_nW2_nS2_kP1_mma"
    assert config("schedule(BN = 32, GM = 3)", config="GM5").startswith("BM32_BN32_BK16_GM5_")
    assert config(config="plain") == "plain"


@pytest.mark.parametrize("stale", ["BM48_BN16_mma", "XY3", "V4_map"])
def test_a_refused_result_falls_back_to_the_model(stale):
    op, arguments = product(64, 64, 64)
    put(op, arguments, stale)
    message = f"the tuned config '{stale}' is refused: .*; the cost model chooses until"
    with pytest.warns(RuntimeWarning, match=message):
        assert op.compile(*arguments).config.endswith("wgmma")


def test_a_damaged_result_is_not_used(cache_folder):
    op, x = kgen.jit(SCALE), np.ones(64, np.float32)
    put(op, (x,), "V1_U1_nW1_map")
    next(cache_folder.rglob("*.json")).write_text("{")
    with pytest.warns(RuntimeWarning, match="is damaged, and is not used"):
        assert (op(x) == 2).all()


def test_candidates_that_each_write_half_are_both_rejected(monkeypatch):
    case, _ = Case.of(kgen.jit(SCALE), (kgen.spec((1024,), "f32"),), {})
    half, _ = Case.of(kgen.jit(SCALE), (kgen.spec((512,), "f32"),), {})
    device, real = kgen._core.emulator("emu:sm_90"), kgen._core.Trial
    bench = Bench(case, device, emulated=True, plain=True)
    assert bench.measure("", math.inf)[1]

    class Half:
        def __init__(self, workload, schedule, device):
            self.trial, self.start = real(half.workload(EMULATOR), "", device), int(schedule)
            self.workspace = self.trial.workspace

        def run(self, addresses):
            self.trial.run([it + self.start for it in addresses])

    monkeypatch.setattr(kgen._core, "Trial", Half)
    for start in ("0", "2048"):
        with pytest.raises(WrongResult, match="'y' has elements that are unwritten"):
            bench.measure(start, math.inf)
    assert "unwritten" in bench.compare("0")


def test_tuning_writes_no_argument_and_later_calls_use_it(rng, run_python):
    text = """op step(x: f32[M, N], at: i32[], gain: f32, rows: inout f32[L, N]) -> (y: f32[M, N]) {
      rows[at[], n] = x[0, n]
      y[m, n] = log(x[m, n]) * gain
    }"""
    op = kgen.jit(text).with_options(config="nW2_U1")
    x, rows = rng.random((8, 66), np.float32)[::-1, 1:65], np.zeros((3, 64), np.float32)
    out, at = np.zeros((8, 64), np.float32), np.array(2, np.int32)
    result = op.tune(x, at, 0.5, rows, out=out)
    assert not rows.any() and not out.any()
    assert op.compile(x, at, 0.5, rows, out=out).config == result.config


def test_two_threads_tune_at_once():
    op = kgen.jit(SCALE).with_options(config="U1")

    def work(value):
        x = np.full(1024, value, np.float32)
        return op.tune(x, budget=1e-3).config and np.unique(op(x)).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [1, 2])) == [[2], [4]]


def test_a_gradient_of_an_op_with_imports_crosses_to_a_worker():
    op = kgen.jit("import rows\nop f(x: f32[M, N]) -> (y: f32[M, N]) { y = softmax(x) }")
    gradient = kgen._op.Op(op._gradient(("x",), ()), kgen._core.Options())
    x = kgen.spec((4, 8), "f32")
    own = gradient._workload((x, x), {})[0]
    own.aim(EMULATOR)
    crossed = pickle.loads(pickle.dumps(Case.of(gradient, (x, x), {})[0]))
    assert crossed.workload(EMULATOR).key() == own.key()


def test_a_mistake_that_shows_only_when_planning_is_placed_in_the_users_file(tmp_path, capsys):
    (tmp_path / "a.kg").write_text("\n\nop f(x: f32[N]) -> (y: f32[]) { y[] = x[9] }")
    assert main(["tune", str(tmp_path / "a.kg"), "--size", "N=4", "--dry-run"]) == 1
    assert f"{tmp_path}/a.kg:3:" in capsys.readouterr().err


def test_what_cannot_be_tuned():
    op, x = kgen.jit(SCALE), np.ones(8, np.float32)
    with pytest.raises(ValueError, match="'budget' must be a positive number of seconds, not 0"):
        op.tune(x, budget=0)
    with pytest.raises(ValueError, match="batch_invariant calls are not tuned"):
        Search(Table(bowl), product_case().with_options(batch_invariant=True))


def test_gpus_share_the_work_and_compilers_open_none(on_mock, chip, tmp_path):
    events = on_mock(
        f"""
        from kgen._cli import main
        import contextlib, io
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert 0 == main("tune -m 64 -n 64 -k 64 -col_b --ngpus 2 --rotating_tensor 1 "
                             "--config BM64_BN64_BK32_nW4 --o {tmp_path}/out.yaml".split())
        assert "GPU 1 at 0000:02:00.0" in printed.getvalue()
        best = printed.getvalue().split("best_config: ")[1].split()[0]
        a = kgen.to_device(np.ones((64, 64), np.float16))
        b = kgen.to_device(np.ones((64, 64), np.float16).T)
        assert kgen.ops._find("matmul", "gemm").with_options(
            config="BM64_BN64_BK32_nW4").compile(a, b).config == best
        kgen.ops._find("matmul", "gemm").with_options(config="BM64_BN64_BK32_nW4")(a, b)
        assert kgen.cache.stats().compiles == 0
        """,
        chip=chip,
        KGEN_TARGET="",
        MOCK_ARGUMENTS="1",
    )
    assert {it["device"] for it in events("replay")} == {0, 1}
    assert len({it["arguments"][0] for it in events("launch")}) > 40
    # Each of two devices' processes and the script may try NVIDIA's driver, then open one or two.
    assert len(events("init")) <= (7 if chip == AMD else 4)


@pytest.mark.usefixtures("nvrtc")
def test_a_hang_or_a_crash_costs_only_itself(on_mock, tmp_path):
    (tmp_path / "scale.kg").write_text(SCALE)
    on_mock(
        f"""
        from kgen._cli import main
        import contextlib, io
        with contextlib.redirect_stderr(io.StringIO()) as notes:
            assert 0 == main("tune {tmp_path}/scale.kg --size N=12288 --config V4_nW4 --timeout 2 "
                             "--rotating_tensor 0".split())
        assert "U4_nW4_map is rejected: it did not finish in" in notes.getvalue(), notes.getvalue()
        assert "U8_nW4_map is rejected: its process ended with status 70" in notes.getvalue()
        assert notes.getvalue().count("rejected") == 2
        """,
        KGEN_TARGET="",
        MOCK_HANG="6",
        MOCK_CRASH="3",
    )


def test_on_a_gpu(gpu, rng, monkeypatch):
    monkeypatch.delenv("KGEN_TARGET")
    op, _ = product()
    a, b = (rng.standard_normal((192, 192)).astype(np.float16) for _ in range(2))
    placed = kgen.to_device(a), kgen.to_device(b)
    result = op.tune(*placed, budget=3)
    assert op.compile(*placed).config == result.config
    np.testing.assert_allclose(op(*placed).numpy(), a.astype(float) @ b, rtol=2e-3, atol=2e-2)


def test_ctrl_c_then_a_rerun(tmp_path, cache_folder, python_environment, capsys):
    (tmp_path / "scale.kg").write_text(SCALE)
    words = ["tune", str(tmp_path / "scale.kg"), "--size", "N=64", "--num_threads", "1"]
    start = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
    command = [sys.executable, "-c", start + "from kgen._cli import main; sys.exit(main())", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=python_environment(), **pipes) as process:
        while process.poll() is None and not any(
            "true" in it.read_text() for it in cache_folder.glob("tuned-v1/*.trials")
        ):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[0]
    assert process.returncode == 130
    assert "best_config: " in printed and "interrupted; the same command resumes" in printed
    assert main([*words, "--budget", "0.001"]) == 0
    assert "resumed after" in capsys.readouterr().err


def test_a_dask_cluster(tmp_path, capsys):
    dask = pytest.importorskip("distributed", reason="Dask is not installed")
    (tmp_path / "scale.kg").write_text(SCALE)
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with contextlib.closing(dask.LocalCluster(n_workers=2, processes=False, **options)) as cluster:
        words = f"--size N=64 --config U1 --num_threads 1 --scheduler {cluster.scheduler_address}"
        assert main(["tune", str(tmp_path / "scale.kg"), "--compare", *words.split()]) == 0
    printed = capsys.readouterr().out
    assert printed.count("Using the emulator (emu:sm_90) on tcp://127.0.0.1:") == 2
    assert "nConfigs: 3 " in printed and " Correct" in printed

"""What kgen costs a torch program on a GPU: host time, import time, and two models.

Each part runs in a process of its own, so it survives the others' failures.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))


def verdict(passed: bool) -> str:
    return "ok" if passed else "MISSED"


def import_time(device: str) -> None:
    script = "import time; t = time.perf_counter(); import kgen; print(time.perf_counter() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(7)]
    median = statistics.median(times) * 1e3
    print(f"import kgen: {median:.1f} ms, against 50: {verdict(median < 50)}")


def medians(calls: dict[str, Callable[[], Any]], device: str, count: int, wait: bool) -> Any:
    """Microseconds a call. The contenders take turns, so a drift affects them alike."""
    import torch

    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(12):
        for name, call in calls.items():
            finish()
            start = time.perf_counter()
            for _ in range(count):
                call()
            if wait:
                finish()
            times[name].append((time.perf_counter() - start) / count * 1e6)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def warm_calls(device: str) -> None:
    import torch

    import kgen

    def ones(*shape: int) -> Any:
        return torch.ones(shape, device=device, dtype=torch.float16)

    add = kgen.jit("op add(a: T[M, N], b: T[M, N]) -> (c: T[M, N]) { c[m, n] = a[m, n] + b[m, n] }")
    a, b, c, weight = ones(64, 64), ones(64, 64), ones(64, 64), ones(64)
    heads, table, image, ops = ones(1, 8, 4, 64), ones(8, 32), ones(1, 64, 4, 4), kgen.ops
    calls = {
        "torch.add": lambda: torch.add(a, b),
        "a user's add": lambda: add(a, b),
        "a user's add, out=": lambda: add(a, b, out=c),
        "ops.rope": lambda: ops.rope(heads, table, table),
        "ops.rms_norm": lambda: ops.rms_norm(a, weight),
        "ops.group_norm": lambda: ops.group_norm(image, 32, weight, weight, act="silu"),
        "ops.matmul": lambda: ops.matmul(a, b),
    }
    # Few enough calls that the driver's queue never fills.
    times = medians(calls, device, 200 if device == "cuda" else 1, wait=False)
    for name, taken in times.items():
        share = taken / times["torch.add"]
        print(
            f"host time of {name}: {taken:.2f} us, {share:.2f} of torch.add: {verdict(share <= 1)}"
        )


def resnet(device: str, turn: Callable[[], Any] = lambda: None) -> None:
    import resnet_block
    import torch

    shape, groups = ((16, 320, 64, 64), 32) if device == "cuda" else ((2, 8, 4, 4), 2)
    theirs, ours, inputs = resnet_block.make(device, torch.bfloat16, shape, groups)
    wide = copy.deepcopy(theirs).float()
    mine, torchs = (resnet_block.differences(wide, block, inputs) for block in (ours, theirs))
    for name, error in mine.items():
        good = verdict(error < max(2 * torchs[name], 5e-3))
        print(f"ResNet {name} against float32: {error:.2g}, torch's {torchs[name]:.2g}: {good}")

    seed = torch.randn_like(inputs[0])

    def step_of(block: Any) -> Callable[[], Any]:
        leaves = [inputs[0], *block.parameters()]
        return lambda: torch.autograd.grad(block(*inputs), leaves, seed)

    def compare(steps: dict[str, Callable[[], Any]]) -> None:
        times = medians(steps, device, 10 if device == "cuda" else 1, wait=True)
        for name, taken in times.items():
            line = f"ResNet {list(shape)} bf16, forward and backward, {name}: {taken:.0f} us"
            print(f"{line}: {verdict(taken < times['torch.compile'])}" if "kgen" in name else line)

    rival = step_of(torch.compile(theirs))
    rival()
    turn()
    compare({"kgen": step_of(ours), "torch": step_of(theirs), "torch.compile": rival})
    both = step_of(torch.compile(ours, fullgraph=True))
    compare({"kgen in torch.compile": both, "torch.compile": rival})


def llama(device: str) -> None:
    import llama_rope
    import torch

    sizes = (512, 256) if device == "cuda" else (64, 8)
    for dtype, bound in ((torch.float32, 1e-5), (torch.bfloat16, 3e-2)):
        before, after = (it.double() for it in llama_rope.logits(device, dtype, *sizes))
        error = ((after - before).norm() / before.norm()).item()
        print(f"patched Llama's logits, {dtype}: differ by {error:.2g}: {verdict(error < bound)}")


PARTS = {"import": import_time, "calls": warm_calls, "llama": llama, "resnet": resnet}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="run only this, in this process")
    parser.add_argument("--device", default="cuda", help="cpu tries the script on the emulator")
    parser.add_argument("--limit", type=float, default=68, help="seconds, for all of the parts")
    parser.add_argument("--wait", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part == "resnet" and args.wait:
        resnet(args.device, turn=sys.stdin.read)
    elif args.part:
        PARTS[args.part](args.device)
    if args.part:
        return 0

    # The models start at once, since most of their time goes to imports and torch.compile. The
    # ResNet block is timed only when its input is closed, after the others have left the GPU.
    def start(part: str) -> Any:
        command = [sys.executable, "-u", __file__, "--part", part, "--device", args.device]
        return subprocess.Popen([*command, "--wait"], stdin=subprocess.PIPE)

    def finish(part: str, process: Any) -> bool:
        process.stdin.close()
        spare = 0 if part == "resnet" else args.limit / 3
        try:
            process.wait(max(deadline - spare - time.monotonic(), 0.1))
        except subprocess.TimeoutExpired:
            process.kill()
        if process.wait() != 0:
            print(f"{part} FAILED or ran out of time", flush=True)
        return bool(process.returncode == 0)

    deadline = time.monotonic() + args.limit
    passed = [finish("import", start("import"))]
    running = {part: start(part) for part in ("calls", "llama", "resnet")}
    passed += [finish(part, process) for part, process in running.items()]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())

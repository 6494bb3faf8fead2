"""A step of five stock models under torch.compile with kgen's back end, beside the default one.

Each model and mode runs in a process of its own, with empty caches. The weights are random bf16.
"""

import argparse
import collections
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

MODES = ("eager", "patch", "inductor", "kgen")
# Where kgen, Inductor, Triton and the CUDA driver keep what they compile.
CACHES = ("KGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


class Case(NamedTuple):
    model: Any
    # Float inputs are cast to the model's type.
    inputs: dict[str, Any]
    # Picks what is checked from the model's output.
    result: Callable[[Any], Any]


def unet(toy: bool) -> Case:
    """Stable Diffusion 1.5's sizes, at batch 8."""
    import diffusers
    import torch

    small = {
        "block_out_channels": (32, 64),
        "layers_per_block": 1,
        "attention_head_dim": 2,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    batch, side, width = (2, 8, 32) if toy else (8, 64, 768)
    model = diffusers.UNet2DConditionModel(
        sample_size=side, cross_attention_dim=width, **(small if toy else {})
    )
    inputs = {
        "sample": torch.randn(batch, 4, side, side),
        "timestep": torch.tensor([5]),
        "encoder_hidden_states": torch.randn(batch, 77, width),
    }
    return Case(model.eval().to(memory_format=torch.channels_last), inputs, lambda it: it.sample)


def vae(toy: bool) -> Case:
    """Its decoder, to 1024 x 1024."""
    import diffusers
    import torch

    channels, side = ((32, 64), 8) if toy else ((128, 256, 512, 512), 128)
    model = diffusers.AutoencoderKL(
        block_out_channels=channels,
        layers_per_block=1 if toy else 2,
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
    ).decoder
    inputs = {"sample": torch.randn(1, 4, side, side)}
    return Case(model.eval().to(memory_format=torch.channels_last), inputs, lambda it: it)


def widths(width: int, heads: int, layers: int, toy: bool) -> dict[str, int]:
    width, heads, layers = (64, 4, 2) if toy else (width, heads, layers)
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
    }


def llama(toy: bool) -> Case:
    """Llama 3.2 1B's sizes, forward and backward over 4 x 2048 tokens."""
    import torch
    import transformers

    words, tokens, groups = (256, (2, 32), 2) if toy else (128256, (4, 2048), 8)
    config = transformers.LlamaConfig(
        **widths(2048, 32, 16, toy),
        num_key_value_heads=groups,
        vocab_size=words,
        tie_word_embeddings=True,
        use_cache=False,
    )
    ids = torch.randint(words, tokens)
    inputs = {"input_ids": ids, "labels": ids}
    return Case(transformers.LlamaForCausalLM(config).train(), inputs, lambda it: it.logits)


def vit(toy: bool) -> Case:
    """ViT-B/16, forward and backward over 128 images of 224 x 224."""
    import torch
    import transformers

    batch, side = (2, 32) if toy else (128, 224)
    config = transformers.ViTConfig(**widths(768, 12, 12, toy), image_size=side, num_labels=1000)
    inputs = {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(1000, (batch,)),
    }
    return Case(
        transformers.ViTForImageClassification(config).train(), inputs, lambda it: it.logits
    )


def bert(toy: bool) -> Case:
    """BERT-base, encoding 32 x 512 tokens."""
    import torch
    import transformers

    config = transformers.BertConfig(**widths(768, 12, 12, toy))
    inputs = {"input_ids": torch.randint(config.vocab_size, (2, 32) if toy else (32, 512))}
    return Case(transformers.BertModel(config).eval(), inputs, lambda it: it.last_hidden_state)


MODELS = {it.__name__: it for it in (unet, vae, llama, vit, bert)}
# Those whose geometric mean is given on its own too.
GENERATIVE = ("unet", "vae", "llama")


def cast(case: Case, dtype: Any) -> Case:
    inputs = {
        name: it.to(dtype) if it.is_floating_point() else it for name, it in case.inputs.items()
    }
    return Case(case.model.to(dtype), inputs, case.result)


def step(case: Case, run: Any, keep: bool = False) -> Any:
    """Gives the result only if asked, since holding it costs the backward pass memory."""
    import torch

    with torch.set_grad_enabled(case.model.training):
        case.model.zero_grad()
        output = run(**case.inputs)
        result = case.result(output).detach() if keep else None
        if case.model.training:
            loss, output = output.loss, None
            loss.backward()
    return result


def outcome(case: Case, run: Any) -> dict[str, list[Any]]:
    result = step(case, run, keep=True)
    grads = [it.grad for it in case.model.parameters() if it.grad is not None]
    return {"result": [result], "grads": grads}


def error(found: list[Any], exact: list[Any]) -> float:
    """Relative, in the 2-norm over all the tensors."""
    wrong = sum(float((a.float() - b).norm()) ** 2 for a, b in zip(found, exact, strict=True))
    return float((wrong / sum(float(it.norm()) ** 2 for it in exact)) ** 0.5)


def kernel_times(call: Callable[[], Any]) -> dict[str, tuple[int, float]]:
    """The launches of each kernel in a step, and their milliseconds in all."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda it: -it.device_time_total)
    return {it.key: (it.count, it.device_time_total / 1e3) for it in events if it.device_time_total}


def measure(name: str, mode: str, toy: bool) -> dict[str, Any]:
    import torch

    import kgen

    on_gpu = torch.cuda.is_available()
    if not (on_gpu or toy):
        sys.exit("models.py needs a GPU, or --toy")

    def seconds(calls: int) -> float:
        finish = torch.cuda.synchronize if on_gpu else lambda: None
        finish()
        start = time.perf_counter()
        for _ in range(calls):
            step(case, run)
        finish()
        return (time.perf_counter() - start) / calls

    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        case = cast(MODELS[name](toy), torch.bfloat16)
    # The reference stays unpatched. It is made here, and kept off the GPU until the timing is over.
    original = copy.deepcopy(case.model).cpu()
    run = case.model
    # So that no mode's first step includes the loading of cuDNN and cuBLAS.
    step(case, run)
    if mode == "patch":
        kgen.nn.patch(case.model)
    elif mode != "eager":
        run = torch.compile(case.model, backend=mode)
    figures: dict[str, Any] = {"model": name, "mode": mode, "first": seconds(1)}
    figures["compiles"] = kgen.cache.stats().compiles
    if on_gpu:
        seconds(2)
        torch.cuda.reset_peak_memory_stats()
    figures["step"] = min(seconds(4) for _ in range(5)) if on_gpu else seconds(1)
    if on_gpu:
        figures["peak"] = torch.cuda.max_memory_allocated()
        figures["kernels"] = kernel_times(lambda: step(case, run))
    found = outcome(case, run)
    torch.backends.cudnn.allow_tf32 = False
    wide = cast(case._replace(model=original.to(found["result"][0].device)), torch.float32)
    exact = outcome(wide, wide.model)
    return figures | {part: error(found[part], it) for part, it in exact.items() if it}


def in_new_process(name: str, mode: str, toy: bool) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as folder:
        caches = {it: str(Path(folder, it)) for it in CACHES}
        command = [sys.executable, __file__, name, "--modes", mode, "--here", *["--toy"] * toy]
        done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=False)
    return None if done.returncode else dict(json.loads(done.stdout.splitlines()[-1]))


def show(it: dict[str, Any], top: int) -> None:
    kernels = it.get("kernels", {})
    line = (
        f"{it['model']:6}{it['mode']:9} first {it['first']:5.1f} s, step {it['step'] * 1e3:6.2f} ms"
    )
    if kernels:
        launches, busy = map(sum, zip(*kernels.values(), strict=True))
        line += f" ({launches} kernels, {busy:.2f} ms), peak {it['peak'] / 2**30:.3f} GiB"
    errors = ", ".join(f"{part} {it[part]:.1e}" for part in ("result", "grads") if part in it)
    print(f"{line}; off f32: {errors}", flush=True)
    for name, (count, milliseconds) in list(kernels.items())[:top]:
        print(f"    {milliseconds:7.3f} ms {count:4} x {name[:170]}")


def summarize(results: dict[tuple[str, str], dict[str, Any]]) -> None:
    speeds: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for (name, mode), it in results.items():
        peer = results.get((name, {"kgen": "inductor", "patch": "eager"}.get(mode, "")))
        if peer is None:
            continue
        speeds[mode][name] = peer["step"] / it["step"]
        parts = [f"speed {speeds[mode][name]:.2f}"]
        parts += [f"{key} {it[key] / peer[key]:.2f}" for key in ("first", "peak") if key in it]
        line = f"{name:6}{mode} over {peer['mode']}: {', '.join(parts)}"
        if eager := results.get((name, "eager")):
            errors = [
                f"{it[key] / eager[key]:.2f}" for key in ("result", "grads") if eager.get(key)
            ]
            line += f"; error over eager's: {', '.join(errors)}"
        print(line)
    for names in (GENERATIVE, tuple(MODELS)):
        if set(names) <= speeds["kgen"].keys():
            mean = statistics.geometric_mean(speeds["kgen"][it] for it in names)
            print(f"kgen's speed over inductor's on {', '.join(names)}: {mean:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; the default is all")
    parser.add_argument("--modes", default=",".join(MODES), help="with commas between them")
    parser.add_argument("--toy", action="store_true", help="small sizes, which need no GPU")
    parser.add_argument("--top", type=int, default=0, help="list this many of the longest kernels")
    parser.add_argument("--out", type=Path, help="a file that gathers the figures of several runs")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    names, modes = given.models or list(MODELS), given.modes.split(",")
    if unknown := [*(set(names) - set(MODELS)), *(set(modes) - set(MODES))]:
        parser.error(f"there is no model or mode '{unknown[0]}'")
    if given.here:
        print(json.dumps(measure(names[0], modes[0], given.toy)))
        return 0
    if given.toy:
        os.environ.setdefault("KGEN_TARGET", "emu:sm_90")
    earlier = given.out.read_text().splitlines() if given.out and given.out.exists() else []
    results = {(it["model"], it["mode"]): it for it in map(json.loads, earlier)}
    status = 0
    for name in names:
        for mode in modes:
            if (figures := in_new_process(name, mode, given.toy)) is None:
                print(f"{name:6}{mode:9} FAILED", flush=True)
                status = 1
                continue
            results[name, mode] = figures
            show(figures, given.top)
            if given.out:
                given.out.write_text("".join(f"{json.dumps(it)}\n" for it in results.values()))
    summarize(results)
    return status


if __name__ == "__main__":
    sys.exit(main())

"""A step of five stock models under torch.compile with kgen's back end, beside the default one.

Each compiles in a process of its own, with empty caches. The weights are random bf16.
"""

import argparse
import collections
import copy
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

MODES = ("eager", "patch", "inductor", "kgen", "unmasked")
# What each mode is compared with.
PEERS = (("patch", "eager"), ("kgen", "inductor"), ("kgen", "unmasked"), ("kgen", "eager"))
# Where kgen, Inductor, Triton and the CUDA driver keep what they compile.
CACHES = ("KGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
ROUNDS, STEPS = 5, 4
# Errors are taken over every so many elements.
SAMPLED = 101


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


def outcome(case: Case, run: Any) -> dict[str, Any]:
    """Samples of the result and of all the gradients."""
    import torch

    result = step(case, run, keep=True)
    grads = [it.grad for it in case.model.parameters() if it.grad is not None]
    return {
        name: torch.cat([it.flatten()[::SAMPLED].float() for it in tensors]).cpu().numpy()
        for name, tensors in {"result": [result], "grads": grads}.items()
        if tensors
    }


def unmasked(module: Any, inputs: Any) -> Any:
    """Inductor, after kgen has dropped the attention masks that are always causal or empty."""
    import torch

    from kgen._backend.masks import simplify_attention

    simplify_attention(module)
    return torch._dynamo.lookup_backend("inductor")(module, inputs)


class Subject:
    """A model in one process. `eager` also serves `patch`, whose step then has the same host."""

    def __init__(self, name: str, mode: str, toy: bool) -> None:
        import torch

        self.on_gpu = torch.cuda.is_available()
        if not (self.on_gpu or toy):
            raise RuntimeError("models.py needs a GPU, or --toy")
        with torch.device("cuda" if self.on_gpu else "cpu"):
            # So that no mode's first step includes the loading of cuDNN and cuBLAS.
            small = cast(MODELS[name](True), torch.bfloat16)
            step(small, small.model)
            torch.manual_seed(0)
            self.case = cast(MODELS[name](toy), torch.bfloat16)
        model, backend = self.case.model, unmasked if mode == "unmasked" else mode
        self.runs = {mode: model if mode == "eager" else torch.compile(model, backend=backend)}
        self.rest()

    def rest(self) -> None:
        """Leaves the GPU's memory to the other processes."""
        import torch

        self.case.model.zero_grad()
        torch.cuda.empty_cache()

    def seconds(self, mode: str, steps: int) -> float:
        import torch

        finish = torch.cuda.synchronize if self.on_gpu else lambda: None
        finish()
        start = time.perf_counter()
        for _ in range(steps):
            step(self.case, self.runs[mode])
        finish()
        return (time.perf_counter() - start) / steps

    def first(self, mode: str) -> dict[str, Any]:
        import kgen

        if mode == "patch":
            shared = {id(it): it for it in self.case.model.parameters()}
            self.runs[mode] = kgen.nn.patch(copy.deepcopy(self.case.model, shared))
        figures = {"first": self.seconds(mode, 1), "compiles": kgen.cache.stats().compiles}
        self.rest()
        return figures

    def round(self, mode: str) -> dict[str, float]:
        import torch

        if not self.on_gpu:
            return {"step": self.seconds(mode, 1)}
        self.seconds(mode, 1)
        torch.cuda.reset_peak_memory_stats()
        figures = {"step": self.seconds(mode, STEPS), "peak": torch.cuda.max_memory_allocated()}
        self.rest()
        return figures

    def kernels(self, mode: str) -> list[tuple[str, float]]:
        """A step's launches in order, each with its milliseconds."""
        import torch

        self.seconds(mode, 1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.seconds(mode, 1)
        self.rest()
        events = [it for it in profile.events() if it.device_type.name == "CUDA"]
        events.sort(key=lambda it: it.time_range.start)
        # A kernel that starts early waits for the one before it, which is not its own time.
        ends = [0.0, *(it.time_range.end for it in events)]
        return [
            (it.name, (it.time_range.end - max(it.time_range.start, before)) / 1e3)
            for it, before in zip(events, ends, strict=False)
        ]

    def outcome(self, mode: str) -> dict[str, Any]:
        found = outcome(self.case, self.runs[mode])
        self.rest()
        return found

    def exact(self) -> dict[str, Any]:
        import torch

        wide = cast(self.case._replace(model=copy.deepcopy(self.case.model)), torch.float32)
        if wide.model.training:  # Attention in f32 may keep all its scores.
            wide.model.gradient_checkpointing_enable()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = outcome(wide, wide.model)
        del wide
        self.rest()
        return found


_subjects: list[Subject] = []


def _start(folder: str, *arguments: Any) -> None:
    os.environ.update({it: str(Path(folder, it)) for it in CACHES})
    _subjects.append(Subject(*arguments))


def _ask(method: str, *arguments: Any) -> Any:
    return getattr(_subjects[0], method)(*arguments)


class Process:
    def __init__(self, folder: str, name: str, mode: str, toy: bool) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self._pool.submit(_start, str(Path(folder, name, mode)), name, mode, toy)

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        return self._pool.submit(_ask, method, *arguments)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def has_failed(what: str, future: Future[Any]) -> bool:
    if error := future.exception():
        print(f"{what} FAILED", *traceback.format_exception(error), flush=True)
    return error is not None


def compare(
    processes: dict[str, Process], modes: list[str], profile: bool
) -> dict[str, dict[str, Any]]:
    """One model's modes take turns, since the card throttles."""
    import numpy as np

    rounds = [
        {mode: processes[mode].ask("round", mode).result() for mode in modes} for _ in range(ROUNDS)
    ]
    figures = {mode: min((it[mode] for it in rounds), key=lambda it: it["step"]) for mode in modes}
    for mode in modes if profile else ():
        if mode not in ("eager", "patch"):
            figures[mode]["kernels"] = processes[mode].ask("kernels", mode).result()
    found = {mode: processes[mode].ask("outcome", mode).result() for mode in modes}
    for part, exact in processes["eager"].ask("exact").result().items():
        for mode in modes:
            wrong = found[mode][part].astype(np.float64) - exact
            figures[mode][part] = np.linalg.norm(wrong) / np.linalg.norm(exact.astype(np.float64))
    return figures


def measure(names: list[str], given: argparse.Namespace, folder: str) -> Iterable[dict[str, Any]]:
    """Compiles these models side by side under --parallel, and then times one at a time."""
    modes = given.modes.split(",")
    compiled = [mode for mode in modes if mode not in ("eager", "patch")]
    processes = {
        name: {mode: Process(folder, name, mode, given.toy) for mode in ("eager", *compiled)}
        for name in names
    }
    for own in processes.values():
        own["patch"] = own["eager"]
    for own in processes.values():
        for it in own.values():
            it.started.result()
    firsts: dict[str, dict[str, Future[Any]]] = {name: {} for name in names}
    # Nothing else runs during the compiled modes' first steps.
    for some in ([mode for mode in modes if mode not in compiled], compiled):
        for name in names:
            for mode in some:
                firsts[name][mode] = processes[name][mode].ask("first", mode)
                if not given.parallel:
                    firsts[name][mode].exception()
        working = {
            name: [mode for mode, it in firsts[name].items() if not has_failed(name, it)]
            for name in names
        }
    for name in names:
        try:
            compared = compare(processes[name], working[name], given.top > 0)
        except Exception:  # The other models' compiles are not lost.
            print(f"{name} FAILED", traceback.format_exc(), flush=True)
            compared = {}
        for mode, figures in compared.items():
            yield {"model": name, "mode": mode} | firsts[name][mode].result() | figures
        for it in processes[name].values():
            it.close()


def show(it: dict[str, Any], top: int) -> None:
    line = (
        f"{it['model']:6}{it['mode']:9} first {it['first']:5.1f} s, step {it['step'] * 1e3:6.2f} ms"
    )
    kernels = collections.defaultdict(list)
    for name, milliseconds in it.get("kernels", ()):
        kernels[name].append(milliseconds)
    if kernels:
        line += f" ({len(it['kernels'])} kernels, {sum(map(sum, kernels.values())):.2f} ms)"
    if "peak" in it:
        line += f", peak {it['peak'] / 2**30:.3f} GiB"
    errors = ", ".join(f"{part} {it[part]:.1e}" for part in ("result", "grads") if part in it)
    print(f"{line}; off f32: {errors}", flush=True)
    for name, times in sorted(kernels.items(), key=lambda it: -sum(it[1]))[:top]:
        print(f"    {sum(times):7.3f} ms {len(times):4} x {name[:170]}")


def summarize(results: dict[tuple[str, str], dict[str, Any]]) -> None:
    for mode, peer in PEERS:
        speeds = {}
        for name in MODELS:
            if not ((it := results.get((name, mode))) and (other := results.get((name, peer)))):
                continue
            speeds[name] = other["step"] / it["step"]
            keys = ("result", "grads") if peer == "eager" else ("first",)
            parts = [f"{key} {it[key] / other[key]:.2f}" for key in ("peak", *keys) if key in it]
            print(f"{name:6}{mode} over {peer}: speed {speeds[name]:.2f}, {', '.join(parts)}")
        for names in (GENERATIVE, tuple(MODELS)):
            if set(names) <= speeds.keys():
                mean = statistics.geometric_mean(speeds[it] for it in names)
                print(f"{mode}'s speed over {peer}'s on {', '.join(names)}: {mean:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; the default is all")
    parser.add_argument(
        "--modes", default=",".join(MODES[:4]), help=f"any of {','.join(MODES)}, with commas"
    )
    parser.add_argument("--toy", action="store_true", help="small sizes, which need no GPU")
    parser.add_argument("--top", type=int, default=0, help="list this many of the longest kernels")
    parser.add_argument("--out", type=Path, help="a file that gathers the figures of several runs")
    parser.add_argument("--parallel", action="store_true", help="compile them all at once")
    given = parser.parse_args()
    names, modes = given.models or list(MODELS), given.modes.split(",")
    if unknown := [*(set(names) - set(MODELS)), *(set(modes) - set(MODES))]:
        parser.error(f"there is no model or mode '{unknown[0]}'")
    if given.toy:
        os.environ.setdefault("KGEN_TARGET", "emu:sm_90")
    earlier = given.out.read_text().splitlines() if given.out and given.out.exists() else []
    results = {(it["model"], it["mode"]): it for it in map(json.loads, earlier)}
    missing = {(name, mode) for name in names for mode in modes}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for some in [names] if given.parallel else [[it] for it in names]:
            for figures in measure(some, given, folder):
                results[figures["model"], figures["mode"]] = figures
                missing.discard((figures["model"], figures["mode"]))
                show(figures, given.top)
                if given.out:
                    given.out.write_text("".join(f"{json.dumps(it)}\n" for it in results.values()))
    summarize(results)
    return int(bool(missing))


if __name__ == "__main__":
    sys.exit(main())

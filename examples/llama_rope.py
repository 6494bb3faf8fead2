"""Replaces the RoPE of Hugging Face's Llama with kgen's, and compares the logits."""

from typing import Any
from unittest import mock

import torch
from transformers.models.llama import configuration_llama, modeling_llama

import kgen


def apply_rope(q: Any, k: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    """q and k are [B, H, S, D], and the tables [B, S, D]. One launch, and no copy."""
    q, k = kgen.ops.rope_qk(q.transpose(1, 2), k.transpose(1, 2), cos[:, :, None], sin[:, :, None])
    return q.transpose(1, 2), k.transpose(1, 2)


def logits(device: str, dtype: Any, width: int, length: int) -> tuple[Any, Any]:
    """Those of a Llama with random weights, before and after the change."""
    torch.manual_seed(0)
    config = configuration_llama.LlamaConfig(
        vocab_size=1000,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        # Large enough that attention, and so the positions, matter.
        initializer_range=width**-0.5,
    )
    model = modeling_llama.LlamaForCausalLM(config).to(device, dtype)
    tokens = torch.randint(1000, (2, length), device=device)
    with torch.no_grad():
        before = model(tokens).logits
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", wraps=apply_rope) as patched:
            after = model(tokens).logits
    assert patched.call_count == config.num_hidden_layers
    return before, after


def main() -> None:
    sizes = ("cuda", 512, 256) if torch.cuda.is_available() else ("cpu", 64, 8)
    before, after = logits(sizes[0], torch.float32, *sizes[1:])
    difference = (after - before).abs().max().item()
    print(f"the logits reach {before.abs().max().item():.2f}, and differ by {difference:.2g}")
    assert difference < 1e-4


if __name__ == "__main__":
    main()

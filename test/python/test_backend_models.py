"""Stock models through the back end: eager's results and gradients. Most need --all-models."""

import copy

import pytest
from hugging_face import model_code  # noqa: F401

TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
IMAGE = TEXT | {"image_size": 32, "patch_size": 8}
TWO_STACKS = {
    "vocab_size": 96,
    "d_model": 32,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    **{f"{it}_layers": 1 for it in ("encoder", "decoder")},
    **{f"{it}_attention_heads": 2 for it in ("encoder", "decoder")},
    **{f"{it}_ffn_dim": 64 for it in ("encoder", "decoder")},
}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
CAUSAL, MASKED, CLASSES = "ForCausalLM", "ForMaskedLM", "ForImageClassification"

# The class, its inputs, and its config.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", "tokens", TEXT),
    "qwen3": (f"Qwen3{CAUSAL}", "tokens", GROUPED),
    "convnext": (f"ConvNext{CLASSES}", "images", STAGES | {"num_stages": 2}),
    "mistral": (f"Mistral{CAUSAL}", "padded", GROUPED | {"sliding_window": 5}),
    "gemma2": (f"Gemma2{CAUSAL}", "tokens", GROUPED | {"attn_implementation": "eager"}),
    "phi3": (f"Phi3{CAUSAL}", "tokens", TEXT),
    "gpt_neox": (f"GPTNeoX{CAUSAL}", "tokens", TEXT),
    "gptj": (f"GPTJ{CAUSAL}", "tokens", TEXT | {"rotary_dim": 8}),
    "opt": (f"OPT{CAUSAL}", "padded", TEXT | {"ffn_dim": 64}),
    "bloom": (f"Bloom{CAUSAL}", "padded", TEXT),
    "falcon": (f"Falcon{CAUSAL}", "tokens", TEXT),
    "mixtral": (f"Mixtral{CAUSAL}", "tokens", GROUPED | {"num_local_experts": 4}),
    "mamba": (f"Mamba{CAUSAL}", "tokens", TEXT | {"state_size": 4}),
    "albert": (f"Albert{MASKED}", "padded", TEXT | {"embedding_size": 16}),
    "deberta_v2": (
        f"DebertaV2{MASKED}",
        "padded",
        TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    ),
    "modernbert": (f"ModernBert{MASKED}", "tokens", TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        "padded",
        TEXT | {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 1, "decoder_start_token_id": 1},
    ),
    "bart": ("BartForConditionalGeneration", "padded", TWO_STACKS),
    "whisper": (
        "WhisperForConditionalGeneration",
        "spectra",
        TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 12},
    ),
    "wav2vec2": (
        "Wav2Vec2ForSequenceClassification",
        "sound",
        TEXT
        | {
            "conv_dim": [16, 16],
            "conv_kernel": [4, 3],
            "conv_stride": [2, 2],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
        },
    ),
    "dinov2": (f"Dinov2{CLASSES}", "images", IMAGE),
    "swin": (
        f"Swin{CLASSES}",
        "images",
        {
            "image_size": 32,
            "embed_dim": 16,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 4,
        },
    ),
    "resnet": (f"ResNet{CLASSES}", "images", STAGES | {"embedding_size": 8}),
    "segformer": (
        f"Segformer{CLASSES}",
        "images",
        STAGES
        | {
            "num_encoder_blocks": 2,
            "sr_ratios": [2, 1],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [1, 2],
            "mlp_ratios": [2, 2],
        },
    ),
}
ALWAYS = ("gpt2", "qwen3", "convnext")


def inputs_of(torch, kind):
    tokens, classes = torch.randint(3, 96, (2, 8)), torch.tensor([0, 1])
    text = {"input_ids": tokens, "labels": tokens}
    return {
        "tokens": text,
        "padded": text | {"attention_mask": (torch.arange(8) < torch.tensor([[8], [5]])).long()},
        "images": {"pixel_values": torch.randn(2, 3, 32, 32), "labels": classes},
        "spectra": {"input_features": torch.randn(2, 8, 24), "labels": tokens},
        "sound": {"input_values": torch.randn(2, 70), "labels": classes},
    }[kind]


def outcome(torch, model, run, inputs):
    """The logits, and all the gradients as one vector."""
    model.zero_grad()
    result = run(**inputs)
    result.loss.backward()
    grads = [it.grad.flatten() for it in model.parameters() if it.grad is not None]
    return result.logits.detach().double(), torch.cat(grads).double()


def cast(inputs, dtype):
    return {name: it.to(dtype) if it.is_floating_point() else it for name, it in inputs.items()}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(
            name, dtype, marks=[] if name in ALWAYS and dtype == "bfloat16" else pytest.mark.models
        )
        for name in MODELS
        for dtype in ("float32", "bfloat16")
    ],
)
def test_results_and_gradients(torch, backend, model_code, name, dtype):  # noqa: F811
    class_name, kind, config = MODELS[name]
    made, dtype = getattr(model_code(name), class_name), getattr(torch, dtype)
    # Without dropout, so that the runs can be compared.
    model = made(made.config_class(**config)).eval().to(dtype)
    inputs = cast(inputs_of(torch, kind), dtype)
    wide = copy.deepcopy(model).float()
    exact = outcome(torch, wide, wide, cast(inputs, torch.float32))
    eager = outcome(torch, model, model, inputs)
    found = outcome(torch, model, backend.compile(model), inputs)
    for ours, theirs, right in zip(found, eager, exact, strict=True):
        assert (ours - right).norm() <= max(2 * (theirs - right).norm(), 2e-5 * right.norm())
    kernels, _, left = map(sum, zip(*backend.counts, strict=True))
    assert kernels > left, backend.report


@pytest.mark.models
def test_a_pretrained_model_gives_eagers_text(torch, backend):
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer("The three primary colors are", return_tensors="pt")

    def text():
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])

    expected = text()
    model.forward = backend.compile(model.forward)
    assert text() == expected
    assert "mm" not in backend.left and len(backend.counts) <= 3

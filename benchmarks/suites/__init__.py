"""Every suite, by name."""

from cases import Suite

from . import (
    attention,
    attention_variants,
    convolution,
    embedding,
    fused,
    gemm,
    group_norm,
    logits,
    paged,
    rope,
    rows,
    unseen,
    windows,
)
from .between import between

SUITES = {
    "rope_between": Suite(between(rope.miopen_cases)),
    "group_norm_between": Suite(between(group_norm.apex_cases)),
    "rope": Suite(rope.miopen_cases, has_backward=True),
    "rope_other": Suite(rope.other_cases, has_backward=True),
    "group_norm": Suite(group_norm.apex_cases, has_backward=True),
    "group_norm_other": Suite(group_norm.other_cases, has_backward=True),
    "rows": Suite(rows.cases),
    "gemm": Suite(gemm.listed_cases, "cuBLAS", as_speed=True),
    "gemm_random": Suite(gemm.random_cases, "cuBLAS", as_speed=True),
    "gemm_layouts": Suite(gemm.layout_cases, "cuBLAS", as_speed=True),
    "gemm_tf32": Suite(gemm.tf32_cases, "cuBLAS", as_speed=True),
    "gemm_gelu": Suite(gemm.gelu_cases, "cuBLASLt", as_speed=True),
    "gemm_fp8": Suite(gemm.fp8_cases, "torch._scaled_mm", as_speed=True),
    "swiglu": Suite(fused.swiglu_cases, "cuBLAS's bare GEMM"),
    "qkv_rope": Suite(fused.qkv_rope_cases, "cuBLAS's bare GEMM"),
    "unseen": Suite(unseen.cases, "the nearest library op"),
    "attention": Suite(attention.listed_cases, "cuDNN", as_speed=True),
    "attention_other": Suite(attention.other_cases, "cuDNN", as_speed=True),
    "attention_training": Suite(attention.training_cases, "cuDNN"),
    "attention_mma": Suite(attention.mma_cases, "FlashAttention-2", as_speed=True),
    "attention_variants": Suite(attention_variants.cases, "FlexAttention", as_speed=True),
    "paged_attention": Suite(paged.cases, "torch's best on unpaged keys"),
    "gemm_row_max": Suite(logits.row_max_cases, "kgen's bare GEMM"),
    "linear_cross_entropy": Suite(logits.loss_cases, "torch.compile"),
    "conv": Suite(convolution.listed_cases, "cuDNN", as_speed=True),
    "conv_other": Suite(convolution.other_cases, "cuDNN", as_speed=True),
    "conv_gradients": Suite(convolution.gradient_cases, "cuDNN", as_speed=True),
    "resnet_block": Suite(convolution.block_cases, "torch.compile", as_speed=True),
    "windows": Suite(windows.cases, "torch.compile", as_speed=True),
    "embedding_gradient": Suite(embedding.cases, "torch"),
}

"""Fits vLLM's latent attention to weights that change, and to a host without nvcc.

To decode, vLLM never expands the cached latents. It multiplies the queries by the keys' half of `kv_b_proj`, and what
they have attended to by the values' half.
"""

import functools

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding

from spmd_rl.errors import RunError
from spmd_rl.model.latent_attention import LATENT_NORM_EPS


def gpu_arguments() -> dict[str, object]:
    """Have Triton decode, and vLLM's own build of FlashAttention read prompts. Its first choices may need nvcc."""
    return {"attention_backend": "TRITON_MLA", "attention_config": {"mla_prefill_backend": "FLASH_ATTN"}}


def install(vllm_model: torch.nn.Module) -> None:
    """This must come before vLLM processes the loaded weights."""
    blocks = [module for module in vllm_model.modules() if isinstance(module, MultiHeadLatentAttentionWrapper)]
    if not blocks:
        raise RunError("vLLM built the model without its latent attention; unset VLLM_MLA_DISABLE")
    for block in blocks:
        layer = block.mla_attn
        layer.process_weights_after_loading = functools.partial(_view_halves, layer)
        layer.impl._use_flashinfer_concat_mla_k = False
        block.kv_a_layernorm.variance_epsilon = LATENT_NORM_EPS
        if block.q_lora_rank is not None:
            block.q_a_layernorm.variance_epsilon = LATENT_NORM_EPS
            block.fused_qkv_a_proj._use_min_latency_gemm = False  # that kernel would pass an adapter by
        if isinstance(block.rotary_emb, DeepseekScalingRotaryEmbedding):
            block.rotary_emb.forward = functools.partial(_rotate_without_flashinfer, block.rotary_emb)


def _view_halves(layer: MLAAttention) -> None:
    """Make the two halves views of the weight, so that they follow every update. vLLM's own may be copies."""
    by_head = layer.kv_b_proj.weight.data.unflatten(0, (layer.num_heads, -1))
    for_keys, for_values = by_head.split([layer.qk_nope_head_dim, layer.v_head_dim], 1)
    layer.W_UK_T = for_keys  # [heads, plain part of a key, latent]
    layer.W_UV = for_values.mT  # [heads, latent, value]


def _rotate_without_flashinfer(
    rope: DeepseekScalingRotaryEmbedding, positions: Tensor, query: Tensor, key: Tensor
) -> tuple[Tensor, Tensor]:
    """Where FlashInfer is installed, the angles are kept in fp32, and the results would be too."""
    rotated_query, rotated_key = rope.forward_native(positions, query, key)
    return rotated_query.to(query.dtype), rotated_key.to(key.dtype)


def add_low_rank(
    first: Tensor,
    second: Tensor,
    scale: float,
    inputs: Tensor,
    output: Tensor,
    qk_nope_head_dim: int,
    is_query: bool,
    gather_dcp: bool,
) -> None:
    """Add what an adapter of `kv_b_proj`, with the factors A (`first`) and B, adds to the product with one half.

    vLLM gives the other arguments. `inputs` are [heads, tokens, size], and `output` is [tokens, heads, size].
    """
    by_head = second.unflatten(0, (len(inputs), -1))
    if is_query:
        change = inputs @ by_head[:, :qk_nope_head_dim] @ first
    else:
        change = inputs @ first.T @ by_head[:, qk_nope_head_dim:].mT
    output.add_(change.transpose(0, 1), alpha=scale)

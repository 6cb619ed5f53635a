"""One kernel between a shared QKV projection and attention, where vLLM has up to five. It is the trainer's too."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from spmd_rl.generator.decode_attention import typed
from spmd_rl.kernels.heads import heads
from spmd_rl.model.architecture import Architecture


def apply(module: torch.nn.Module, model: Architecture) -> None:
    """After the weights, and before CUDA graphs are captured. Other kinds of heads, and streamed ones, stay vLLM's."""
    layers: list[Any] = [each for each in module.modules() if hasattr(getattr(each, "qkv_proj", None), "reordering")]
    for layer in layers if model.ropes and model.has_plain_heads and not model.has_sinks else ():
        layer.qkv_proj.reordering.remove()
        layer.attend = functools.partial(_attend, layer, model.has_qk_norm, model.norm_eps)
        layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    return layer.o_proj(layer.attend(positions, layer.qkv_proj(hidden_states)[0]))[0]


def _attend(layer: Any, has_norms: bool, eps: float, positions: Tensor, mixed: Tensor) -> Tensor:
    """All between the two projections."""
    _, attention, cache, slots = get_attention_context(layer.attn.layer_name)
    # Other kernels' caches have other layouts, and vLLM writes those.
    into = (typed(cache), slots) if slots is not None and isinstance(attention.impl, FlashAttentionImpl) else None
    norms = (layer.q_norm.weight, layer.k_norm.weight, eps) if has_norms else None
    found = heads(mixed, attention.num_kv_heads, layer.rotary_emb.cos_sin_cache, norms, positions, into)
    query, key, value = (each.flatten(1) for each in found)
    return attention(query, None, None) if into else attention(query, key, value)

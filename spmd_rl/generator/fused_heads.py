"""One kernel between a QKV projection and attention, where vLLM has up to five. It is the trainer's too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context

from spmd_rl.generator.attention import Pass
from spmd_rl.generator.sharing import has_megatrons_order
from spmd_rl.kernels.heads import HeadNorms, split_heads
from spmd_rl.model.architecture import Architecture

if TYPE_CHECKING:
    from vllm.model_executor.models.llama import LlamaAttention

type AttentionBlock = LlamaAttention  # or another family's with the same parts


def install(vllm_model: torch.nn.Module, model: Architecture) -> None:
    """Give each attention block the method `attend`, which is all that lies between its two projections.

    This must come after the weights, and before CUDA graphs are captured.
    """
    norms = model.attention.has_qk_norm, model.norm_eps, model.norm_offset
    for block in attention_blocks(vllm_model, model):
        set_attend(block, functools.partial(_attend, block, *norms))


def attention_blocks(vllm_model: torch.nn.Module, model: Architecture) -> Iterator[AttentionBlock]:
    for layer in model.layers_with("attention"):
        weight_name = model.names(f"decoder.layers.{layer}.self_attention.linear_qkv.weight").served
        yield vllm_model.get_submodule(weight_name.removesuffix(".qkv_proj.weight"))


def set_attend(block: AttentionBlock, attend: Callable[[Tensor, Tensor], Tensor]) -> None:
    """`attend` takes the positions and the QKV projection's output, whose heads are in the order of its weight."""
    if has_megatrons_order(block.qkv_proj):
        block.qkv_proj.reordering.remove()
    block.attend = attend
    block.forward = functools.partial(_forward, block)


def _forward(block: AttentionBlock, positions: Tensor, hidden_states: Tensor, **_options: object) -> Tensor:
    mixed, _ = block.qkv_proj(hidden_states)
    output, _ = block.o_proj(block.attend(positions, mixed))
    return output


def _attend(
    block: AttentionBlock, has_norms: bool, eps: float, offset: int, positions: Tensor, mixed: Tensor
) -> Tensor:
    step, attention, memory, _ = get_attention_context(block.attn.layer_name)
    into = None
    if isinstance(step, Pass):  # a trial has no cache, and vLLM's own attention writes its cache itself
        into = attention.impl.slots_in(memory, step)
    norms = None
    if has_norms:
        norms = HeadNorms(block.q_norm.weight, block.k_norm.weight, eps, offset)

    rotations = block.rotary_emb.cos_sin_cache
    is_by_group = has_megatrons_order(block.qkv_proj)
    query, key, value = split_heads(mixed, attention.num_kv_heads, rotations, norms, positions, into, is_by_group)
    if into is None:
        return attention(query.flatten(1), key.flatten(1), value.flatten(1))
    return attention.impl.attend(query, into.cache, step, mixed.new_empty(query.shape)).flatten(1)

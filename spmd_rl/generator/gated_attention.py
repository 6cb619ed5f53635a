"""Lets the decode pass compute the projections of an attention block with a gate. What lies between stays vLLM's."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spmd_rl.generator.fused_heads import attention_blocks, set_attend
from spmd_rl.generator.sharing import has_megatrons_order, in_vllms_order
from spmd_rl.model.architecture import Architecture

if TYPE_CHECKING:
    from vllm.model_executor.models.qwen3_next import Qwen3NextAttention


def install(vllm_model: torch.nn.Module, model: Architecture) -> None:
    """Give each attention block the method `attend`, as `fused_heads` does for those without a gate."""
    for block in attention_blocks(vllm_model, model):
        set_attend(block, functools.partial(_attend, block))


def _attend(block: Qwen3NextAttention, positions: Tensor, mixed: Tensor) -> Tensor:
    if has_megatrons_order(block.qkv_proj):
        mixed = in_vllms_order(block.qkv_proj, mixed)
    query, key, value, gate = block._project_qkv_gate(mixed, positions)
    return block.attn(query, key, value) * gate.sigmoid()

"""Our kernel for the decode step of vLLM's delta net layers. A pass with a prompt in it stays vLLM's.

vLLM lays out the room for the pending tokens, but its own way to use that is switched off. That loses them when a
sequence that has decoded goes through the kernels for prompts, as after a piece of one token in the middle of a prompt.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from spmd_rl.compat.vllm import narrow_pending
from spmd_rl.kernels.delta_step import Memory, Weights, delta_step, settle_states
from spmd_rl.model.architecture import Architecture
from spmd_rl.model.delta_net import PENDING_ROOM

if TYPE_CHECKING:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention as Layer
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata


def engine_arguments() -> dict[str, object]:
    """Have vLLM lay out the room for the pending tokens."""
    narrow_pending.apply()
    return {"use_replayssm": True, "replayssm_buffer_len": PENDING_ROOM}


def install(vllm_model: torch.nn.Module, model: Architecture) -> None:
    """The engine needs the `engine_arguments`. This must come before the cache is laid out."""
    for number in model.layers_with("mixer"):
        weight_name = model.names(f"decoder.layers.{number}.mixer.out_proj.weight").served
        layer: Layer = vllm_model.get_submodule(weight_name.removesuffix(".out_proj.weight"))
        layer.use_replayssm = False
        layer.forward = functools.partial(_forward, layer, layer.forward)


def only_decodes(layer: Layer) -> bool:
    """Whether each sequence of the current pass has a state, and one new token. A trial pass has no cache."""
    step = _step_of(layer)
    return step is not None and step.num_prefills == 0


def decode(layer: Layer, projected: Tensor, rates: Tensor) -> Tensor:
    """Compute all that lies between the layer's projections, in a pass that `only_decodes`."""
    step = _step_of(layer)
    assert step is not None
    weights = Weights(layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.norm.weight, layer.norm.eps)
    slots = step.non_spec_state_indices_tensor[: step.num_actual_tokens]
    return delta_step(projected.contiguous(), rates.contiguous(), weights, _memory_of(layer), slots)


def _forward(layer: Layer, vllms_forward: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
    if only_decodes(layer):  # and the run has no decode pass
        projected, _ = layer.in_proj_qkvz(hidden_states)
        rates, _ = layer.in_proj_ba(hidden_states)
        output, _ = layer.out_proj(decode(layer, projected, rates))
        return output
    step = _step_of(layer)
    if step is not None:
        has_state = step.has_initial_state
        settle_states(_memory_of(layer), step.non_spec_state_indices_tensor[: len(has_state)], has_state)
    return vllms_forward(hidden_states)


def _step_of(layer: Layer) -> GDNAttentionMetadata | None:
    return (get_forward_context().attn_metadata or {}).get(layer.prefix)


def _memory_of(layer: Layer) -> Memory:
    recent, *others, _vllms_counts = layer.kv_cache
    if not is_conv_state_dim_first():
        recent = recent.mT
    return Memory(recent, *others)

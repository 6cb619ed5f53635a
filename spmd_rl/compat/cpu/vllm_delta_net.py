"""On a CPU, vLLM's gated delta net calls compiled kernels, and only for 16-bit types. This is the same in torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spmd_rl.model.delta_net import delta_rule, rates


def _forward(layer: Any, hidden_states: Tensor) -> Tensor:
    """Requests with equally many new tokens go in one call."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    keys, width = layer.key_dim // layer.tp_size, layer.value_dim // layer.tp_size
    mixed, gate = layer.in_proj_qkvz(hidden_states)[0].split([2 * keys + width, width], 1)
    b, a = layer.in_proj_ba(hidden_states)[0].chunk(2, 1)
    given = rates(b, a, layer.A_log, layer.dt_bias)
    output = torch.zeros_like(gate := gate.unflatten(1, (-1, layer.head_v_dim)))
    if (steps := get_forward_context().attn_metadata) is None:
        return layer._output_projection(output, gate)
    step, (recent, states) = steps[layer.prefix], layer.kv_cache[:2]
    recent, counts = recent if is_conv_state_dim_first() else recent.mT, step.non_spec_query_start_loc.diff()
    for count in counts[counts > 0].unique().tolist():
        requests = (counts == count).nonzero()[:, 0]
        slots = step.non_spec_state_indices_tensor[requests].long()
        if step.has_initial_state is not None:
            new = slots[~step.has_initial_state[requests]]
            recent[new], states[new] = 0, 0
        rows = step.non_spec_query_start_loc[requests, None] + torch.arange(count)
        inputs = torch.cat([recent[slots], mixed[rows].mT], 2)
        convolved = functional.silu(functional.conv1d(inputs, layer.conv1d.weight, groups=inputs.shape[1])).mT
        sizes = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
        parts = zip(convolved.split([keys, keys, width], 2), sizes, strict=True)
        query, key, value = (part.unflatten(2, (-1, size)) for part, size in parts)
        output[rows], last = delta_rule(query, key, value, given[0][rows], given[1][rows], states[slots].mT)
        recent[slots], states[slots] = inputs[:, :, count:], last.mT.to(states.dtype)
    return layer._output_projection(output, gate)


def apply() -> None:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    QwenGatedDeltaNetAttention.forward_cpu = _forward

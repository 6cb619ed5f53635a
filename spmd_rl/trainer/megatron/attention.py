"""Causal attention over a packed micro-batch, with RoPE by each token's own position."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spmd_rl.kernels.heads import trained_heads
from spmd_rl.kernels.packed_attention import Reach, Segments, packed_attention
from spmd_rl.kernels.plain import fused, masked_attention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.trainer.megatron.context_parallel import to_all_heads, to_all_tokens
from spmd_rl.trainer.microbatch import MicroBatch


@dataclass(kw_only=True)
class Layout(PackedSeqParams):
    """All that attention needs to know of a micro-batch, so that no layer has to ask the device for anything."""

    host: MicroBatch
    rotations: dict[str | None, Tensor]  # for each RoPE, [this rank's tokens, size] fp32: the cosines, then the sines
    segments: Segments | None = None  # which the first layer that needs them works out
    recurrence: Any = None  # what the first mixer works out for all
    routes: Tensor | None = None  # [this rank's tokens, layers, chosen experts] the generator's, or -1
    differences: dict[int, Tensor] = field(default_factory=dict)  # by layer, how many of those differ, and of how many


class Rope:
    """Rotation angles, from the frequencies that the checkpoint's configuration prescribes."""

    def __init__(self, model: Pretrained, device: torch.device) -> None:
        self._kinds = {None: (torch.zeros(model.head_dim // 2, device=device), 1.0)} if not model.ropes else {}
        for kind, rope in model.ropes.items():
            if rope["rope_type"] == "default":
                size = int(model.head_dim * rope.get("partial_rotary_factor", 1))
                frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
            else:
                compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
                frequencies, scale = compute(model.config, torch.device("cpu"), layer_type=kind)
            self._kinds[kind] = frequencies.to(device), scale  # type: ignore[index]

    def __call__(self, positions: Tensor) -> dict[str | None, Tensor]:
        angles = ((kind, positions[:, None] * frequencies, scale) for kind, (frequencies, scale) in self._kinds.items())
        return {kind: torch.cat([each.cos(), each.sin()], 1) * scale for kind, each, scale in angles}


class PackedSelfAttention(SelfAttention):
    """Megatron's projections around our attention.

    Without Transformer Engine, Megatron's own attention refuses packed input, and its RoPE waits for the host.
    """

    def __init__(self, *args: Any, model: Pretrained, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        number, self.sinks = self.layer_number - 1, None
        self._rope, self._window, self._scale = model.rope_of(number), model.window(number), model.attention_scale
        self._habits = model.has_attention_gate, model.norm_offset, model.norm_eps
        self._is_plain = model.has_plain_heads
        if model.has_sinks:
            self.sinks = torch.nn.Parameter(torch.zeros(self.num_attention_heads_per_partition, dtype=model.dtype))
            set_tensor_model_parallel_attributes(self.sinks, True, 0, 1)

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: Layout, **__: Any) -> Any:
        layout, mixed = packed_seq_params, self.linear_qkv(hidden_states)[0].flatten(1)
        query, key, value, gate = self._heads(mixed, layout.rotations[self._rope])
        attend = _flash_attention if query.is_cuda and query.dtype == torch.bfloat16 else _attention_by_segment
        group = self.pg_collection.cp
        sinks = None if self.sinks is None else self.sinks.chunk(group.size())[group.rank()]
        reach = Reach(self._window, self._scale, sinks)
        if group.size() == 1:
            attended = attend(query, key, value, layout, reach)
        else:
            query, key, value = (to_all_tokens(heads, group) for heads in (query, key, value))
            attended = to_all_heads(attend(query, key, value, layout, reach), group)
        return self.linear_proj((attended if gate is None else attended * gate).reshape(len(mixed), 1, -1))

    def _heads(self, mixed: Tensor, rotations: Tensor) -> tuple[Any, ...]:
        config, groups = self.config, self.num_query_groups_per_partition
        norms: Any = (self.q_layernorm.weight, self.k_layernorm.weight) if config.qk_layernorm else None
        if mixed.is_cuda and self._is_plain:
            return *trained_heads(mixed, groups, rotations, norms and (*norms, config.layernorm_epsilon)), None
        query_norm, key_norm = norms or (None, None)
        grouped = mixed.view(len(mixed), groups, -1, config.kv_channels)
        return _any_heads(grouped, rotations, query_norm, key_norm, *self._habits)


@fused
def _any_heads(
    grouped: Tensor,
    rotations: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    has_gate: bool,
    offset: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Split, normalize and rotate. Each key/value group holds its query heads, then its key, then its value."""
    cos, sin = rotations[:, None].chunk(2, 2)

    def rotated(heads: Tensor, norm: Tensor | None) -> Tensor:
        heads = heads.flatten(1, 2).float()
        if norm is not None:
            heads = heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + eps) * (norm.float() + offset)
        first, second, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(grouped.dtype)

    query, key, value = grouped.split([grouped.shape[2] - 2, 1, 1], 2)
    query, gate = (query[:, :, ::2], query[:, :, 1::2].flatten(1, 2).sigmoid()) if has_gate else (query, None)
    return rotated(query, query_norm), rotated(key, key_norm), value.squeeze(2).contiguous(), gate


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, reach: Reach) -> Tensor:
    if layout.segments is None:
        _, groups, size = key.shape
        layout.segments = Segments(layout.host.query_bounds, layout.host.prefixes, groups, size, key.device)
    return packed_attention(query, key, value, layout.segments, reach)


def _attention_by_segment(query: Tensor, key: Tensor, value: Tensor, layout: Layout, reach: Reach) -> Tensor:
    def segments(tensor: Tensor) -> tuple[Tensor, ...]:  # each is [1, heads, length, dim]
        return tensor.transpose(0, 1)[None].split(np.diff(layout.host.query_bounds).tolist(), 2)

    # By way of fp32, so that the gradients of a prefix's copies are summed in it.
    outputs, keys, values = [], segments(key.float()), segments(value.float())
    for at, (q, prefix) in enumerate(zip(segments(query), layout.host.prefixes, strict=True)):
        k, v = ((x[at] if prefix < 0 else torch.cat([x[prefix], x[at]], 2)).to(q.dtype) for x in (keys, values))
        shared, visible = k.shape[2] - q.shape[2], None
        if shared or reach.window or reach.sinks is not None:
            visible = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(shared)
            visible = visible.triu(shared - reach.window + 1) if reach.window else visible
        outputs.append(masked_attention(q, k, v, visible, reach.scale, reach.sinks))
    return torch.cat(outputs, 2)[0].transpose(0, 1)

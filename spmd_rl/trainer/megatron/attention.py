"""Causal attention over a packed micro-batch, with RoPE by each token's own position."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spmd_rl.kernels import fused
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.trainer.megatron.context_parallel import to_all_heads, to_all_tokens
from spmd_rl.trainer.microbatch import MicroBatch


@dataclass(kw_only=True)
class Layout(PackedSeqParams):
    """All that attention needs to know of a micro-batch, so that no layer has to ask the device for anything."""

    host: MicroBatch
    positions: Tensor  # [this context-parallel rank's tokens]
    key_rows: Tensor | None  # None if no prefix is shared, and so each segment sees just itself
    cos: Tensor  # [those tokens, 1, head_dim / 2] fp32
    sin: Tensor


class Rope:
    """Rotation angles, from the frequencies that the checkpoint's configuration prescribes."""

    def __init__(self, model: Pretrained, device: torch.device) -> None:
        if model.rope is None:
            frequencies, self._scale = torch.zeros(model.head_dim // 2), 1.0
        elif (kind := model.rope["rope_type"]) == "default":
            exponents = torch.arange(0, model.head_dim, 2, dtype=torch.float32) / model.head_dim
            frequencies, self._scale = 1.0 / model.rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](model.config, torch.device("cpu"))
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None, None] * self._frequencies
        return angles.cos() * self._scale, angles.sin() * self._scale


class PackedSelfAttention(SelfAttention):
    """Megatron's projections around our attention.

    Without Transformer Engine, Megatron's own attention refuses packed input, and its RoPE waits for the host.
    """

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: Layout, **__: Any) -> Any:
        layout = packed_seq_params
        mixed, _bias = self.linear_qkv(hidden_states)  # [tokens, 1, width]
        norms = (self.q_layernorm.weight, self.k_layernorm.weight) if self.config.qk_layernorm else (None, None)
        groups, eps = self.num_query_groups_per_partition, self.config.layernorm_epsilon
        query, key, value = _heads(mixed, layout.cos, layout.sin, groups, eps, *norms)
        attend = _flash_attention if query.is_cuda and query.dtype == torch.bfloat16 else _attention_by_segment
        if (group := self.pg_collection.cp).size() == 1:
            attended = attend(query, key, value, layout)
        else:
            query, key, value = (to_all_tokens(heads, group) for heads in (query, key, value))
            attended = to_all_heads(attend(query, key, value, layout), group)
        return self.linear_proj(attended.reshape(len(mixed), 1, -1))


@fused
def _heads(
    mixed: Tensor, cos: Tensor, sin: Tensor, groups: int, eps: float, query_norm: Tensor | None, key_norm: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Split, normalize and rotate. Each key/value group holds its query heads, then its key, then its value."""

    def rotated(heads: Tensor, norm: Tensor | None) -> Tensor:
        heads = heads.flatten(1, 2).float()
        if norm is not None:
            heads = heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + eps) * norm.float()
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(mixed.dtype)

    grouped = mixed.view(mixed.shape[0], groups, -1, 2 * cos.shape[2])
    query, key, value = grouped.split([grouped.shape[2] - 2, 1, 1], 2)
    return rotated(query, query_norm), rotated(key, key_norm), value.squeeze(2).contiguous()


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    """With more keys than queries, the kernel aligns its causal mask at the end: a tail sees all of its prefix."""
    attend = functools.partial(
        varlen_attn,
        cu_seq_q=layout.cu_seqlens_q,
        cu_seq_k=layout.cu_seqlens_kv,
        max_q=layout.max_seqlen_q,
        max_k=layout.max_seqlen_kv,
        window_size=(-1, 0),
        enable_gqa=True,
    )
    if (rows := layout.key_rows) is None:
        return attend(query, key, value)  # type: ignore[return-value]

    # The repeated prefixes can be many times the micro-batch, so the backward pass repeats them anew.
    keys, values = _repeated(key, value, rows)
    originals = {keys.data_ptr(): key.detach(), values.data_ptr(): value.detach()}

    def pack(saved: Tensor) -> Any:
        original = originals.get(saved.data_ptr())
        return (saved.detach(), False) if original is None else (original, True)

    def unpack(packed: Any) -> Tensor:
        tensor, is_original = packed
        return tensor.index_select(0, rows) if is_original else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return attend(query, keys, values)  # type: ignore[return-value]


@fused
def _repeated(key: Tensor, value: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    # By way of fp32, so that the gradients of a prefix's copies are summed in it.
    return key.float()[rows].to(key.dtype), value.float()[rows].to(value.dtype)


def _attention_by_segment(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    if layout.key_rows is not None:
        key, value = _repeated(key, value, layout.key_rows)

    def segments(tensor: Tensor, bounds: Any) -> tuple[Tensor, ...]:  # each is [1, heads, length, dim]
        return tensor.transpose(0, 1)[None].split([int(end - start) for start, end in itertools.pairwise(bounds)], 2)

    outputs = []
    keys, values = segments(key, layout.host.key_bounds), segments(value, layout.host.key_bounds)
    for q, k, v in zip(segments(query, layout.host.query_bounds), keys, values, strict=True):
        prefix = k.shape[2] - q.shape[2]
        visible = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(prefix) if prefix else None
        outputs.append(functional.scaled_dot_product_attention(q, k, v, visible, is_causal=not prefix, enable_gqa=True))
    return torch.cat(outputs, 2)[0].transpose(0, 1)

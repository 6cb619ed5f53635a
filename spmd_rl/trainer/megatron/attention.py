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
    key_rows: Tensor | None  # None if no prefix is shared, and so each segment sees just itself
    rotations: dict[str | None, Tensor]  # for each RoPE, [this rank's tokens, size] fp32: the cosines, then the sines
    recurrence: Any = None  # what the first mixer works out for all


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

    def __init__(self, *args: Any, window: int | None, rope: str | None, scale: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rope, self._reach = rope, {"window": window, "scale": scale}

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: Layout, **__: Any) -> Any:
        layout, config = packed_seq_params, self.config
        mixed, _bias = self.linear_qkv(hidden_states)  # [tokens, 1, width]
        grouped = mixed.view(len(mixed), self.num_query_groups_per_partition, -1, config.kv_channels)
        norms = (self.q_layernorm.weight, self.k_layernorm.weight) if config.qk_layernorm else (None, None)
        habits = config.attention_output_gate, config.layernorm_zero_centered_gamma, config.layernorm_epsilon
        query, key, value, gate = _heads(grouped, layout.rotations[self._rope], *norms, *habits)
        attend = _flash_attention if query.is_cuda and query.dtype == torch.bfloat16 else _attention_by_segment
        if (group := self.pg_collection.cp).size() == 1:
            attended = attend(query, key, value, layout, **self._reach)
        else:
            query, key, value = (to_all_tokens(heads, group) for heads in (query, key, value))
            attended = to_all_heads(attend(query, key, value, layout, **self._reach), group)
        return self.linear_proj((attended if gate is None else attended * gate).reshape(len(mixed), 1, -1))


@fused
def _heads(
    grouped: Tensor,
    rotations: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    has_gate: bool,
    has_offset: bool,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Split, normalize and rotate. Each key/value group holds its query heads, then its key, then its value."""
    cos, sin = rotations[:, None].chunk(2, 2)

    def rotated(heads: Tensor, norm: Tensor | None) -> Tensor:
        heads = heads.flatten(1, 2).float()
        if norm is not None:
            heads = heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + eps) * (norm.float() + int(has_offset))
        first, second, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(grouped.dtype)

    query, key, value = grouped.split([grouped.shape[2] - 2, 1, 1], 2)
    query, gate = (query[:, :, ::2], query[:, :, 1::2].flatten(1, 2).sigmoid()) if has_gate else (query, None)
    return rotated(query, query_norm), rotated(key, key_norm), value.squeeze(2).contiguous(), gate


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None, scale: float
) -> Tensor:
    """With more keys than queries, the kernel aligns its causal mask at the end: a tail sees all of its prefix."""
    attend = functools.partial(
        varlen_attn,
        cu_seq_q=layout.cu_seqlens_q,
        cu_seq_k=layout.cu_seqlens_kv,
        max_q=layout.max_seqlen_q,
        max_k=layout.max_seqlen_kv,
        window_size=(window - 1 if window else -1, 0),
        scale=scale,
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


def _attention_by_segment(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None, scale: float
) -> Tensor:
    if layout.key_rows is not None:
        key, value = _repeated(key, value, layout.key_rows)

    def segments(tensor: Tensor, bounds: Any) -> tuple[Tensor, ...]:  # each is [1, heads, length, dim]
        return tensor.transpose(0, 1)[None].split([int(end - start) for start, end in itertools.pairwise(bounds)], 2)

    outputs = []
    keys, values = segments(key, layout.host.key_bounds), segments(value, layout.host.key_bounds)
    for q, k, v in zip(segments(query, layout.host.query_bounds), keys, values, strict=True):
        prefix = k.shape[2] - q.shape[2]
        visible = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(prefix) if prefix or window else None
        if visible is not None and window:
            visible = visible.triu(prefix - window + 1)
        options: dict[str, Any] = {"is_causal": visible is None, "scale": scale, "enable_gqa": True}
        outputs.append(functional.scaled_dot_product_attention(q, k, v, visible, **options))
    return torch.cat(outputs, 2)[0].transpose(0, 1)

"""Causal attention over a packed micro-batch, with RoPE by each token's own position."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spmd_rl.batch import Ints
from spmd_rl.kernels.heads import HeadNorms, split_heads_with_gradients
from spmd_rl.kernels.packed_attention import AttentionOptions, Segments, packed_attention
from spmd_rl.kernels.plain import fused, masked_attention
from spmd_rl.losses.base import send_to_device
from spmd_rl.model.picture_tokens import picture_runs
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fast_paths import FastPath, FastPaths
from spmd_rl.trainer.megatron.across_layers import lend
from spmd_rl.trainer.megatron.context_parallel import to_all_heads, to_all_tokens
from spmd_rl.trainer.megatron.packed_params import PackedParams

type _Attend = Callable[[Tensor, Tensor, Tensor, PackedParams, AttentionOptions], Tensor]


class _Frequencies(NamedTuple):
    values: Tensor  # [half the rotated size]
    scale: float  # of the cosines and sines


class Rope:
    """Rotation angles, from the frequencies that the checkpoint's configuration prescribes."""

    def __init__(self, model: Pretrained, device: torch.device) -> None:
        attention = model.attention
        self._frequencies: dict[str | None, _Frequencies] = {}
        if not attention.ropes:  # then every angle is 0
            self._frequencies[None] = _Frequencies(torch.zeros(attention.head_dim // 2, device=device), 1.0)
        for layer_type, rope in attention.ropes.items():
            if rope["rope_type"] == "default":
                size = int(attention.rope_head_dim * rope.get("partial_rotary_factor", 1))
                values = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
                scale = 1.0
            else:
                compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
                values, scale = compute(model.config, torch.device("cpu"), layer_type=layer_type)
            self._frequencies[layer_type] = _Frequencies(values.to(device), scale)
        self._axes = torch.tensor(model.vision.rope_axes if model.vision else (), dtype=torch.int64, device=device)

    def __call__(self, positions: Tensor) -> dict[str | None, Tensor]:
        """Return the `rotations` of `PackedParams` for these positions, which are [tokens] or [tokens, 3 axes]."""
        by_frequency = positions[:, None] if positions.ndim == 1 else positions[:, self._axes]
        rotations = {}
        for layer_type, frequencies in self._frequencies.items():
            angles = by_frequency * frequencies.values
            rotations[layer_type] = torch.cat([angles.cos(), angles.sin()], 1) * frequencies.scale
        return rotations


class PackedSelfAttention(SelfAttention):
    """Megatron's projections around our attention.

    Without Transformer Engine, Megatron's own attention refuses packed input, and its RoPE waits for the host.
    """

    def __init__(
        self, config: TransformerConfig, layer_number: int, model: Pretrained, fast_paths: FastPaths, **kwargs: object
    ) -> None:
        layer = layer_number - 1
        block = model.attention_in(layer)
        if (block.groups, block.head_dim) != (config.num_query_groups, config.kv_channels):
            config = copy.copy(config)
            config.num_query_groups = block.groups
            config.kv_channels = block.head_dim
        super().__init__(config=config, layer_number=layer_number, **kwargs)
        self._block = block
        self._rope_key = self._block.rope_key(layer)
        self._window = self._block.windows[layer]
        self._norm_offset = model.norm_offset
        self._norm_eps = model.norm_eps
        self._has_fused_heads = FastPath.TRAINER_HEADS in fast_paths
        self._attend: _Attend = attend_in_kernel if FastPath.TRAINER_ATTENTION in fast_paths else attend_by_segment
        if model.vision is not None and model.vision.attends_both_ways_with(self._window):
            self._attend = functools.partial(_attend_both_ways_in_pictures, self._attend)
        self.sinks = None
        if self._block.has_sinks:
            self.sinks = torch.nn.Parameter(torch.zeros(self.num_attention_heads_per_partition, dtype=model.dtype))
            set_tensor_model_parallel_attributes(self.sinks, True, 0, 1)

    def forward(
        self, hidden_states: Tensor, *_: object, packed_seq_params: PackedParams, **__: object
    ) -> tuple[Tensor, Tensor | None]:
        """Collective over the TP and CP ranks. Return the output, and a bias that is still to be added."""
        mixed, _bias = self.linear_qkv(hidden_states)
        mixed = mixed.flatten(1)
        query, key, value, gate = self._find_heads(mixed, packed_seq_params)

        group = self.pg_collection.cp
        sinks = None if self.sinks is None else self.sinks.chunk(group.size())[group.rank()]
        options = AttentionOptions(self._window, self._block.scale, sinks)
        if group.size() == 1:
            attended = self._attend(query, key, value, packed_seq_params, options)
        else:
            query, key, value = (to_all_tokens(heads, group) for heads in (query, key, value))
            attended = to_all_heads(self._attend(query, key, value, packed_seq_params, options), group)

        if gate is not None:
            attended = attended * gate
        return self.linear_proj(attended.reshape(len(mixed), 1, -1))

    def _find_heads(self, mixed: Tensor, packed: PackedParams) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return what `_split_heads` does, also in a layer that borrows or lends its keys and values."""
        block = self._block
        rotations = packed.rotations[self._rope_key]
        if block.borrows_cache:
            heads = functional.pad(mixed.view(len(mixed), 1, -1, block.head_dim), (0, 0, 0, 2))  # a key and a value
            norm = self.q_layernorm.weight
            query, *_ = _split_any_heads(heads, rotations, norm, None, False, self._norm_offset, self._norm_eps)
            return query, *packed.lent[block.layer_types[self.layer_number - 1]], None
        query, key, value, gate = self._split_heads(mixed, rotations)
        if block.lends_cache:
            key, value = lend(packed, block.layer_types[self.layer_number - 1], key, value)
        return query, key, value, gate

    def _split_heads(self, mixed: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the queries, keys, values and any gates, each [tokens, heads, size]."""
        groups = self.num_query_groups_per_partition
        query_norm = key_norm = norms = None
        if self._block.has_qk_norm:
            query_norm = self.q_layernorm.weight
            key_norm = self.k_layernorm.weight
            norms = HeadNorms(query_norm, key_norm, self._norm_eps, self._norm_offset)
        if self._has_fused_heads:
            query, key, value = split_heads_with_gradients(mixed, groups, rotations, norms)
            return query, key, value, None
        grouped = mixed.view(len(mixed), groups, -1, self._block.head_dim)
        if self._block.has_keys_as_values:
            grouped = torch.cat([grouped, grouped[:, :, -1:]], 2)
        query, key, value, gate = _split_any_heads(
            grouped, rotations, query_norm, key_norm, self._block.has_gate, self._norm_offset, self._norm_eps
        )
        if self._block.has_value_norm:
            value = functional.rms_norm(value, value.shape[2:], eps=self._norm_eps)
        return query, key, value, gate


@fused
def _split_any_heads(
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

    def rotate(heads: Tensor, norm: Tensor | None) -> Tensor:
        heads = heads.flatten(1, 2).float()
        if norm is not None:
            heads = heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + eps) * (norm.float() + offset)
        first, second, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(grouped.dtype)

    queries_and_gates, key, value = grouped.split([grouped.shape[2] - 2, 1, 1], 2)
    if has_gate:
        query = queries_and_gates[:, :, ::2]
        gate = queries_and_gates[:, :, 1::2].flatten(1, 2).sigmoid()
    else:
        query = queries_and_gates
        gate = None
    return rotate(query, query_norm), rotate(key, key_norm), value.squeeze(2).contiguous(), gate


def attend_in_kernel(
    query: Tensor, key: Tensor, value: Tensor, packed: PackedParams, options: AttentionOptions
) -> Tensor:
    _, groups, size = key.shape
    if (groups, size) not in packed.segments:
        segments = Segments(packed.host.query_bounds, packed.host.prefixes, groups, size, key.device)
        packed.segments[groups, size] = segments
    return packed_attention(query, key, value, packed.segments[groups, size], options)


def _attend_both_ways_in_pictures(
    attend: _Attend, query: Tensor, key: Tensor, value: Tensor, packed: PackedParams, options: AttentionOptions
) -> Tensor:
    """Attend causally, and then anew for the tokens of each picture, which see all of it."""
    attended = attend(query, key, value, packed, options)
    host = packed.host
    if not host.pictures:
        return attended
    bounds = host.query_bounds
    runs = []
    seen = []  # for each run, the places of all tokens of its sequence up to its end
    for start, end in picture_runs(host.tokens):
        segment = np.searchsorted(bounds, start, "right") - 1
        prefix = host.prefixes[segment]
        earlier = np.arange(bounds[prefix], bounds[prefix + 1]) if prefix >= 0 else np.arange(0)
        runs.append(np.arange(start, end))
        seen.append(np.concatenate([earlier, np.arange(bounds[segment], end)]))

    def pick(heads: Tensor, parts: list[Ints]) -> tuple[Tensor, ...]:  # each is [1, heads, length, size]
        picked = heads.index_select(0, send_to_device(torch.from_numpy(np.concatenate(parts)), heads.device))
        return picked.transpose(0, 1)[None].split([len(part) for part in parts], 2)

    outputs = []
    for queries, keys, values in zip(pick(query, runs), pick(key, seen), pick(value, seen), strict=True):
        visible = queries.new_ones(queries.shape[2], keys.shape[2], dtype=torch.bool)
        if options.window:
            visible = visible.triu(keys.shape[2] - queries.shape[2] - options.window + 1)
        outputs.append(masked_attention(queries, keys, values, visible, options.scale, options.sinks))
    places = send_to_device(torch.from_numpy(np.concatenate(runs)), query.device)
    return attended.index_copy(0, places, torch.cat(outputs, 2)[0].transpose(0, 1))


def attend_by_segment(
    query: Tensor, key: Tensor, value: Tensor, packed: PackedParams, options: AttentionOptions
) -> Tensor:
    """Call torch's attention for each segment, with a copy of the keys and values of its prefix."""
    lengths = np.diff(packed.host.query_bounds).tolist()

    def split_segments(heads: Tensor) -> tuple[Tensor, ...]:  # each is [1, heads, length, size]
        return heads.transpose(0, 1)[None].split(lengths, 2)

    def with_prefix(segments: tuple[Tensor, ...], segment: int) -> Tensor:
        prefix = packed.host.prefixes[segment]
        if prefix < 0:
            return segments[segment].to(query.dtype)
        return torch.cat([segments[prefix], segments[segment]], 2).to(query.dtype)

    # By way of fp32, so that the gradients of a prefix's copies are summed in it.
    key_segments = split_segments(key.float())
    value_segments = split_segments(value.float())
    outputs = []
    for segment, queries in enumerate(split_segments(query)):
        keys = with_prefix(key_segments, segment)
        values = with_prefix(value_segments, segment)
        prefix_length = keys.shape[2] - queries.shape[2]
        visible = None  # which means causal
        if prefix_length or options.window or options.sinks is not None:
            visible = queries.new_ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril(prefix_length)
            if options.window:
                visible = visible.triu(prefix_length - options.window + 1)
        outputs.append(masked_attention(queries, keys, values, visible, options.scale, options.sinks))
    return torch.cat(outputs, 2)[0].transpose(0, 1)

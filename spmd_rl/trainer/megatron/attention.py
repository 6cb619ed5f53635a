"""Causal attention over a packed micro-batch, with RoPE by each token's own position."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from spmd_rl.kernels import fused, masked_attention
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
    routes: Tensor | None = None  # [this rank's tokens, layers, chosen experts] the generator's, or -1
    differences: dict[int, Tensor] = field(default_factory=dict)  # by layer, how many of those differ, and of how many


class _Reach(NamedTuple):
    window: int | None
    scale: float
    sinks: Tensor | None  # [heads]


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
        if model.has_sinks:
            self.sinks = torch.nn.Parameter(torch.zeros(self.num_attention_heads_per_partition, dtype=model.dtype))
            set_tensor_model_parallel_attributes(self.sinks, True, 0, 1)

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: Layout, **__: Any) -> Any:
        layout, config = packed_seq_params, self.config
        mixed, _bias = self.linear_qkv(hidden_states)  # [tokens, 1, width]
        grouped = mixed.view(len(mixed), self.num_query_groups_per_partition, -1, config.kv_channels)
        norms = (self.q_layernorm.weight, self.k_layernorm.weight) if config.qk_layernorm else (None, None)
        query, key, value, gate = _heads(grouped, layout.rotations[self._rope], norms[0], norms[1], *self._habits)
        attend = _flash_attention if query.is_cuda and query.dtype == torch.bfloat16 else _attention_by_segment
        group = self.pg_collection.cp
        sinks = None if self.sinks is None else self.sinks.chunk(group.size())[group.rank()]
        reach = _Reach(self._window, self._scale, sinks)
        if group.size() == 1:
            attended = attend(query, key, value, layout, reach)
        else:
            query, key, value = (to_all_tokens(heads, group) for heads in (query, key, value))
            attended = to_all_heads(attend(query, key, value, layout, reach), group)
        return self.linear_proj((attended if gate is None else attended * gate).reshape(len(mixed), 1, -1))


@fused
def _heads(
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


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, reach: _Reach) -> Tensor:
    """With more keys than queries, the kernel aligns its causal mask at the end: a tail sees all of its prefix."""
    kernel = functools.partial(
        varlen_attn,
        cu_seq_q=layout.cu_seqlens_q,
        cu_seq_k=layout.cu_seqlens_kv,
        max_q=layout.max_seqlen_q,
        max_k=layout.max_seqlen_kv,
        window_size=(reach.window - 1 if reach.window else -1, 0),
        scale=reach.scale,
        enable_gqa=True,
    )

    def attend(*heads: Tensor) -> Any:
        if reach.sinks is None:
            return kernel(*heads)
        output, normalizers = kernel(*heads, return_aux=AuxRequest(lse=True))
        return _with_sinks(output, normalizers, reach.sinks)

    if (rows := layout.key_rows) is None:
        return attend(query, key, value)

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
        return attend(query, keys, values)


def _with_sinks(output: Tensor, normalizers: Tensor, sinks: Tensor) -> Tensor:
    """A sink rescales a head's output. `normalizers` [heads, tokens] are the logs of the sums.

    The kernel's backward pass reads both results, and is right once they have been changed to count the sinks.
    """
    whole = torch.logaddexp(normalizers.detach().clone(), sinks.float()[:, None])
    output.data.mul_((normalizers - whole).detach().exp().T[..., None])
    normalizers.data.copy_(whole.detach())
    return output + output.detach() * (whole.detach() - whole).T[..., None].to(output.dtype)  # for the sinks' gradient


@fused
def _repeated(key: Tensor, value: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    # By way of fp32, so that the gradients of a prefix's copies are summed in it.
    return key.float()[rows].to(key.dtype), value.float()[rows].to(value.dtype)


def _attention_by_segment(query: Tensor, key: Tensor, value: Tensor, layout: Layout, reach: _Reach) -> Tensor:
    if layout.key_rows is not None:
        key, value = _repeated(key, value, layout.key_rows)

    def segments(tensor: Tensor, bounds: Any) -> tuple[Tensor, ...]:  # each is [1, heads, length, dim]
        return tensor.transpose(0, 1)[None].split([int(end - start) for start, end in itertools.pairwise(bounds)], 2)

    outputs = []
    keys, values = segments(key, layout.host.key_bounds), segments(value, layout.host.key_bounds)
    for q, k, v in zip(segments(query, layout.host.query_bounds), keys, values, strict=True):
        prefix, visible = k.shape[2] - q.shape[2], None
        if prefix or reach.window or reach.sinks is not None:
            visible = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(prefix)
            visible = visible.triu(prefix - reach.window + 1) if reach.window else visible
        outputs.append(masked_attention(q, k, v, visible, reach.scale, reach.sinks))
    return torch.cat(outputs, 2)[0].transpose(0, 1)

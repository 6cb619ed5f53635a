"""The attention block: its sizes, what it does beyond plain grouped-query attention, and the names of its weights."""

from dataclasses import dataclass
from typing import Any

from spmd_rl.model.names import Names, fused, module

type RopeParameters = dict[str, Any]  # as in Hugging Face's configuration: `rope_type`, `rope_theta` and so on


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention. The query heads of a group share one key head and one value head."""

    heads: int  # of queries
    groups: int  # the heads of keys, and of values
    head_dim: int
    scale: float  # of the product of a query and a key
    windows: tuple[int | None, ...]  # for each layer, how many tokens a token sees, itself included; None for all
    layer_types: tuple[str, ...]  # as in the configuration; empty if that has none
    ropes: dict[str | None, RopeParameters]  # by layer type, or under None for all layers; empty without RoPE
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_qk_norm: bool = False  # an RMSNorm of each query head and key head
    has_value_norm: bool = False  # an RMSNorm of each value head, without a weight
    has_keys_as_values: bool = False  # one projection gives both, before their norms. The cache holds both
    borrows_cache: bool = False  # it has only queries. Its keys and values are those of the layer that lends them
    lends_cache: bool = False  # to the later layers of its type
    has_gate: bool = False  # each query head's rows are followed by as many for the gate of its output
    has_sinks: bool = False  # a learned logit for each head, which takes a share of its attention

    @property
    def width(self) -> int:
        """The input size of the output projection."""
        return self.heads * self.head_dim

    @property
    def cached_values(self) -> int:
        """How many values of the KV cache a layer reads for one token. It holds them too, unless it borrows them."""
        return 2 * self.groups * self.head_dim

    @property
    def projected_rows(self) -> dict[str, int]:
        """The rows of each stored projection that the first product fuses."""
        if self.borrows_cache:
            return {"q_proj": self.width}
        key_rows = self.groups * self.head_dim
        rows = {"q_proj": 2 * self.width if self.has_gate else self.width, "k_proj": key_rows}
        if not self.has_keys_as_values:
            rows["v_proj"] = key_rows
        return rows

    def cached_on_a_rank(self, tp: int) -> int:
        """Return how many of the `cached_values` each of an engine's `tp` ranks holds."""
        return self.cached_values // tp

    @property
    def rope_head_dim(self) -> int:
        """The size of a head as RoPE's parameters mean it."""
        return self.head_dim

    @property
    def has_partial_rope(self) -> bool:
        """Whether RoPE leaves a part of each head unrotated."""
        return any(rope.get("partial_rotary_factor", 1) != 1 for rope in self.ropes.values())

    def rope_key(self, layer: int) -> str | None:
        """Return the key in `ropes` of this layer's RoPE."""
        if not self.ropes or None in self.ropes:
            return None
        return self.layer_types[layer]

    @property
    def parts(self) -> dict[str, Names]:
        """The block's weights by Megatron's names, including those that only some models have."""
        rows = {name: (count,) for name, count in self.projected_rows.items()}
        return {
            "self_attention.linear_qkv.weight": fused(
                "q_proj" if self.borrows_cache else "qkv_proj", rows, self.groups
            ),
            "self_attention.linear_qkv.bias": fused("qkv_proj", rows, self.groups, leaf="bias"),
            "self_attention.linear_proj.weight": module("columns", "o_proj"),
            "self_attention.linear_proj.bias": module("none", "o_proj", leaf="bias"),
            "self_attention.q_layernorm.weight": module("none", "q_norm"),
            "self_attention.k_layernorm.weight": module("none", "k_norm"),
            "self_attention.sinks": Names("rows", "sinks", ("sinks",)),
        }

"""Multi-head latent attention: its sizes, and the names of its weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from transformers import PreTrainedConfig

from spmd_rl.model.attention import Attention
from spmd_rl.model.names import Names, fused, module

LATENT_NORM_EPS = 1e-6  # transformers has this in the two inner norms, whatever `rms_norm_eps` is


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Each head's keys and values are projections of one small latent, and only that is cached.

    A query or a key is a plain part followed by a rotated one. All heads have the same rotated key.
    Tensor parallelism splits the heads. Every rank computes and caches the complete latent.
    """

    query_rank: int  # of the queries' own latent; 0 if they come straight from the hidden state
    latent_rank: int
    rope_dim: int
    value_dim: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        rope = config.rope_parameters
        scale = head_dim**-0.5
        if rope["rope_type"] == "yarn" and rope.get("mscale_all_dim") and rope["factor"] > 1:
            scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
        return cls(
            heads=config.num_attention_heads,
            groups=config.num_attention_heads,
            head_dim=head_dim,
            scale=scale,
            windows=(None,) * config.num_hidden_layers,
            layer_types=(),
            ropes={None: rope},
            query_rank=config.q_lora_rank or 0,
            latent_rank=config.kv_lora_rank,
            rope_dim=config.qk_rope_head_dim,
            value_dim=config.v_head_dim,
        )

    @property
    def plain_dim(self) -> int:
        return self.head_dim - self.rope_dim

    @property
    def rope_head_dim(self) -> int:
        return self.rope_dim

    @property
    def width(self) -> int:
        return self.heads * self.value_dim

    @property
    def cached_values(self) -> int:
        return self.latent_rank + self.rope_dim

    def cached_on_a_rank(self, tp: int) -> int:
        return self.cached_values

    @property
    def latent_rows(self) -> int:
        """The rows of the first projection: the queries' latent, the keys' and values', and the rotated key."""
        return self.query_rank + self.cached_values

    @property
    def query_rows(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_value_rows(self) -> int:
        """Each head has the rows of its plain key, and then those of its value."""
        return self.heads * (self.plain_dim + self.value_dim)

    @property
    def parts(self) -> dict[str, Names]:
        parts = {
            "self_attention.to_latents.weight": module("none", "kv_a_proj_with_mqa"),
            "self_attention.to_queries.weight": module("rows", "q_proj"),
            "self_attention.latent_norm.weight": module("none", "kv_a_layernorm"),
            "self_attention.to_keys_and_values.weight": module("rows", "kv_b_proj"),
            "self_attention.linear_proj.weight": module("columns", "o_proj"),
        }
        if self.query_rank:
            rows = {"q_a_proj": (self.query_rank,), "kv_a_proj_with_mqa": (self.cached_values,)}
            parts["self_attention.to_latents.weight"] = replace(fused("fused_qkv_a_proj", rows), split="none")
            parts["self_attention.query_norm.weight"] = module("none", "q_a_layernorm")
            parts["self_attention.to_queries.weight"] = module("rows", "q_b_proj")
        return parts

    def unsupported(self, config: PreTrainedConfig) -> Iterator[str]:
        """Yield the settings that we lack, or that transformers and vLLM read differently."""
        if not config.rope_interleave:
            yield "rope_interleave False"
        if config.num_key_value_heads != self.heads:
            yield "latent attention with fewer key/value heads than query heads"
        if self.value_dim > self.head_dim:
            yield "latent attention whose values are wider than its keys"
        rope = self.ropes[None]
        if rope["rope_type"] in ("linear", "llama3"):
            yield f"latent attention with RoPE of type {rope['rope_type']!r}"
        if rope["rope_type"] != "yarn":
            return
        if bool(rope.get("mscale")) != bool(rope.get("mscale_all_dim")):
            yield "YaRN with only one of mscale and mscale_all_dim"
        if rope.get("attention_factor") is not None or not rope.get("truncate", True):
            yield "latent attention with YaRN's attention_factor or truncate"

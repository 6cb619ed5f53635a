"""Each layer is a single block: a Mamba mixer, attention with no RoPE, or squared ReLUs as an MLP or as experts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from spmd_rl.model.architecture import Block
from spmd_rl.model.attention import Attention
from spmd_rl.model.mamba import Mamba
from spmd_rl.model.names import Names, Paths, experts, module
from spmd_rl.model.pretrained import Pretrained

_BLOCKS: dict[str, Block] = {"full_attention": "attention", "linear_attention": "mixer", "mlp": "mlp", "moe": "moe"}
_PARTS = {
    "mlp.linear_fc1.weight": module("rows", "up_proj"),
    "mlp.experts.linear_fc1.weight": experts("rows", "w13", "up_proj"),
    "mlp.shared_experts.linear_fc1.weight": module("rows", "shared_experts.up_proj"),
    "mlp.shared_experts.linear_fc2.weight": module("columns", "shared_experts.down_proj"),
}


class NemotronH(Pretrained):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    vllm_class = "vllm.models.nemotron_h:NemotronHForCausalLM"
    activation = "relu2"
    padding_id = None
    without_context_parallelism = "Mamba layers"
    gpu_packages = ("mamba-ssm",)
    modules_without_peft_support = ("out_proj", "experts")
    stored_paths = Paths(
        trunk="backbone",
        embedding="embeddings",
        final_norm="norm_f",
        first_norm="norm",
        attention="mixer",
        mixer="mixer",
        second_norm="norm",
        mlp="mixer",
    )
    served_paths = replace(stored_paths, trunk="model", embedding="embed_tokens")
    former_names = {"backbone.embedding.": "backbone.embeddings."}  # as transformers 5.12 wrote it

    @property
    def layers(self) -> list[tuple[Block, ...]]:
        return [(_BLOCKS[block],) for block in self.config.layers_block_type]

    @property
    def attention(self) -> Attention:
        return replace(super().attention, ropes={})

    @cached_property
    def parts(self) -> dict[str, Names]:
        return super().parts | _PARTS

    @property
    def norm_eps(self) -> float:
        return self.config.layer_norm_epsilon

    @property
    def experts(self) -> int:
        return self.config.n_routed_experts if self.count("moe") else 0

    @property
    def shared_width(self) -> int:
        return self.config.moe_shared_expert_intermediate_size if self.experts else 0

    @property
    def mixer(self) -> Mamba:
        config = self.config
        return Mamba(
            heads=config.mamba_num_heads,
            head_dim=config.mamba_head_dim,
            groups=config.n_groups,
            state=config.ssm_state_size,
            kernel=config.conv_kernel,
            chunk=config.chunk_size,
        )

    @property
    def megatron_settings(self) -> dict[str, object]:
        return {
            "is_hybrid_model": True,  # which scales random weights for one block a layer
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": self.experts > 0,
            "moe_router_topk_scaling_factor": self.config.routed_scaling_factor,
        }

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        config = self.config
        supported = {
            "mlp_hidden_act": "relu2",
            "mamba_hidden_act": "silu",
            "use_conv_bias": True,
            "use_bias": False,
            "num_nextn_predict_layers": 0,
            "tie_word_embeddings": False,
        }
        if self.experts:
            supported |= {"moe_latent_size": None, "n_group": 1, "n_shared_experts": 1}
            # Megatron's router normalizes exactly when there is more than one weight.
            supported["norm_topk_prob"] = config.num_experts_per_tok > 1
        yield from self.settings_other_than(supported)
        if tuple(config.time_step_limit) != (0, math.inf):
            yield "time_step_limit"
        if config.sliding_window:
            yield "sliding-window attention"

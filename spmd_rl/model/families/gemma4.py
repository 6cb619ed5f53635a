"""Most layers see a window. The others have fewer and wider heads, whose keys may also be their values.

In the MoE, every layer has experts beside its MLP. The small models' further embeddings and shared caches are refused.
"""

import copy
from collections.abc import Iterator
from functools import cached_property

from spmd_rl.model.attention import Attention
from spmd_rl.model.names import Names, Paths, module, shared_expert
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import Tensors, Wrapping, stack_experts
from spmd_rl.model.vision import Vision

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_ROPE_TYPES = {_SLIDING: "default", _FULL: "proportional"}
_PARTS = {  # the MLP, the router and the experts lie side by side in the layer
    "layer_scalar": Names("none", "layer_scalar", ("layer_scalar",)),
    "mlp.linear_fc1.weight": module("gate_up", "mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2.weight": module("columns", "mlp.down_proj"),
    **shared_expert("mlp"),
    "mlp.shared_input_norm.weight": module("none", "pre_feedforward_layernorm"),
    "mlp.shared_output_norm.weight": module("none", "post_feedforward_layernorm_1"),
    "mlp.routed_input_norm.weight": module("none", "pre_feedforward_layernorm_2"),
    "mlp.routed_output_norm.weight": module("none", "post_feedforward_layernorm_2"),
    "mlp.router.weight": module("none", "router.proj"),
    "mlp.router.input_scale": module("none", "router", leaf="scale"),
    "mlp.router.output_scale": module("none", "router", leaf="per_expert_scale"),
}


class Gemma4Text(Pretrained):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    vllm_class = "gemma4:Gemma4ForCausalLM"
    activation = "geglu"
    has_output_norms = True
    has_layer_scalars = True
    has_experts_beside_mlp = True
    allows_windows = True
    allows_partial_rope = True
    rope_types = tuple(_ROPE_TYPES.values())
    modules_without_peft_support = ("experts",)
    has_packed_form = False
    stored_paths = served_paths = Paths(second_norm="pre_feedforward_layernorm", mlp="")

    @property
    def embedding_scale(self) -> float:
        return self.config.hidden_size**0.5

    @property
    def logit_soft_cap(self) -> float | None:
        return self.config.final_logit_softcapping

    @property
    def attention(self) -> Attention:
        return self.attention_in(0)

    def attention_in(self, layer: int) -> Attention:
        return self._attention_by_layer[layer]

    @cached_property
    def _attention_by_layer(self) -> list[Attention]:
        config = self.config
        blocks = []
        for layer, layer_type in enumerate(config.layer_types):
            sizes = config.per_layer_config[layer]
            block = Attention(
                heads=config.num_attention_heads,
                groups=sizes.num_key_value_heads,
                head_dim=sizes.head_dim,
                scale=1.0,
                windows=tuple(config.sliding_window if kind == _SLIDING else None for kind in config.layer_types),
                layer_types=tuple(config.layer_types),
                ropes={kind: config.rope_parameters[kind] for kind in dict.fromkeys(config.layer_types)},
                has_qk_norm=True,
                has_value_norm=True,
                has_keys_as_values=config.attention_k_eq_v and layer_type == _FULL,
            )
            blocks.append(block)
        return blocks

    @cached_property
    def parts(self) -> dict[str, Names]:
        return super().parts | _PARTS

    @property
    def experts(self) -> int:
        return self.config.num_experts if self.config.enable_moe_block else 0

    @property
    def experts_per_token(self) -> int:
        return self.config.top_k_experts

    @property
    def shared_width(self) -> int:
        return self.config.intermediate_size if self.experts else 0

    @property
    def vllm_config(self) -> dict[str, object]:
        """vLLM does not read `enable_moe_block`. Which tokens of a picture see each other is for us to tell it."""
        return super().vllm_config | {"num_experts": self.experts or None, "use_bidirectional_attention": None}

    def unsupported(self) -> Iterator[str]:
        config = self.config
        if config.hidden_size_per_layer_input:
            yield "per-layer embeddings (hidden_size_per_layer_input)"
        if config.num_kv_shared_layers:
            yield "layers that share a cache (num_kv_shared_layers)"
        if config.use_bidirectional_attention == "all":
            yield "use_bidirectional_attention 'all'"
        if config.enable_moe_block and not (self.experts and config.top_k_experts and config.moe_intermediate_size):
            yield "enable_moe_block without num_experts, top_k_experts and moe_intermediate_size"
        yield from super().unsupported()
        yield from self.settings_other_than({"hidden_activation": "gelu_pytorch_tanh"})

        for layer_type, rope in self.attention.ropes.items():  # in these, transformers and vLLM would disagree
            is_partial = layer_type == _SLIDING and rope.get("partial_rotary_factor", 1) != 1
            if rope["rope_type"] != _ROPE_TYPES.get(layer_type or "") or rope.get("factor", 1) != 1 or is_partial:
                yield f"the RoPE {rope} in layers of {layer_type}"

        first_of_type = [self.attention_in(config.layer_types.index(kind)) for kind in config.layer_types]
        if self.attentions != first_of_type:
            yield "heads of different sizes in layers of one type (per_layer_config)"
        cached = [block.cached_values for block in self.attentions]
        if any(max(cached) % values for values in cached):
            yield f"layers that cache {min(cached)} and {max(cached)} values for a token, which is no multiple of that"

    def to_files(self, tensors: Tensors) -> Tensors:
        return stack_experts(super().to_files(tensors), self.experts)


class Gemma4(Gemma4Text):
    """All published checkpoints have a vision tower."""

    model_type = "gemma4"
    whole_architecture = "Gemma4ForConditionalGeneration"
    wrapping = Wrapping({"model.": "model.language_model."}, "model.language_model")
    untrained_prefixes = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")
    is_tied_by_whole_config = True

    @cached_property
    def vision(self) -> Vision | None:
        tower = self.whole_config.vision_config
        if tower is None:
            return None
        without_audio = copy.deepcopy(self.whole_config)
        without_audio.audio_config = None
        return Vision(
            without_audio,
            {"vision_tower.": "model.vision_tower.", "embed_vision.": "model.embed_vision."},
            patches_per_token=tower.pooling_kernel_size**2,
            attends_both_ways=self.config.use_bidirectional_attention == "vision",
            is_causal_in_full_layers=True,
            constants=("vision_tower.std_bias", "vision_tower.std_scale") if tower.standardize else (),
        )

"""Most layers see a window. The others have fewer and wider heads, whose keys may also be their values.

In the MoE, every layer has experts beside its MLP. In the small models, each layer has a further embedding of a token,
and the last layers read the keys and values of earlier ones.
"""

import copy
import itertools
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
    "per_layer_embedding.table": module("none", "embed_tokens_per_layer"),
    "per_layer_embedding.projection.weight": module("none", "per_layer_model_projection"),
    "per_layer_embedding.norm.weight": module("none", "per_layer_projection_norm"),
    "per_layer_input.gate.weight": module("none", "per_layer_input_gate"),
    "per_layer_input.projection.weight": module("none", "per_layer_projection"),
    "per_layer_input.norm.weight": module("none", "post_per_layer_input_norm"),
}
_OTHER_MODALITIES = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")
_TOWERS_PRODUCTS = (*(f"self_attn.{name}_proj" for name in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_LIMITS = ("input_min", "input_max", "output_min", "output_max")  # of each, in a tower that clips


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
        sharing = config.kv_sharing_modes
        borrowing_types = {kind for kind, role in zip(config.layer_types, sharing, strict=True) if role == "reuse"}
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
                has_keys_as_values=config.attention_k_eq_v and layer_type == _FULL and sharing[layer] != "reuse",
                borrows_cache=sharing[layer] == "reuse",
                lends_cache=sharing[layer] == "store" and layer_type in borrowing_types,
            )
            blocks.append(block)
        return blocks

    @cached_property
    def parts(self) -> dict[str, Names]:
        return super().parts | _PARTS

    @property
    def per_layer_width(self) -> int:
        return self.config.hidden_size_per_layer_input or 0

    def mlp_width_in(self, layer: int) -> int:
        if self.config.use_double_wide_mlp and self.attention_in(layer).borrows_cache:
            return 2 * self.mlp_width
        return self.mlp_width

    @property
    def untrained_prefixes(self) -> tuple[str, ...]:  # type: ignore[override]
        """The files also have keys' and values' weights for the layers that borrow those. No library reads them."""
        unread = []
        for layer, block in enumerate(self.attentions):
            if block.borrows_cache:
                path = f"{self.wrapping.trunk}.layers.{layer}.self_attn"
                unread += [f"{path}.k_proj.", f"{path}.v_proj.", f"{path}.k_norm."]
        return (*_OTHER_MODALITIES, *unread)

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
        lenders = config.layer_types[: len(config.layer_types) - config.num_kv_shared_layers]
        if set(lenders) != set(config.layer_types):
            yield "a type of layer of which none has a cache of its own (num_kv_shared_layers)"
            return
        if self.experts and self.beside_the_stream:
            yield f"experts together with {self.beside_the_stream}"
        if self.per_layer_width:  # a picture's tokens look up the row 0 here, and that of the pad token in transformers
            yield from self.settings_other_than({"vocab_size_per_layer_input": config.vocab_size, "pad_token_id": 0})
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

        sizes = [(block.groups, block.head_dim) for block in self.attentions]
        if sizes != [sizes[config.layer_types.index(kind)] for kind in config.layer_types]:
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
    is_tied_by_whole_config = True

    @cached_property
    def vision(self) -> Vision | None:
        tower = self.whole_config.vision_config
        if tower is None:
            return None
        constants = ["vision_tower.std_bias", "vision_tower.std_scale"] if tower.standardize else []
        if tower.use_clipped_linears:
            limits = itertools.product(range(tower.num_hidden_layers), _TOWERS_PRODUCTS, _LIMITS)
            constants += [f"vision_tower.encoder.layers.{layer}.{name}.{limit}" for layer, name, limit in limits]
        without_audio = copy.deepcopy(self.whole_config)
        without_audio.audio_config = None
        return Vision(
            without_audio,
            {"vision_tower.": "model.vision_tower.", "embed_vision.": "model.embed_vision."},
            patches_per_token=tower.pooling_kernel_size**2,
            attends_both_ways=self.config.use_bidirectional_attention == "vision",
            is_causal_in_full_layers=True,
            constants=tuple(constants),
        )

"""Gated delta net layers among gated attention, with MLPs or with experts. Positions have three axes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from spmd_rl.model.architecture import Block
from spmd_rl.model.attention import Attention
from spmd_rl.model.delta_net import DeltaNet
from spmd_rl.model.names import Names, Paths, module, shared_expert
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import Wrapping
from spmd_rl.model.vision import Vision, interleaved_axes

_WRAPPING = Wrapping({"model.": "model.language_model."}, "model.language_model")


class Qwen35Text(Pretrained):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    vllm_class = "qwen3_5:Qwen3_5ForCausalLM"
    vllm_config = {"mamba_ssm_dtype": "float32"}
    norm_offset = 1
    allows_partial_rope = True
    without_context_parallelism = "delta net layers"
    gpu_packages = ("fla-core",)
    untrained_prefixes = ("model.visual.", "mtp.")
    former_names = {"model.language_model.": "model."}  # as transformers saves a text model it took out
    stored_paths = served_paths = Paths(mixer="linear_attn")

    @property
    def layers(self) -> list[tuple[Block, ...]]:
        second: Block = "moe" if self.experts else "mlp"
        return [("mixer" if kind == "linear_attention" else "attention", second) for kind in self.config.layer_types]

    @property
    def attention(self) -> Attention:
        return replace(super().attention, has_qk_norm=True, has_gate=True)

    @property
    def mixer(self) -> DeltaNet:
        config = self.config
        return DeltaNet(
            groups=config.linear_num_key_heads,
            heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            head_dim=config.linear_value_head_dim,
            kernel=config.linear_conv_kernel_dim,
        )

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        yield from self.settings_other_than(
            {"attn_output_gate": True, "norm_topk_prob": True, "layer_scale": False, "linear_allow_neg_eigval": False}
        )
        gate = getattr(self.config, "output_gate_type", "silu")
        if gate not in ("silu", "swish"):  # two names of one function
            yield f"output_gate_type {gate!r}"


class Qwen35MoeText(Qwen35Text):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    vllm_class = "qwen3_5:Qwen3_5MoeForCausalLM"

    @cached_property
    def parts(self) -> dict[str, Names]:
        gate = {"mlp.shared_experts.gate_weight": module("none", "shared_expert_gate")}
        return super().parts | shared_expert("shared_expert") | gate

    @property
    def experts(self) -> int:
        return self.config.num_experts

    @property
    def shared_width(self) -> int:
        return self.config.shared_expert_intermediate_size

    @property
    def megatron_settings(self) -> dict[str, object]:
        return {"moe_shared_expert_gate": True}


class Qwen35(Qwen35Text):
    model_type = "qwen3_5"
    whole_architecture = "Qwen3_5ForConditionalGeneration"
    wrapping = _WRAPPING

    @cached_property
    def vision(self) -> Vision:
        return _vision(self)


class Qwen35Moe(Qwen35MoeText):
    model_type = "qwen3_5_moe"
    whole_architecture = "Qwen3_5MoeForConditionalGeneration"
    wrapping = _WRAPPING

    @cached_property
    def vision(self) -> Vision:
        return _vision(self)


def _vision(model: Qwen35Text) -> Vision:
    rope = model.config.rope_parameters
    rotated = int(model.head_dim * rope.get("partial_rotary_factor", 1))
    return Vision(
        model.whole_config,
        {"visual.": "model.visual."},
        patches_per_token=model.whole_config.vision_config.spatial_merge_size**2,
        rope_axes=interleaved_axes(rope.get("mrope_section", (11, 11, 10)), rotated // 2),
    )

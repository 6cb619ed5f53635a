"""Qwen2, with positions on three axes."""

from dataclasses import replace
from functools import cached_property

from spmd_rl.model.attention import Attention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import Wrapping
from spmd_rl.model.vision import Vision, sectioned_axes


class Qwen25VL(Pretrained):
    model_type = "qwen2_5_vl"
    architecture = "Qwen2ForCausalLM"
    whole_architecture = "Qwen2_5_VLForConditionalGeneration"
    vllm_class = "llama:LlamaForCausalLM"
    wrapping = Wrapping(trunk="model.language_model")
    untrained_prefixes = ("visual.", "model.visual.")
    former_names = {"model.language_model.": "model."}  # as the modules are called
    is_tied_by_whole_config = True

    @property
    def vllm_config(self) -> dict[str, object]:
        return super().vllm_config | {"qkv_bias": True}

    @property
    def attention(self) -> Attention:
        return replace(super().attention, has_qkv_bias=True)

    @cached_property
    def vision(self) -> Vision:
        return Vision(
            self.whole_config,
            {"visual.": "visual."},
            patches_per_token=self.whole_config.vision_config.spatial_merge_size**2,
            former_names={"model.visual.": "visual."},
            rope_axes=sectioned_axes(self.config.rope_parameters.get("mrope_section", (16, 24, 24))),
        )

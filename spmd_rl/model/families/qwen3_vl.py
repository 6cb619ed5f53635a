"""Qwen3, with MLPs or with experts. Positions have three axes, and the tower also adds to the first layers' outputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from spmd_rl.model.attention import Attention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import StoredWeights, Tensors, Wrapping, stack_experts
from spmd_rl.model.vision import Vision, interleaved_axes


class Qwen3VL(Pretrained):
    model_type = "qwen3_vl"
    architecture = "Qwen3ForCausalLM"
    whole_architecture = "Qwen3VLForConditionalGeneration"
    vllm_class = "qwen3:Qwen3ForCausalLM"
    wrapping = Wrapping({"model.": "model.language_model."}, "model.language_model")
    untrained_prefixes = ("model.visual.",)
    is_tied_by_whole_config = True

    @property
    def attention(self) -> Attention:
        return replace(super().attention, has_qk_norm=True)

    @cached_property
    def vision(self) -> Vision:
        tower = self.whole_config.vision_config
        sections = self.config.rope_parameters.get("mrope_section", (24, 20, 20))
        return Vision(
            self.whole_config,
            {"visual.": "model.visual."},
            patches_per_token=tower.spatial_merge_size**2,
            deep_layers=sum(layer < tower.depth for layer in tower.deepstack_visual_indexes),
            rope_axes=interleaved_axes(sections, self.head_dim // 2),
        )


class Qwen3VLMoe(Qwen3VL):
    model_type = "qwen3_vl_moe"
    architecture = "Qwen3MoeForCausalLM"
    whole_architecture = "Qwen3VLMoeForConditionalGeneration"
    vllm_class = "qwen3_moe:Qwen3MoeForCausalLM"
    modules_without_peft_support = ("experts",)

    @property
    def vllm_config(self) -> dict[str, object]:
        return super().vllm_config | {"norm_topk_prob": True}  # as transformers has it, whatever the file says

    @property
    def experts(self) -> int:
        return self.config.num_experts

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if self.config.mlp_only_layers or self.config.decoder_sparse_step != 1:
            yield "dense layers among the MoE layers (mlp_only_layers, decoder_sparse_step)"

    def from_files(self, stored: StoredWeights) -> StoredWeights:
        """The files stack a layer's experts. The published ones have each matrix transposed, which its shape shows."""

        def untranspose(name: str, tensor: Tensor) -> Tensor:
            if self._is_transposed(name, tensor):
                return tensor.mT.contiguous()
            return tensor

        return super().from_files(stored.transformed(untranspose))

    def to_files(self, tensors: Tensors) -> Tensors:
        """Stack and transpose each layer's experts as the published files do."""
        for name, tensor in stack_experts(super().to_files(tensors), self.experts):
            is_stack = name.endswith((".experts.gate_up_proj", ".experts.down_proj"))
            if is_stack and tensor.shape[1] != tensor.shape[2]:  # transformers never transposes a square one
                yield name, tensor.mT
            else:
                yield name, tensor

    def _is_transposed(self, name: str, tensor: Tensor) -> bool:
        if name.endswith(".experts.gate_up_proj"):
            return tensor.shape[2] != self.config.hidden_size
        return name.endswith(".experts.down_proj") and tensor.shape[1] != self.config.hidden_size

"""Qwen3, with MLPs or with experts. Positions have three axes, and the tower also adds to the first layers' outputs."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from spmd_rl.model.attention import Attention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import StoredWeights, Tensors, Wrapping
from spmd_rl.model.vision import Vision, interleaved_axes

_EXPERT = re.compile(r"(?P<path>.+\.experts)\.(?P<expert>\d+)\.(?P<projection>\w+)\.weight")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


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
        """Stack each layer's experts as the published files do, as soon as all of them have come."""
        incomplete_stacks: dict[str, dict[tuple[int, str], Tensor]] = defaultdict(dict)
        for name, tensor in super().to_files(tensors):
            match = _EXPERT.fullmatch(name)
            if match is None:
                yield name, tensor
                continue
            leaf = "down_proj" if match["projection"] == "down_proj" else "gate_up_proj"
            stack_name = f"{match['path']}.{leaf}"
            parts = incomplete_stacks[stack_name]
            parts[int(match["expert"]), match["projection"]] = tensor.cpu()
            if len(parts) == self.experts * len(_STACKS[leaf]):
                experts = [[parts.pop((expert, each)) for each in _STACKS[leaf]] for expert in range(self.experts)]
                stack = torch.stack([torch.cat(matrices) for matrices in experts])
                is_square = stack.shape[1] == stack.shape[2]  # which transformers never transposes
                yield stack_name, stack if is_square else stack.mT

    def _is_transposed(self, name: str, tensor: Tensor) -> bool:
        if name.endswith(".experts.gate_up_proj"):
            return tensor.shape[2] != self.config.hidden_size
        return name.endswith(".experts.down_proj") and tensor.shape[1] != self.config.hidden_size

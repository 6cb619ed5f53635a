"""Most layers see a window, with a RoPE of their own, and each block has a norm after it too."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from spmd_rl.model.attention import Attention
from spmd_rl.model.names import Paths
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import Wrapping
from spmd_rl.model.vision import Vision


class Gemma3Text(Pretrained):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    vllm_class = "gemma3:Gemma3ForCausalLM"
    activation = "geglu"
    norm_offset = 1
    has_output_norms = True
    allows_windows = True
    overflows_fp16 = True
    stored_paths = served_paths = Paths(second_norm="pre_feedforward_layernorm")

    @property
    def embedding_scale(self) -> float:
        return self.config.hidden_size**0.5

    @property
    def attention(self) -> Attention:
        return replace(super().attention, has_qk_norm=True, scale=self.config.query_pre_attn_scalar**-0.5)

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        yield from self.settings_other_than({"hidden_activation": "gelu_pytorch_tanh"})
        if self.config.use_bidirectional_attention:
            yield "use_bidirectional_attention"


class Gemma3(Gemma3Text):
    """From 4B up, the checkpoints have a vision tower."""

    model_type = "gemma3"
    whole_architecture = "Gemma3ForConditionalGeneration"
    wrapping = Wrapping(
        {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}, "model.language_model"
    )
    untrained_prefixes = (
        "vision_tower.",
        "multi_modal_projector.",
        "model.vision_tower.",
        "model.multi_modal_projector.",
    )
    former_names = {"model.language_model.": "model."}  # as the modules are called

    @cached_property
    def vision(self) -> Vision:
        tower = self.whole_config.vision_config
        return Vision(
            self.whole_config,
            {"vision_tower.": "vision_tower.vision_model.", "multi_modal_projector.": "multi_modal_projector."},
            patches_per_token=(tower.image_size // tower.patch_size) ** 2 // self.whole_config.mm_tokens_per_image,
            former_names={
                "vision_tower.": "vision_tower.",
                "model.vision_tower.vision_model.": "vision_tower.",
                "model.vision_tower.": "vision_tower.",
                "model.multi_modal_projector.": "multi_modal_projector.",
            },
            attends_both_ways=True,
        )

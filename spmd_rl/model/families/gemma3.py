"""Most layers see a window, with a RoPE of their own, and each block has a norm after it too."""

from collections.abc import Iterator

from spmd_rl.model.names import Paths
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import Wrapping


class Gemma3Text(Pretrained):
    model_type, architecture, vllm_class = "gemma3_text", "Gemma3ForCausalLM", "gemma3:Gemma3ForCausalLM"
    activation, norm_offset = "geglu", 1
    has_qk_norm = has_output_norms = has_windows = True
    stored_paths = served_paths = Paths(second_norm="pre_feedforward_layernorm")

    @property
    def embedding_scale(self) -> float:
        return self.config.hidden_size**0.5

    @property
    def attention_scale(self) -> float:
        return self.config.query_pre_attn_scalar**-0.5

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        yield from self.differences({"hidden_activation": "gelu_pytorch_tanh"})
        if self.config.use_bidirectional_attention:
            yield "use_bidirectional_attention"


class Gemma3(Gemma3Text):
    """From 4B up, the checkpoints have a vision tower."""

    model_type, whole_architecture = "gemma3", "Gemma3ForConditionalGeneration"
    wrapping = Wrapping(
        {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}, "model.language_model"
    )
    untrained_prefixes = tuple(
        f"{x}{name}." for x in ("", "model.") for name in ("vision_tower", "multi_modal_projector")
    )
    former_names = {"model.language_model.": "model."}  # as the modules are called

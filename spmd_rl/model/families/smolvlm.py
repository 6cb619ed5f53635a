"""Llama behind a tower that reads a picture in square tiles. transformers knows the first SmolVLM as Idefics3."""

from collections.abc import Iterator
from functools import cached_property

from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import Wrapping
from spmd_rl.model.vision import Vision


class SmolVLM(Pretrained):
    model_type = "idefics3"
    architecture = "LlamaForCausalLM"
    whole_architecture = "Idefics3ForConditionalGeneration"
    vllm_class = "llama:LlamaForCausalLM"
    wrapping = Wrapping({"model.": "model.text_model."}, "model.text_model")
    untrained_prefixes = ("model.vision_model.", "model.connector.")
    is_tied_by_whole_config = True

    @cached_property
    def vision(self) -> Vision:
        return Vision(
            self.whole_config,
            {"vision_model.": "model.vision_model.", "connector.": "model.connector."},
            patches_per_token=self.whole_config.scale_factor**2,
            text_module="text_model",
            batch_dim=1,  # the tiles'
        )

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        yield from self.settings_other_than({"model_type": "llama"})

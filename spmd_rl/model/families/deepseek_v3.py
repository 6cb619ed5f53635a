"""DeepSeek-V3, Moonlight and Kimi K2: latent attention, and the layers of GLM-4.5, which took them from here."""

from collections.abc import Iterator

from transformers import AutoConfig, DeepseekV3Config

from spmd_rl.model.families.glm4_moe import Glm4Moe
from spmd_rl.model.latent_attention import LatentAttention

_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # transformers has no other, and does not read these


class DeepseekV3(Glm4Moe):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    vllm_class = "deepseek_v2:DeepseekV3ForCausalLM"
    allows_partial_rope = False

    @property
    def attention(self) -> LatentAttention:
        return LatentAttention.of(self.config)

    @property
    def vllm_config(self) -> dict[str, object]:
        return _ROUTING | {"moe_router_dtype": "float32"}

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        yield from self.attention.unsupported(self.config)
        yield from self.settings_other_than(_ROUTING | {"moe_layer_freq": 1})
        if not self.experts:
            yield "latent attention without a layer of experts"
        if self.options.dtype == "fp16" and self.architecture == DeepseekV3.architecture:
            yield "--model.dtype fp16, in which vLLM rescales this family's residual stream"


class KimiK2Config(DeepseekV3Config):
    """transformers does not know this name of the architecture."""

    model_type = "kimi_k2"


AutoConfig.register(KimiK2Config.model_type, KimiK2Config, exist_ok=True)


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"
    exported_model_type = "deepseek_v3"
